"""A text that a model has read, and that can be asked about without reading it again."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from infllm_plus.document import identity, storage
from infllm_plus.document.answer import Answer
from infllm_plus.document.generation import beam_count, generation_options
from infllm_plus.document.passages import Span, attended_tokens, cut_passages
from infllm_plus.document.prompt import REJOINED_CHARACTERS, PromptFormat
from infllm_plus.document.reply import ReplyDecoder, ReplyStreamer
from infllm_plus.errors import InputError, UnsupportedModelError
from infllm_plus.files import Source, check_question, check_text
from infllm_plus.hf.admission import admit
from infllm_plus.hf.cache import CACHE_ARGUMENT, CacheStats, MemoryCache
from infllm_plus.hf.installed import Patch, patch_of
from infllm_plus.plan.shape import Workload

# The last tokens are left for the question's call, since they may merge with what follows.
UNREAD_TOKENS = 4
_CACHE_PREFIX = "cache."


@dataclass(frozen=True)
class _Content:
    """`starts[i]` is the character of `text` at which the token `ids[i]` starts."""

    text: str
    sources: tuple[Source, ...]
    ids: list[int]
    starts: list[int]

    def character_at(self, token: int) -> int:
        return self.starts[token] if token < len(self.starts) else len(self.text)


class Document:
    """Make one with `Document.read` or `Document.load`. Asking never changes it."""

    def __init__(self, model: Any, tokenizer: Any, content: _Content, cache: MemoryCache) -> None:
        self._model, self._tokenizer, self._content, self._cache = model, tokenizer, content, cache
        self._patch = _require_patch(model)
        self._format = PromptFormat(tokenizer, self._patch.config.conv_type)

    @classmethod
    def read(
        cls, model: Any, tokenizer: Any, text: str, *, sources: Sequence[Source] = (), progress: bool = True
    ) -> "Document":
        """Run a patched model over `text`. `sources`, from `read_files`, put file names and pages on passages."""
        check_text(text, "The document")
        patch = _require_patch(model)
        ids, starts = PromptFormat(tokenizer, patch.config.conv_type).encode_document(text)
        admit(patch, patch.setup, Workload(((0, len(ids)),), rows=2))  # A question gets a window of its own.
        cache = MemoryCache(model)
        _read_into(cache, model, ids[:-UNREAD_TOKENS], progress)
        return cls(model, tokenizer, _Content(text, tuple(sources), ids, starts), cache)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], model: Any, tokenizer: Any) -> "Document":
        """Map a saved document into memory. It must have been read by the same model, tokenizer and sizes."""
        saved = storage.read_manifest(Path(folder))
        identity.check_same(saved["identity"], identity.describe(model, tokenizer, _require_patch(model)), str(folder))
        tensors = storage.map_tensors(Path(folder), saved)
        sources = tuple(Source(**source) for source in saved["sources"])
        content = _Content(saved["text"], sources, tensors.pop("ids").tolist(), tensors.pop("starts").tolist())
        state = {name.removeprefix(_CACHE_PREFIX): tensor for name, tensor in tensors.items()}
        cache = MemoryCache.import_state(model, state, saved["cache"]) if saved["cache"] else MemoryCache(model)
        return cls(model, tokenizer, content, cache)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write to a new or empty folder, or replace an earlier save there atomically."""
        state, cache = self._cache.export_state() if self._cache.get_seq_length() else ({}, None)
        tensors = {_CACHE_PREFIX + name: tensor for name, tensor in state.items()}
        tensors |= {"ids": torch.tensor(self._content.ids), "starts": torch.tensor(self._content.starts)}
        content = {
            "identity": identity.describe(self._model, self._tokenizer, self._patch),
            "sources": [asdict(source) for source in self._content.sources],
            "cache": cache,
            "text": self.text,
        }
        storage.save(Path(folder), tensors, content)

    def ask(
        self,
        question: str,
        max_new_tokens: int = 64,
        answer_prefix: str = "",
        *,
        stream: Callable[[str], object] | None = None,
        **generation: Any,
    ) -> Answer:
        """Answer one question. `stream` gets each new piece of text; other keywords go to `generate()`."""
        check_question(question, answer_prefix)
        model, content, config = self._model, self._content, self._patch.config
        generation["max_new_tokens"] = max_new_tokens
        decoder = ReplyDecoder(self._tokenizer, follows_text=bool(answer_prefix))
        streamer = None if stream is None else ReplyStreamer(decoder, stream)
        options = generation_options(model, self._tokenizer, config.conv_type, streamer, generation)
        kept, question_ids = self._format.encode_question(self.text, content.ids, question, answer_prefix)
        _check_length(question_ids, self._patch)
        if config.type != "origin":
            options["question_tokens"] = len(question_ids)

        beams, asked = beam_count(model, options), kept + len(question_ids)
        admit(self._patch, self._patch.setup, Workload(((kept, asked),), rows=beams, question=len(question_ids)))
        cache = self._cache.fork()
        if kept < cache.get_seq_length():
            cache.crop(kept - cache.get_seq_length())
        if beams > 1:
            cache.batch_repeat_interleave(beams)
        ids = torch.tensor([content.ids[:kept] + question_ids], device=model.device)
        with cache.trace() as trace:
            output = model.generate(ids, attention_mask=torch.ones_like(ids), **{CACHE_ARGUMENT: cache}, **options)

        text = decoder.decode(output[0, ids.shape[1] :].tolist())
        tokens = [Span(0, kept)] if config.type == "origin" else attended_tokens(trace, self._patch.sizes, kept)
        passages = cut_passages(self.text, [self._in_characters(span, kept) for span in tokens], content.sources)
        return Answer(question, text, passages, len(self.text), answer_prefix)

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

    def _in_characters(self, span: Span, question_start: int) -> Span:
        start = self._content.character_at(span.start) if span.start else 0
        end = self._content.character_at(span.end) if span.end < question_start else len(self.text)
        return span._replace(start=start, end=end)


