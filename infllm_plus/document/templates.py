"""A whole conversation in the tokenizer's chat template, in that of `conv_type`, or as plain questions and answers."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from infllm_plus.errors import UnsupportedModelError
from infllm_plus.hf.conv_types import CONV_TYPES, ConvType
from infllm_plus.hf.prompts import chat_frame, leading_ids

ROLES = ("user", "assistant")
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
