"""From a request's messages or text to tokens."""

from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

from infllm_plus.document import Document
from infllm_plus.document.content import Content
from infllm_plus.document.document import content_under
from infllm_plus.engine.patch import require_patch
from infllm_plus.files import check_text
from infllm_plus.generation.prompt import Prompt, chat_prompt, plain_prompt
from infllm_plus.server.bodies import ChatBody
from infllm_plus.server.errors import ApiError, blaming
from infllm_plus.server.limits import Limits
from infllm_plus.text.messages import Message, checked_messages
from infllm_plus.text.prompt import PromptFormat
from infllm_plus.text.templates import ChatTemplate, ToolsNotShownError, merged_options
from infllm_plus.text.tokens import Piece, encoder_of, int_array, leading_ids


class Prompts:
    """It may be used from several threads. With a `document`, every chat is about that."""

    def __init__(
        self, model: Any, tokenizer: Any, document: Document | None, system: str | None, limits: Limits
    ) -> None:
        patch = require_patch(model)
        self._tokenizer, self._config, self._sizes, self._limits = tokenizer, patch.config, patch.sizes, limits
        self.vocabulary = patch.decoder.get_input_embeddings().num_embeddings
        self.has_document = document is not None
        if document is None:
            options = merged_options(patch.config.chat_template_kwargs, None)
            self._format = PromptFormat(tokenizer, patch.config.conv_type, system, options)
            self._content = Content("", (), int_array([]), int_array([]))
        else:
            self._format, self._content = document._format, document._content
        self._document, self._content_after = document, lru_cache(maxsize=2)(self._encode_document)

    def of_chat(self, body: ChatBody) -> tuple[Prompt, Content | None]:
        self._content.check_file()
        with blaming("messages"):
            messages = checked_messages(body.messages)
            self._refuse_early("\n".join(message["content"] for message in messages), "messages")
        if body.add_generation_prompt is body.continue_final_message:
            raise ApiError("add_generation_prompt contradicts continue_final_message.", "add_generation_prompt")
        prefix = _take_answer_prefix(messages) if body.continue_final_message else ""
        # Only a message that stays among the others can be a passage, and a system prompt may hold the long text.
        system = None if messages[0]["role"] == "system" else self._format.system
        if self.has_document:
            system, messages = self._about_the_document(messages)
        form = self._format_for(body, system)
        is_as_read = not self.has_document or form.opening == self._format.opening
        with blaming("messages"):
            content = self._content if is_as_read else self._content_after(tuple(form.opening))
            document = content if self.has_document else None
            prompt = chat_prompt(form, self._sizes, messages, document, answer_prefix=prefix, has_next_turn=True)
        self._check_length(length := len(prompt.ids), "messages")
        # With nothing to select, the question's start changes nothing, and the later it is the more can be shared.
        last_step = length - self._sizes.exc_block_size
        if not 0 < self._sizes.topk < self._sizes.evicted_blocks(length) and prompt.question_start < last_step:
            lasting = prompt.lasting if prompt.lasting < prompt.question_start else last_step
            prompt = replace(prompt, question_start=last_step, is_question_known=False, lasting=lasting)
        return prompt, document

    def of_completion(self, given: Any) -> tuple[Prompt, Content | None]:
        """`given` is a text, in which control tokens stay text, or a list of ids."""
        self._content.check_file()
        if isinstance(given, list):
            self._check_length(len(given), "prompt")
            if not given or not all(type(token) is int and 0 <= token < self.vocabulary for token in given):
                raise ApiError(f"A prompt's ids must be from 0 to {self.vocabulary - 1}. Correct them.", "prompt")
            return plain_prompt(self._tokenizer, self._sizes, int_array(given)), None
        if not isinstance(given, str):
            raise ApiError("prompt must be a text, a list of token ids, or a list of several of those.", "prompt")
        with blaming("prompt"):
            check_text(given, "The prompt", may_be_blank=True)
        self._refuse_early(given, "prompt")
        lead = int_array(leading_ids(self._tokenizer))
        ids, starts = encoder_of(self._tokenizer).encode([Piece(given, is_literal=True)])
        content = Content(given, (), lead + ids, int_array([0] * len(lead)) + starts)
        if not content.ids:
            raise ApiError("The prompt is empty. Give some text.", "prompt")
        self._check_length(len(content.ids), "prompt")
        return plain_prompt(self._tokenizer, self._sizes, content.ids), content

    def _about_the_document(self, messages: list[Message]) -> tuple[str | None, list[Message]]:
        """The system prompt, which stands before the document, and the messages that follow it."""
        system = [message["content"] for message in takewhile(lambda own: own["role"] == "system", messages)]
        rest = messages[len(system) :]
        if not rest or rest[0]["role"] != "user":
            raise ApiError("A chat about this server's document must open with a user's message.", "messages")
        if rest[0]["content"].startswith(text := self._content.text):  # A client may send what the server has read.
            rest[0] = rest[0] | {"content": rest[0]["content"][len(text) :].lstrip()}
        return "\n\n".join(system) if system else self._format.system, rest

    def _format_for(self, body: ChatBody, system: str | None) -> PromptFormat:
        given: dict[str, dict[str, Any]] = {
            "reasoning_effort": {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {},
            "chat_template_kwargs": body.chat_template_kwargs,
        }
        options, conv_type = self._format.options, self._config.conv_type
        for name, changes in given.items():
            with blaming(name):
                unused = ChatTemplate(self._tokenizer, conv_type, merged_options(None, changes)).unused_options
            if unused:
                raise ApiError(f"The chat template in use has no option {unused[0][:64]}. Leave it out.", name)
            options = merged_options(options, changes)
        # A template may print the date. Before a document, that stays the day on which it was read.
        now = self._format.template.now if self.has_document else None
        if body.tools and body.tool_choice != "none":
            with blaming("tools"), suppress(ToolsNotShownError):  # The reply then says that they went unused.
                return PromptFormat(self._tokenizer, conv_type, system, {**options, "tools": body.tools}, now)
        with blaming("chat_template_kwargs" if body.chat_template_kwargs else "messages"):
            return PromptFormat(self._tokenizer, conv_type, system, options, now)

    def _encode_document(self, opening: tuple[Piece, ...]) -> Content:
        """The document after another system prompt or other tools."""
        form = copy(self._format)
        form.opening = list(opening)
        assert self._document is not None
        return content_under(self._document, form)

    def _refuse_early(self, text: str, name: str) -> None:
        """Without tokenizing all of a text that is far too long."""
        most = self._limits.prompt_tokens
        if len(text.encode()) > most and encoder_of(self._tokenizer).is_longer(text, most):
            self._check_length(most + 1, name)

    def _check_length(self, tokens: int, name: str) -> None:
        if tokens > (most := self._limits.prompt_tokens):
            message = f"The prompt is longer than this server's limit of {most:,} tokens. Shorten it."
            raise ApiError(message, name, code="context_length_exceeded")


def _take_answer_prefix(messages: list[Message]) -> str:
    last = messages.pop()
    if not messages or last["role"] != "assistant" or last.keys() & {"tool_calls", "reasoning_content"}:
        raise ApiError("Only an assistant's text after another message can be continued.", "continue_final_message")
    return last["content"]
