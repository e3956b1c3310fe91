"""What passes between a request and the worker's thread. None of it holds a tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from infllm_plus.document.passages import Passage
from infllm_plus.index.boundaries import BoundaryBetween
from infllm_plus.server.bodies import Body, ChatBody, CompletionBody
from infllm_plus.server.errors import ApiError
from infllm_plus.server.limits import Limits
from infllm_plus.server.logprobs import Logprob, Logprobs
from infllm_plus.server.prompts import Prompt, Prompts
from infllm_plus.text.reply import Delta, ReplyParser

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
    """One prompt, and a parser for each of its replies by their numbers. `emit` is called on the worker's thread."""

    body: Body
    prompt: Prompt
    max_tokens: int
    parsers: dict[int, ReplyParser]
    end_ids: list[int]
    logprobs: Logprobs | None
    boundary: BoundaryBetween
    emit: Callable[[Event], object]


def make_jobs(
    body: Body, prompts: Prompts, tokenizer: Any, end_ids: list[int], limits: Limits, emit: Callable[[Event], object]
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
    if body.passages and any(prompt.passages is None for prompt in encoded):
        raise ApiError("A prompt of token ids has no passages. Send it as text.", "passages")

    def parser(prompt: Prompt) -> ReplyParser:
        return ReplyParser(
            tokenizer,
            prompt.cue,
            tools=prompt.tools,
            stops=[*prompt.stops, *body.stop],
            end_ids=end_ids,
            max_new_tokens=max_tokens,
            follows_text=prompt.cue is None,
        )

    logprobs = None if top is None else Logprobs(tokenizer, top)
    jobs = []
    for first, prompt in zip(count(0, body.n), encoded):
        parsers = {number: parser(prompt) for number in range(first, first + body.n)}
        jobs.append(Job(body, prompt, max_tokens, parsers, end_ids, logprobs, prompts.boundary, emit))
    return jobs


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
