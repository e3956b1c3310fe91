"""A text that a model has read, and that can be asked about without reading it again."""

import os
import warnings
from array import array
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from infllm_plus.config.counts import DefaultLimit
from infllm_plus.document import identity, storage
from infllm_plus.document.answer import Answer, answer_of
from infllm_plus.document.content import Content
from infllm_plus.document.generation import as_tensor, generate_reply, prepare_reply
from infllm_plus.document.passages import Extent, cut_passages
from infllm_plus.document.reading import read_into
from infllm_plus.engine.admission import admit
from infllm_plus.engine.patch import Patch, require_patch
from infllm_plus.errors import InputError
from infllm_plus.files import Source, check_question, check_text
from infllm_plus.hf.cache import CacheStats, MemoryCache
from infllm_plus.plan.shape import Workload
from infllm_plus.text.prompt import REJOINED_CHARACTERS, PromptFormat
from infllm_plus.text.templates import Options, merged_options
from infllm_plus.text.tokens import int_array

# The last tokens are left for the question's call, since they may merge with what follows.
UNREAD_TOKENS = 4
_ANSWER_TOKENS = DefaultLimit(64)
_CACHE_PREFIX = "cache."


class Document:
    """Make one with `Document.read` or `Document.load`. Asking never changes it."""

    def __init__(self, model: Any, tokenizer: Any, content: Content, cache: MemoryCache) -> None:
        self._model, self._tokenizer, self._content, self._cache = model, tokenizer, content, cache
        self._patch = require_patch(model)
        config = self._patch.config
        options = merged_options(config.chat_template_kwargs, None) if content.options is None else content.options
        self._format = PromptFormat(tokenizer, config.conv_type, content.system, options)

    @classmethod
    def read(
        cls,
        model: Any,
        tokenizer: Any,
        text: str,
        *,
        sources: Sequence[Source] = (),
        system: str | None = None,
        chat_template_kwargs: Options | None = None,
        progress: bool = True,
    ) -> "Document":
        """Run a patched model over `text`. `sources`, from `read_files`, put file names and pages on passages."""
        check_text(text, "The document")
        if system is not None:
            check_text(system, "The system prompt")
        config = require_patch(model).config
        options = merged_options(config.chat_template_kwargs, chat_template_kwargs)
        ids, starts = PromptFormat(tokenizer, config.conv_type, system, options).encode_document(text)
        content = Content(text, tuple(sources), ids, starts, system, options)
        return cls(model, tokenizer, content, _read_on(MemoryCache(model), model, ids, progress))

    @classmethod
    def load(cls, folder: str | os.PathLike[str], model: Any, tokenizer: Any) -> "Document":
        """Map a saved document into memory. It must have been read by the same model, tokenizer and sizes."""
        current = identity.describe(model, tokenizer, require_patch(model))
        with storage.locked(Path(folder)):
            saved = storage.read_manifest(Path(folder))
            identity.check_same(saved["identity"], current, str(folder))
            tensors = (file := storage.TensorFile(Path(folder), saved)).map()
        sources = tuple(Source(**source) for source in saved["sources"])
        ids, starts = int_array(tensors.pop("ids")), int_array(tensors.pop("starts"))
        content = Content(saved["text"], sources, ids, starts, saved.get("system"), saved.get("options", {}), file)
        state = {name.removeprefix(_CACHE_PREFIX): tensor for name, tensor in tensors.items()}
        cache = MemoryCache.import_state(model, state, saved["cache"]) if saved["cache"] else MemoryCache(model)
        # It keeps its template options, but for those that the config has changed since.
        then, now = saved.get("configured_options") or {}, dict(require_patch(model).config.chat_template_kwargs or {})
        changes = {key: value for key, value in now.items() if (key, value) not in then.items()}
        return with_prompt(cls(model, tokenizer, content, cache), None, changes)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write to a new or empty folder, or replace an earlier save there atomically."""
        self._content.check_file()
        state, cache = self._cache.export_state() if self._cache.get_seq_length() else ({}, None)
        tensors = {_CACHE_PREFIX + name: tensor for name, tensor in state.items()}
        tensors["ids"] = as_tensor(self._content.ids)
        tensors["starts"] = as_tensor(self._content.starts)
        content = {
            "identity": identity.describe(self._model, self._tokenizer, self._patch),
            "sources": [asdict(source) for source in self._content.sources],
            "cache": cache,
            "system": self._content.system,
            "options": self._format.options,
            "configured_options": self._patch.config.chat_template_kwargs,
            "text": self.text,
        }
        storage.save(Path(folder), tensors, content)

    def ask(
        self,
        question: str,
        max_new_tokens: int = _ANSWER_TOKENS,
        answer_prefix: str = "",
        *,
        stream: Callable[[str], object] | None = None,
        stream_reasoning: Callable[[str], object] | None = None,
        max_reasoning_tokens: int | None = None,
        chat_template_kwargs: Options | None = None,
        **generation: Any,
    ) -> Answer:
        """Answer one question. `stream` gets each new piece of its text, and `stream_reasoning` of its reasoning.

        `max_reasoning_tokens` gives reasoning a budget beside `max_new_tokens`. Other keywords go to `generate()`.
        """
        check_question(question, answer_prefix)
        self._content.check_file()
        content, prompt = self._content, self._format.varied(None, chat_template_kwargs)
        if prompt.opening != self._format.opening:
            raise InputError(
                "These chat_template_kwargs change the text before the document, which is already read. "
                "Give them to Document.read instead."
            )
        generation |= {"max_new_tokens": max_new_tokens, "max_reasoning_tokens": max_reasoning_tokens}
        generation |= {"stream": stream, "stream_reasoning": stream_reasoning}
        reply = prepare_reply(self._model, prompt, prompt.cue(answer_prefix), generation, prefix=answer_prefix)
        kept, question_ids = prompt.encode_question(self.text, content.ids, question, answer_prefix, _room(self._patch))
        attended = generate_reply(self._model, self._cache, content.ids[:kept] + question_ids, kept, reply)
        passages = cut_passages(self.text, [self._in_characters(extent, kept) for extent in attended], content.sources)
        return answer_of(reply.parser, question, passages, len(self.text), answer_prefix)

    @property
    def text(self) -> str:
        return self._content.text

    @property
    def tokens(self) -> int:
        """The document's length, with the opening of the chat template."""
        return len(self._content.ids)

    def stats(self) -> CacheStats:
        """The memory that the document holds, as `MemoryCache.stats` reports it."""
        return self._cache.stats()

    def __repr__(self) -> str:
        return f"Document({len(self.text):,} characters, {self.tokens:,} tokens)"

    def _in_characters(self, extent: Extent, question_start: int) -> Extent:
        start = self._content.character_at(extent.start) if extent.start else 0
        end = self._content.character_at(extent.end) if extent.end < question_start else len(self.text)
        return extent._replace(start=start, end=end)


