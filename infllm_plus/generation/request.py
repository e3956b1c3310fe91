"""A prompt with its options, and the replies that the loop fills in. Nothing here holds a tensor."""

import json
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError

from infllm_plus.config.counts import DefaultLimit
from infllm_plus.engine.patch import require_patch
from infllm_plus.errors import InputError
from infllm_plus.generation.constraint import make_grammar
from infllm_plus.generation.prompt import Prompt
from infllm_plus.generation.sampling import Sampling
from infllm_plus.hf.state import Selection
from infllm_plus.text.grammars import is_pydantic_class
from infllm_plus.text.messages import Message
from infllm_plus.text.reply import DEFAULT_REASONING_TOKENS, Delta, ReplyParser
from infllm_plus.text.templates import stop_ids

_JSON_TOKENS = 1024  # The default limit under a schema, since JSON that is cut is of no use.
_RESERVED = {"inputs", "input_ids", "inputs_embeds", "attention_mask", "cache", "past_key_values", "use_cache"}
_RESERVED |= {"question_tokens", "return_dict_in_generate"}


class Logprob(NamedTuple):
    """Under the model itself, before any penalty or temperature. `top` has the likeliest tokens, best first."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(eq=False)
class Reply:
    """The `given` tokens are scored first. The model then goes on as far as `parser` allows, which holds the text."""

    parser: ReplyParser
    given: Sequence[int] = ()
    logprobs: list[Logprob] = field(default_factory=list)  # Of the given tokens, and of the others on request.
    selections: list[Selection] = field(default_factory=list)

    @property
    def logprob(self) -> float:
        """Of all the `given` tokens together."""
        return sum(own.logprob for own in self.logprobs[: len(self.given)])


class Started(NamedTuple):
    """The request fits the budgets, and has left the queue."""

    cached_tokens: int


class Progress(NamedTuple):
    """What one more token adds to `reply`."""

    reply: Reply
    deltas: list[Delta]
    logprobs: list[Logprob]
    is_last: bool


Event = Started | Progress | Exception


@dataclass(eq=False)
class Request:
    """`listener` is called on the loop's thread. If it raises, the request fails."""

    prompt: Prompt
    replies: list[Reply]
    sampling: Sampling
    listener: Callable[[Event], object] = lambda event: None
    top_logprobs: int | None = None  # With None, generated tokens get no log-probabilities.
    error: Exception | None = None
    done: threading.Event = field(default_factory=threading.Event)

    @property
    def most_tokens(self) -> int:
        return max(len(reply.given) + reply.parser.most_tokens for reply in self.replies)

    def result(self) -> Reply:
        """The first reply of a request that is done. It raises the error of one that failed."""
        if self.error is not None:
            raise self.error
        return self.replies[0]


