"""The lexical baseline: the unpatched model reads the passages that BM25 ranks first, at the same token budget."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmark.bm25 import Passages, tokens_in
from benchmark.recall.answering import Answerer, Reply, covered_share
from benchmark.recall.texts import Probe, Text
from infllm_plus.config import Sizes


def answer_by_bm25(answerer: Answerer, text: Text, probes: Sequence[Probe], sizes: Sizes) -> Iterator[Reply]:
    budget = sizes.n_init + sizes.topk * sizes.block_size + sizes.n_local - text.opening_tokens
    passages = Passages(answerer.tokenizer, text.ids, text.opening_tokens, budget)
    for probe in probes:
        chosen = passages.best_for(probe.question.text, budget - len(probe.ids))
        for reply in answerer.unpatched(text.ids[: text.opening_tokens] + tokens_in(text.ids, chosen), [probe]):
            yield replace(reply, selected=covered_share(text.token_spans[probe], chosen))