def with_prompt(document: Document, system: str | None, options: Options | None, progress: bool = True) -> Document:
    """`document` under this system prompt, if it is not None, and with these template options over its own."""
    if (prompt := document._format.varied(system, options)) is document._format:
        return document
    model, cache = document._model, document._cache
    content = replace(document._content, system=prompt.system, options=prompt.options)
    if prompt.opening != document._format.opening:
        cause = "this system prompt" if prompt.system != document._format.system else "these tools or template options"
        warnings.warn(
            f"The text before the document differs under {cause}, so the document is being read again. "
            "Give the same when it is first read.",
            stacklevel=3,
        )
        ids, starts = prompt.encode_document(content.text)
        content = replace(content, ids=ids, starts=starts, file=None)
        cache = _read_on(MemoryCache(model), model, ids, progress)
    return Document(model, document._tokenizer, content, cache)


def check_question_fits(model: Any, tokenizer: Any, text: str, question: str, answer_prefix: str) -> None:
    """Refuse a question that `ask` would find too long, without reading `text` first."""
    patch, end = require_patch(model), text[-REJOINED_CHARACTERS:]
    prompt = PromptFormat(tokenizer, patch.config.conv_type, None, patch.config.chat_template_kwargs)
    prompt.encode_question(end, prompt.encode_document(end)[0], question, answer_prefix, _room(patch))


def _room(patch: Patch) -> int | None:
    return patch.sizes.n_local if patch.setup.method.is_bounded else None


def _read_on(cache: MemoryCache, model: Any, ids: array, progress: bool) -> MemoryCache:
    """`cache` holds the first of a document's `ids`, in whole steps."""
    patch, held = require_patch(model), cache.get_seq_length()
    admit(patch, patch.setup, Workload(((held, len(ids)),), rows=2))  # A question gets a window of its own.
    read_into(cache, model, ids[held:-UNREAD_TOKENS], progress)
    return cache
