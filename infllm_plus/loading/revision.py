"""Which weights a checkpoint's name stood for, to be stored beside results."""

import hashlib
import re
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

_PIECES, _PIECE_BYTES = 256, 4096
_ATTRIBUTE = "_infllm_plus_revision"


def note_revision(model: Any, revision: str | None) -> None:
    """transformers keeps a model's name, but not the revision that was asked for."""
    setattr(model, _ATTRIBUTE, revision)


def revision_of(model: Any) -> str | None:
    return model_revision(model.name_or_path, getattr(model, _ATTRIBUTE, None))


def model_revision(name: str, revision: str | None = None) -> str | None:
    """The Hub commit that was loaded or, for another folder, a digest of its weights. None if nothing was loaded."""
    folder = Path(name)
    if not name or not folder.is_dir():
        try:
            found = try_to_load_from_cache(name, "config.json", revision=revision)
        except ValueError:  # It is no Hub id.
            return None
        if not isinstance(found, str):
            return None
        folder = Path(found).parent
    if folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name):
        return folder.name
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return f"weights:{_sampled_digest(files)}" if files else None


def _sampled_digest(files: list[Path]) -> str:
    """A MiB from each file, evenly spread: enough to tell a fine-tuned model from its base, in no time."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
                file.seek(start)
                digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()[:32]
