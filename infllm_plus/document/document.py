"""A text that a model has read, and that can be asked about without reading it again."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from infllm_plus.config.counts import DefaultLimit
from infllm_plus.document import identity, storage
from infllm_plus.document.adapters import adapter_layers, adapters_of, check_adapters
from infllm_plus.document.answer import Answer
from infllm_plus.document.answering import Answering
from infllm_plus.document.content import Content
from infllm_plus.document.passages import Passage
from infllm_plus.document.reading import UNREAD_TOKENS, catch_up, read_changed, read_document
from infllm_plus.document.search import check_can_search, passages_of, search_segments
from infllm_plus.document.whole import answer_whole
from infllm_plus.engine.patch import require_patch
from infllm_plus.errors import InputError
from infllm_plus.files import Source, check_question, check_text, updating
from infllm_plus.files.escaping import printable_name
from infllm_plus.generation import Loop
from infllm_plus.generation.ids import as_tensor
from infllm_plus.generation.loop import PLACES
from infllm_plus.generation.prefixes import Prefixes
from infllm_plus.generation.prompt import question_prompt
from infllm_plus.hf.cache import CacheStats, MemoryCache, require_state
from infllm_plus.index.sentences import spelling_of
from infllm_plus.text.prompt import REJOINED_CHARACTERS, PromptFormat
from infllm_plus.text.templates import Options, merged_options
from infllm_plus.text.tokens import int_array
from infllm_plus.whole.reader import Reader
from infllm_plus.whole.routing import route

_ANSWER_TOKENS = DefaultLimit(64)
_CACHE_PREFIX = "cache."


class Document:
    """Make one with `Document.read` or `Document.load`. Asking never changes it."""

    def __init__(self, model: Any, tokenizer: Any, content: Content, cache: MemoryCache) -> None:
        if content.check_model is None:
            then = adapters_of(model)
            content = replace(content, check_model=lambda: check_adapters(then, adapters_of(model), "The document"))
        self._model, self._tokenizer, self._content, self._cache = model, tokenizer, content, cache
        self._patch = require_patch(model)
        config = self._patch.config
        options = merged_options(config.chat_template_kwargs, None) if content.options is None else content.options
        self._format = PromptFormat(tokenizer, config.conv_type, content.system, options, content.read_at)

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
        prompt = PromptFormat(tokenizer, config.conv_type, system, options)
        ids, starts = prompt.encode_document(text)
        content = Content(text, tuple(sources), ids, starts, system, options, read_at=prompt.template.now)
        return cls(model, tokenizer, content, read_document(model, tokenizer, ids, progress))

    @classmethod
    def load(cls, folder: str | os.PathLike[str], model: Any, tokenizer: Any) -> "Document":
        """Map a saved document into memory. It must have been read by the same model, tokenizer and sizes."""
        current = identity.describe(model, tokenizer, require_patch(model))
        with storage.locked(Path(folder)):
            saved = storage.read_manifest(Path(folder))
            identity.check_same(saved["identity"], current, printable_name(folder))
            tensors = (file := storage.TensorFile(Path(folder), saved)).map()
        sources = tuple(Source(**source) for source in saved["sources"])
        ids, starts = int_array(tensors.pop("ids")), int_array(tensors.pop("starts"))
        system, options = saved["system"], saved["options"]
        read_at = datetime.fromisoformat(saved["read_at"]) if saved["read_at"] else None
        content = Content(saved["text"], sources, ids, starts, system, options, file, read_at)
        content.summaries.update(saved["summaries"])
        state = {name.removeprefix(_CACHE_PREFIX): tensor for name, tensor in tensors.items()}
        if saved["cache"]:  # Before format 3, only the cache of `reread` had ids of its own.
            state.setdefault("ids", as_tensor(ids)[: saved["cache"]["tokens"]])
        cache = MemoryCache.import_state(model, state, saved["cache"]) if saved["cache"] else MemoryCache(model)
        if saved["identity"]["adapters"] is None and adapter_layers(model):
            warnings.warn(
                f"{printable_name(folder)} does not say under which adapter it was read, so it is being read again. "
                "Save it anew.",
                stacklevel=2,
            )
            cache = read_document(model, tokenizer, ids, progress=True)
        require_state(cache).spell_with(spelling_of(tokenizer))  # A save of format 1 or 2 gains its word index here.
        # It keeps its template options, but for those that the config has changed since.
        then, now = saved["configured_options"] or {}, dict(require_patch(model).config.chat_template_kwargs or {})
        changes = {key: value for key, value in now.items() if (key, value) not in then.items()}
        return with_prompt(cls(model, tokenizer, content, cache), None, changes)

    def extend(self, text: str, sources: Sequence[Source] = (), *, progress: bool = True) -> "Document":
        """A new document for `self.text + text`, as `read` would give it. The two share their stored blocks.

        `sources` count from the start of `text`. Up to the first of them, it continues this document's last source.
        """
        old = self._content
        check_text(text, "The new text", may_be_blank=True)
        check_text(whole := old.text + text, "The document")
        old.check_file()
        kept, ids, starts = self._format.encode_extension(old.text, old.ids, old.starts, text)
        moved = tuple(replace(source, start=len(old.text) + source.start) for source in sources)
        content = replace(old, text=whole, sources=old.sources + moved, ids=ids, starts=starts)
        content = replace(content, summaries=dict(old.summaries))
        cache = read_document(self._model, self._tokenizer, ids, progress, self._cache, kept)
        return Document(self._model, self._tokenizer, content, cache)

    def update(
        self, text: str, sources: Sequence[Source], *, remove: Collection[str] = (), progress: bool = True
    ) -> "Document":
        """A new document in which `sources` replace those of the same name or file, as in `update(*read_files(paths))`.

        Other files are added, and those named in `remove` go. What lies before the first change is not read again.
        """
        old = self._content
        check_text(text, "The new text", may_be_blank=True)
        new = updating.merge(old.text, old.sources, text, sources, [remove] if isinstance(remove, str) else remove)
        check_text(new.text, "The document")
        old.check_file()
        content, cache = replace(old, sources=new.sources), self._cache
        if new.text != old.text:
            ids, starts = self._format.encode_document(new.text)
            # A summary of what was removed must not stay behind, and be saved.
            content = replace(content, text=new.text, ids=ids, starts=starts, summaries={})
            cache = read_changed(self._model, self._tokenizer, ids, progress, cache, old.ids)
        return Document(self._model, self._tokenizer, content, cache)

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
            "read_at": self._content.read_at and self._content.read_at.isoformat(),
            "summaries": dict(self._content.summaries),
            "text": self.text,
        }
        storage.save(Path(folder), tensors, content)

    def ask(
        self,
        question: str,
        max_new_tokens: int = _ANSWER_TOKENS,
        answer_prefix: str = "",
        *,
        scope: str = "auto",
        progress: bool = True,
        on_support: Callable[[bool], object] | None = None,
        stream: Callable[[str], object] | None = None,
        stream_reasoning: Callable[[str], object] | None = None,
        max_reasoning_tokens: int | None = None,
        chat_template_kwargs: Options | None = None,
        **generation: Any,
    ) -> Answer:
        """Answer one question. `stream` gets each new piece of its text, and `stream_reasoning` of its reasoning.

        It rests on "passages" or on the "whole" text, as `scope` or else `scope_of` says. `on_support` is told
        `answer.is_supported` before anything is streamed.
        `max_reasoning_tokens` gives reasoning a budget beside `max_new_tokens`. Other keywords go to `generate()`.
        """
        generation |= {"max_new_tokens": max_new_tokens, "max_reasoning_tokens": max_reasoning_tokens}
        generation |= {"stream": stream, "stream_reasoning": stream_reasoning, "on_support": on_support}
        (answer,) = self._answers([question], answer_prefix, chat_template_kwargs, generation, scope, progress)
        return answer

    def ask_many(
        self,
        questions: Iterable[str],
        max_new_tokens: int = _ANSWER_TOKENS,
        answer_prefix: str = "",
        *,
        scope: str = "auto",
        progress: bool = True,
        on_answer: Callable[[Answer], object] | None = None,
        max_reasoning_tokens: int | None = None,
        chat_template_kwargs: Options | None = None,
        **generation: Any,
    ) -> list[Answer]:
        """What `ask` gives for each question, in batches that fit the budgets. `on_answer` gets them as they come.

        Under sampling, beam search and callbacks such as a logits processor, a batch holds one question.
        """
        if isinstance(questions, str) or not isinstance(questions, Iterable):
            raise InputError("ask_many takes a list of questions. For one question, call ask.")
        if generation.keys() & {"stream", "stream_reasoning", "on_support"}:
            raise InputError("ask_many cannot stream. Pass on_answer to get each answer when it is ready, or call ask.")
        generation |= {"max_new_tokens": max_new_tokens, "max_reasoning_tokens": max_reasoning_tokens}
        answers = []
        for answer in self._answers(list(questions), answer_prefix, chat_template_kwargs, generation, scope, progress):
            answers.append(answer)
            if on_answer is not None:
                on_answer(answer)
        return answers

    def scope_of(self, question: str) -> str:
        """How `ask` would answer: "whole" for a summary, a list or a count over the text, and else "passages"."""
        check_question(question, "")
        return "whole" if route(Reader(self._model, self._format, self._content), [question])[0] else "passages"

    def search(self, question: str, tokens: int = 256) -> list[Passage]:
        """The passages that best answer `question`, best first, in at most `tokens` tokens. Nothing is generated."""
        check_question(question, "")
        check_can_search(self._patch, tokens)
        self._content.check_file()
        segments = search_segments(self._model, caught_up(self), self._content, self._format, question, tokens)
        return passages_of(self._content, segments)

    @property
    def text(self) -> str:
        return self._content.text

    @property
    def sources(self) -> tuple[Source, ...]:
        return self._content.sources

    @property
    def tokens(self) -> int:
        """The document's length, with the opening of the chat template."""
        return len(self._content.ids)

    def stats(self) -> CacheStats:
        """The memory that the document holds, as `MemoryCache.stats` reports it."""
        return self._cache.stats()

    def __repr__(self) -> str:
        return f"Document({len(self.text):,} characters, {self.tokens:,} tokens)"

    def _answers(
        self,
        questions: list[str],
        prefix: str,
        options: Options | None,
        generation: dict[str, Any],
        scope: str,
        progress: bool,
    ) -> Iterator[Answer]:
        """Every question is checked before the first is answered."""
        for question in questions:
            check_question(question, prefix)
        model, form, setup = self._model, self._format.varied(None, options), self._patch.setup
        if form.opening != self._format.opening and not setup.method.rereads:
            raise InputError(
                "These chat_template_kwargs change the text before the document, which is already read. "
                "Give them to Document.read instead."
            )
        content, is_bounded = content_under(self, form), setup.method.is_bounded
        prompts = [question_prompt(form, setup.sizes, own, content, prefix, is_bounded) for own in questions]
        content.check_file()
        plans = route(Reader(model, form, content), questions, scope)
        # Neighbouring questions about passages share batches. One about the whole text makes batches of its own.
        for plan, run in groupby(range(len(questions)), plans.__getitem__):
            if plan is None:
                yield from self._from_passages([Answering(model, content, prompts[n], generation) for n in run])
                continue
            for number in run:
                reader = Reader(model, form, content, progress)
                yield answer_whole(reader, content, questions[number], plan, scope, prefix, generation)

    def _from_passages(self, asked: list[Answering]) -> Iterator[Answer]:
        places = PLACES if asked[0].request.sampling.can_share_a_batch(self._model) else 1
        loop = Loop(self._model, self._tokenizer, prefixes_of(self), places)
        for answering, _ in zip(asked, loop.generate(own.request for own in asked), strict=True):
            yield answering.answer()
            self._content.check_file()


