"""From a request's body to requests for the generation loop, and from the loop's events to those of the protocol."""

import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from infllm_plus.config.counts import DefaultLimit
from infllm_plus.document.answer import Answer
from infllm_plus.document.answering import answer_from_passages
from infllm_plus.document.content import Content
from infllm_plus.document.passages import Passage
from infllm_plus.document.turn import passages_in_view
from infllm_plus.engine.patch import require_patch
from infllm_plus.generation import Prompt, Request, make_request
from infllm_plus.generation.constraint import can_be_strict
from infllm_plus.generation.prompt import plain_prompt
from infllm_plus.generation.request import Logprob, Progress, Started
from infllm_plus.generation.sampling import OTHER_METHODS, Sampling
from infllm_plus.server.bodies import ChatBody, ChoicesBody, CompletionBody
from infllm_plus.server.errors import ApiError, blaming
from infllm_plus.server.limits import Limits
from infllm_plus.server.prompts import Prompts
from infllm_plus.server.whole import Detour
from infllm_plus.text.messages import Message, check_tools, function_of
from infllm_plus.text.reply import Delta, ReplyParser

_CHAT_TOKENS, _COMPLETION_TOKENS = 4096, 16
_MOST_PROMPTS = 2048
_LEAST_TEMPERATURE = 1e-5  # Dividing by less could overflow, and would choose the likeliest token anyway.


class Token(NamedTuple):
    """What one step adds to the reply number `choice`. Only its last has a `finish_reason` and what follows."""

    choice: int
    deltas: list[Delta]
    logprobs: Sequence[Logprob] = ()
    finish_reason: str | None = None
    passages: list[Passage] | None = None
    grounds: dict[str, Any] | None = None  # `Answer.grounds`, in a chat about the server's document.


Event = Started | Token | Exception


@dataclass(eq=False)
class Job:
    """One prompt. `warnings` tell the client what was offered and went unused. `echo` is the prompt's text."""

    request: Request
    prompt_tokens: int
    warnings: Sequence[str] = ()
    echo: str | None = None
    detour: Detour | None = None  # It is started in place of submitting the request.

    @property
    def parsers(self) -> list[ReplyParser]:
        return [reply.parser for reply in self.request.replies]


