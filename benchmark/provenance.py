"""The versions and hardware that stand beside every stored figure."""

import os
import platform
import warnings
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from infllm_plus.config import Config
from infllm_plus.config.scorers import scorer_file
from infllm_plus.config.versions import PACKAGES, cpu_name, package_versions, source_commit
from infllm_plus.errors import InputError
from infllm_plus.formats.settings import upgrade_settings

_SELECTION_SETTINGS = ("best_last", "renew_early", "retrieval_heads")


def describe_environment(model: Any) -> dict[str, Any]:
    """Plain JSON data, free of host and user names."""
    import torch  # Slow to import, and benchmark.pred checks its input first.

    from infllm_plus.loading.revision import revision_of
    from infllm_plus.plan.machine import host_memory

    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "versions": package_versions(PACKAGES),
        "commit": source_commit(),
        "model_revision": revision_of(model),
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": cpu_name(),
            "cpu_count": os.cpu_count(),
            "threads": torch.get_num_threads(),
            "host_memory_bytes": host_memory().total,
            "gpus": [{"name": gpu.name, "memory_bytes": gpu.total_memory} for gpu in gpus],
        },
    }


def describe_heads(model: Any) -> dict[str, Any]:
    """For each result, since a model's retrieval heads are found only when it first needs them."""
    from infllm_plus.engine.patch import patch_of  # Slow to import.

    heads = (patch := patch_of(model)) and patch.setup.retriever.head_names
    return {"retrieval_heads": list(heads)} if heads else {}


def check_same_revision(path: Path, earlier: list[dict[str, Any]], launch: dict[str, Any]) -> None:
    """A model's name may come to stand for other weights. Launches of a release that stored no revision pass."""
    now = launch.get("model_revision")
    for then in (other.get("model_revision") for other in earlier):
        if then and now and then != now:
            raise InputError(
                f"{path} was started with revision {then} of the model, which is now at {now}. "
                "Restore those weights, or choose another --output_dir_path."
            )


def describe_config(config: Config) -> dict[str, Any]:
    """With a digest of the scorer's file, so that a run cannot resume under edited code."""
    name = config.block_scorer
    return asdict(config) | ({"block_scorer_sha256": scorer_file(name).sha256} if isinstance(name, str) else {})


def resumed_config(path: Path, stored: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """The settings that `config` must equal to resume the results at `path`, which were made under `stored`.

    A setting that is newer than the results had its default. Results that lack a selection setting come from a
    release that selected differently. They resume under today's selection, with a warning.
    """
    stored = upgrade_settings(stored, stored.get("path") or "")
    defaults = {field.name: field.default for field in fields(Config) if field.name in config}
    selection = {key: config[key] for key in _SELECTION_SETTINGS if key in config}
    if not (newer := [key for key in selection if key not in stored]):
        return defaults | stored
    if config["type"] == "inf-llm-plus":  # No other type uses them.
        warnings.warn(
            f"{path} was started by a release without {' and '.join(newer)}, so old and new results will be mixed: "
            "the selection of blocks has changed. For figures to report, choose another --output_dir_path.",
            stacklevel=1,
        )
    return defaults | stored | selection
