"""What is installed, and on which processor. Nothing here imports torch."""

import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import infllm_plus

PACKAGES = ("torch", "transformers", "accelerate", "tokenizers", "triton", "flash-attn")


def package_versions(names: Iterable[str]) -> dict[str, str]:
    """The versions of Python, of this package and of those `names` that are installed."""
    versions = {"python": platform.python_version(), "infllm-plus": infllm_plus.__version__}
    for name in names:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