class Jobs:
    """It refuses all that can be refused without running the model. It may be used from several threads."""

    def __init__(self, model: Any, tokenizer: Any, prompts: Prompts, limits: Limits) -> None:
        self._model, self._tokenizer, self._prompts, self._limits = model, tokenizer, prompts, limits

    def of(self, body: ChoicesBody, emit: Callable[[Event], object]) -> list[Job]:
        """`emit` is called on the worker's thread."""
        if any(int(token) >= self._prompts.vocabulary for token in body.logit_bias):
            raise ApiError(f"logit_bias must name token ids from 0 to {self._prompts.vocabulary - 1}.", "logit_bias")
        if body.n > self._limits.running:
            raise ApiError(f"n exceeds this server's limit of {self._limits.running}. Lower it.", "n")
        if body.scope == "whole" and not self._can_take_a_plan(body):
            raise ApiError(
                'scope "whole" is for a chat about the server\'s --document, without tools, logprobs, n or '
                "continue_final_message. Leave one side out.",
                "scope",
            )
        if isinstance(body, ChatBody):
            return [self._of_chat(body, emit)]
        assert isinstance(body, CompletionBody)
        is_batch = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        if is_batch and len(body.prompt) * body.n > _MOST_PROMPTS:
            raise ApiError(f"The number of prompts, times n, exceeds {_MOST_PROMPTS:,}. Send fewer.", "prompt")
        given = body.prompt if is_batch else [body.prompt]
        return [self._of_completion(body, own, number * body.n, emit) for number, own in enumerate(given)]

    def _of_chat(self, body: ChatBody, emit: Callable[[Event], object]) -> Job:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true. Set that too.", "top_logprobs")
        must_call, schema = _tools_to_call(body), _schema_of(body.response_format)
        prompt, content = self._prompts.of_chat(body)
        with blaming("tools" if must_call or schema is None else "response_format"):
            most_calls = None if body.parallel_tool_calls else 1
            request = self._request(body, prompt, {"schema": None if must_call else schema}, most_calls, must_call)
        request.top_logprobs = body.top_logprobs if body.logprobs else None
        request.listener = self._listener(body, request, content, 0, emit)
        warnings, is_strict = [], any(function_of(tool).get("strict") for tool in body.tools)
        if body.tool_choice == "auto" and body.tools and not prompt.tools:
            warnings.append("The tools went unused, since this model's chat template cannot show them.")
        elif is_strict and body.tool_choice == "auto" and not can_be_strict(self._tokenizer):
            warnings.append("With this model, strict tools are enforced only if tool_choice demands a call.")
        for warning in warnings:
            logging.getLogger("infllm_plus").warning(warning)
        marks = prompt.marks
        job = Job(request, len(prompt.ids) + (len(marks.opening) - marks.opening_end if marks.opening else 0), warnings)
        if content is not None and body.scope != "passages" and self._can_take_a_plan(body):
            job.detour = self._detour(body, request, content, schema, emit)
        return job

    def _can_take_a_plan(self, body: ChoicesBody) -> bool:
        """A plan gives one answer, which code may have written. So it has no tool calls and no log-probabilities."""
        if not (self._prompts.has_document and isinstance(body, ChatBody)):
            return False
        has_tools = body.tools and body.tool_choice != "none"
        return not (has_tools or body.logprobs or body.n > 1 or body.continue_final_message)

    def _detour(
        self, body: ChatBody, request: Request, content: Content, schema: Any, emit: Callable[[Event], object]
    ) -> Detour:
        def tell(event: Any) -> object:
            if not isinstance(event, Answer):
                return emit(event)
            deltas = [Delta(*own) for own in (("reasoning", event.reasoning), ("text", event.text)) if own[1]]
            passages = event.passages[: body.passages] if body.passages else None
            return emit(Token(0, deltas, (), "length" if event.is_cut else "stop", passages, event.grounds()))

        # With no limit from the client or the operator, each plan has its own.
        limit = self._max_tokens(body)
        is_default = limit == _CHAT_TOKENS and not (body.max_tokens or body.max_completion_tokens)
        keywords = {"max_new_tokens": DefaultLimit(1) if is_default else limit, "schema": schema}
        return Detour(body, request, content, keywords, tell)

    def _of_completion(self, body: CompletionBody, given: Any, first: int, emit: Callable[[Event], object]) -> Job:
        prompt, content = self._prompts.of_completion(given)
        ids, is_scored = prompt.ids[:], body.echo and body.logprobs is not None
        if body.passages and (content is None or is_scored):
            raise ApiError("A prompt that is scored, or given as token ids, has no passages. Leave it out.", "passages")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("max_tokens may be 0 only with echo. Raise it.", "max_tokens")
        if is_scored:  # All but its first token are then the given start of the reply.
            prompt = plain_prompt(self._tokenizer, require_patch(self._model).sizes, ids[:1])
        request = self._request(body, prompt, {})
        for reply in request.replies if is_scored else ():
            reply.given = ids[1:]
        request.top_logprobs, request.listener = body.logprobs, self._listener(body, request, content, first, emit)
        echo = (content.text if content else self._tokenizer.decode(given)) if body.echo else None
        return Job(request, len(ids), echo=echo)

    def _request(self, body: ChoicesBody, prompt: Prompt, options: dict[str, Any], *more: Any) -> Request:
        def option(name: str, default: float) -> Any:
            values = (getattr(body, name), getattr(self._model.generation_config, name), default)
            return next(value for value in values if value is not None)

        options |= OTHER_METHODS | {"num_return_sequences": 1, "max_new_tokens": self._max_tokens(body) or 1}
        options["repetition_penalty"] = float(option("repetition_penalty", 1))
        is_greedy = body.temperature is None and self._prompts.has_document  # As `ask` is.
        if not is_greedy and (temperature := float(option("temperature", 1))) >= _LEAST_TEMPERATURE:
            options |= {"do_sample": True, "temperature": temperature, "top_k": max(0, option("top_k", 0))}
            options |= {"top_p": option("top_p", 1), "min_p": option("min_p", 0) or None}
        if body.ignore_eos:
            options["eos_token_id"] = None
        seed = secrets.randbits(64) if body.seed is None else body.seed
        biases = {int(token): bias for token, bias in body.logit_bias.items()}
        sampling = Sampling({}, seed, body.presence_penalty, body.frequency_penalty, biases)
        return make_request(self._model, prompt, options, body.n, body.stop, sampling, *more)

    def _max_tokens(self, body: ChoicesBody) -> int:
        name = "max_completion_tokens" if getattr(body, "max_completion_tokens", None) else "max_tokens"
        if (asked := getattr(body, name)) is None:
            return min(self._limits.new_tokens, _CHAT_TOKENS if isinstance(body, ChatBody) else _COMPLETION_TOKENS)
        if body.max_tokens not in (None, asked):
            raise ApiError("max_tokens and max_completion_tokens differ. Leave one out.", "max_tokens")
        if asked > self._limits.new_tokens:
            raise ApiError(f"{name} exceeds this server's limit of {self._limits.new_tokens:,}. Lower it.", name)
        return asked

    def _listener(
        self, body: ChoicesBody, request: Request, content: Content | None, first: int, emit: Callable[[Event], object]
    ) -> Callable[[Any], object]:
        """`first` is the number of the request's first choice."""
        prompt, replies, setup = request.prompt, request.replies, require_patch(self._model).setup

        def listen(event: Any) -> object:
            if not isinstance(event, Progress):
                return emit(event)
            token, parser = Token(first + replies.index(event.reply), event.deltas, event.logprobs), event.reply.parser
            if not event.is_last:
                return emit(token)
            if body.max_tokens == 0:  # The loop always generates a token, which this client does not want.
                parser.tokens = 0
                return emit(Token(token.choice, [], finish_reason="length"))
            reason = "length" if parser.is_cut else "tool_calls" if parser.tool_calls else "stop"
            if content is not None and isinstance(body, ChatBody):
                token = token._replace(grounds=answer_from_passages(setup, content, prompt, event.reply).grounds())
            found = passages_in_view(setup, content, prompt, event.reply.selections)[0] if body.passages else None
            return emit(token._replace(finish_reason=reason, passages=found and found[: body.passages]))

        return listen


def _tools_to_call(body: ChatBody) -> list[Message]:
    """Those of which the reply must call one. There are none if the model may choose."""
    with blaming("tools"):
        check_tools(body.tools)
    if (choice := body.tool_choice) in ("auto", "none"):
        return []
    named = function_of(choice) if isinstance(choice, dict) and choice.get("type") == "function" else None
    tools = [own for own in body.tools if choice == "required" or (named and named["name"] == function_of(own)["name"])]
    if not tools:
        raise ApiError('tool_choice must be "auto", "none", or with tools "required" or one of them.', "tool_choice")
    return tools


def _schema_of(form: dict[str, Any]) -> Any:
    if form in ({"type": "text"}, {"type": "json_object"}):
        return {"type": "object"} if form["type"] == "json_object" else None
    described = form.get("json_schema") if form.get("type") == "json_schema" else None
    if not isinstance(described, dict) or not isinstance(described.get("schema"), dict):
        raise ApiError("The format's type must be text, json_object, or json_schema with a schema.", "response_format")
    return described["schema"]
