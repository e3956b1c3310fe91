"""The settings that bound one another."""

from collections.abc import Mapping
from typing import Any

from infllm_plus.errors import ConfigError

# The first may not exceed the second; then their unit, and the reason.
_BOUNDS = (
    ("topk", "max_cached_block", "blocks", "the selected blocks must fit the device block cache"),
    ("exc_block_size", "n_local", "tokens", "a step must fit the local window"),
    ("repr_topk", "block_size", "tokens", "a block is represented by some of its own tokens"),
    ("renew_queries", "renew_every", "tokens", "a renewal uses queries decoded since the last one"),
)


def check_limits(settings: Mapping[str, Any]) -> None:
    """`settings` holds every key, each already of its proper type."""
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
