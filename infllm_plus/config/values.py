"""Turn a value, as a person typed it, into the type that its setting is annotated with."""

import math
import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from infllm_plus.config.amounts import Bytes, Fraction, as_bytes, as_fraction
from infllm_plus.config.calibrated import LayersByModel, short_name
from infllm_plus.config.counts import MULTIPLIERS
from infllm_plus.errors import ConfigError

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_OTHER_SPELLINGS = {
    "stream-lm": "stream-llm",
    "mistral": "mistral-inst",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
}
_NAME_AND_LAYERS = re.compile(r"""["']?([^\s:,{}"']+)["']?\s*:\s*(\[[^][]*\])""")
_DESCRIPTIONS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number, such as 64, 1e6 or 128k",
    float: "a finite number, such as 0.5 or 1e6",
    str: "text (put quotes around a name that looks like a number)",
    tuple: "a list of whole numbers, such as [20, 21, -1]",
    LayersByModel: "different model names, each with its layers, such as {my-model: [3, 10]}",
    Callable: "a function",
    Bytes: "a positive size with its unit, such as 24GiB or 500 MB",
    Fraction: "a fraction above 0 and up to 1",
}


def convert(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the first type of `annotation` that can hold it."""
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    options = tuple(option for option in options if option is not NoneType)
    for option in options:
        try:
            return _as_type(value, option)
        except (ValueError, OverflowError):
            continue
    expected = ", or ".join(_describe(option) for option in options)
    raise ConfigError(f"{key} must be {expected}; got {reprlib.repr(value)}. Correct it, or leave it out.")


def _as_type(value: Any, kind: Any) -> Any:
    if get_origin(kind) is Literal:
        return _as_choice(value, get_args(kind))
    if kind == LayersByModel:
        return _as_layers_by_model(value)
    if get_origin(kind) is tuple:
        return _as_integers(value)
    if get_origin(kind) is Callable:
        return _as_function(value)
    readers = {
        bool: _as_bool,
        int: _as_integer,
        float: _as_float,
        str: _as_text,
        Bytes: as_bytes,
        Fraction: as_fraction,
    }
    return readers[kind](value)


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(get_args(kind))
    return _DESCRIPTIONS.get(kind) or _DESCRIPTIONS[get_origin(kind)]


def _as_choice(value: Any, choices: tuple[str, ...]) -> str:
    name = str(value).strip().lower().removeprefix("torch.")  # A torch.dtype prints as "torch.float16".
    for spelling in (name, name.replace("_", "-"), _OTHER_SPELLINGS.get(name)):
        if spelling in choices:
            return spelling
    raise ValueError(value)


def _as_bool(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _BOOLEANS:
        raise ValueError(value)
    return _BOOLEANS[word]


def _as_float(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | str) or not math.isfinite(float(value)):
        raise ValueError(value)
    return float(value)


def _as_integer(value: Any) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str) and (multiplier := MULTIPLIERS.get(value.strip()[-1:].lower())):
        number = _as_float(value.strip()[:-1]) * multiplier
    else:
        number = _as_float(value)
    if not number.is_integer():
        raise ValueError(value)
    return int(number)


def _as_integers(value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        value = re.findall(r"[^,\s]+", value.strip("[]() "))
    items = value if isinstance(value, Sequence) else [value]
    return tuple(_as_integer(item) for item in items)


def _as_layers_by_model(value: Any) -> LayersByModel:
    if isinstance(value, str) and not _NAME_AND_LAYERS.sub("", value).strip("{}, "):
        value = _NAME_AND_LAYERS.findall(value)
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list | tuple) or not all(isinstance(pair, list | tuple) for pair in pairs):
        raise ValueError(value)
    entries = tuple((_as_text(name), _as_integers(layers)) for name, layers in pairs)
    if len({short_name(name).casefold() for name, layers in entries if layers}) < len(entries):
        raise ValueError(value)
    return entries


def _as_function(value: Any) -> Any:
    if not callable(value):
        raise ValueError(value)
    return value


def _as_text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError(value)
    return os.fspath(value)
