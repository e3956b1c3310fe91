"""`/v1/chat/completions` and `/v1/completions` on the wire: a chunk for each token, or one response for all."""

import json
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from infllm_plus.generation.request import Logprob
from infllm_plus.server.bodies import ChatBody, ChoicesBody
from infllm_plus.server.errors import ApiError
from infllm_plus.server.job import Job, Token
from infllm_plus.server.spellings import Spellings

Json = dict[str, Any]
_LEAST = -9999.0  # The protocol's stand-in for minus infinity, which JSON lacks.


class Wire:
    """One request's reply. `whole` gives it at once. `begin`, `add` and then `end` or `fail` give a stream's lines."""

    def __init__(self, body: ChoicesBody, jobs: Sequence[Job], model: str, spellings: Spellings) -> None:
        self._body, self._jobs, self._spellings, self._is_chat = body, jobs, spellings, isinstance(body, ChatBody)
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._head: Json = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._head |= {"warnings": jobs[0].warnings} if jobs[0].warnings else {}
        self.cached_tokens = 0
        # For each reply, what has been sent of it.
        self._begun: set[int] = set()
        self._calls, self._characters = Counter[int](), Counter[int]()

    def whole(self, tokens: Sequence[Token]) -> Json:
        replies = defaultdict(list)
        for token in tokens:
            replies[token.choice].append(token)
        choices = [self._choice(replies[number], "message") for number in sorted(replies)]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def begin(self) -> str:
        return ""

    def add(self, token: Token) -> str:
        """Nothing for a token that adds nothing yet, such as the first byte of a character."""
        is_news = token.deltas or token.logprobs or token.finish_reason or token.choice not in self._begun
        return self._chunk([self._choice([token], "delta")]) if is_news else ""

    def end(self) -> str:
        usage = self._chunk([], usage=self._usage()) if self._body.stream_options.include_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def fail(self, error: ApiError) -> str:
        return f"data: {json.dumps(error.body())}\n\n"

    def _chunk(self, choices: list[Json], **more: Any) -> str:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return f"data: {json.dumps(self._head | {'object': kind, 'choices': choices} | more)}\n\n"

    def _choice(self, tokens: Sequence[Token], key: str) -> Json:
        """`tokens` are of one reply. In a chat, what they say goes under `key`."""
        number, last = tokens[0].choice, tokens[-1]
        job, is_first = self._jobs[number // self._body.n], number not in self._begun
        deltas = [delta for token in tokens for delta in token.deltas]
        text, reasoning = ("".join(own.value for own in deltas if own.kind == kind) for kind in ("text", "reasoning"))
        choice: Json = {"index": number, "finish_reason": last.finish_reason, "logprobs": None}
        if self._is_chat:
            calls = [self._call(number, own.value, key) for own in deltas if own.kind == "tool_call"]
            choice[key] = {"role": "assistant"} if is_first else {}
            choice[key] |= {"content": None if calls and not text else text}
            choice[key] |= {name: own for name, own in (("reasoning_content", reasoning), ("tool_calls", calls)) if own}
        else:
            choice["text"] = (job.echo or "") * is_first + text
        if job.request.top_logprobs is not None:
            scored = [own for token in tokens for own in token.logprobs]
            unscored = job.request.prompt.ids[:1] if is_first and job.echo is not None else []
            choice["logprobs"] = (
                self._chat_logprobs(scored) if self._is_chat else self._logprobs(number, unscored, scored)
            )
        if last.passages is not None:
            choice["passages"] = [asdict(passage) for passage in last.passages]
        self._begun.add(number)
        return choice | (last.grounds or {})

    def _call(self, number: int, call: Json, key: str) -> Json:
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        index = {"index": self._calls[number]} if key == "delta" else {}
        self._calls[number] += 1
        return call | index | {"function": function}

    def _chat_logprobs(self, scored: list[Logprob]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text, spelt = self._spellings[token]
            return {"token": text, "logprob": max(logprob, _LEAST), "bytes": list(spelt)}

        content = [entry(*own[:2]) | {"top_logprobs": [entry(*other) for other in own.top]} for own in scored]
        return {"content": content, "refusal": None}

    def _logprobs(self, number: int, unscored: Sequence[int], scored: list[Logprob]) -> Json:
        """A prompt's first token is `unscored`, since nothing comes before it."""
        texts, offsets = [self._spellings[token][0] for token in [*unscored, *(own.token for own in scored)]], []
        for text in texts:
            offsets.append(self._characters[number])
            self._characters[number] += len(text)
        # Parts of characters are all spelt alike. In this order, the likeliest of them stays.
        tops = [{self._spellings[n][0]: max(p, _LEAST) for n, p in [own[:2], *own.top[::-1]]} for own in scored]
        blank: list[Any] = [None] * len(unscored)
        logprobs = blank + [max(own.logprob, _LEAST) for own in scored]
        return {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": blank + tops, "text_offset": offsets}

    def _usage(self) -> Json:
        parsers = [parser for job in self._jobs for parser in job.parsers]
        prompt, generated = sum(job.prompt_tokens for job in self._jobs), sum(parser.tokens for parser in parsers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": sum(parser.reasoning_tokens for parser in parsers)},
        }
