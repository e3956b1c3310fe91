"""A conversation of any length, about a document or about nothing in particular."""

from collections.abc import Callable
from itertools import pairwise, takewhile
from typing import Any

from infllm_plus.config.counts import DefaultLimit
from infllm_plus.document.answer import Answer
from infllm_plus.document.answering import Answering
from infllm_plus.document.document import Document, prefixes_of, with_prompt
from infllm_plus.document.whole import answer_whole
from infllm_plus.engine.patch import require_patch
from infllm_plus.errors import InputError
from infllm_plus.files import check_text
from infllm_plus.generation import Loop, chat_prompt
from infllm_plus.generation.prefixes import Prefixes
from infllm_plus.hf.cache import CacheStats, MemoryCache, cache_of
from infllm_plus.text.messages import Message, checked_messages
from infllm_plus.text.prompt import PromptFormat
from infllm_plus.text.templates import Options, merged_options, with_tools
from infllm_plus.whole.reader import Reader
from infllm_plus.whole.routing import route_turn

_ANSWER_TOKENS = DefaultLimit(512)


class Chat:
    """`messages` is the conversation so far, as `{"role": ..., "content": ...}`. Change it as you like between turns.

    A system message at its start takes the place of `system`.
    An answer depends only on the document, the system prompt and the messages, never on how they came to be.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        document: Document | None = None,
        *,
        system: str | None = None,
        tools: list[Message] | None = None,
        chat_template_kwargs: Options | None = None,
        progress: bool = True,
    ) -> None:
        self._model, self._patch, self._progress = model, require_patch(model), progress
        if system is not None:
            check_text(system, "The system prompt")
        config, options = self._patch.config, with_tools(chat_template_kwargs, tools)
        if document is None:
            options = merged_options(config.chat_template_kwargs, options)
            self._document, self._format = None, PromptFormat(tokenizer, config.conv_type, system, options)
        elif isinstance(document, Document) and document._model is model:
            self._document = with_prompt(document, system, options, progress)
            own = self._document._format
            self._format = PromptFormat(tokenizer, config.conv_type, own.system, own.options, own.template.now)
        else:
            raise InputError("A chat needs a Document of the same model. Pass Document.read(model, tokenizer, text).")
        self._start_from(self._document, self._format)
        self.messages: list[Message] = []

    def send(
        self,
        message: str | Message,
        max_new_tokens: int = _ANSWER_TOKENS,
        *,
        scope: str = "auto",
        on_support: Callable[[bool], object] | None = None,
        stream: Callable[[str], object] | None = None,
        stream_reasoning: Callable[[str], object] | None = None,
        max_reasoning_tokens: int | None = None,
        chat_template_kwargs: Options | None = None,
        **generation: Any,
    ) -> Answer:
        """Answer a user's text, or a dict with a tool's result, and add both to `messages`.

        The keywords are as for `Document.ask`. An interrupt is passed on, and keeps the turn if part of an answer
        from passages was streamed. An error keeps nothing. A whole-text question is answered without the earlier turns.
        """
        if not isinstance(message, dict):
            check_text(message, "The message")
            message = {"role": "user", "content": message}
        system, messages = self._conversation_with(message)
        model, form = self._model, self._format.varied(system, chat_template_kwargs)
        if self._document is not None and form.opening != self._opening:
            self._start_from(with_prompt(self._document, system, chat_template_kwargs, self._progress), form)
        if self._content is not None:
            self._content.check_file()
        generation |= {"max_new_tokens": max_new_tokens, "max_reasoning_tokens": max_reasoning_tokens}
        generation |= {"stream": stream, "stream_reasoning": stream_reasoning, "on_support": on_support}
        reader = Reader(model, form, self._content, self._progress) if self._content else None
        if plan := route_turn(reader, messages[-1], scope):
            assert reader and self._content
            answer = answer_whole(reader, self._content, messages[-1]["content"], plan, scope, "", generation)
            self.messages += [message, {"role": "assistant", "content": answer.text.replace("\0", "\ufffd")}]
            return answer
        prompt = chat_prompt(form, self._patch.sizes, messages, self._content, has_next_turn=True)
        answering = Answering(model, self._content, prompt, generation)
        parser = answering.request.replies[0].parser
        try:
            (_,) = Loop(model, form.tokenizer, self._prefixes).generate([answering.request], self._progress)
            answer = answering.answer()
        except KeyboardInterrupt:
            if stream is not None and parser.text:
                self.messages += [message, parser.message()]
                answering.release()
            raise
        self.messages += [message, parser.message()]
        return answer

    def stats(self) -> CacheStats:
        """The memory held between turns, the document's included. The latest turn is read when the next one comes."""
        idle = self._prefixes.idle
        return (cache_of(self._model, idle[-1].sequence) if idle else self._prefixes.origin).stats()

    def __repr__(self) -> str:
        return f"Chat({len(self.messages)} messages)"

    def _start_from(self, document: Document | None, form: PromptFormat) -> None:
        self._content, self._opening = document._content if document else None, form.opening
        self._prefixes = prefixes_of(document, most=1) if document else Prefixes(MemoryCache(self._model), most=1)

    def _conversation_with(self, message: Message) -> tuple[str | None, list[Message]]:
        """The system prompt that the first messages give, if they do, and the other messages."""
        messages = checked_messages([*self.messages, message], "chat.messages")
        system = [entry["content"] for entry in takewhile(lambda entry: entry["role"] == "system", messages)]
        roles = [entry["role"] for entry in messages[len(system) :]]
        if roles[:1] != ["user"] or roles[-1] not in ("user", "tool") or ("user", "user") in pairwise(roles):
            raise InputError(
                "chat.messages must hold whole turns, each of which starts with a user's message and has an answer. "
                "Correct it, and send a user's text or a tool's result."
            )
        return "\n\n".join(system) if system else None, messages[len(system) :]
