"""Structured output: at each step, llguidance masks the tokens that would take a reply outside its grammar."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from infllm_plus.generation.prompt import Prompt
from infllm_plus.text.grammars import LIMITS, SchemaError, call_grammar, call_rule, json_rule, reply_grammar, spelt
from infllm_plus.text.messages import Message, function_of
from infllm_plus.text.tool_calls import HERMES, call_format


class Grammar(NamedTuple):
    """Matchers at their start, for the whole `reply` and for each `call` of a strict tool. Either may be None."""

    reply: LLMatcher | None
    call: LLMatcher | None
    call_token: int | None  # It begins a call, which the model may make in place of an answer in JSON.


def make_grammar(prompt: Prompt, ends: Sequence[int], schema: Any, must_call: Sequence[Message]) -> Grammar | None:
    """For an answer that fits `schema`, or that calls one of the tools `must_call`. None if the reply is free."""
    tokenizer, tools = prompt.tokenizer, () if must_call else prompt.tools
    is_strict = any(function_of(tool).get("strict") for tool in tools) and can_be_strict(tokenizer)
    if schema is None and not must_call and not is_strict:
        return None
    if prompt.answer_prefix and (schema is not None or must_call):
        raise SchemaError("A schema holds for the whole answer, so that cannot have a given start. Leave one out.")
    rule = call_rule(must_call) if must_call else None if schema is None else json_rule(schema)
    call_token = tokenizer.get_added_vocab().get(call_format(tokenizer).opening) if tools else None
    if rule and tools:
        if call_token is None:
            raise SchemaError("This model cannot be left to choose between tools and a schema. Leave one out.")
        rule += f" | <[{call_token}]>"
    vocabulary = _vocabulary(tokenizer, len(tokenizer), tuple(ends))
    return Grammar(
        _matcher(vocabulary, reply_grammar(tokenizer, prompt.cue, rule)) if rule else None,
        _matcher(vocabulary, call_grammar(tools, spelt(tokenizer, HERMES.closings[0]))) if is_strict else None,
        call_token,
    )


def can_be_strict(tokenizer: Any) -> bool:
    """Whether a call that the model chooses to make can be held to its schema: it must be JSON after one token."""
    return call_format(tokenizer) is HERMES and HERMES.opening in tokenizer.get_added_vocab()


class Constraint:
    """One reply's place in its grammar. It is a logits processor, and must be told each token that is chosen."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._is_in_call = grammar, False
        self._matcher = grammar.reply and grammar.reply.deep_copy()

    @property
    def is_complete(self) -> bool:
        """Whether nothing more may follow."""
        return self._matcher is not None and self._matcher.is_stopped()

    @property
    def is_broken_off(self) -> bool:
        """Whether a reply that ended here would not fit the grammar."""
        return self._matcher is not None and not self._matcher.is_stopped()

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._matcher is None:
            return scores
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        _check(self._matcher)
        allowed = torch.nn.functional.pad(allowed, (0, scores.shape[1] - len(allowed)))  # A head may have more rows.
        return scores.masked_fill(allowed.to(scores.device) == 0, -torch.inf)

    def accept(self, token: int) -> None:
        if token == self._grammar.call_token and not self._is_in_call:
            self._matcher = self._grammar.call and self._grammar.call.deep_copy()
            self._is_in_call = self._matcher is not None
        elif self._matcher is not None:
            self._matcher.consume_token(token)
            _check(self._matcher)
            if self._is_in_call and self._matcher.is_stopped():
                self._matcher, self._is_in_call = None, False

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice. They make a draft that is never wrong."""
        return [] if self._matcher is None else self._matcher.compute_ff_tokens()


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Any, size: int, ends: tuple[int, ...]) -> LLTokenizer:
    """It takes about a second to build. `size` tells a tokenizer from itself before it gained a token."""
    try:
        return from_tokenizer(tokenizer, eos_token=[own for own in ends if own < size] or None)
    except ValueError as error:
        raise SchemaError(f"No schema can be enforced with this tokenizer ({error}). Leave it out.") from None


def _matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    _check(matcher := LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS))
    return matcher


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise SchemaError(
            f"The schema cannot be enforced: {matcher.get_error().splitlines()[0][:300]}. Simplify it, and leave out "
            "options that forbid tokens."
        )
