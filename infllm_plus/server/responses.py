"""A request's events as the protocol's objects: a chunk for each token, or one response for all."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from infllm_plus.server.bodies import ChatBody
from infllm_plus.server.job import Job, Token
from infllm_plus.server.logprobs import Logprob

Json = dict[str, Any]


class Responses:
    def __init__(self, jobs: Sequence[Job], model: str) -> None:
        self._jobs, self._is_chat = jobs, isinstance(jobs[0].body, ChatBody)
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._prompt_tokens = sum(len(job.request.prompt.ids) for job in jobs)
        self.cached_tokens = 0
        # For each reply, what has been sent of it.
        self._begun: set[int] = set()
        self._calls, self._characters = Counter[int](), Counter[int]()

    def whole(self, tokens: Sequence[Token]) -> Json:
        numbers = [number for job in self._jobs for number in job.parsers]
        choices = [self._choice([token for token in tokens if token.choice == n], "message") for n in numbers]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def chunk(self, token: Token) -> Json | None:
        """None for a token that adds nothing yet, such as the first byte of a character."""
        if not (token.deltas or token.logprobs or token.finish_reason or token.choice not in self._begun):
            return None
        return self._chunk([self._choice([token], "delta")])

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, tokens: Sequence[Token], key: str) -> Json:
        """`tokens` are of one reply. In a chat, what they say goes under `key`."""
        number, last = tokens[0].choice, tokens[-1]
        deltas = [delta for token in tokens for delta in token.deltas]
        text, reasoning = ("".join(own.value for own in deltas if own.kind == kind) for kind in ("text", "reasoning"))
        choice: Json = {"index": number, "finish_reason": last.finish_reason, "logprobs": None}
        if self._is_chat:
            calls = [self._call(number, own.value, key) for own in deltas if own.kind == "tool_call"]
            choice[key] = {} if number in self._begun else {"role": "assistant"}
            choice[key] |= {"content": None if calls and not text else text}
            choice[key] |= {name: own for name, own in (("reasoning_content", reasoning), ("tool_calls", calls)) if own}
        else:
            choice["text"] = text
        if self._jobs[0].request.top_logprobs is not None:
            entries = [token.logprobs for token in tokens if token.logprobs]
            choice["logprobs"] = _chat_logprobs(entries) if self._is_chat else self._text_logprobs(number, entries)
        if last.passages is not None:
            choice["passages"] = [asdict(passage) for passage in last.passages]
        self._begun.add(number)
        return choice

    def _call(self, number: int, call: Json, key: str) -> Json:
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        index = {"index": self._calls[number]} if key == "delta" else {}
        self._calls[number] += 1
        return call | index | {"function": function}

    def _text_logprobs(self, number: int, entries: list[list[Logprob]]) -> Json:
        offsets = []
        for chosen, *_ in entries:
            offsets.append(self._characters[number])
            self._characters[number] += len(chosen.token)
        return {
            "tokens": [own[0].token for own in entries],
            "token_logprobs": [own[0].logprob for own in entries],
            # Parts of characters are all spelt alike. In this order, the likeliest of them stays.
            "top_logprobs": [{other.token: other.logprob for other in [own[0], *own[:0:-1]]} for own in entries],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        parsers = [parser for job in self._jobs for parser in job.parsers.values()]
        generated = sum(parser.tokens for parser in parsers)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": sum(parser.reasoning_tokens for parser in parsers)},
        }


def _chat_logprobs(entries: list[list[Logprob]]) -> Json:
    content = [chosen._asdict() | {"top_logprobs": [own._asdict() for own in top]} for chosen, *top in entries]
    return {"content": content, "refusal": None}
