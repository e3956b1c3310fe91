"""Compiles the kernels for cards that need not be here, with the arguments that the backend really passes."""

import pkgutil
from importlib import import_module

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from infllm_plus.ops import backends, kernels
from infllm_plus.ops.kernels.launch import Card
from infllm_plus.ops.partial import Band, Scoring
from infllm_plus.ops.rope import Rope
from infllm_plus.ops.span import Span

# The shared memory that one block may use, from the table of compute capabilities in NVIDIA's CUDA programming guide.
CARDS = {80: Card(108, 163 << 10), 86: Card(82, 99 << 10), 90: Card(132, 227 << 10)}
# The largest tiles of each tiling, between them with every option.
BUILDS = [
    (80, torch.float16, 256, True),
    (80, torch.bfloat16, 64, False),
    (86, torch.bfloat16, 128, False),
    (90, torch.bfloat16, 128, False),
    (90, torch.float16, 256, True),
]
MODULES = [import_module(f"{kernels.__name__}.{found.name}") for found in pkgutil.iter_modules(kernels.__path__)]


def build(capability, kernel, *arguments, num_warps=4, num_stages=3):
    types, constants, hints = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            types[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        types[parameter.name] = mangle_type(value)
        if torch.is_tensor(value) or (isinstance(value, int) and not value % 16 and not parameter.do_not_specialize):
            hints[(index,)] = [["tt.divisibility", 16]]
    options = {"num_warps": num_warps, "num_stages": num_stages}
    return triton.compile(ASTSource(kernel, types, constants, hints), GPUTarget("cuda", capability, 32), options)


def call_every_op(dtype, head_dim, with_options):
    ops, cpu = backends.triton_backend(), torch.device("cpu")
    queries, (keys, values) = torch.empty(32, 512, head_dim, dtype=dtype), torch.empty(2, 8, 512, head_dim, dtype=dtype)
    scoring = Scoring(0.1, 30.0, torch.ones(32), torch.ones(32)) if with_options else Scoring(0.1)
    rope = Rope(torch.ones(head_dim // (4 if with_options else 2)), interleaved=with_options)
    span, blocks = (
        Span(keys, values, rope, rope.table(0, 512, cpu), keys),
        keys.expand(2, -1, -1, -1).unflatten(2, (8, -1)),
    )
    ops.received_mass(queries, keys, Band(0), scoring, ops.attend_span(span, queries, keys, values, scoring).lse)
    ops.attend(queries[:, :1], keys, values, Band(511), scoring)
    ops.attend_tokens(queries[:, :1], keys[:, :1], values[:, :1], torch.zeros(1, 9, dtype=torch.long), rope, scoring)
    encoded = ops.encode(blocks, torch.int8)
    ops.place(span, encoded if with_options else blocks, torch.arange(8))
    ops.scan(queries[:8], *ops.quantize(blocks[0].transpose(0, 1)))


def main():
    built = set()
    for capability, *shape in BUILDS:

        def launch(kernel, grid, *arguments, capability=capability, shape=shape, **options):
            compiled = build(capability, kernel, *arguments, **options)
            shared = compiled.metadata.shared
            print(f"sm_{capability} {shape} {kernel.__name__}: {shared} bytes")
            if kernel.__name__ in ("_attend", "_decode"):  # Otherwise a lost hint has made its loads narrow.
                assert "cp.async.cg" in compiled.asm["ptx"]
            assert compiled.asm["cubin"] and shared <= CARDS[capability].shared_bytes
            built.add((capability, kernel))

        for module in MODULES:
            module.launch, module.card_of = launch, lambda device, capability=capability: CARDS[capability]
        call_every_op(*shape)
    assert len(built) == 9 * len(CARDS), built


if __name__ == "__main__":
    main()
