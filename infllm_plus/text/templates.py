"""A whole conversation in the tokenizer's chat template, in that of `conv_type`, or as plain questions and answers."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from infllm_plus.errors import ConfigError, UnsupportedModelError
from infllm_plus.text.conv_types import CONV_TYPES, ConvType
from infllm_plus.text.tokens import Piece, any_of, control_tokens, encode, encode_text, leading_ids

ROLES = ("user", "assistant")
_PLACEHOLDER = "INFLLM-PLUS-MESSAGE"
_PROBE = "INFLLM-PLUS-SYSTEM"
_DATE_CALL = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_COMPLETION = ConvType("", "\nAnswer:", "{system}\n\n", " {reply}\n\nQuestion: ")


class ChatTemplate:
    """`joint` stands between a document and the first question. `stop` ends a reply where no token does."""

    def __init__(self, tokenizer: Any, conv_type: str | None) -> None:
        self._tokenizer, self._conv_type = tokenizer, conv_type
        frame = chat_frame(tokenizer, conv_type)
        self.is_completion = frame is None
        self.joint = "\n\nQuestion: " if self.is_completion else "\n\n"
        self.stop = "\nQuestion:" if self.is_completion else None
        self._bos = tokenizer.decode(leading_ids(tokenizer))
        self._before: str = frame[0] if frame else self._bos
        self._after = frame[1] if frame else _COMPLETION.after
        self._started = datetime.now()

    @cached_property
    def folds_system(self) -> bool:
        """Whether the tokenizer's template lacks a system role, so that such a prompt must head the first message."""
        if self._conv_type is not None or self.is_completion:
            return False
        try:
            return _PROBE not in self._apply([{"role": "system", "content": _PROBE}, {"role": "user", "content": "x"}])
        except TemplateError:
            return True

    def render(self, system: str | None, texts: Sequence[str]) -> str:
        """`texts` are the user's and the model's in turn, and the model is to speak next."""
        if self._conv_type is not None or self.is_completion:
            return self._in_frames(system, texts)
        messages = [{"role": ROLES[number % 2], "content": text} for number, text in enumerate(texts)]
        if system is not None and self.folds_system:
            messages[0]["content"] = f"{system}\n\n{texts[0]}"
        elif system is not None:
            messages.insert(0, {"role": "system", "content": system})
        try:
            return self._apply(messages)
        except TemplateError as error:
            raise UnsupportedModelError(
                f"The tokenizer's chat template refuses this conversation ({error}). Set conv_type to use another."
            ) from None

    def _in_frames(self, system: str | None, texts: Sequence[str]) -> str:
        turns = _COMPLETION if self._conv_type is None else CONV_TYPES[self._conv_type]
        eos = self._tokenizer.eos_token or ""
        parts = [self._before if system is None else self._bos + turns.opening.format(system=system)]
        for number, text in enumerate(texts):
            parts.append(turns.between.format(reply=text.strip(), eos=eos) if number % 2 else text + self._after)
        return "".join(parts)

    def _apply(self, messages: list[dict[str, str]]) -> str:
        # Some templates print the date, and midnight would otherwise change every token after it.
        source = _DATE_CALL.sub(lambda call: repr(self._started.strftime(call[2])), self._tokenizer.get_chat_template())
        return self._tokenizer.apply_chat_template(
            messages, chat_template=source, tokenize=False, add_generation_prompt=True
        )


def chat_frame(tokenizer: Any, conv_type: str | None = None) -> tuple[str, str] | None:
    """The text before and after one user message, or None for a model without a chat template.

    The first part holds any BOS token, so tokenize both with `add_special_tokens=False`.
    """
    if conv_type is not None:
        template = _named_template(tokenizer, conv_type)
        return tokenizer.decode(leading_ids(tokenizer)) + template.before, template.after
    if not tokenizer.chat_template:
        return None
    parts = _render(tokenizer, _PLACEHOLDER).split(_PLACEHOLDER)
    if len(parts) != 2:
        raise UnsupportedModelError(
            f"The tokenizer's chat template does not show the message once. Set conv_type to one of {list(CONV_TYPES)}."
        )
    return parts[0], parts[1]


def encode_chat(tokenizer: Any, message: str, conv_type: str | None = None) -> list[int]:
    """One user message, ready for the reply. A model without a chat template gets it as plain text."""
    frame = chat_frame(tokenizer, conv_type)
    if frame is None:
        return leading_ids(tokenizer) + encode_text(tokenizer, message)
    before, after = frame
    if conv_type or any_of(control_tokens(tokenizer)).search(message):
        return encode(tokenizer, [Piece(before), Piece(message, is_literal=True), Piece(after)])
    return encode(tokenizer, [Piece(_render(tokenizer, message))])  # A template may trim the message.


def stop_ids(model: Any, tokenizer: Any, conv_type: str | None = None) -> list[int]:
    """Every token that ends a reply."""
    declared = model.generation_config.eos_token_id
    ids = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    if conv_type is not None and (end_of_turn := _named_template(tokenizer, conv_type).end_of_turn):
        ids += encode(tokenizer, [Piece(end_of_turn)])[-1:]
    return sorted({token for token in ids if token is not None})


def _named_template(tokenizer: Any, conv_type: str) -> ConvType:
    if conv_type not in CONV_TYPES:
        raise ConfigError(f"conv_type {conv_type!r} is unknown. Choose one of {list(CONV_TYPES)}.")
    template = CONV_TYPES[conv_type]
    if template.end_of_turn and template.end_of_turn not in tokenizer.get_added_vocab():
        raise ConfigError(
            f"conv_type {conv_type} needs the token {template.end_of_turn}, which this tokenizer lacks. "
            "Remove conv_type to use the tokenizer's own chat template."
        )
    return template


def _render(tokenizer: Any, message: str) -> str:
    turn = [{"role": "user", "content": message}]
    return tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
