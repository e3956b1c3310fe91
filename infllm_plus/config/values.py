"""Turn a value, as a person typed it, into the type that its setting is annotated with."""

import math
import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from infllm_plus.config.amounts import Bytes, Fraction, as_bytes, as_fraction
from infllm_plus.config.calibrated import LayersByModel, short_name
from infllm_plus.config.counts import MULTIPLIERS
from infllm_plus.config.template_options import TemplateOptions, as_template_options
from infllm_plus.config.types import TYPES, TypeName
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


def convert(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the first type of `annotation` that can hold it."""
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    readers = [_reader(kind) for kind in kinds if kind is not NoneType]
    for read, _ in readers:
        with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return read(value)
    expected = ", or ".join(description for _, description in readers)
    raise ConfigError(f"{key} must be {expected}; got {reprlib.repr(value):.80}. Correct it, or leave it out.")


def _reader(kind: Any) -> tuple[Callable[[Any], Any], str]:
    if kind is TypeName or get_origin(kind) is Literal:
        choices = tuple(TYPES) if kind is TypeName else get_args(kind)
        return partial(_as_choice, choices), "one of " + ", ".join(choices)
    return _READERS[kind]


def _as_choice(choices: tuple[str, ...], value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")  # A torch.dtype prints as "torch.float16".
    name = _OTHER_SPELLINGS.get(name, name.replace("_", "-"))
    _require(name in choices)
    return name


def _as_float(value: Any) -> float:
    _require(isinstance(value, Real | str) and not isinstance(value, bool) and math.isfinite(float(value)))
    return float(value)


def _as_integer(value: Any) -> int:
    with suppress(ValueError):
        return int(str(value), 0)  # A float would round a large one.
    multiplier = MULTIPLIERS.get(str(value).strip()[-1:].lower())
    number = _as_float(value.strip()[:-1]) * multiplier if isinstance(value, str) and multiplier else _as_float(value)
    _require(number.is_integer())
    return int(number)


def _as_integers(value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        value = re.findall(r"[^,\s]+", value.strip("[]() "))
    return tuple(map(_as_integer, value if isinstance(value, Sequence) else [value]))


def _as_layers_by_model(value: Any) -> LayersByModel:
    if isinstance(value, str) and not _NAME_AND_LAYERS.sub("", value).strip("{}, "):
        value = _NAME_AND_LAYERS.findall(value)
    pairs = list(value.items() if isinstance(value, Mapping) else value)
    _require(not any(isinstance(pair, str) for pair in pairs))
    entries = tuple((_as_text(name), _as_integers(layers)) for name, layers in pairs)
    _require(len({short_name(name).casefold() for name, layers in entries if layers}) == len(entries))
    return entries


def _as_function(value: Any) -> Any:
    _require(callable(value))
    return value


def _as_text(value: Any) -> str:
    _require(isinstance(value, str | os.PathLike) and str(value).strip() != "")
    return os.fspath(value)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


# For each annotation: the function that reads it, and what an error says that it must be.
_READERS: dict[Any, tuple[Callable[[Any], Any], str]] = {
    bool: (lambda value: _BOOLEANS[str(value).strip().lower()], "true or false"),
    int: (_as_integer, "a whole number, such as 64, 1e6 or 128k"),
    float: (_as_float, "a finite number, such as 0.5 or 1e6"),
    str: (_as_text, "text"),
    tuple[int, ...]: (_as_integers, "a list of whole numbers, such as [20, 21, -1]"),
    LayersByModel: (_as_layers_by_model, "different model names, each with its layers, such as {my-model: [3, 10]}"),
    TemplateOptions: (as_template_options, "names with values, such as {enable_thinking: false}"),
    Callable[..., Any]: (_as_function, "a function"),
    Bytes: (as_bytes, "a positive size with its unit, such as 24GiB or 500 MB"),
    Fraction: (as_fraction, "a fraction above 0 and up to 1"),
}
