"""A question as a search takes it, and the model's queries for it."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from infllm_plus.index.heads import Queries
from infllm_plus.index.index import Index
from infllm_plus.index.pieces import IndexedLayer
from infllm_plus.index.reader import Reader

# Where nothing says where a question starts, it is looked for in this many of the prompt's last tokens.
LONGEST_UNMARKED_QUESTION = 96


class Question(NamedTuple):
    ids: Tensor  # [tokens], on the CPU, with whatever the chat template puts after the question.
    within: range  # The tokens of the index to search.
    is_marked: bool = True  # Otherwise `ids` are just a prompt's end, and may start with some of the text.
    may_come_first: bool = False  # Under `question_first`, the text's initial tokens may hold the question instead.


def read_queries(
    index: Index, reader: Reader, ids: Tensor, count: int, layers: Collection[int], before: int
) -> tuple[dict[int, Queries], dict[int, IndexedLayer]]:
    """For each of `layers`: the queries of the last `count` tokens, and the keys before the token `before`.

    `ids` are read after the text's first few tokens, as the text's own pieces were.
    """
    [states] = reader.read([torch.cat([index.ids.read(0, index.keys.piece.lead), ids])], layers)
    queries = {layer: own.last(count) for layer, own in states.items()}
    return queries, index.keys.searchable(before, {layer: own.queries for layer, own in states.items()})