def with_prompt(document: Document, system: str | None, options: Options | None, progress: bool = True) -> Document:
    """`document` under this system prompt, if it is not None, and with these template options over its own."""
    if (prompt := document._format.varied(system, options)) is document._format:
        return document
    model, cache = document._model, document._cache
    content = replace(content_under(document, prompt), system=prompt.system, options=prompt.options)
    if content.ids is not document._content.ids:
        if not (rereads := document._patch.setup.method.rereads):
            is_system = prompt.system != document._format.system
            cause = "this system prompt" if is_system else "these tools or template options"
            warnings.warn(
                f"The text before the document differs under {cause}, so the document is being read again. "
                "Give the same when it is first read.",
                stacklevel=3,
            )
        cache = read_document(model, document._tokenizer, content.ids, progress and not rereads)
    return Document(model, document._tokenizer, content, cache)


def content_under(document: Document, form: PromptFormat) -> Content:
    """The document's tokens for a prompt in `form`, which may have another system prompt, tools or template options.

    Past its span, `reread` keeps the tokens as they are, and shows the new opening in place of the old: see `Marks`.
    """
    content, setup = document._content, document._patch.setup
    if form.opening == document._format.opening or (setup.method.rereads and document.tokens > setup.sizes.span):
        return content
    ids, starts = form.encode_document(content.text)
    return replace(content, ids=ids, starts=starts, file=None)


def caught_up(document: Document) -> MemoryCache:
    """The cache on which a question about `document` starts. It must not be changed."""
    document._content.check_file()
    if document._cache.get_seq_length() >= document.tokens - UNREAD_TOKENS:
        return document._cache
    catch_up(cache := document._cache.fork(), document._model, document._content.ids)
    return cache


def prefixes_of(document: Document, most: int = 0) -> Prefixes:
    """A prefix cache that starts with `document`, and may keep `most` later prompts."""
    return Prefixes(caught_up(document), document._content.ids, most)


def check_question_fits(model: Any, tokenizer: Any, text: str, question: str, answer_prefix: str) -> None:
    """Refuse a question that `ask` would find too long, without reading `text` first."""
    patch, end = require_patch(model), text[-REJOINED_CHARACTERS:]
    form = PromptFormat(tokenizer, patch.config.conv_type, None, patch.config.chat_template_kwargs)
    content = Content(end, (), *form.encode_document(end))
    question_prompt(form, patch.sizes, question, content, answer_prefix, patch.setup.method.is_bounded)
