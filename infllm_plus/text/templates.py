"""A whole conversation in the tokenizer's chat template, in that of `conv_type`, or as plain questions and answers."""

import inspect
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

from infllm_plus.errors import ConfigError, InputError, UnsupportedModelError
from infllm_plus.text.conv_types import CONV_TYPES, ConvType
from infllm_plus.text.messages import Message, check_tools, function_of, turns
from infllm_plus.text.tokens import Piece, any_of, control_tokens, encode, encode_text, leading_ids
from infllm_plus.text.tool_calls import HERMES, call_format

Options = Mapping[str, Any]  # chat_template_kwargs. Any tools are among them, under "tools".
_PLACEHOLDER = "INFLLM-PLUS-MESSAGE"
_PROBE = "INFLLM-PLUS-SYSTEM"
# Replaced in the source, since transformers lets a template have no function of ours.
_DATE_CALL = re.compile(r"""strftime_now\s*\(\s*(["'])(.*?)\1\s*\)""")
_COMPLETION = ConvType("", "\nAnswer:", "{system}\n\n", " {reply}\n\nQuestion: ")


class ToolsNotShownError(InputError):
    """The chat template has no place for tools."""


class ChatTemplate:
    """`joint` stands between a document and the first question. `stops` end a reply where no token does.

    `source` is the tokenizer's template, or empty if that is not used. Some print the date, which is that of `now`
    throughout, since midnight would otherwise change every token after it.
    """

    def __init__(
        self, tokenizer: Any, conv_type: str | None, options: Options | None = None, now: datetime | None = None
    ) -> None:
        self._tokenizer, self._options = tokenizer, dict(options or {})
        self.now = now or datetime.now()
        self.is_completion = conv_type is None and not tokenizer.chat_template
        self.joint = "\n\nQuestion: " if self.is_completion else "\n\n"
        self.stops = ["\nQuestion:"] * self.is_completion
        self.source = ""
        if conv_type is not None:
            self._frames = _named_template(tokenizer, conv_type)
        elif self.is_completion:
            self._frames = _COMPLETION
        else:
            source = tokenizer.get_chat_template(tools=self._options.get("tools"))
            self.source = _DATE_CALL.sub(lambda call: repr(self.now.strftime(call[2])), source)
        self._check_options()

    @property
    def unused_options(self) -> list[str]:
        return [name for name in self._options if not re.search(rf"\b{re.escape(name)}\b", self.source)]

    def warn_of_unused_options(self) -> None:
        if unused := self.unused_options:
            warnings.warn(
                f"The chat template in use has no option {' or '.join(unused)}, so that part of chat_template_kwargs "
                "does nothing. Correct it, or leave it out.",
                stacklevel=1,
            )

    @cached_property
    def frame(self) -> tuple[str, str]:
        """The text before and after one user message. The first part holds any BOS token."""
        parts = self.render(turns(_PLACEHOLDER)).split(_PLACEHOLDER)
        if len(parts) != 2:
            raise UnsupportedModelError(
                "The tokenizer's chat template does not show the message once. "
                f"Set conv_type to one of {list(CONV_TYPES)}."
            )
        return parts[0], parts[1]

    def encode_message(self, message: str) -> list[int]:
        """One user message, ready for the reply. A model without a chat template gets it as plain text."""
        tokenizer = self._tokenizer
        if self.is_completion:
            return leading_ids(tokenizer) + encode_text(tokenizer, message)
        before, after = self.frame
        if any_of(control_tokens(tokenizer)).search(message):
            return encode(tokenizer, [Piece(before), Piece(message, is_literal=True), Piece(after)])
        return encode(tokenizer, [Piece(self.render(turns(message)))])  # A template may trim the message.

    def render(self, messages: Sequence[Message]) -> str:
        """The model is to speak next."""
        if "tool_calls" not in self.source:
            messages = [self._with_calls_as_text(message) for message in messages]
        if not self.source:
            return self._in_frames(messages)
        if any(message["role"] == "system" for message in messages) and not self._has_system_role:
            messages = _joined([_as_user(message) for message in messages], "user")
        return self._apply(_joined(messages, "system"))

    def _with_calls_as_text(self, message: Message) -> Message:
        """A template like SmolLM3's shows only the content. So the calls go there, as the model wrote them."""
        if "tool_calls" not in message:
            return message
        write = call_format(self._tokenizer).write or HERMES.write
        calls = write([call["function"] for call in message["tool_calls"]])  # type: ignore[misc]
        return message | {"content": f"{message['content']}\n{calls}" if message["content"] else calls}

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            return _PROBE in self._apply([{"role": "system", "content": _PROBE}, *turns("x")])
        except UnsupportedModelError:
            return False

    def _check_options(self) -> None:
        """An option is a variable of the template, and must not reach the code that renders it."""
        if not self._options:
            return
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters} - {"tools", "documents"}
        reserved |= {"self", "messages", "conversations", "raise_exception", *self._tokenizer.special_tokens_map}
        if named := sorted(reserved & self._options.keys()):
            raise InputError(f"chat_template_kwargs cannot set {' or '.join(named)}. Leave that out.")
        if "tools" in self._options:
            check_tools(self._options["tools"])
            # Some templates know the word only as a key of a message, so the sure test is to look for a tool's name.
            name = function_of(self._options["tools"][0])["name"] if self._options["tools"] else ""
            shown = "tools" not in self.unused_options and self.render(turns("x"))
            if not shown or not (name in shown or json.dumps(name)[1:-1] in shown):
                raise ToolsNotShownError(
                    "The chat template in use cannot show tools. Leave them out, or use another model."
                )

    def _in_frames(self, messages: Sequence[Message]) -> str:
        if any(message["role"] == "tool" for message in messages):
            raise InputError("The chat template in use has no role 'tool'. Send the result as a user's message.")
        frames, eos = self._frames, self._tokenizer.eos_token or ""
        first, *rest = messages = _joined(messages, "system")
        has_system = first["role"] == "system"
        parts = [self._tokenizer.decode(leading_ids(self._tokenizer))]
        parts.append(frames.opening.format(system=first["content"]) if has_system else frames.before)
        said = []
        for message in rest if has_system else messages:
            if message["role"] != "assistant":
                said.append(message["content"])
                continue
            parts += ["\n\n".join(said), frames.after, frames.between.format(reply=message["content"].strip(), eos=eos)]
            said = []
        return "".join([*parts, "\n\n".join(said), frames.after])

    def _apply(self, messages: Sequence[Message]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(map(_with_thinking, messages)),
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=True,
                **self._options,
            )
        except Exception as error:  # A template is a program, and fails in any way on what it does not expect.
            raise UnsupportedModelError(
                f"The tokenizer's chat template refuses this conversation ({str(error)[:300]}). "
                "Correct the messages and options, or set conv_type to use another template."
            ) from None


