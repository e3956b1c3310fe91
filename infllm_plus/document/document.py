"""A text that a model has read, and that can be asked about without reading it again."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from infllm_plus.document import identity, storage
from infllm_plus.document.answer import Answer
from infllm_plus.document.content import Content
from infllm_plus.document.generation import DefaultLimit, as_tensor, generate_reply, generation_options
from infllm_plus.document.passages import Extent, cut_passages
from infllm_plus.document.reading import read_into
from infllm_plus.files import Source, check_question, check_text
from infllm_plus.hf.admission import admit
from infllm_plus.hf.cache import CacheStats, MemoryCache
from infllm_plus.hf.installed import Patch, require_patch
from infllm_plus.plan.shape import Workload
from infllm_plus.text.prompt import REJOINED_CHARACTERS, PromptFormat
from infllm_plus.text.reply import ReplyDecoder, ReplyStreamer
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
        self._format = PromptFormat(tokenizer, self._patch.config.conv_type, content.system)

    @classmethod
    def read(
        cls,
        model: Any,
        tokenizer: Any,
        text: str,
        *,
        sources: Sequence[Source] = (),
        system: str | None = None,
        progress: bool = True,
    ) -> "Document":
        """Run a patched model over `text`. `sources`, from `read_files`, put file names and pages on passages."""
        check_text(text, "The document")
        if system is not None:
            check_text(system, "The system prompt")
        patch = require_patch(model)
        ids, starts = PromptFormat(tokenizer, patch.config.conv_type, system).encode_document(text)
        admit(patch, patch.setup, Workload(((0, len(ids)),), rows=2))  # A question gets a window of its own.
        cache = MemoryCache(model)
        read_into(cache, model, ids[:-UNREAD_TOKENS], progress)
        return cls(model, tokenizer, Content(text, tuple(sources), ids, starts, system), cache)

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
        content = Content(saved["text"], sources, ids, starts, saved.get("system"), file=file)
        state = {name.removeprefix(_CACHE_PREFIX): tensor for name, tensor in tensors.items()}
        cache = MemoryCache.import_state(model, state, saved["cache"]) if saved["cache"] else MemoryCache(model)
        return cls(model, tokenizer, content, cache)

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
        **generation: Any,
    ) -> Answer:
        """Answer one question. `stream` gets each new piece of text; other keywords go to `generate()`."""
        check_question(question, answer_prefix)
        self._content.check_file()
        model, content, config = self._model, self._content, self._patch.config
        generation["max_new_tokens"] = max_new_tokens
        decoder = ReplyDecoder(self._tokenizer, follows_text=bool(answer_prefix))
        streamer = None if stream is None else ReplyStreamer(decoder, stream)
        options = generation_options(model, self._tokenizer, config.conv_type, streamer, generation)
        kept, question_ids = self._format.encode_question(
            self.text, content.ids, question, answer_prefix, _room(self._patch)
        )
        reply = generate_reply(model, self._cache, content.ids[:kept] + question_ids, kept, decoder, options)
        extents = [self._in_characters(extent, kept) for extent in reply.attended]
        passages = cut_passages(self.text, extents, content.sources)
        return Answer(question, reply.text, passages, len(self.text), answer_prefix, reply.is_cut)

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


def with_system(document: Document, system: str | None, progress: bool = True) -> Document:
    """`document` under this system prompt; None keeps its own."""
    content = document._content
    if system in (None, content.system):
        return document
    warnings.warn(
        "The document was not read under this system prompt, which stands before it, so it is being read again. "
        "Give the system prompt when the document is first read.",
        stacklevel=3,
    )
    model, tokenizer = document._model, document._tokenizer
    return Document.read(model, tokenizer, content.text, sources=content.sources, system=system, progress=progress)


def check_question_fits(model: Any, tokenizer: Any, text: str, question: str, answer_prefix: str) -> None:
    """Refuse a question that `ask` would find too long, without reading `text` first."""
    patch, end = require_patch(model), text[-REJOINED_CHARACTERS:]
    prompt = PromptFormat(tokenizer, patch.config.conv_type)
    prompt.encode_question(end, prompt.encode_document(end)[0], question, answer_prefix, _room(patch))


def _room(patch: Patch) -> int | None:
    return None if patch.config.type == "origin" else patch.sizes.n_local
