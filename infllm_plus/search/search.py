"""The search: from an index and a question to the best sentences within a budget of tokens.

`reread` calls `search`, which spends the model on the question and not on the text. `inf-llm-plus` has read the text
anyway, so in place of reranking it adds the words' scores to its retrieval heads': see `with_words`.

The steps, each in its file: question.py (what is asked), query.py (its terms), shortlist.py and hop.py (scores by
words), rerank.py (scores by attention) and pack.py (the budget). Scores are [sentences], as `Words` numbers them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from infllm_plus.index.heads import Queries
from infllm_plus.index.index import Index
from infllm_plus.index.reader import Reader
from infllm_plus.index.retriever import Indexed
from infllm_plus.index.words import Words
from infllm_plus.search.heads import add_words, at_sentences, find_question, score_by_heads
from infllm_plus.search.hop import hop
from infllm_plus.search.pack import Segment, best_sentences, pack
from infllm_plus.search.query import Query, make_query
from infllm_plus.search.question import Part, Question, parts_of
from infllm_plus.search.rerank import rerank, rerank_sizes
from infllm_plus.search.scoring import score_blocks
from infllm_plus.search.shortlist import in_stretches, score_words, with_headings

_HEADS_SHARE = 3  # With a text that was read ahead, the heads' index fills one part in this many of the shortlist.
# In a chat, the best sentences for the last message alone get up to this share of the top score.
_WITHOUT_CONTEXT, _TOKENS_WITHOUT_CONTEXT = 0.95, 128
_ANSWERS_SHARE = 4  # A renewal fills one part in this many of the budget.
_GOOD_ENOUGH = 0.5  # A sentence with this share of the best one's score serves as well, so no other is brought in.


class Found(NamedTuple):
    segments: Sequence[Segment] = ()  # Best first, and none if nothing in the text matches the question.
    focus: float | None = None  # See `rerank`.


def search(index: Index, reader: Reader, question: Question, tokens: int) -> Found:
    words, question = index.words(question.within), find_question(index, reader, question)
    parts = parts_of(index, question)
    query = make_query(parts, index.spelling, reader)
    scores = score_by_words(index, words, query)  # Cheap, over the whole text.
    by_heads = score_by_heads(index, reader, words, question)
    candidates = _shortlist(index, words, in_stretches(words, query, scores), by_heads)
    ranked, focus = rerank(index, reader, words, candidates, parts, scores)  # The model reads only the candidates.
    return Found(pack(words, in_stretches(words, query, ranked), tokens), None if query.is_broad else focus)


def search_stored(
    index: Index, queries: Mapping[int, Queries], layers: Mapping[int, Indexed], question: Question, tokens: int
) -> list[Segment]:
    """`search` under `inf-llm-plus`, whose `layers` hold the text's keys and gave the question's `queries`."""
    words, sizes = index.words(question.within), index.retriever.sizes
    if question.within.stop <= sizes.n_init:  # No block has begun, so the heads have nothing to score.
        return pack(words, score_by_words(index, words, make_query(parts_of(index, question), index.spelling)), tokens)
    blocks = with_words(index, question, score_blocks(index.retriever, queries, layers, question.within.stop).blocks)
    return pack(words, at_sentences(words, blocks, sizes), tokens)


def score_by_words(index: Index, words: Words, query: Query) -> np.ndarray:
    scores = hop(index, words, query, with_headings(words, query, score_words(words, query)))
    if query.context:  # The user may have changed the subject, and the earlier turn has more words.
        weights = {term: weight for term, weight in query.weights.items() if term not in query.context}
        alone = score_words(words, query._replace(weights=weights))
        if alone[scores.argmax()] < _GOOD_ENOUGH * alone.max():
            best = best_sentences(words, alone, _TOKENS_WITHOUT_CONTEXT)
            scores[best] = np.maximum(scores[best], _WITHOUT_CONTEXT * scores.max() * alone[best] / alone.max())
    return scores


def with_words(index: Index, question: Question, blocks: Tensor) -> Tensor:
    """`blocks`, the retrieval heads' scores, with those of the words added. Embeddings have no words."""
    if index.first_unknown is not None:
        return blocks
    words, query = index.words(question.within), make_query(parts_of(index, question), index.spelling)
    by_words = in_stretches(words, query, score_by_words(index, words, query))
    return add_words(blocks, words, by_words, index.retriever.sizes)


def search_again(
    index: Index, latest: range, within: range, in_view: Sequence[range], tokens: int
) -> list[Segment] | None:
    """A renewal: passages for the `latest` tokens of an answer, or None if those `in_view` serve them well enough.

    It goes by words alone, since a pass over a new shortlist would take as long as dozens of the answer's tokens.
    """
    words, part = index.words(within), Part(index.ids.read(latest.start, latest.stop).tolist(), 1.0)
    scores = score_words(words, make_query([part], index.spelling))
    seen = [scores[slice(*words.middles.searchsorted([own.start, own.stop]))].max(initial=0) for own in in_view]
    return (
        None if max(seen, default=0) >= _GOOD_ENOUGH * scores.max() else pack(words, scores, tokens // _ANSWERS_SHARE)
    )


def _shortlist(index: Index, words: Words, by_words: np.ndarray, by_heads: np.ndarray | None) -> np.ndarray:
    """The numbers of the sentences to rerank, in the text's order. A short text is reranked whole."""
    room = rerank_sizes(index.retriever.trained_window)[0]
    if words.lengths.sum() <= room:
        return np.flatnonzero(words.lengths)
    if by_heads is not None:
        by_words = by_words.copy()
        by_words[best_sentences(words, by_heads, room // _HEADS_SHARE if by_words.any() else room)] = np.inf
    return np.sort(best_sentences(words, by_words, room))
