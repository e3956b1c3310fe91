"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from infllm_plus.errors import ConfigError, UnsupportedModelError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(path: str, setting: str) -> str:
    """The folder or Hub id that the user means. What can only be a folder is never looked up on the Hub."""
    path = os.path.expanduser(path)
    if os.path.isfile(path):
        raise ConfigError(f"`{setting}` names the file {path}. Name the folder that holds the checkpoint.")
    if not os.path.isdir(path) and not _HUB_ID.fullmatch(path):
        raise ConfigError(f"There is no folder {path}. Set `{setting}` to a folder or a Hugging Face model id.")
    return path


def find_file(path: str, name: str, revision: str | None) -> Path | None:
    try:
        found = cached_file(
            path,
            name,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{path} is not a folder, and the Hugging Face Hub did not supply it. Check the name"
            f"{f', the revision {revision}' if revision else ''} and the connection; "
            f"a gated model needs `hf auth login`. Cause: {error}"
        ) from error
    return None if found is None else Path(found)


def read_json(path: str, name: str, revision: str | None) -> dict[str, Any]:
    """The file's content, or {} if it is absent. transformers would skip some damaged files without a word."""
    file = find_file(path, name, revision)
    if file is None:
        return {}
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
        if not isinstance(content, dict):
            raise ValueError("it holds no object")
    except (OSError, ValueError) as error:
        raise UnsupportedModelError(
            f"Cannot read {file}: {error}. It must be JSON, saved as UTF-8 with no byte order mark."
        ) from error
    return content


def read_weights(path: str, revision: str | None, lazily: bool = False) -> dict[str, Any]:
    """Every weight, memory-mapped. A .bin file goes through torch's weights-only loader, which runs no code.

    Mapped pages count as the process's memory until the whole file is closed. So `lazily` gives safetensors' slices
    instead, each of which reads its weight when transformers' loader comes to it.
    """
    for name in ("model.safetensors", "pytorch_model.bin"):
        shards = sorted(set(read_json(path, f"{name}.index.json", revision).get("weight_map", {}).values()))
        if not shards and find_file(path, name, revision) is None:
            continue
        weights: dict[str, Any] = {}
        for shard in shards or [name]:
            file = find_file(path, shard, revision)
            if file is None:
                raise FileNotFoundError(f"the shard {shard} is missing")
            if not shard.endswith(".safetensors"):
                weights.update(load_state_dict(str(file), weights_only=True))
            elif lazily:
                opened = safe_open(file, framework="pt", backend="pread")
                weights.update({key: opened.get_slice(key) for key in opened.offset_keys()})
            else:
                weights.update(load_file(file))
        return weights
    raise FileNotFoundError("there is no model.safetensors or pytorch_model.bin, whole or in shards")
