"""How models fence off reasoning and tool calls, as response templates for transformers' parser.

A checkpoint's own `response_template` comes first. Most have none, so their added tokens and chat template decide.
"""

import re
from typing import Any, NamedTuple

from infllm_plus.text.messages import REASONING_KEYS
from infllm_plus.text.tokens import control_tokens

_FENCES = (
    ("<think>", "</think>"),
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<seed:think>", "</seed:think>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
)
_NAMED_CALL = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}, "content": "json"}


def _tagged_call(opening: str, closing: Any, argument: str) -> dict[str, Any]:
    arguments = {"content": "xml-inline", "content_args": {"tag_pattern": argument}}
    return _NAMED_CALL | {"open_pattern": opening, "close": closing} | arguments


# The first whose key stands in the chat template.
_CALLS: dict[str, dict[str, Any]] = {
    "<function=": _tagged_call(  # Qwen3.5, Qwen3-Coder, Nemotron, Seed-OSS
        r"(?:<tool_call>|<seed:tool_call>)\s*<function=(?P<name>[^>\n]+)>",
        ["</tool_call>", "</seed:tool_call>"],
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "<arg_key>": _tagged_call(  # GLM
        r"<tool_call>(?P<name>[^<\s]+)",
        "</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "<|tool_call>": _NAMED_CALL  # Gemma 4
    | {
        "open_pattern": r"<\|tool_call>call:(?P<name>[^{\s]+)",
        "close": "<tool_call|>",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    },
    "[ARGS]": _NAMED_CALL  # Mistral 3
    | {"open_pattern": r"\[TOOL_CALLS\](?P<name>[^[\s]+)\[ARGS\]", "close_pattern": r"(?=\[TOOL_CALLS\])|</s>"},
    "[TOOL_CALLS]": {"open": "[TOOL_CALLS]", "close": "</s>", "content": "json"},  # Earlier Mistrals: one list.
    "ipython": _NAMED_CALL  # Llama 3.1 to 3.3, whose whole reply is the call.
    | {
        "open_pattern": r'\A\s*(?:<\|python_tag\|>)?\{(?:"type": "\w+", )?"name": "(?P<name>[^"]+)", "parameters":',
        "close_pattern": r"\}\s*(?:<\|eot_id\|>|<\|eom_id\|>)",
    },
    "": {  # Hermes, Qwen2.5, Qwen3 and many more.
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"function": "{content}"},
    },
}

# gpt-oss writes several messages, each with a header that names its channel or the function that it goes to.
_START, _REST_OF_HEADER = r"(?:<\|start\|>assistant)?", r"(?:[^<]|<\|constrain\|>|<\|channel\|>)*"
_CHANNELS = {
    # Where two fields match alike, the parser takes the first by name. So a call is not taken for text.
    "calls": _NAMED_CALL
    | {
        "open_pattern": rf"{_START}(?:<\|channel\|>\w+)? to=functions\.(?P<name>[^<\s]+){_REST_OF_HEADER}<\|message\|>",
        "close": ["<|call|>", "<|end|>"],
    },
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
        return ReplyFormat(own | {"fields": fields}, cue, controls, may_reason and "reasoning" in map(KINDS.get, names))
    if _has_channels(controls):
        fields = dict(_CHANNELS)
    elif closing in controls:
        fields = {"reasoning": {"open": opening, "close": closing}}
    else:  # As ordinary text, the tag counts only at the very start.
        fields = {"reasoning": {"open_pattern": rf"\A\s*{re.escape(opening)}", "close": closing}}
        may_reason &= fence is not None
    if has_tools and "calls" not in fields:
        fields["tool_calls"] = next(field for sign, field in _CALLS.items() if sign in str(tokenizer.chat_template))
    spelt = str(fields).replace("\\", "")
    prefix = opening + "\n" if cue.rstrip().endswith(opening) else ""
    fences = tuple(token for token in controls if token in spelt)
    return ReplyFormat(plain | {"fields": plain["fields"] | fields}, prefix, fences, may_reason)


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
