"""The `Index`: all that a sequence knows of its text before a question, and that a search reads."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy

import torch
from torch import Tensor

from infllm_plus.index.pieces import PieceKeys
from infllm_plus.index.retriever import Retriever
from infllm_plus.index.sentences import Spelling
from infllm_plus.index.words import WordIndex, Words
from infllm_plus.memory.allocation import Held
from infllm_plus.memory.allocator import Allocator
from infllm_plus.memory.token_ids import TokenIds
from infllm_plus.ops.backends import Backend


class Index:
    """`ids` has every token of the sequence, questions and answers too.

    The word index is made from those ids alone, by their `spelling` if a tokenizer is known. `keys` has the retrieval
    heads' keys for as many blocks as have been read ahead. Only `reread` fills it, under `read_layers`. The layers of
    `inf-llm-plus` index their own keys as they evict them.
    """

    def __init__(self, retriever: Retriever, allocator: Allocator, backend_for: Callable[[Tensor], Backend]) -> None:
        self.retriever = retriever
        self.ids = TokenIds(allocator)
        self.spelling: Spelling | None = None
        self._words = WordIndex()
        self.keys = PieceKeys(retriever, allocator, backend_for)
        self.first_unknown: int | None = None  # From here on some ids are only zeros, since embeddings were given.

    def extend(self, inputs: Tensor) -> None:
        """Add ids [tokens] or embeddings [tokens, hidden]."""
        if inputs.ndim > 1 and self.first_unknown is None:
            self.first_unknown = len(self.ids)
        self.ids.extend(torch.zeros(len(inputs), device="cpu") if inputs.ndim > 1 else inputs)

    def index_words(self, spelling: Spelling | None) -> None:
        """Bring the word index up to the ids, so that forks share it. None keeps the spelling that is known."""
        self.spelling = spelling or self.spelling
        self._words.catch_up(self.ids, len(self.ids), self.spelling)

    def words(self, within: range) -> Words:
        return self._words.of(self.ids, within, self.spelling)

    def truncate(self, tokens: int) -> None:
        self.ids.truncate(tokens)
        self._words.truncate(tokens)
        self.keys.truncate(self.retriever.sizes.whole_blocks(tokens))
        if self.first_unknown is not None and self.first_unknown >= tokens:
            self.first_unknown = None

    def fork(self) -> "Index":
        """An independent branch, which shares all that is stored so far."""
        twin = copy(self)
        twin.ids, twin._words, twin.keys = self.ids.fork(), self._words.fork(), self.keys.fork()
        return twin

    def export(self) -> dict[str, Tensor]:
        """The ids and their words are left out unless all ids are known."""
        known = {"ids": self.ids.export()} | self._words.export() if self.first_unknown is None else {}
        return known | self.keys.export()

    def load(self, tensors: Mapping[str, Tensor], tokens: int) -> None:
        """Fill an empty index with what `export` gave for that many tokens. `tensors` may hold others too."""
        self.extend(tensors["ids"] if "ids" in tensors else torch.empty(tokens, 0, device="cpu"))
        self._words.load(tensors)
        self.keys.load(tensors)

    def held(self) -> Iterator[Held]:
        yield from self.ids.held()
        yield from self.keys.held()
