"""All that this benchmark knows of the library's internals: how a text is tokenized, read, asked and selected from."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from benchmark.bm25 import Span
from benchmark.provenance import describe_heads
from benchmark.questions.measures import Retrieval
from benchmark.recall.answering import GREEDY
from benchmark.recall.reading import SharedReading, fork_point
from benchmark.replies import Reply, generate_replies
from infllm_plus import Config, Document, MemoryCache, patch_model
from infllm_plus.config import Sizes, derive_sizes
from infllm_plus.document.content import Content
from infllm_plus.document.identity import stored_settings
from infllm_plus.document.passages import Extent, attended_tokens, cut_passages
from infllm_plus.document.reading import UNREAD_TOKENS
from infllm_plus.document.search import search_segments
from infllm_plus.engine.patch import require_patch
from infllm_plus.generation import Loop, make_request
from infllm_plus.generation.prefixes import Prefixes
from infllm_plus.generation.prompt import question_prompt
from infllm_plus.hf.state import Selection
from infllm_plus.methods.step import Marks
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.search.pack import fitting
from infllm_plus.text.prompt import PromptFormat
from infllm_plus.text.reply import ReplyParser
from infllm_plus.text.templates import stop_ids


def sizes_of(model: Any, config: Config) -> Sizes:
    return derive_sizes(config, require_patch(model).trained_window)


def tokenize(tokenizer: Any, config: Config, text: str) -> Content:
    """The tokens that `Document.read` would make, with the chat template's opening."""
    return Content(
        text, (), *PromptFormat(tokenizer, config.conv_type, None, config.chat_template_kwargs).encode_document(text)
    )


def in_characters(content: Content, tokens: Span) -> Span:
    return content.character_at(tokens[0]), content.character_at(tokens[1])


def passages_of(content: Content, ranked: Sequence[Span]) -> list[Span]:
    """The passages that `Document.ask` would cite for these ranges of tokens. Both have the best first."""
    return _passages(content, [Extent(*span, -rank, True) for rank, span in enumerate(ranked)])


class Reader:
    """Reads one text. Configs that store the same share a reading, as `ask` and `generate()` do."""

    def __init__(self, model: Any, tokenizer: Any, content: Content, budgets: Sequence[int]) -> None:
        self._model, self._tokenizer, self._content, self._budgets = model, tokenizer, content, budgets
        self._shared = SharedReading()
        self._seconds: dict[str, float] = {}

    def read(self, config: Config, via_ask: bool) -> dict[str, Any]:
        """Get ready for questions, and say what that costs."""
        patch, ids = require_patch(patch_model(self._model, config)), self._content.ids.tolist()
        # generate() gets the text's last step with the question, so nothing tells it where the question starts.
        point, started = fork_point(self._model, len(ids), steps_before_end=1), time.perf_counter()
        cache = self._shared.read(self._model, ids[: -UNREAD_TOKENS if via_ask else point], shared=point)
        seconds = self._seconds.setdefault(
            str([stored_settings(patch), config.read_layers]), time.perf_counter() - started
        )
        stats, self._via_ask = cache.stats(), via_ask
        self._cache: Any = _TracingCache.import_state(self._model, *cache.export_state())
        stored = stats.device_bytes + stats.host_bytes + stats.disk_bytes
        return {"seconds": seconds, "stored_bytes": stored, "index_bytes": stats.index_bytes} | describe_heads(
            self._model
        )

    def ask(self, text: str, wants_reply: bool, **limits: Any) -> tuple[Retrieval, Reply | None]:
        patch, content, cache = require_patch(self._model), self._content, self._cache
        prompt = PromptFormat(self._tokenizer, patch.config.conv_type, None, patch.config.chat_template_kwargs)
        reply: Reply | None = None
        if self._via_ask and patch.setup.method.rereads:
            return self._search(prompt, text, limits if wants_reply else None)
        asked = question_prompt(prompt, patch.sizes, text, content, "", is_bounded=self._via_ask)
        with cache.tracing:
            if self._via_ask:
                loop = Loop(self._model, self._tokenizer, Prefixes(cache, content.ids))
                (request,) = loop.generate([make_request(self._model, asked, limits | GREEDY)])
                reply, cache.selections = request.result().parser, request.result().selections
            else:
                reply = self._generate(prompt, asked.ids[:].tolist(), asked.cue, limits)
        question = range(asked.ids.kept if self._via_ask else cache.selections[0].position, len(asked.ids))
        window = patch.setup.method.window_start(patch.sizes, question, Marks())
        first = _passages(content, attended_tokens(cache.selections, patch.sizes, question.start, window))[0]
        # The first selection is the prompt's. Later ones are renewals, which also know the start of the answer.
        selection = cache.selections[0]
        ranked = sorted(zip(selection.ranges, selection.scores, strict=True), key=lambda pair: -pair[1])
        return Retrieval(self._within_budgets([span for span, _ in ranked]), first), reply

    def _search(self, prompt: PromptFormat, text: str, limits: dict[str, Any] | None) -> tuple[Retrieval, Reply | None]:
        """Under reread the whole model runs only after the search, and only if there are `limits` for an answer."""
        model, content = self._model, self._content
        segments = search_segments(model, self._cache, content, prompt, text, max(self._budgets), as_ask=True)
        ranked = [(start, stop) for start, stop, _ in segments]
        reply = limits and Document(model, self._tokenizer, content, self._cache).ask(text, **limits, **GREEDY)
        return Retrieval(self._within_budgets(ranked), next(iter(passages_of(content, ranked)), (0, 0))), reply or None

    def _within_budgets(self, ranked: Sequence[Span]) -> dict[int, list[Span]]:
        """For each budget, the characters of those `ranked` ranges of tokens that a search would pack into it."""
        spans, lengths = [in_characters(self._content, span) for span in ranked], [end - start for start, end in ranked]
        return {budget: sorted(spans[n] for n in fitting(lengths, budget)) for budget in self._budgets}

    def _generate(self, prompt: PromptFormat, ids: list[int], cue: str | None, limits: dict[str, Any]) -> Reply:
        stops = stop_ids(self._model, self._tokenizer, prompt.conv_type)
        reply = ReplyParser(self._tokenizer, cue, end_ids=stops, **limits)
        row = torch.tensor([ids], device=self._model.device)
        generate_replies(
            self._model,
            row,
            [reply],
            limits["max_new_tokens"],
            attention_mask=torch.ones_like(row),
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
            **GREEDY,
            **{CACHE_ARGUMENT: self._cache.fork()},
        )
        return reply


class _TracingCache(MemoryCache):
    """Records the selections of its latest fork, until `tracing` is closed."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.tracing = ExitStack()
        self.selections: list[Selection] = []

    def fork(self) -> MemoryCache:
        fork = super().fork()
        self.selections = self.tracing.enter_context(fork.trace())
        return fork


def _passages(content: Content, extents: Sequence[Extent]) -> list[Span]:
    spans = [Extent(*in_characters(content, (start, end)), score, selected) for start, end, score, selected in extents]
    return [(passage.start, passage.end) for passage in cut_passages(content.text, spans)]
