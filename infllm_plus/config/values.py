"""The kinds of value that settings hold. pydantic checks them; the spellings and the messages are ours."""

import os
import re
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, FiniteFloat, TypeAdapter, ValidationError, WrapValidator

from infllm_plus.config.amounts import as_bytes, as_fraction
from infllm_plus.config.counts import MULTIPLIERS
from infllm_plus.config.heads import head_names
from infllm_plus.config.template_options import as_template_options
from infllm_plus.config.types import TYPES
from infllm_plus.errors import ConfigError

_SPELLINGS = {
    "stream-lm": "stream-llm",
    "mistral": "mistral-inst",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
}
# Our message for each of pydantic's types of error.
_MESSAGES = {
    "greater_than": "must be above {gt}; got {got}. Raise it, or leave it out for the default.",
    "greater_than_equal": "must be {ge} or more; got {got}. Raise it, or leave it out for the default.",
    "less_than_equal": "must be at most {le}; got {got}. Lower it, or leave it out for the default.",
    "too_short": "is empty. Name at least one, or leave it out for the default.",
}
_LARGEST = 2**63 - 1
_adapter = cache(TypeAdapter)


def convert(key: str, value: Any, annotation: Any) -> Any:
    """Return `value`, as a person typed it, in the type of `annotation`."""
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as failure:
        errors, got = failure.errors(), reprlib.repr(value)[:80]
    details = errors[0].get("ctx", {})
    if isinstance(details.get("error"), ConfigError):
        raise details["error"]
    if message := _MESSAGES.get(errors[0]["type"]):
        raise ConfigError(f"{key} {message.format(got=got, **details)}")
    raise ConfigError(f"{key} must be {', or '.join(map(_expected, errors))}; got {got}. Correct it, or leave it out.")


def _expected(error: Any) -> str:
    if error["type"] == "literal_error":
        return "one of " + ", ".join(re.findall("'(.*?)'", error["ctx"]["expected"]))
    return error["msg"].removeprefix("Value error, ")


def _kind(description: str, read: Callable[[Any], Any] = lambda value: value) -> WrapValidator:
    """`read` runs before pydantic's own check. If either fails, the error says that it must be `description`."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        with suppress(ValueError, TypeError, OverflowError, RecursionError):
            return check(read(value))
        raise ValueError(description)

    return WrapValidator(validate)


def _usual_spelling(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")  # A torch.dtype prints as "torch.float16".
    return _SPELLINGS.get(name, name.replace("_", "-"))


def _type_name(value: Any) -> str:
    if (name := _usual_spelling(value)) not in TYPES:  # Not a Literal, since a type can be added after import.
        raise ValueError("one of " + ", ".join(TYPES))
    return name


def _no_flag(value: Any) -> Any:
    return None if isinstance(value, bool) else value


def _whole(value: Any) -> float:
    text = str(value).strip().lower()  # As text, True is no number.
    with suppress(ValueError):
        return int(text, 0)  # A float would round a large one.
    return float(text[:-1]) * MULTIPLIERS[text[-1]] if text[-1:] in MULTIPLIERS else float(text)


def _text(value: Any) -> str | None:
    return os.fspath(value) if isinstance(value, str | os.PathLike) and str(value).strip() else None


def _items(value: Any) -> Sequence[Any]:
    items = re.findall(r"[^,\s]+", value.strip("[]() ")) if isinstance(value, str) else value
    return items if isinstance(items, Sequence) else [items]


_Literal = TypeVar("_Literal")
Choice = Annotated[_Literal, BeforeValidator(_usual_spelling)]
TypeName = Annotated[str, BeforeValidator(_type_name)]
Flag = Annotated[bool, _kind("true or false", _usual_spelling)]
Text = Annotated[str, _kind("text", _text)]
Function = Annotated[Callable[..., Any], _kind("a function")]
Number = Annotated[FiniteFloat, _kind("a finite number, such as 0.5 or 1e6", _no_flag)]
Positive = Annotated[Number, Field(gt=0, le=_LARGEST)]
Whole = Annotated[int, _kind("a whole number, such as 64, 1e6 or 128k", _whole)]
Count = Annotated[Whole, Field(gt=0, le=_LARGEST)]
CountOrZero = Annotated[Whole, Field(ge=0, le=_LARGEST)]
Bytes = Annotated[int, _kind("a positive size with its unit, such as 24GiB or 500 MB", as_bytes), Field(le=_LARGEST)]
Fraction = Annotated[float, _kind("a fraction above 0 and up to 1", as_fraction)]
Layers = Annotated[
    tuple[Whole, ...], _kind("a list of whole numbers, such as [20, 21, -1]", _items), Field(min_length=1)
]
Heads = Annotated[tuple[str, ...], BeforeValidator(head_names)]
Options = Annotated[Any, _kind("names with values, such as {enable_thinking: false}", as_template_options)]
