"""The options of a request. Each is honoured or refused by name, and null stands for one that is left out."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from infllm_plus.server.errors import ApiError

_MOST_TOP_LOGPROBS = 20
_MOST_MESSAGES = 10_000
_MOST_TOOLS = 512
_MOST_STOPS = 16
_LONGEST_STOP = 256
_MOST_BIASES = 1024

# They describe the caller, and ask nothing of the reply.
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
# Options that the server lacks, each with the one value that asks for nothing.
_NEUTRAL = {
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "store": False,
    "service_tier": "auto",
    "modalities": ["text"],
    "response_format": {"type": "text"},
}

_Stop = Annotated[str, Field(max_length=_LONGEST_STOP)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobs = Annotated[int, Field(ge=0, le=_MOST_TOP_LOGPROBS)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Strict):
    """A sampling option that is None takes its value from the checkpoint's generation config."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1)
    stop: list[_Stop] = Field([], max_length=_MOST_STOPS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    passages: int = Field(0, ge=0, le=10_000)

    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=_MOST_BIASES)


class ChatBody(Body):
    messages: list[Any] = Field(max_length=_MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: list[dict[str, Any]] = Field([], max_length=_MOST_TOOLS)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class CompletionBody(Body):
    prompt: Any
    logprobs: _TopLogprobs | None = None


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(data: bytes | bytearray, kind: type[AnyBody]) -> AnyBody:
    try:
        given = json.loads(data)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ApiError("The body is not a JSON object. Correct it.")
    options = {name: value for name, value in given.items() if value is not None and name not in _LABELS}
    for name, neutral in _NEUTRAL.items():
        if options.pop(name, neutral) != neutral:
            raise ApiError(f"This server cannot honour {name}. Leave it out, or give {json.dumps(neutral)}.", name)
    if unknown := next((name[:64] for name in options if name not in kind.model_fields), None):
        raise ApiError(f"This server cannot honour {unknown}. Leave it out.", unknown)
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    try:
        return kind.model_validate(options)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        name = ".".join(str(part)[:64] for part in problem["loc"])
        raise ApiError(f"This server cannot honour {name} as given. {problem['msg']}.", name) from None
