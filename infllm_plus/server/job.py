"""What passes between a request and the worker's thread. None of it holds a tensor."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from infllm_plus.document.content import Content
from infllm_plus.document.passages import Passage
from infllm_plus.document.turn import passages_in_view
from infllm_plus.engine.patch import require_patch
from infllm_plus.generation import Prompt, Request, make_request
from infllm_plus.generation import request as events
from infllm_plus.generation.sampling import OTHER_METHODS, Sampling
from infllm_plus.server.bodies import Body, ChatBody, CompletionBody
from infllm_plus.server.errors import ApiError, failure
from infllm_plus.server.limits import Limits
from infllm_plus.server.logprobs import Logprob, Logprobs
from infllm_plus.server.prompts import Prompts
from infllm_plus.text.reply import Delta, ReplyParser

_LEAST_TEMPERATURE = 1e-5  # Dividing by less could overflow, and would choose the likeliest token anyway.
_CHAT_TOKENS, _COMPLETION_TOKENS = 4096, 16


class Started(NamedTuple):
    """The job fits the budgets, and has left the queue."""

    prompt_tokens: int
    cached_tokens: int


class Token(NamedTuple):
    """What one more token adds to the reply number `choice`. Only its last has a `finish_reason` and `passages`."""

    choice: int
    deltas: list[Delta]
    logprobs: list[Logprob] | None
    finish_reason: str | None
    passages: list[Passage] | None


Event = Started | Token | ApiError


@dataclass(eq=False)
class Job:
    """One prompt, and a parser for each of its replies by their numbers."""

    body: Body
    request: Request
    parsers: dict[int, ReplyParser]


def make_jobs(
    body: Body, prompts: Prompts, model: Any, tokenizer: Any, limits: Limits, emit: Callable[[Event], object]
) -> list[Job]:
    """Everything that can be refused without the model. A completion may have several prompts."""
    max_tokens = _max_tokens(body, limits)
    if any(int(token) >= prompts.vocabulary for token in body.logit_bias):
        raise ApiError(f"logit_bias must name token ids from 0 to {prompts.vocabulary - 1}.", "logit_bias")
    top: int | None
    if isinstance(body, CompletionBody):
        is_batch = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        given = body.prompt if is_batch else [body.prompt]
        _check_replies(len(given) * body.n, limits)
        encoded, top = [prompts.of_completion(one) for one in given], body.logprobs
    else:
        assert isinstance(body, ChatBody)
        _check_replies(body.n, limits)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true. Set that too.", "top_logprobs")
        encoded, top = [prompts.of_chat(body)], body.top_logprobs if body.logprobs else None
    if body.passages and any(prompt.form is None and content is None for prompt, content in encoded):
        raise ApiError("A prompt of token ids has no passages. Send it as text.", "passages")
    options, sampling = _sampling(body, model.generation_config)
    most_calls, logprobs = None if getattr(body, "parallel_tool_calls", True) else 1, Logprobs(tokenizer)

    def job(first: int, prompt: Prompt, content: Content | None) -> Job:
        request = make_request(
            model, prompt, options | {"max_new_tokens": max_tokens}, body.n, body.stop, sampling, most_calls
        )
        numbers = dict(zip(request.replies, count(first)))

        def listen(event: events.Event) -> None:
            if isinstance(event, Exception):
                emit(failure(event))
            elif isinstance(event, events.Started):
                emit(Started(len(prompt.ids), event.cached_tokens))
            else:
                parser, reason, passages = event.reply.parser, None, None
                if event.is_last:
                    reason = "length" if parser.is_cut else "tool_calls" if parser.tool_calls else "stop"
                if event.is_last and body.passages:
                    found, _ = passages_in_view(require_patch(model).setup, content, prompt, event.reply.selections)
                    passages = found[: body.passages]
                scored = logprobs.of(event.logprobs[0]) if event.logprobs else None
                emit(Token(numbers[event.reply], event.deltas, scored, reason, passages))

        request.listener, request.top_logprobs = listen, top
        return Job(body, request, {number: reply.parser for reply, number in numbers.items()})

    return [job(number * body.n, *own) for number, own in enumerate(encoded)]


def _sampling(body: Body, defaults: Any) -> tuple[dict[str, Any], Sampling]:
    """`defaults` is the checkpoint's generation config."""

    def option(name: str, default: float) -> Any:
        return next(value for value in (getattr(body, name), getattr(defaults, name), default) if value is not None)

    options: dict[str, Any] = OTHER_METHODS | {"num_return_sequences": 1}
    options["repetition_penalty"] = float(option("repetition_penalty", 1))
    if (temperature := float(option("temperature", 1))) >= _LEAST_TEMPERATURE:
        options |= {"do_sample": True, "temperature": temperature, "top_k": max(0, option("top_k", 0))}
        options |= {"top_p": option("top_p", 1), "min_p": option("min_p", 0) or None}
    seed = secrets.randbits(64) if body.seed is None else body.seed
    biases = {int(token): bias for token, bias in body.logit_bias.items()}
    return options, Sampling({}, seed, body.presence_penalty, body.frequency_penalty, biases)


def _max_tokens(body: Body, limits: Limits) -> int:
    name = "max_completion_tokens" if getattr(body, "max_completion_tokens", None) else "max_tokens"
    if (asked := getattr(body, name)) is None:
        return min(limits.new_tokens, _CHAT_TOKENS if isinstance(body, ChatBody) else _COMPLETION_TOKENS)
    if body.max_tokens not in (None, asked):
        raise ApiError("max_tokens and max_completion_tokens differ. Leave one out.", "max_tokens")
    if asked > limits.new_tokens:
        raise ApiError(f"{name} exceeds this server's limit of {limits.new_tokens:,}. Lower it.", name)
    return asked


def _check_replies(replies: int, limits: Limits) -> None:
    if replies > limits.running:
        raise ApiError(f"n, times the number of prompts, exceeds this server's limit of {limits.running}.", "n")
