"""Finding a model's retrieval heads from random token ids, with no text and no tokenizer.

The model reads a few texts of random ids, cut into blocks. Each block gets a question: some of its ids, shuffled, with
random ones between them, so that a head which only copies what comes next cannot answer it. A head's result is the
mean probability that those tokens give to the right block.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infllm_plus.index.heads import NULL_QUERIES, Head, HeadGrade, context_queries, word_queries
from infllm_plus.index.retriever import Retriever
from infllm_plus.ops import lowbit, reference
from infllm_plus.ops.partial import Band, Scoring, with_sinks
from infllm_plus.ops.rope import Rope

_TEXTS = 8
TEXT_TOKENS = 256
_BLOCKS_IN_A_TEXT = 8  # The first is not asked for, since its keys draw attention whatever they hold.
_QUESTION_TOKENS = 20
_WARM_UP = 4  # A question's first tokens have unusual queries.
_ASKING = slice(_WARM_UP, None, 2)  # The tokens of a question that come from its block. The others are random.
_SEED = 0


class Piece(NamedTuple):
    """The tokens from `start` to `stop` of one of the sequences."""

    sequence: int
    start: int
    stop: int


class Calibration:
    """Run `passes` through the model with this object as the attender, and then read `grades`.

    `layers` has each layer's rotation and its own sliding window. What is kept between passes lies on the host, but for
    the keys and values of one unfinished sequence.
    """

    def __init__(self, retriever: Retriever, layers: Sequence[tuple[Rope, int | None]], vocabulary: int) -> None:
        self._retriever, self._layers = retriever, layers
        self._block = max(1, min(TEXT_TOKENS, retriever.trained_window) // _BLOCKS_IN_A_TEXT)
        self._sequences = _draw_ids(vocabulary, self._block)
        self._pieces: list[Piece] = []
        self._unfinished: dict[int, tuple[Tensor, Tensor]] = {}
        self._states: dict[int, Any] = {}  # Of recurrent layers, after the latest piece.
        self._keys: dict[int, list[tuple[Tensor, ...]]] = {layer: [] for layer in retriever.ropes}
        self._asked: dict[int, list[Tensor]] = {layer: [] for layer in retriever.ropes}
        self._results: dict[int, list[Tensor]] = {layer: [] for layer in retriever.ropes}
        self._null_queries: dict[int, list[Tensor]] = {layer: [] for layer in retriever.ropes}

    @property
    def tokens(self) -> int:
        return sum(map(len, self._sequences))

    def passes(self, most_tokens: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The ids and positions of each pass."""
        passes: list[list[Piece]] = [[]]
        for number, ids in enumerate(self._sequences):
            for start in range(0, len(ids), most_tokens):
                piece = Piece(number, start, min(len(ids), start + most_tokens))
                if sum(stop - start for _, start, stop in (*passes[-1], piece)) > most_tokens:
                    passes.append([])
                passes[-1].append(piece)
        for self._pieces in passes:
            ids = torch.cat([self._sequences[number][start:stop] for number, start, stop in self._pieces])
            yield ids, torch.cat([torch.arange(start, stop, device="cpu") for _, start, stop in self._pieces])

    def batches(self) -> Iterator[Tensor]:
        """In place of `passes`, for a model that attends by itself and calls `observe`: ids [sequences, tokens]."""
        together = max(1, TEXT_TOKENS // _QUESTION_TOKENS)
        for first in (*range(_TEXTS), *range(_TEXTS, len(self._sequences), together)):
            rows = self._sequences[first : first + (1 if first < _TEXTS else together)]
            self._pieces = [Piece(first + number, 0, len(ids)) for number, ids in enumerate(rows)]
            yield torch.stack(rows)

    def observe(self, layer: int, queries: Tensor, keys: Tensor, scale: float) -> None:
        """Both are unrotated, and [sequences, heads, tokens, head_dim]."""
        for piece, own_queries, own_keys in zip(self._pieces, queries, keys, strict=True):
            self._observe(layer, piece, own_queries, own_keys, scale)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        lengths = [stop - start for _, start, stop in self._pieces]
        parts = zip(
            self._pieces, queries.split(lengths, 1), keys.split(lengths, 1), values.split(lengths, 1), strict=True
        )
        outputs = [self._attend_piece(layer, *part, scoring) for part in parts]
        return torch.cat(outputs, 1).transpose(0, 1).to(queries.dtype).contiguous()

    def mix(self, layer: int, inputs: Tensor, mixer: Callable[[Tensor, Any], tuple[Tensor, Any]]) -> Tensor:
        outputs, lengths = [], [stop - start for _, start, stop in self._pieces]
        for piece, own in zip(self._pieces, inputs.split(lengths), strict=True):
            output, self._states[layer] = mixer(own, self._states[layer] if piece.start else {})
            outputs.append(output)
        return torch.cat(outputs)

    def grades(self, heads_in_a_layer: int, device: torch.device) -> list[HeadGrade]:
        """A grade for each head of all ranks. A head whose states were not finite has NaN."""
        layers, own = sorted(self._results), self._retriever.own_heads
        results = torch.zeros(len(layers), heads_in_a_layer, 2, device="cpu")
        results[:, own.start : own.stop] = torch.stack([torch.stack(self._results[n]).mean(0) for n in layers])
        table = self._retriever.sum_over_ranks(results.to(device)).tolist()
        return [
            HeadGrade(n, head, *pair) for n, row in zip(layers, table, strict=True) for head, pair in enumerate(row)
        ]

    def head(self, grade: HeadGrade, device: torch.device) -> Head:
        if grade.is_word_head:
            return Head(grade.layer, grade.number)
        own, nulls = self._retriever.own_heads, torch.cat(self._null_queries[grade.layer], 1)[:, :NULL_QUERIES]
        mine = nulls[grade.number - own.start] if grade.number in own else torch.zeros_like(nulls[0])
        return Head(grade.layer, grade.number, self._retriever.sum_over_ranks(mine.nan_to_num().to(device)).cpu())

    def _attend_piece(
        self, layer: int, piece: Piece, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        if layer in self._keys:
            self._observe(layer, piece, queries, keys, scoring.scale)
        rope, window = self._layers[layer]
        table = rope.table(piece.start, piece.stop - piece.start, queries.device)
        queries, keys = rope.rotate(queries, table), rope.rotate(keys, table)
        if piece.start:
            earlier = self._unfinished.pop(layer)
            keys, values = torch.cat([earlier[0], keys], 1), torch.cat([earlier[1], values], 1)
        if piece.stop < len(self._sequences[piece.sequence]):
            self._unfinished[layer] = keys, values.clone()
        return with_sinks(reference.attend(queries, keys, values, Band(piece.start, window), scoring), scoring).output

    def _observe(self, layer: int, piece: Piece, queries: Tensor, keys: Tensor, scale: float) -> None:
        if piece.sequence < _TEXTS:
            codes, ranges = lowbit.quantize(keys[:, max(0, self._block - piece.start) :])
            self._keys[layer].append((codes.cpu(), ranges.cpu()))
            return
        self._asked[layer].append(queries.to("cpu", torch.float32, copy=True))
        if piece.stop == _QUESTION_TOKENS:
            question, self._asked[layer] = torch.cat(self._asked[layer], 1), []
            self._grade(layer, piece.sequence - _TEXTS, question, scale)

    def _grade(self, layer: int, block: int, question: Tensor, scale: float) -> None:
        """`question` is [heads, tokens, head_dim], and asks for `block`."""
        retriever, rope = self._retriever, self._retriever.ropes[layer]
        words = word_queries(question[:, _ASKING], question[:, _WARM_UP:].mean(1, keepdim=True), rope, scale)
        contexts = context_queries(question, rope, scale, retriever.trained_window)
        # Two of the eight random tokens, other ones for each question, serve as queries that ask for nothing.
        self._null_queries[layer].append(contexts[:, [_WARM_UP + 1 + 2 * ((block + n) % 8) for n in (0, 4)]])
        if len(self._keys[layer]) > 1:
            self._keys[layer] = [tuple(torch.cat(parts, 1) for parts in zip(*self._keys[layer], strict=True))]
        codes, ranges = (part.unflatten(1, (-1, self._block)).transpose(0, 1) for part in self._keys[layer][0])
        both = torch.cat([words, contexts[:, _ASKING]], 1)
        logits = lowbit.scan_heads(lowbit.scan_float32, both.view(codes.shape[1], -1, both.shape[2]), codes, ranges)
        self._results[layer].append(logits.softmax(0)[block].view(len(question), 2, -1).mean(2))


def _draw_ids(vocabulary: int, block_size: int) -> list[Tensor]:
    """The texts, and then a question for each of their blocks."""
    generator = torch.Generator().manual_seed(_SEED)
    draw = partial(torch.randint, vocabulary, generator=generator, device="cpu")
    texts = draw((_TEXTS, _BLOCKS_IN_A_TEXT, block_size))
    blocks = texts[:, 1:].flatten(0, 1)
    questions = draw((len(blocks), _QUESTION_TOKENS))
    for block, question in zip(blocks, questions, strict=True):
        order = torch.randperm(block_size, generator=generator, device="cpu").repeat(len(question))
        question[_ASKING] = block[order[: len(question[_ASKING])]]
    return [*texts.flatten(1), *questions]
