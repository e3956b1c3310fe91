"""Finding where a question starts, in a prompt that does not say.

The prompt's last tokens attend to the question some twenty times as much as to the text just before it. So the start is
the point before which that attention is low, and after which it is high.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from infllm_plus.index.heads import Queries
from infllm_plus.index.retriever import Retriever
from infllm_plus.ops.rope import Rope

_ATTENDING_TOKENS = 8
_SURELY_QUESTION = 16  # The last tokens, whose median attention is taken as the question's.
_LOG_GAP = 2.0  # A token with this much less log attention than that counts as text.
# Whatever the attention says, a token `age` before the end weighs at most 1 / (1 + (age / length)^sharpness).
_LONG_QUESTION, _SHARPNESS = 64, 8


def question_weights(retriever: Retriever, queries: Mapping[int, Queries], ropes: Mapping[int, Rope]) -> Tensor:
    """For each of the prompt's last tokens, the probability that it belongs to the question: [tokens]."""
    device = next(iter(queries.values())).states.device
    received = torch.stack([_received(ropes[layer], own).to(device) for layer, own in queries.items()])
    levels = retriever.sum_over_ranks(received).clamp_min(1e-30).log().mean(0)
    is_text = (levels[-_SURELY_QUESTION:].median() - _LOG_GAP - levels).clamp(-1, 1)
    starts = pad(is_text[:-1].cumsum(0), (1, 0)).softmax(0)
    ages = torch.arange(len(levels) - 1, -1, -1, dtype=torch.float32, device=device)
    return starts.cumsum(0) / (1 + (ages / _LONG_QUESTION) ** _SHARPNESS)


def _received(rope: Rope, queries: Queries) -> Tensor:
    """The attention that each token gets from the last ones, summed over those and over all heads of a layer."""
    assert queries.keys is not None
    count, device = queries.states.shape[1], queries.states.device
    first = max(0, count - _ATTENDING_TOKENS)
    keys = rope.rotate(queries.keys.float(), rope.table(0, count, device))
    last = rope.rotate(queries.states[:, first:].float(), rope.table(first, count - first, device))
    logits = last.unflatten(0, (len(keys), -1)) @ keys[:, None].mT * queries.scale  # [KV heads, group, last, tokens]
    is_later = torch.ones(count - first, count, dtype=torch.bool, device=device).triu(first + 1)
    return logits.masked_fill(is_later, -torch.inf).softmax(-1).sum((0, 1, 2))
