"""`infllm-plus doctor`: the versions, the devices, and what each backend does on them."""

import argparse
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

from infllm_plus.config.counts import at_least
from infllm_plus.config.versions import PACKAGES, cpu_name, package_versions
from infllm_plus.errors import BackendError

if TYPE_CHECKING:
    import torch

SUMMARY = "Print the versions and devices, and try each backend against the reference."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), help="(default: what suits each device)")
    parser.add_argument("--head-size", type=at_least(2), default=128, metavar="N", help="head_dim (default: 128)")


def run(arguments: argparse.Namespace) -> None:
    versions = package_versions(PACKAGES)
    for name in dict.fromkeys((*versions, *PACKAGES)):
        print(f"{name:<14}{versions.get(name, 'not installed')}", flush=True)
    import torch

    from infllm_plus.loading.placement import native_dtype

    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    if torch.backends.mps.is_available():
        devices.append(torch.device("mps"))
    if not devices:
        cause = "this torch is a build without it" if torch.version.cuda is None else "torch finds no usable card"
        print(f"\nNo CUDA: {cause}. docs/install.md says how to get a build for your card.")
    failed = []
    for device in (torch.device("cpu"), *devices):
        dtype = getattr(torch, arguments.dtype) if arguments.dtype else native_dtype([device])
        print(f"\n{_describe(device)}\nBackends for {dtype} and heads of {arguments.head_size}:", flush=True)
        failed += [f"{name} on {device}" for name in _try_backends(device, dtype, arguments.head_size)]
        for line in _other_kernels(device):
            print(line, flush=True)
    if failed:
        raise BackendError(
            f"These backends fail: {', '.join(failed)}. `backend: auto` passes over them, and is slower."
        )


def _describe(device: "torch.device") -> str:
    import torch

    from infllm_plus.config.amounts import show_bytes
    from infllm_plus.plan.machine import device_memory

    name = f"{cpu_name()}, {torch.get_num_threads()} threads" if device.type == "cpu" else "Apple's GPU"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        kind = f"ROCm {torch.version.hip}" if torch.version.hip else f"compute capability {card.major}.{card.minor}"
        name = f"{card.name}, {kind}"
    free, total = map(show_bytes, device_memory(device))
    return f"{device}: {name}, {free} free of {total}"


def _other_kernels(device: "torch.device") -> Iterator[str]:
    from infllm_plus.int8.choice import choose_kernel

    if device.type == "cpu":
        choice = choose_kernel()
        outcome = "which agrees with float32" if choice.kernel else "so the weights stay in floating point"
        yield f"8-bit products: {choice}, {outcome}"
    elif device.type == "cuda" and find_spec("fla") is None:
        yield (
            "flash-linear-attention is not installed, so hybrids with a gated delta rule (Qwen3-Next, Qwen3.5) read "
            "slowly. Install the extra `linear-attention`."
        )


def _try_backends(device: "torch.device", dtype: "torch.dtype", head_dim: int) -> list[str]:
    """Print each one's result, and return those that fail."""
    from infllm_plus.ops.choosing import order, try_backend, unsuited

    failed, is_chosen = [], False
    for name in order(dtype):
        if reason := unsuited(name, device, dtype):
            result = f"not tried: {reason}"
        elif isinstance(found := try_backend(name, device, dtype, head_dim), str):
            result = f"FAILS: {found}"
            failed.append(name)
        elif name == "flash-attn":
            result = "passes, and `auto` takes it under `fattn: true`"
        else:
            result = ("always there" if name == "reference" else "passes") + (
                "" if is_chosen else ", and `auto` takes it"
            )
            is_chosen = True
        print(f"  {name:<12}{result}", flush=True)
    return failed
