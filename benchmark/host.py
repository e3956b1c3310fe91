"""What reading asks of the host, at the sizes of configs/llama3.yaml. It needs no card. See docs/results.md."""

import argparse
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import import_module
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmark.command import run_command
from infllm_plus import MemoryCache, patch_model
from infllm_plus.engine.batch import BatchAttention
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.ops.backends import triton_backend

_CHUNK = 2048
_CHUNKS_TO_FILL_THE_SPAN = 5


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return operator(*args, **kwargs or {})


def added_operations(layers: int = 8, chunks: int = 2) -> float:
    """The tensor operations, views included, that a layer adds to the stock model's for a chunk, under `torch`."""
    model, ids = _narrow_model(layers, torch.bfloat16), torch.ones(1, _CHUNK, dtype=torch.long)
    with torch.no_grad(), _Counter() as stock:
        model(ids, use_cache=False, logits_to_keep=1)
    read = _reader(patch_model(model, "llama3", backend="torch", dtype="bfloat16"))
    with _Counter() as ours, patch("infllm_plus.ops.fused._LONGEST_IN_STRIPS", 0):  # A card never attends in strips.
        read(chunks)
    return (ours.count / chunks - stock.count) / layers


def host_seconds(layers: int = 32, chunks: int = 40) -> float:
    """The median time that a layer's attention takes for a chunk under `triton`, with kernels that do nothing."""
    from infllm_plus.ops.kernels.launch import Card

    spent: list[float] = []
    attend, backend = BatchAttention.attend, triton_backend()

    def timed(*arguments: Any) -> torch.Tensor:
        start = time.perf_counter()
        output = attend(*arguments)
        spent.append(time.perf_counter() - start)
        return output.zero_()

    with ExitStack() as stubs:
        stubs.enter_context(patch.object(BatchAttention, "attend", timed))
        stubs.enter_context(patch("infllm_plus.methods.context.choose_backend", lambda *_: backend))
        for name in ("attention", "lowbit", "span", "splits"):
            module = import_module(f"infllm_plus.ops.kernels.{name}")
            stubs.enter_context(patch.object(module, "launch", lambda *_, **__: None))
        # With one KV head for Llama's eight, an eighth of an H100 splits the work as a whole one would.
        stubs.enter_context(patch("infllm_plus.ops.kernels.attention.card_of", lambda _: Card(16, 227 << 10)))
        read = _reader(patch_model(_narrow_model(layers, torch.float32), "llama3"))
        spent.clear()
        read(chunks)
    return median(sum(spent[first : first + layers]) for first in range(0, len(spent), layers)) / layers


def _narrow_model(layers: int, dtype: torch.dtype) -> Any:
    """So narrow that the arithmetic, which a card would do, takes next to no time."""
    shape = {"vocab_size": 8, "hidden_size": 2, "intermediate_size": 2, "head_dim": 2, "num_attention_heads": 2}
    config = LlamaConfig(**shape, num_key_value_heads=1, num_hidden_layers=layers, max_position_embeddings=8192)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _reader(model: Any) -> Callable[[int], None]:
    cache = MemoryCache(model)

    @torch.no_grad()
    def read(chunks: int) -> None:
        ids = torch.ones(1, chunks * _CHUNK, dtype=torch.long)
        model(ids, read_only=True, logits_to_keep=1, **{CACHE_ARGUMENT: cache})

    read(_CHUNKS_TO_FILL_THE_SPAN)
    return read


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python -m benchmark.host", description=__doc__).parse_args(argv)
    torch.set_num_threads(1)
    print(f"For each layer and {_CHUNK:,} tokens:")
    print(f"  {added_operations():.0f} tensor operations beyond the stock model's, under torch", flush=True)
    print(f"  {1e6 * host_seconds():.0f} microseconds on the host, under triton with its kernels stubbed")
    return 0


if __name__ == "__main__":
    run_command(main)
