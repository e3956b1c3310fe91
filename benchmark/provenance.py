"""The versions and hardware that stand beside every stored figure."""

import os
import platform
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from infllm_plus.config import Config
from infllm_plus.config.scorers import scorer_file
from infllm_plus.versions import PACKAGES, cpu_name, package_versions


def describe_environment() -> dict[str, Any]:
    """Plain JSON data, free of host and user names."""
    import torch  # Slow to import, and benchmark.pred checks its input first.

    from infllm_plus.plan.machine import host_memory

    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "versions": package_versions(PACKAGES),
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": cpu_name(),
            "cpu_count": os.cpu_count(),
            "threads": torch.get_num_threads(),
            "host_memory_bytes": host_memory().total,
            "gpus": [{"name": gpu.name, "memory_bytes": gpu.total_memory} for gpu in gpus],
        },
    }


def describe_config(config: Config) -> dict[str, Any]:
    """With a digest of the scorer's file, so that a run cannot resume under edited code."""
    name = config.block_scorer
    return asdict(config) | ({"block_scorer_sha256": scorer_file(name).sha256} if isinstance(name, str) else {})


def warn_of_newer_settings(path: Path, stored: dict[str, Any], config: dict[str, Any]) -> None:
    """An earlier release's results still resume, but were made without the settings that it did not know."""
    newer = [key for key in config if key not in stored and config[key] != getattr(Config, key, None)]
    if newer and config["type"] == "inf-llm-plus":  # No newer setting changes another type's results.
        warnings.warn(
            f"{path} was started by a release without {' and '.join(newer)}, so old and new results will be mixed. "
            "For figures to report, choose another --output_dir_path.",
            stacklevel=1,
        )
