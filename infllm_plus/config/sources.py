"""Gather settings from a file, a mapping, keywords or a command line."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeAlias

from infllm_plus.config.schema import Config
from infllm_plus.config.sizes import derive_sizes
from infllm_plus.config.values import convert
from infllm_plus.errors import ConfigError

ConfigSource: TypeAlias = Config | Mapping[str, Any] | str | os.PathLike[str] | None

DEFAULT_CONFIG = "smollm2"  # The commands use it when neither a config nor a model is named.

_ANNOTATIONS = {field.name: field.type for field in fields(Config)}
_REMOVED = {"calibrated_layers": "Set retrieval_layers to this model's layers, or leave it out to have heads found."}
_PACKAGE = Path(__file__).resolve().parents[1]


def load_config(source: ConfigSource = None, **overrides: Any) -> Config:
    """Return validated, frozen settings. Keywords override `source`; `None` restores a setting's default.

    `source` is a YAML path, the name of a shipped config, a mapping, an OmegaConf node or a `Config`.
    Its keys may stand at the top level or under `model:`.
    """
    changes = _flatten(overrides)
    try:
        config = Config(**_merged(source, changes))
        if config.span:
            derive_sizes(config, config.span)  # Refuses a contradiction now, before any model is opened.
        return config
    except ConfigError as error:
        if not isinstance(source, str | os.PathLike):
            raise
        overridden = f" (overriding {', '.join(changes)})" if changes else ""
        raise ConfigError(f"Config {os.fspath(source)!r}{overridden}: {error}") from None


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Turn `["n_local=2k", "model.topk=8"]` into keywords for `load_config`. The last value of a key wins."""
    overrides = {}
    for argument in arguments:
        key, equals, text = (part.strip() for part in argument.partition("="))
        if not (key and equals and text):
            raise ConfigError(f"{argument!r} is not a setting. Write key=value, such as topk=8, or key=null to unset.")
        key = _known_key(key)
        overrides[key] = None if text.lower() in ("null", "none") else convert(key, text, _ANNOTATIONS[key])
    return overrides


def shipped_configs() -> dict[str, Path]:
    """A wheel carries the configs inside the package; a checkout keeps them beside it."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _merged(source: ConfigSource, changes: dict[str, Any]) -> dict[str, Any]:
    """Only a file has references to resolve. The other sources hold finished values, and need no OmegaConf."""
    if source is None or isinstance(source, Config):
        return vars(source or Config()) | changes  # asdict would copy a scorer, and the state that it keeps.
    if isinstance(source, str | os.PathLike):
        from infllm_plus.config.yaml_file import read_yaml, resolve  # OmegaConf takes 0.1 s to import.

        return resolve(_flatten(read_yaml(_locate(os.fspath(source)))), changes)
    if not isinstance(source, Mapping):
        raise ConfigError(
            f"Cannot take settings from a {type(source).__name__}. "
            "Pass a YAML path, a shipped config's name, a mapping or a Config."
        )
    try:
        return _flatten(source) | changes
    except Exception as error:
        if not hasattr(error, "full_key"):  # An OmegaConf node resolves each value as it is read.
            raise
        raise ConfigError(f"{error.full_key} has no value. Set it, or leave it out. OmegaConf says: {error}") from None


def _locate(name: str) -> Path:
    path = os.path.expanduser(name)
    if os.path.exists(path) and not os.path.isdir(path):
        return Path(path)
    shipped = shipped_configs()
    # Only a bare name: a mistyped path must not quietly become one of ours.
    if name in shipped:
        return shipped[name]
    cause = "it is a folder" if os.path.isdir(path) else "there is no such file"
    raise ConfigError(
        f"{cause}. Give the path of a YAML file, or the name of a shipped config: {', '.join(shipped)}. "
        "A model's name or folder belongs in the setting `path`."
    )


def _flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """InfLLM's files keep most keys in a section: `{"model": {"topk": 8}, "max_len": 9}` loses that level."""
    section = settings.get("model")
    if not isinstance(section, Mapping | None):
        raise ConfigError(
            "`model` must hold indented settings. A model's name or folder belongs in the setting `path`."
        )
    top_level = {key: value for key, value in settings.items() if key != "model"}
    flat = {}
    for name, value in [*top_level.items(), *(section or {}).items()]:
        key = _known_key(str(name))
        if key in flat:
            raise ConfigError(f"{key} is set both at the top level and under `model`. Remove one of them.")
        flat[key] = value
    return flat


def _known_key(name: str) -> str:
    key = name.removeprefix("model.")
    if key in _ANNOTATIONS:
        return key
    if key in _REMOVED:
        raise ConfigError(f"The setting {key} was removed. {_REMOVED[key]}")
    nearest = get_close_matches(key.lower(), [*_ANNOTATIONS, "model"], n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"The settings are: {', '.join(_ANNOTATIONS)}."
    raise ConfigError(f"Unknown setting {name[:80]!r}. {remedy}")
