"""The search of `reread`: from an index and a question to the best sentences within a budget of tokens.

`inf-llm-plus` shares the scoring and the packing, but takes its queries from a pass over its own stored keys
(methods/selector.py).
"""

from typing import NamedTuple

from infllm_plus.index.boundaries import BoundaryBetween
from infllm_plus.index.index import Index
from infllm_plus.index.reader import Reader
from infllm_plus.search.hop import hop
from infllm_plus.search.pack import Segment, pack
from infllm_plus.search.question import Question, read_queries
from infllm_plus.search.scoring import Centres, Scores, add_answer_scores, score_blocks


class Found(NamedTuple):
    segments: list[Segment]  # Best first.
    scores: Scores  # Of every block, so that a renewal can build on them.


def search(index: Index, reader: Reader, question: Question, tokens: int, boundary: BoundaryBetween | None) -> Found:
    """`index.keys` must reach the end of `question.within`. With no `boundary`, the segments are whole blocks."""
    scores = _score(index, reader, question, len(question.ids))
    if question.may_come_first:
        opening = index.ids.read(index.keys.piece.lead, index.retriever.sizes.n_init)
        first = _score(index, reader, Question(opening, question.within), index.retriever.sizes.n_init)
        scores = scores._replace(blocks=scores.blocks.maximum(first.blocks))
    scores = scores._replace(blocks=hop(index, reader, question, scores.blocks))
    return Found(pack(index, scores.blocks, question.within, tokens, boundary), scores)


def search_again(
    index: Index,
    reader: Reader,
    latest: Question,
    asked: Scores | None,
    answered: int,
    tokens: int,
    boundary: BoundaryBetween | None,
) -> Found:
    """A renewal: search by the last `answered` of the `latest` tokens, on top of the question's scores, `asked`.

    A question that fitted the span was never searched for. Then all of the latest tokens stand in for it.
    """
    if asked is None:
        scores = _score(index, reader, latest._replace(is_marked=False), len(latest.ids))
    else:
        scores = _score(index, reader, latest, answered, asked.centres)
        add_answer_scores(scores.blocks, asked.blocks)
    return Found(pack(index, scores.blocks, latest.within, tokens, boundary), scores)


def _score(index: Index, reader: Reader, question: Question, count: int, centres: Centres | None = None) -> Scores:
    """Score the blocks by the queries of the question's last `count` tokens."""
    before = question.within.stop
    queries, keys = read_queries(index, reader, question.ids, count, index.retriever.layers, before)
    return score_blocks(index.retriever, queries, keys, before, question.is_marked, centres)
