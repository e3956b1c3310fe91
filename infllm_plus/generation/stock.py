"""Replies from transformers' own `generate()`: beam search, assistants, and the other methods that only it has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import StoppingCriteriaList

from infllm_plus.generation.ids import as_tensor
from infllm_plus.generation.request import Progress, Request, end_tokens
from infllm_plus.hf.cache import MemoryCache
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.text.reply import Delta, ReplyParser


def generate_reply(model: Any, request: Request, cache: MemoryCache, question_tokens: int | None) -> None:
    """Fill the request's one reply. `cache` holds the start of its prompt."""
    (reply,), sampling = request.replies, request.sampling
    parser, options = reply.parser, dict(sampling.options)
    if (sampling.option(model, "num_beams") or 1) == 1:  # A beam's tokens are not certain until the end.
        options = watched(options, [parser], lambda delta: request.listener(Progress(reply, [delta], [], False)))
    ids = as_tensor(request.prompt.ids[:])[None].to(model.device)
    ours = {CACHE_ARGUMENT: cache, "question_tokens": question_tokens, "attention_mask": torch.ones_like(ids)}
    with cache.trace() as reply.selections:
        new = model.generate(ids, **sampling.keywords(**options) | ours)[0, ids.shape[1] :].tolist()
    if not parser.is_done:
        parser.feed(new)
        parser.finish()
    parser.is_cut &= new[parser.tokens - 1] not in end_tokens(sampling.option(model, "eos_token_id"))


def watched(
    options: dict[str, Any], parsers: Sequence[ReplyParser], callback: Callable[[Delta], object] | None = None
) -> dict[str, Any]:
    """`options` under which `generate()` feeds each row's parser, and stops when they are done."""
    streamer = ReplyStreamer(parsers, callback, options.get("streamer"))
    criteria = StoppingCriteriaList([*(options.get("stopping_criteria") or []), streamer])
    most = max(parser.most_tokens for parser in parsers)
    return options | {"streamer": streamer, "stopping_criteria": criteria, "max_new_tokens": most}


class ReplyStreamer:
    """Feeds a parser for each row of `generate()`. Pass it as the streamer, and as a stopping criterion."""

    def __init__(
        self, parsers: Sequence[ReplyParser], callback: Callable[[Delta], object] | None = None, inner: Any = None
    ) -> None:
        """`inner` is another streamer, which gets the same tokens."""
        self._parsers, self._callback, self._inner = parsers, callback, inner
        self._has_prompt = False

    def put(self, tokens: Any) -> None:
        if self._inner is not None:
            self._inner.put(tokens)
        if self._has_prompt:  # It comes first.
            for parser, row in zip(self._parsers, tokens.reshape(len(self._parsers), -1).tolist(), strict=True):
                self._send(parser.feed(row))
        self._has_prompt = True

    def end(self) -> None:
        if self._inner is not None:
            self._inner.end()
        for parser in self._parsers:
            self._send(parser.finish())

    def __call__(self, rows: Any, *_: Any, **__: Any) -> Any:
        return rows.new_tensor([parser.is_done for parser in self._parsers]).bool()

    def _send(self, deltas: list[Delta]) -> None:
        if self._callback is not None:
            for delta in deltas:
                self._callback(delta)
