"""The loss of each token, in the causal mode: no token helps to choose what an earlier one sees."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from benchmark.recall.answering import GREEDY
from benchmark.recall.reading import fork_point, read
from infllm_plus.engine.patch import patch_of
from infllm_plus.models.attention_hook import CACHE_ARGUMENT

LOGITS_AT_ONCE = 256
SHORTEST_PROMPT = 2  # A lone token would count as decoding, and the selection would never be renewed.


@torch.no_grad()
def score_text(model: Any, ids: list[int], first_scored: int, continuation: int) -> tuple[list[float], list[int]]:
    """The losses of `ids[first_scored:]`, in nats, and then `continuation` greedy tokens."""
    point = min(fork_point(model, first_scored, steps_before_end=2), first_scored - SHORTEST_PROMPT)
    cached = {CACHE_ARGUMENT: read(model, ids[:point])}
    causal = {"score_from": 0} if patch_of(model) else {}
    row = torch.tensor([ids], device=model.device)

    def losses_of(logits: torch.Tensor, start: int) -> list[float]:
        targets = row[0, start : start + logits.shape[1]].to(logits.device)
        return cross_entropy(logits[0].float(), targets, reduction="none").tolist()

    losses = losses_of(model(row[:, point:first_scored], logits_to_keep=1, **cached).logits, first_scored)
    # The last token is only a target, which leaves generate() one token to start from.
    for start in tqdm(range(first_scored, len(ids) - 1, LOGITS_AT_ONCE), desc="scoring", leave=False, disable=None):
        piece = row[:, start : min(start + LOGITS_AT_ONCE, len(ids) - 1)]
        losses += losses_of(model(piece, **causal, **cached).logits, start + 1)
    if not continuation:
        return losses, []
    output = model.generate(
        row, attention_mask=torch.ones_like(row), max_new_tokens=continuation, pad_token_id=0, **GREEDY, **cached
    )
    return losses, output[0, len(ids) :].tolist()