def make_request(
    model: Any,
    prompt: Prompt,
    given: Mapping[str, Any],
    n: int = 1,
    stops: Sequence[str] = (),
    sampling: Sampling = Sampling(),  # noqa: B008
    most_calls: int | None = None,
    must_call: Sequence[Message] = (),
) -> Request:
    """For `n` replies. `given` are the keywords of `Document.ask`, with `max_new_tokens`.

    The text ends before any of `stops`. With `must_call`, the answer is one call to one of those tools.
    """
    given, form = dict(given), prompt.form
    callbacks = {"text": given.pop("stream", None), "reasoning": given.pop("stream_reasoning", None)}
    budget, schema = given.pop("max_reasoning_tokens", None), given.pop("schema", None)
    if schema is not None and isinstance(given["max_new_tokens"], DefaultLimit):
        given["max_new_tokens"] = DefaultLimit(_JSON_TOKENS)
    ends = stop_ids(model, prompt.tokenizer, require_patch(model).config.conv_type)
    sampling = replace(sampling, options=_over_defaults(given, ends))
    if not sampling.needs_generate(model):
        sampling = replace(sampling, grammar=make_grammar(prompt, ends, schema, must_call))
    elif schema is not None:
        raise InputError("A schema cannot be combined with beams, an assistant or a streamer. Leave one out.")
    limit, has_beams = sampling.options["max_new_tokens"], (sampling.option(model, "num_beams") or 1) > 1
    if (sampling.option(model, "num_return_sequences") or 1) > 1:
        raise InputError("There is one answer a call, so num_return_sequences must be 1. Ask again for another sample.")
    if any(callbacks.values()) and ("streamer" in given or has_beams):
        raise InputError("stream cannot be combined with streamer or with beam search. Leave one out.")
    if budget is not None:
        _check_limit("max_reasoning_tokens", budget)
        if has_beams:
            raise InputError("max_reasoning_tokens cannot be combined with beam search. Leave one out.")
    elif isinstance(limit, DefaultLimit) and not has_beams:
        budget = DEFAULT_REASONING_TOKENS

    def new_reply() -> Reply:
        parser = ReplyParser(
            prompt.tokenizer,
            prompt.cue,
            tools=must_call or prompt.tools or None,
            stops=[*(form.template.stops if form else ()), *stops],
            # An end token of the caller's own ends the reply too, but is part of its text.
            end_ids={*end_tokens(sampling.option(model, "eos_token_id"))} & {*ends},
            max_new_tokens=limit,
            max_reasoning_tokens=budget,
            follows_text=form is None or bool(prompt.answer_prefix),
            most_calls=most_calls,
            is_one_call=bool(must_call),
            read_json=None if schema is None else partial(_read_json, schema),
        )
        return Reply(parser)

    def stream(event: Event) -> None:
        for delta in event.deltas if isinstance(event, Progress) else ():
            if callback := callbacks.get(delta.kind):
                callback(delta.value)

    replies = [new_reply() for _ in range(n)]
    options = {**sampling.options, "max_new_tokens": replies[0].parser.most_tokens}
    if sampling.option(model, "stop_strings"):
        options.setdefault("tokenizer", prompt.tokenizer)
    return Request(prompt, replies, replace(sampling, options=options), stream)


def scoring_request(prompt: Prompt, continuations: Sequence[Sequence[int]], top: int = 0) -> Request:
    """It generates nothing. `replies[i].logprob` is the log-probability of `continuations[i]` after the prompt."""
    if not continuations or not all(map(len, continuations)):
        raise InputError("There is nothing to score. Give continuations of at least one token each.")
    replies = [Reply(ReplyParser(prompt.tokenizer, None), own) for own in continuations]
    return Request(prompt, replies, Sampling(), top_logprobs=top)


def end_tokens(eos_token_id: Any) -> list[int]:
    return [] if eos_token_id is None else torch.as_tensor(eos_token_id, device="cpu").flatten().tolist()


def _read_json(schema: Any, text: str) -> Any:
    try:
        return schema.model_validate_json(text) if is_pydantic_class(schema) else json.loads(text)
    except ValidationError as error:  # A class may have validators that no JSON schema can express.
        warnings.warn(f"The answer fits the schema, but its class refuses it, so parsed is None. {error}", stacklevel=1)
        return None


def _over_defaults(given: dict[str, Any], ends: list[int]) -> dict[str, Any]:
    """The caller's options over ours: greedy decoding that stops at the end of the model's turn."""
    if reserved := sorted(_RESERVED & given.keys()):
        raise InputError(f"You cannot set {' and '.join(reserved)} for an answer. Leave that out.")
    config = given.get("generation_config")
    if getattr(config, "max_new_tokens", None) is not None and isinstance(given["max_new_tokens"], DefaultLimit):
        given = given | {"max_new_tokens": config.max_new_tokens}  # type: ignore[union-attr]
    _check_limit("max_new_tokens", given["max_new_tokens"])
    defaults: dict[str, Any] = {"do_sample": False} if config is None else {}
    # A config's end tokens add to ours, since a checkpoint's own often lacks the one that ends a turn.
    if ends := sorted({*ends, *end_tokens(getattr(config, "eos_token_id", None))}):
        defaults |= {"eos_token_id": ends, "pad_token_id": ends[0]}
    return defaults | given | {"return_dict_in_generate": False, "use_cache": True}


def _check_limit(name: str, value: Any) -> None:
    if not isinstance(value, int) or value < 1:
        raise InputError(f"{name} is {value!r}. Give a whole number of at least 1.")
