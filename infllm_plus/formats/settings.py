"""Settings as earlier releases stored them, in saved documents and in benchmark results. This imports no torch."""

import os
from collections.abc import Mapping
from typing import Any


def upgrade_settings(stored: Mapping[str, Any], model: str) -> dict[str, Any]:
    """Today's settings for `stored`, which were in force for the Hub id or folder `model`.

    `calibrated_layers` held `retrieval_layers` by model name, as in `[["SmolLM2-135M-Instruct", [2, 7]]]`. An entry
    counted if the last part of its name was the model's, and no other setting said where the heads lie.
    """
    settings = dict(stored)
    calibrated = {_last_part(name): layers for name, layers in settings.pop("calibrated_layers", None) or ()}
    is_overruled = any(settings.get(key) for key in ("retrieval_heads", "retrieval_layers", "read_layers"))
    if _last_part(model) in calibrated and not is_overruled:
        settings["retrieval_layers"] = calibrated[_last_part(model)]
    return settings


def _last_part(name: str) -> str:
    return os.path.basename(os.path.normpath(name)).casefold()
