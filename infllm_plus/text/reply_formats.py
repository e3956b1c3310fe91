"""How models fence off reasoning and tool calls, as response templates for transformers' parser.

A checkpoint's own `response_template` comes first. Most have none, so their added tokens and chat template decide.
"""

import re
from typing import Any, NamedTuple

from infllm_plus.text.messages import REASONING_KEYS
from infllm_plus.text.tokens import control_tokens
from infllm_plus.text.tool_calls import CallFormat, call_format, named_call

_FENCES = (
    ("<think>", "</think>"),
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<seed:think>", "</seed:think>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
)

# gpt-oss writes several messages, each with a header that names its channel or the function that it goes to.
_START, _REST_OF_HEADER = r"(?:<\|start\|>assistant)?", r"(?:[^<]|<\|constrain\|>|<\|channel\|>)*"
_CHANNELS = {
    # Where two fields match alike, the parser takes the first by name. So a call is not taken for text.
    "calls": named_call(
        rf"{_START}(?:<\|channel\|>\w+)? to=functions\.(?P<name>[^<\s]+){_REST_OF_HEADER}<\|message\|>",
        close=["<|call|>", "<|end|>"],
    ),
    "reasoning": {"open_pattern": rf"{_START}<\|channel\|>analysis{_REST_OF_HEADER}<\|message\|>", "close": "<|end|>"},
    "final": {
        "open_pattern": rf"{_START}<\|channel\|>(?:final|commentary){_REST_OF_HEADER}<\|message\|>",
        "close": "<|end|>",
    },
    "unfinished_header": {"open_pattern": rf"(?:<\|start\|>|<\|channel\|>){_REST_OF_HEADER}\Z"},
}
_FINAL_CHANNEL = "<|channel|>final<|message|>"

# What each field of a response template holds.
KINDS = dict.fromkeys(REASONING_KEYS, "reasoning")
KINDS |= {"content": "text", "final": "text", "tool_calls": "tool_call", "calls": "tool_call"}


class ReplyFormat(NamedTuple):
    """`prefix` is the part of the reply that the prompt has written. `fences` are the control tokens to look for."""

    template: dict[str, Any]
    prefix: str
    fences: tuple[str, ...]
    may_reason: bool
    calls: CallFormat = CallFormat({})


class ReasoningFrame(NamedTuple):
    """What a reply may write around its reasoning, and must write before its answer. Each may be empty.

    With a `closing` and no `opening`, the prompt has opened the reasoning.
    """

    opening: str = ""
    closing: str = ""
    answer_opening: str = ""


def reply_format(tokenizer: Any, cue: str | None, has_tools: bool) -> ReplyFormat:
    """For a prompt that ends in `cue`. With None, the reply is all text."""
    plain: dict[str, Any] = {"start_anchor": "\0", "fields": {"content": {}}}  # It needs an anchor; none is found.
    if cue is None:
        return ReplyFormat(plain, "", (), False)
    controls = control_tokens(tokenizer)
    fence = _fence_of(tokenizer, controls)
    opening, closing = fence or _FENCES[0]
    may_reason = not cue.rstrip().endswith((closing, _FINAL_CHANNEL))
    if own := getattr(tokenizer, "response_template", None):
        names = [name for name in own["fields"] if has_tools or name != "tool_calls"]
        fields = {name: own["fields"][name] | {"optional": True} for name in names}  # A reply may be cut anywhere.
        may_reason &= "reasoning" in map(KINDS.get, names)
        calls = CallFormat(fields.get("tool_calls", {}), string=call_format(tokenizer).string)
        return ReplyFormat(own | {"fields": fields}, cue, controls, may_reason, calls)
    if _has_channels(controls):
        fields = dict(_CHANNELS)
    elif closing in controls:
        fields = {"reasoning": {"open": opening, "close": closing}}
    else:  # As ordinary text, the tag counts only at the very start.
        fields = {"reasoning": {"open_pattern": rf"\A\s*{re.escape(opening)}", "close": closing}}
        may_reason &= fence is not None
    calls = CallFormat(fields.get("calls", {}))
    if has_tools and "calls" not in fields:
        fields["tool_calls"] = (calls := call_format(tokenizer)).field
    spelt = str(fields).replace("\\", "") + calls.inner_tokens
    prefix = opening + "\n" if cue.rstrip().endswith(opening) else ""
    fences = tuple(token for token in controls if token in spelt)
    return ReplyFormat(plain | {"fields": plain["fields"] | fields}, prefix, fences, may_reason, calls)


def reasoning_frame(tokenizer: Any, cue: str | None) -> ReasoningFrame:
    """For a prompt that ends in `cue`. With None, the reply is all text."""
    if cue is None or cue.endswith("<|message|>"):
        return ReasoningFrame()
    if _has_channels(controls := control_tokens(tokenizer)):
        return ReasoningFrame("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", _FINAL_CHANNEL)
    opening, closing = _fence_of(tokenizer, controls) or ("", "")
    if cue.rstrip().endswith(_FENCES[0][0]):
        return ReasoningFrame("", _FENCES[0][1])
    if cue.rstrip().endswith(closing):
        return ReasoningFrame()
    return ReasoningFrame("" if cue.rstrip().endswith(opening) else opening, closing)


def answer_opening(tokenizer: Any, cue: str) -> str:
    """What takes a prompt that ends in `cue` past the reasoning, to the answer's first word."""
    controls = control_tokens(tokenizer)
    if _has_channels(controls):
        return "" if cue.endswith("<|message|>") else _FINAL_CHANNEL
    opening, closing = _fence_of(tokenizer, controls) or _FENCES[0]
    if not cue.rstrip().endswith(opening):
        return ""
    return "\n</think>\n\n" if cue.endswith("<think>\n") else closing  # As such templates write no reasoning.


def _fence_of(tokenizer: Any, controls: tuple[str, ...]) -> tuple[str, str] | None:
    template = str(tokenizer.chat_template)
    in_template = (fence for fence in _FENCES if fence[0] in template or fence[1] in template)
    return next(in_template, None) or next((fence for fence in _FENCES if fence[1] in controls), None)


def _has_channels(controls: tuple[str, ...]) -> bool:
    return "<|channel|>" in controls and "<|message|>" in controls
