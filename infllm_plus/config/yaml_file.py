"""YAML files, which OmegaConf reads, merges and resolves. A file may come from anyone, so it is screened first."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from infllm_plus.errors import ConfigError

LARGEST_FILE_BYTES = 64 * 1024
_MOST_COPIES = 12  # Copies of copies multiply: 12 can repeat a value 256 times, and 60 a trillion times.
_DEEPEST = 8
_SECTION = re.compile(r"\$\{\.*(?:model\.)?")  # Once `model` is flattened, ${model.topk} and ${.topk} mean ${topk}.
_OPENING = ("<block mapping start>", "<block sequence start>", "{", "[")  # PyYAML's ids of tokens.
_CLOSING = ("<block end>", "}", "]")


def read_yaml(path: Path) -> dict[Any, Any]:
    """The file's keys and values, with references such as `${model.topk}` still in them."""
    text = _read_text(path)
    try:
        settings = OmegaConf.to_container(OmegaConf.create(_screened(text), max_yaml_expanded_nodes=2000))
    except ConfigError:
        raise
    except Exception as error:  # A tag, as in `!!int many`, fails with any error that Python's conversion has.
        cause = str(error).replace('"<unicode string>", ', "")
        raise ConfigError(f"not valid YAML. Check its indentation, tabs, colons and quotes:\n{cause}") from None
    if not (settings and isinstance(settings, dict)) or any(":" in str(key) for key in settings):
        raise ConfigError("the file holds no settings. Write lines of `key: value`, with a space after each colon.")
    return settings


def resolve(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A file's flattened settings with `overrides` merged in, so that `${model.topk}` follows an overridden `topk`."""
    if found := re.search(r"\$\{(?![\w.]+\})[^'\"]{0,80}", repr(settings)):  # Such as the resolver ${oc.env:HOME}.
        raise ConfigError(f"{found[0]} names no setting, and a config never reads the environment. Write it out.")
    flat = {key: _SECTION.sub("${", value) if isinstance(value, str) else value for key, value in settings.items()}
    texts = {key: None if value is None else _escaped(str(value)) for key, value in overrides.items()}
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.merge(flat, texts), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key} has no value. Set it. OmegaConf says: {error}") from None
    if len(repr([resolved[key] for key in settings if key not in overrides])) > LARGEST_FILE_BYTES:
        raise ConfigError(f"the file expands to over {LARGEST_FILE_BYTES // 1024} KiB. Write it without copies.")
    return {**resolved, **overrides}


def _escaped(text: str) -> str:
    """OmegaConf then takes `${` literally: what the caller passed is never a template."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _screened(text: str) -> str:
    """`text` with its numbers in quotes, since YAML would make 13.1 of the head 13.10, and 52 of the size 064.

    It also refuses what OmegaConf would obey at any cost: deep nesting and many copies.
    """
    pieces, copied, depth, copies = [], 0, 0, 0
    tokens: Any = yaml.scan(text)
    for token in tokens:
        value = token.value if isinstance(token, yaml.ScalarToken) else ""
        depth += (token.id in _OPENING) - (token.id in _CLOSING)
        copies += isinstance(token, yaml.AliasToken) + value.count("${")
        if depth > _DEEPEST:
            raise ConfigError("the values are nested too deeply. Put settings at the top level or under `model`.")
        if copies > _MOST_COPIES:
            raise ConfigError(f"the file has over {_MOST_COPIES} aliases and references. Write some values out.")
        if re.fullmatch(r"[-+.]?[0-9][\w.:+-]*", value) and token.plain:
            pieces.append(f'{text[copied : token.start_mark.index]}"{value}"')
            copied = token.end_mark.index
    return "".join(pieces) + text[copied:]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the file ({error.strerror}). Check its path and permissions.") from None
    if len(data) > LARGEST_FILE_BYTES:
        raise ConfigError(f"the file is over the limit of {LARGEST_FILE_BYTES // 1024} KiB. Is it really a config?")
    try:
        text = data.decode(json.detect_encoding(data))  # YAML allows the encodings of JSON: UTF-8, -16 and -32.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is in an unknown encoding. Save the file as UTF-8.") from None
    # Text copied from a web page has no-break spaces before keys and values, which YAML takes for letters.
    return re.sub(r"(^|[:\r\n\ufeff])[ \xa0]+", lambda match: match[0].replace("\xa0", " "), text)
