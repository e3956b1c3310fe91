"""The versions and hardware that stand beside every stored figure."""

import os
import platform
from collections.abc import Iterable
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

import infllm_plus
from infllm_plus.config import Config
from infllm_plus.config.scorers import scorer_file

PACKAGES = ("torch", "transformers", "accelerate", "tokenizers", "triton", "flash-attn")


def describe_environment() -> dict[str, Any]:
    """Plain JSON data, free of host and user names."""
    import torch  # Scoring needs only the versions, and is spared this slow import.

    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "versions": package_versions(PACKAGES),
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": _cpu_name(),
            "cpu_count": os.cpu_count(),
            "threads": torch.get_num_threads(),
            "host_memory_bytes": psutil.virtual_memory().total,
            "gpus": [{"name": gpu.name, "memory_bytes": gpu.total_memory} for gpu in gpus],
        },
    }


def describe_config(config: Config) -> dict[str, Any]:
    """With a digest of the scorer's file, so that a run cannot resume under edited code."""
    name = config.block_scorer
    return asdict(config) | ({"block_scorer_sha256": scorer_file(name).sha256} if isinstance(name, str) else {})


def package_versions(names: Iterable[str]) -> dict[str, str]:
    """The versions of Python, of this package and of those `names` that are installed."""
    versions = {"python": platform.python_version(), "infllm-plus": infllm_plus.__version__}
    for name in names:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
