"""The lexical baseline: the unpatched model reads the passages that BM25 ranks first, at the same token budget."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import bm25s

from benchmark.recall.answering import Answerer, Reply, covered_share
from benchmark.recall.texts import Probe, Span, Text
from infllm_plus.config import Sizes

PASSAGE_TOKENS = 128


def answer_by_bm25(answerer: Answerer, text: Text, probes: Sequence[Probe], sizes: Sizes) -> Iterator[Reply]:
    budget = sizes.n_init + sizes.topk * sizes.block_size + sizes.n_local - text.opening_tokens
    size = max(2, min(PASSAGE_TOKENS, budget // 4))
    # Passages overlap by half, so that a fact on the edge of one lies whole in another.
    passages = [(n, min(n + size, len(text.ids))) for n in range(text.opening_tokens, len(text.ids), size // 2)]
    index = bm25s.BM25()
    index.index(
        _words([answerer.tokenizer.decode(text.ids[start:end]) for start, end in passages]), show_progress=False
    )
    for probe in probes:
        ranks, _ = index.retrieve(_words([probe.question.text]), k=len(passages), show_progress=False)
        chosen = best_passages([passages[rank] for rank in ranks[0]], budget - len(probe.ids))
        positions = sorted({position for span in chosen for position in range(*span)})
        ids = text.ids[: text.opening_tokens] + [text.ids[position] for position in positions]
        for reply in answerer.unpatched(ids, [probe]):
            yield replace(reply, selected=covered_share(text.token_spans[probe], chosen))


def best_passages(ranked: Sequence[Span], budget: int) -> list[Span]:
    """The leading passages whose union has at most `budget` tokens."""
    taken: set[int] = set()
    for count, span in enumerate(ranked):
        taken.update(range(*span))
        if len(taken) > budget:
            return list(ranked[:count])
    return list(ranked)


def _words(texts: list[str]) -> list[list[str]]:
    return bm25s.tokenize(texts, stopwords="en", return_ids=False, show_progress=False)
