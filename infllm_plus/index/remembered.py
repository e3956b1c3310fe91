"""Calibrated heads on disk. A file that is missing, damaged or cannot be written only costs a calibration."""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import constants

from infllm_plus.index.heads import Head

FORMAT_VERSION = 1  # A change to calibration raises it too.


def recall_heads(key: str) -> tuple[Head, ...] | None:
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        saved = json.loads(_path(key).read_bytes())
        if saved["format_version"] == FORMAT_VERSION and saved["sha256"] == _digest(key, saved["heads"]):
            return tuple(
                Head(layer, number, nulls and torch.tensor(nulls, dtype=torch.float32, device="cpu"))
                for layer, number, nulls in saved["heads"]
            )
    return None


def remember_heads(key: str, heads: Sequence[Head]) -> None:
    listed = [[h.layer, h.number, None if h.null_queries is None else h.null_queries.tolist()] for h in heads]
    content, path = {"format_version": FORMAT_VERSION, "sha256": _digest(key, listed), "heads": listed}, _path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # Another process never sees half a file.
            Path(folder, path.name).write_text(json.dumps(content), encoding="utf-8")
            Path(folder, path.name).replace(path)


def _path(key: str) -> Path:
    """Among the files that Hugging Face's libraries derive from models."""
    return Path(os.environ.get("HF_ASSETS_CACHE") or constants.HF_ASSETS_CACHE, "infllm-plus", f"heads-{key}.json")


def _digest(key: str, heads: object) -> str:
    return hashlib.sha256(json.dumps([key, heads]).encode()).hexdigest()