def check_question_fits(model: Any, tokenizer: Any, text: str, question: str, answer_prefix: str) -> None:
    """Refuse a question that `ask` would find too long, without reading `text` first."""
    patch, end = _require_patch(model), text[-REJOINED_CHARACTERS:]
    prompt = PromptFormat(tokenizer, patch.config.conv_type)
    _check_length(prompt.encode_question(end, prompt.encode_document(end)[0], question, answer_prefix)[1], patch)


def _check_length(question_ids: list[int], patch: Patch) -> None:
    if patch.config.type != "origin" and len(question_ids) > (n_local := patch.sizes.n_local):
        raise InputError(
            f"The question is {len(question_ids):,} tokens long with its template and answer prefix, but the local "
            f"window holds {n_local:,}. Shorten it, move its material into the document, or raise n_local."
        )


def _read_into(cache: MemoryCache, model: Any, ids: list[int], progress: bool) -> None:
    """Every call is whole steps, and the rest comes last, so `chunk_size` does not change where steps fall."""
    sizes = _require_patch(model).sizes
    step = sizes.exc_block_size
    whole = len(ids) - len(ids) % step
    cuts = sorted({*range(0, whole, max(1, sizes.chunk_size // step) * step), whole, len(ids)})
    with torch.no_grad(), tqdm(total=len(ids), desc="Reading", unit="token", disable=not progress) as bar:
        for start, end in pairwise(cuts):
            piece = torch.tensor([ids[start:end]], device=model.device)
            model(piece, **{CACHE_ARGUMENT: cache}, use_cache=True, read_only=True, logits_to_keep=1)
            bar.update(end - start)


def _require_patch(model: Any) -> Patch:
    if (patch := patch_of(model)) is None:
        raise UnsupportedModelError("The model is not patched. Call patch_model(model) first, or use load_model.")
    return patch
