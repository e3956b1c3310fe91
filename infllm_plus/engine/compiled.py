"""The stock decoder under `torch.compile`, for passes of decoded tokens.

Attention is one opaque op to the compiler. The graph then knows nothing of a cache, and serves every length.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from infllm_plus.errors import BackendError, first_line
from infllm_plus.models.attention_hook import Attender, decode_with
from infllm_plus.ops.partial import Scoring

_attender: ContextVar[Attender] = ContextVar("attender")  # An op takes only tensors and numbers.


@torch.library.custom_op("infllm_plus::attend", mutates_args=())
def _attend(
    layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    return _attender.get().attend(layer, queries, keys, values, Scoring(scale, softcap, sinks=sinks)).contiguous()


@_attend.register_fake
def _attended(layer: int, queries: Tensor, keys: Tensor, values: Tensor, *scoring: Any) -> Tensor:
    return values.new_empty(queries.shape[1], queries.shape[0], queries.shape[2])


class _Opaque:
    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        return _attend(layer, queries, keys, values, scoring.scale, scoring.softcap, scoring.sinks)


def compile_decoder(stock: Callable[..., Any], decoder: Any) -> Callable[[Tensor, Tensor, Attender], Any]:
    compiled = torch.compile(decode_with, fullgraph=True)

    def run(ids: Tensor, positions: Tensor, attender: Attender) -> Any:
        token = _attender.set(attender)
        try:
            return compiled(stock, decoder, ids, positions, _Opaque())
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            cause = first_line(error)
            raise BackendError(f"torch.compile fails on this model: {cause}. Set compile_decoding to false.") from error
        finally:
            _attender.reset(token)

    return run
