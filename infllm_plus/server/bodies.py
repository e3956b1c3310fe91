"""The options of a request. Each is honoured or refused by name, and null stands for one that is left out."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from infllm_plus.server.errors import ApiError

MOST_MESSAGES, MOST_TOOLS = 10_000, 512
# Parsing holds the interpreter's lock, and a list, an object or a string takes 60 bytes or more however short it is.
_MOST_OBJECTS = 200_000
_BYTES_AT_ONCE = 1 << 20
# They describe the caller, and ask nothing of the reply.
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}

_Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]], BeforeValidator(lambda own: [own] if isinstance(own, str) else own)
]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobs = Annotated[int, Field(ge=0, le=20)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(Strict):
    """A sampling option that is None takes its value from the checkpoint's generation config."""

    # Options that the server lacks, each with the one value that asks for nothing.
    neutral: ClassVar[dict[str, Any]] = {"store": False, "service_tier": "auto"}

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    ignore_eos: bool = False
    passages: int = Field(0, ge=0, le=10_000)
    scope: Literal["auto", "passages", "whole"] = "auto"


class ChoicesBody(Body):
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1)
    stop: _Stops = Field([], max_length=16)


class ChatBody(ChoicesBody):
    neutral = Body.neutral | {"modalities": ["text"], "verbosity": "medium"}

    messages: list[Any] = Field(max_length=MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    response_format: dict[str, Any] = {"type": "text"}
    tools: list[dict[str, Any]] = Field([], max_length=MOST_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients send false with the one above.


class CompletionBody(ChoicesBody):
    neutral = Body.neutral | {"best_of": 1, "suffix": "", "response_format": {"type": "text"}}

    prompt: Any
    max_tokens: int | None = Field(None, ge=0)
    logprobs: _TopLogprobs | None = None
    echo: bool = False


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(data: bytes | bytearray, kind: type[AnyBody], most_token_ids: int) -> AnyBody:
    _check_width(data, most_token_ids)
    try:
        given = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ApiError("The body is not a JSON object in UTF-8. Correct it.")
    options = {name: value for name, value in given.items() if value is not None and name not in _LABELS}
    for name, neutral in kind.neutral.items():
        if options.pop(name, neutral) != neutral:
            raise ApiError(f"This server cannot honour {name}. Leave it out, or give {json.dumps(neutral)}.", name)
    if unknown := next((name[:64] for name in options if name not in kind.model_fields), None):
        raise ApiError(f"This server cannot honour {unknown}. Leave it out.", unknown)
    try:
        return kind.model_validate(options)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        name = ".".join(str(part)[:64] for part in problem["loc"])
        raise ApiError(f"This server cannot honour {name} as given. {problem['msg']}.", name) from None


def _check_width(data: bytes | bytearray, most_token_ids: int) -> None:
    """Count the values without parsing them. A byte lies in a string if an odd number of quotes stand before it."""
    plain = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = brackets = commas = 0
    for start in range(0, len(plain), _BYTES_AT_ONCE):
        piece = plain[start : start + _BYTES_AT_ONCE]
        is_quote = piece == ord('"')
        outside = piece[np.logical_xor.accumulate(is_quote) == quotes % 2].tobytes()
        quotes, commas = quotes + int(is_quote.sum()), commas + outside.count(b",")
        brackets += outside.count(b"[") + outside.count(b"{")
        if brackets + quotes // 2 > _MOST_OBJECTS or commas > most_token_ids + _MOST_OBJECTS:
            raise ApiError(
                f"The body has more than {_MOST_OBJECTS:,} lists, objects and strings, or {most_token_ids:,} numbers. "
                "Send fewer.",
                status=413,
            )
