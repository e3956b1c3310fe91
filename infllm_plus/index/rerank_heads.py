"""The heads whose real attention ranks a shortlist, and finding them with no labels, no text and no tokenizer.

The model reads random token ids, cut into blocks. Each block gets a question of its own ids, as in calibration.py, and
the heads whose attention goes to the right block win. Only the middle layers compete: earlier heads match a word's
spelling, and later ones copy the answer that the middle ones have found.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from infllm_plus.index.calibration import ASKING, draw_ids
from infllm_plus.index.reader import Reader
from infllm_plus.index.retriever import Retriever

RERANK_HEADS = 8
SINK_TOKENS = 4  # Attention likes to rest on a text's first tokens, so they go before a shortlist too.
_TEXTS, _BLOCKS, _BLOCK_SIZE = 2, 9, 32


class RerankCalibration:
    """Go through `run`, and then read `shares`."""

    def __init__(self, retriever: Retriever, vocabulary: int) -> None:
        self._retriever, self._block = retriever, max(1, min(_BLOCK_SIZE, retriever.trained_window // (2 * _BLOCKS)))
        self._texts, questions = draw_ids(vocabulary, _TEXTS, _BLOCKS, self._block)
        self._questions = questions.unflatten(0, (_TEXTS, -1))
        self._shares: list[Tensor] = []

    @property
    def tokens(self) -> int:
        return self._texts.numel() + self._questions.numel()

    def run(self, reader: Reader) -> Iterator[int]:
        """Yields the tokens of each pass."""
        for text, questions in zip(self._texts, self._questions, strict=True):
            for block, of_layers in enumerate(reader.read(questions.unbind(), self._retriever.rerank_ropes, text), 1):
                own = slice(block * self._block, (block + 1) * self._block)
                shares = [of_layers[layer].attention()[:, ASKING, own].sum(2).mean(1) for layer in sorted(of_layers)]
                self._shares.append(torch.stack([share.cpu() for share in shares]))
            yield len(text) + questions.numel()

    def shares(self, heads_in_a_layer: int, device: torch.device) -> dict[tuple[int, int], float]:
        """By layer and number, for the heads of all ranks: the share of its attention that went to the right block."""
        layers, own = sorted(self._retriever.rerank_ropes), self._retriever.own_heads
        shares = torch.zeros(len(layers), heads_in_a_layer, device="cpu")
        shares[:, own.start : own.stop] = torch.stack(self._shares).mean(0)
        table = self._retriever.sum_over_ranks(shares.to(device)).tolist()
        return {
            (layer, head): share for layer, row in zip(layers, table, strict=True) for head, share in enumerate(row)
        }


def attention_of(retriever: Retriever, reader: Reader, text: Tensor, question: Tensor, weights: Tensor) -> Tensor:
    """What each token of `text` gets from the reranking heads, summed over `question`'s tokens with their `weights`."""
    heads, own = retriever.rerank_heads or (), retriever.own_heads
    [of_layers] = reader.read([question], {head.layer for head in heads}, text)
    received = []
    for layer, states in of_layers.items():
        attention = states.attention()[:, :, : len(text)]
        chosen = [attention[head.number - own.start] for head in heads if head.layer == layer and head.number in own]
        received.append(sum(chosen, torch.zeros_like(attention[0])))
    total = retriever.sum_over_ranks(torch.stack([each.to(received[0].device) for each in received]).sum(0))
    return (weights[:, None] * total.cpu()).sum(0)
