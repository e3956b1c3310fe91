"""Voting layers that hold for one model only, kept by its name."""

import os

# Pairs rather than a dict, so that a `Config` stays hashable.
LayersByModel = tuple[tuple[str, tuple[int, ...]], ...]


def short_name(path: str) -> str:
    """The last part of a Hub id or of a folder's path."""
    return os.path.basename(os.path.abspath(path)) if path else ""


def layers_for(calibrated: LayersByModel | None, path: str) -> tuple[int, ...] | None:
    wanted = short_name(path).casefold()
    return next((layers for name, layers in calibrated or () if short_name(name).casefold() == wanted), None)
