"""Read a YAML file as people save it. Values stay text, which each setting reads as it does on a command line."""

import re
from pathlib import Path
from typing import Any

import yaml

from infllm_plus.errors import ConfigError
from infllm_plus.files.encodings import marked_encoding

LARGEST_FILE_BYTES = 64 * 1024


class _Loader(yaml.BaseLoader):
    """YAML's own types would make 52 of the size 064, and 13.1 of the head 13.10."""

    def fetch_flow_collection_start(self, token: Any) -> None:
        if self.flow_level > 8:  # The time for each token grows with the brackets that are open.
            raise RecursionError
        super().fetch_flow_collection_start(token)

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null", "Null", "NULL") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ConfigError(f"duplicate key {key.value!r} on lines {lines[key.value]} and {line}. Remove one.")
            lines[key.value] = line
        return mapping


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(_read_text(path), _Loader)
    except RecursionError:
        raise ConfigError("the values are nested too deeply. Put settings at the top level or under `model`.") from None
    except yaml.YAMLError as error:
        cause = str(error).replace('"<unicode string>", ', "")
        raise ConfigError(f"not valid YAML. Check its indentation, tabs, colons and quotes:\n{cause}") from None
    if settings is None:
        raise ConfigError("the file holds no settings. Add some, or pass no config to take the defaults.")
    if not isinstance(settings, dict):
        raise ConfigError("expected lines of `key: value`, with a space after each colon.")
    _check_expansion(settings)
    return settings


def resolve_references(settings: dict[str, Any]) -> dict[str, Any]:
    """`${model.topk}` copies a setting and `???` marks a gap, as in the InfLLM authors' OmegaConf files."""

    def resolved(*keys: str) -> Any:
        value = settings[keys[-1]]
        if not isinstance(value, str) or not ("${" in value or value == "???"):
            return value
        if (match := re.fullmatch(r"\$\{(?:\w*\.)*(\w+)\}", value)) and match[1] in settings.keys() - keys:
            return resolved(*keys, match[1])
        raise ConfigError(
            f"{keys[-1]} has no value: {value[:80]!r} names no other setting, as ${{model.topk}} would, and "
            "a config never reads the environment. Write the value out."
        )

    return {key: resolved(key) for key in settings}


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the file ({error.strerror}). Check its path and permissions.") from None
    if len(data) > LARGEST_FILE_BYTES:
        raise ConfigError(f"the file is over the limit of {LARGEST_FILE_BYTES // 1024} KiB. Is it really a config?")
    try:
        text = data.decode(marked_encoding(data) or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is in an unknown encoding. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError("the file is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    # Text copied from a web page has no-break spaces before keys and values, which YAML takes for letters.
    return re.sub(r"(^|[:\r\n\ufeff])[ \xa0]+", lambda match: match[0].replace("\xa0", " "), text)


def _check_expansion(settings: dict[str, Any]) -> None:
    """An alias costs nothing to load, and as much as a copy to whatever reads it."""
    values: list[Any] = [settings]
    size = 0
    for value in values:
        values += [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
        if (size := size + len(value or "")) > LARGEST_FILE_BYTES:
            raise ConfigError(f"the file expands to over {LARGEST_FILE_BYTES // 1024} KiB. Write it without aliases.")