def merged_options(base: Options | None, changes: Options | None) -> dict[str, Any]:
    """`changes` over `base`. A value of None takes an option back."""
    options = {**(base or {}), **_checked(changes)}
    return {key: value for key, value in options.items() if value is not None and (key, value) != ("tools", [])}


def with_tools(options: Options | None, tools: Any) -> Options:
    return _checked(options) if tools is None else {**_checked(options), "tools": tools}


def _checked(options: Any) -> Options:
    if options is not None and not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
        raise InputError("chat_template_kwargs must be a dict, such as {'enable_thinking': False}. Correct it.")
    return options or {}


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


def _as_user(message: Message) -> Message:
    return message | {"role": "user"} if message["role"] == "system" else message


def _joined(messages: Sequence[Message], role: str) -> list[Message]:
    """Neighbouring messages of this role become one."""
    joined: list[Message] = []
    for is_of_role, group in groupby(messages, lambda message: message["role"] == role):
        run = list(group)
        joined += [run[0] | {"content": "\n\n".join(message["content"] for message in run)}] if is_of_role else run
    return joined


def _with_thinking(message: Message) -> Message:
    """gpt-oss looks for reasoning under this key, and refuses it beside both a text and a tool call."""
    if "reasoning_content" not in message:
        return message
    return message | {
        "thinking": "" if message["content"] and "tool_calls" in message else message["reasoning_content"]
    }
