"""Read a YAML file as people save it. This is the only module that imports OmegaConf."""

import io
import re
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from infllm_plus.errors import ConfigError
from infllm_plus.files.encodings import marked_encoding

LARGEST_FILE_BYTES = 64 * 1024
_MOST_NODES = 2000
_DEEPEST_NESTING = 8

_REFERENCE = re.compile(r"\$\{[\w.]+\}")
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0[0-9_]+|[0-9_]+(:[0-9]+)+(\.[0-9]*)?)")


def read_yaml(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    try:
        _check_nesting(text)
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if root is None:
            raise ConfigError("the file holds no settings. Add some, or pass no config to take the defaults.")
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError("expected lines of `key: value`, with a space after each colon.")
        _check_nodes(root)
        node = OmegaConf.load(io.StringIO(text))
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_describe_syntax_error(error, text)) from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, LookupError, AttributeError) as error:
        # PyYAML lets built-in errors through when a value does not fit its `!!tag`.
        raise ConfigError(f"not valid YAML ({_first_line(error)}). Write plain `key: value` lines.") from None
    return resolve_node(node)


def resolve_node(node: Any) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(node, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key} has no value ({_first_line(error)}). Set it, or leave it out.") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the file ({error.strerror}). Check its path and permissions.") from None
    if len(data) > LARGEST_FILE_BYTES:
        raise ConfigError(f"the file is over the limit of {LARGEST_FILE_BYTES // 1024} KiB. Is it really a config?")
    try:
        text = data.decode(marked_encoding(data) or "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is in an unknown encoding. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError("the file is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    text = re.sub(r"\r\n?", "\n", text)
    # Text copied from a web page has no-break spaces before keys and values, which YAML takes for letters.
    return re.sub(r"(?m)(^|:)[ \xa0]+", lambda match: match[0].replace("\xa0", " "), text)


def _check_nesting(text: str) -> None:
    """Stop early: the parser recurses, and is slow on deep nesting."""
    depth = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _DEEPEST_NESTING:
            raise ConfigError("the values are nested too deeply. Settings stand at the top level or under `model`.")


def _check_nodes(root: yaml.Node) -> None:
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            _check_unique_keys(node)
            nodes.extend(part for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            nodes.extend(node.value)
        else:
            _check_scalar(node)
        if len(nodes) > _MOST_NODES:
            raise ConfigError(f"the file expands to over {_MOST_NODES} values. Keep only settings, without aliases.")


def _check_unique_keys(mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"line {line} has a key that is not a name. Write `key: value`.")
        if key.value in lines:
            raise ConfigError(f"duplicate key {key.value!r} on lines {lines[key.value]} and {line}. Remove one.")
        lines[key.value] = line


def _check_scalar(node: yaml.Node) -> None:
    where = f"line {node.start_mark.line + 1}: {node.value[:80]!r}"
    if "${" in node.value and not _REFERENCE.fullmatch(node.value):
        raise ConfigError(
            f"{where} is not allowed. `${{...}}` may only copy another setting, as in ${{model.topk}}; "
            "a config never reads the environment. Write the value out, or pass it as an override."
        )
    if node.tag.endswith((":int", ":float")) and _OCTAL_OR_BASE_60.fullmatch(node.value):
        raise ConfigError(f"{where} would be read as octal or base 60. Drop the leading zero or the colon.")


def _describe_syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark
    where = f"line {mark.line + 1}" if mark else "the file"
    if mark and text[mark.index : mark.index + 1] == "\t":
        return f"{where} has a tab, which YAML does not allow there. Use spaces."
    cause = ", ".join(part for part in (error.context, error.problem) if part)
    return f"{where} is not valid YAML ({cause}). Check its indentation, colons, brackets and quotes."


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
