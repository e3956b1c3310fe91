"""The range of each setting, and the settings that bound one another."""

from collections.abc import Mapping
from typing import Any

from infllm_plus.errors import ConfigError

_MAY_BE_ZERO = {"n_init", "topk", "max_cached_block", "renew_every", "score_decay"}
_LARGEST = 2**63 - 1

# The first may not exceed the second; then their unit, and the reason.
_BOUNDS = (
    ("topk", "max_cached_block", "blocks", "the selected blocks must fit the device block cache"),
    ("exc_block_size", "n_local", "tokens", "a step must fit the local window"),
    ("repr_topk", "block_size", "tokens", "a block is represented by some of its own tokens"),
    ("renew_queries", "renew_every", "tokens", "a renewal uses queries decoded since the last one"),
)


def check_limits(settings: Mapping[str, Any]) -> None:
    """`settings` holds every key, each already of its proper type."""
    for key, value in settings.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            _check_range(key, value)

    if settings["retrieval_layers"] == ():
        raise ConfigError("retrieval_layers is empty. Name at least one layer, or leave it out for the default.")

    if settings["question_first"] and settings["n_init"] == 0:
        raise ConfigError("question_first looks for the question in the initial tokens, and n_init is 0. Raise n_init.")

    for smaller, larger, unit, reason in _BOUNDS:
        never_renews = larger == "renew_every" and settings[larger] == 0
        if settings[smaller] is None or settings[larger] is None or never_renews:
            continue
        if settings[smaller] > settings[larger]:
            raise ConfigError(
                f"{smaller} ({settings[smaller]} {unit}) exceeds {larger} ({settings[larger]} {unit}), "
                f"but {reason}. Lower {smaller} or raise {larger}."
            )


def _check_range(key: str, value: float) -> None:
    if value < 0 or (value == 0 and key not in _MAY_BE_ZERO):
        least = "0 or more" if key in _MAY_BE_ZERO else "above 0"
        raise ConfigError(f"{key} must be {least}; got {value}. Raise it, or leave it out for the default.")
    largest = 1 if key == "score_decay" else _LARGEST
    if value > largest:
        raise ConfigError(f"{key} must be at most {largest}; got {value}. Lower it, or leave it out for the default.")
