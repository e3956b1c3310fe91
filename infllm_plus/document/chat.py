"""A conversation of any length, about a document or about nothing in particular."""

from collections.abc import Callable
from typing import Any

from infllm_plus.document.answer import Answer
from infllm_plus.document.content import Content
from infllm_plus.document.document import Document, with_system
from infllm_plus.document.generation import DefaultLimit, generate_reply, generation_options
from infllm_plus.document.reading import PrefixCache
from infllm_plus.document.turn import Turn
from infllm_plus.errors import InputError
from infllm_plus.files import check_text
from infllm_plus.hf.cache import CacheStats, MemoryCache
from infllm_plus.hf.installed import require_patch
from infllm_plus.text.prompt import PromptFormat
from infllm_plus.text.reply import ReplyDecoder, ReplyStreamer
from infllm_plus.text.templates import ROLES
from infllm_plus.text.tokens import int_array

_ANSWER_TOKENS = DefaultLimit(512)


class Chat:
    """`messages` is the conversation so far, as `{"role": ..., "content": ...}`. Change it as you like between turns.

    An answer depends only on the document, the system prompt and the messages, never on how they came to be.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        document: Document | None = None,
        *,
        system: str | None = None,
        progress: bool = True,
    ) -> None:
        self._model, self._tokenizer, self._patch = model, tokenizer, require_patch(model)
        if system is not None:
            check_text(system, "The system prompt")
        if document is None:
            self._content, cache = Content("", (), int_array([]), int_array([]), system), MemoryCache(model)
        elif isinstance(document, Document) and document._model is model:
            document = with_system(document, system, progress)
            self._content, cache = document._content, document._cache
        else:
            raise InputError("A chat needs a Document of the same model. Pass Document.read(model, tokenizer, text).")
        self._format = PromptFormat(tokenizer, self._patch.config.conv_type, self._content.system)
        self._prefix = PrefixCache(model, cache, self._content.ids, progress)
        self.messages: list[dict[str, str]] = []

    def send(
        self,
        message: str,
        max_new_tokens: int = _ANSWER_TOKENS,
        *,
        stream: Callable[[str], object] | None = None,
        **generation: Any,
    ) -> Answer:
        """Answer `message`, and add both to `messages`. `stream` and the other keywords are as for `Document.ask`.

        An interrupt is passed on, and keeps the turn if part of its answer was streamed. An error keeps nothing.
        """
        check_text(message, "The message")
        decoder = ReplyDecoder(self._tokenizer, follows_text=False, stop=self._format.transcriber.template.stop)
        streamer = None if stream is None else ReplyStreamer(decoder, stream)
        generation["max_new_tokens"] = max_new_tokens
        options = generation_options(self._model, self._tokenizer, self._patch.config.conv_type, streamer, generation)
        turn = Turn(self._format, self._content, [*_texts_of(self.messages), message], self._patch.sizes)
        self._content.check_file()
        self._prefix.advance(turn.ids[: turn.lasting])
        try:
            reply = generate_reply(self._model, self._prefix.cache, turn.ids, turn.question_start, decoder, options)
            passages, length = turn.passages(reply.attended)
        except KeyboardInterrupt:
            if streamer is not None and streamer.sent:
                self._keep(message, streamer.sent)
            raise
        self._keep(message, reply.text)
        return Answer(message, reply.text, passages, length, is_cut=reply.is_cut)

    def stats(self) -> CacheStats:
        """The memory held between turns, the document's included. The latest turn is read when the next one comes."""
        return self._prefix.cache.stats()

    def __repr__(self) -> str:
        return f"Chat({len(self.messages)} messages)"

    def _keep(self, message: str, reply: str) -> None:
        # A model can emit a NUL byte, which no message may hold.
        texts = (message, reply.replace("\0", "\ufffd"))
        self.messages += [{"role": role, "content": text} for role, text in zip(ROLES, texts, strict=True)]


def _texts_of(messages: list[dict[str, str]]) -> list[str]:
    roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
    if roles != [*ROLES] * (len(messages) // 2):
        raise InputError(
            "chat.messages must hold whole turns: a dict with the role 'user', then one with the role 'assistant'. "
            "Correct it, and give a system prompt as Chat(..., system=...)."
        )
    for number, message in enumerate(messages):
        check_text(message.get("content"), f"The content of chat.messages[{number}]", may_be_blank=True)
    return [message["content"] for message in messages]
