"""Finding a model's retrieval heads from random token ids, with no text and no tokenizer.

The model reads a few texts of random ids, cut into blocks. Each block gets a question: some of its ids, shuffled, with
random ones between them, so that a head which only copies what comes next cannot answer it. A head's result is the
mean probability that those tokens give to the right block.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from infllm_plus.index.heads import NULL_QUERIES, Head, HeadGrade, context_queries, word_queries
from infllm_plus.index.keys import as_blocks
from infllm_plus.index.reader import Reader, States
from infllm_plus.index.retriever import Retriever
from infllm_plus.ops import lowbit

_TEXTS = 8
_TEXT_TOKENS = 256
_BLOCKS_IN_A_TEXT = 8  # The first is not asked for, since its keys draw attention whatever they hold.
_QUESTION_TOKENS = 20
_WARM_UP = 4  # A question's first tokens have unusual queries.
ASKING = slice(_WARM_UP, None, 2)  # The tokens of a question that come from its block. The others are random.
_SEED = 0


class Calibration:
    """Go through `run`, and then read `grades`. All that is kept between passes lies on the host."""

    def __init__(self, retriever: Retriever, vocabulary: int) -> None:
        self._retriever = retriever
        self._block = max(1, min(_TEXT_TOKENS, retriever.trained_window) // _BLOCKS_IN_A_TEXT)
        self._texts, self._questions = draw_ids(vocabulary, _TEXTS, _BLOCKS_IN_A_TEXT, self._block)
        self._results: dict[int, list[Tensor]] = {layer: [] for layer in retriever.ropes}
        self._null_queries: dict[int, list[Tensor]] = {layer: [] for layer in retriever.ropes}

    @property
    def tokens(self) -> int:
        return self._texts.numel() + self._questions.numel()

    def run(self, reader: Reader) -> Iterator[int]:
        """Read the texts, and then ask for each of their blocks. Yields the tokens of each pass."""
        layers, blocks = self._retriever.ropes, defaultdict[int, list[Tensor]](list)
        for text in self._texts:
            for layer, keys in reader.read_keys([text], layers).items():
                blocks[layer].append(as_blocks(keys[:, self._block :], self._block).cpu())
            yield len(text)
        indexes = {layer: lowbit.quantize(torch.cat(blocks.pop(layer))) for layer in layers}
        together = max(1, min(_TEXT_TOKENS, reader.most_tokens) // _QUESTION_TOKENS)
        for first in range(0, len(self._questions), together):
            questions = self._questions[first : first + together]
            for block, of_layers in enumerate(reader.read(questions.unbind(), layers), first):
                for layer, states in of_layers.items():
                    self._grade(layer, block, states, *indexes[layer])
            yield questions.numel()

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

    @torch.autocast("cpu", enabled=False)
    def _grade(self, layer: int, block: int, states: States, codes: Tensor, ranges: Tensor) -> None:
        """Note the probability that each head gives to `block`, as a word head and as a context head."""
        retriever, rope, scale = self._retriever, self._retriever.ropes[layer], states.scoring.scale
        question = states.queries.to("cpu", torch.float32)
        words = word_queries(question[:, ASKING], question[:, _WARM_UP:].mean(1, keepdim=True), rope, scale)
        contexts = context_queries(question, rope, scale, retriever.trained_window)
        # Two of the eight random tokens, other ones for each question, serve as queries that ask for nothing.
        self._null_queries[layer].append(contexts[:, [_WARM_UP + 1 + 2 * ((block + n) % 8) for n in (0, 4)]])
        both = torch.cat([words, contexts[:, ASKING]], 1)
        logits = lowbit.scan_heads(lowbit.scan_float32, both.view(codes.shape[1], -1, both.shape[2]), codes, ranges)
        self._results[layer].append(logits.softmax(0)[block].view(len(question), 2, -1).mean(2))


def draw_ids(vocabulary: int, count: int, blocks_in_a_text: int, block_size: int) -> tuple[Tensor, Tensor]:
    """`count` texts, [texts, tokens], and a question for each of their blocks but the first: [questions, tokens]."""
    generator = torch.Generator().manual_seed(_SEED)
    draw = partial(torch.randint, vocabulary, generator=generator, device="cpu")
    texts = draw((count, blocks_in_a_text, block_size))
    blocks = texts[:, 1:].flatten(0, 1)
    questions = draw((len(blocks), _QUESTION_TOKENS))
    for block, question in zip(blocks, questions, strict=True):
        order = torch.randperm(block_size, generator=generator, device="cpu").repeat(len(question))
        question[ASKING] = block[order[: len(question[ASKING])]]
    return texts.flatten(1), questions
