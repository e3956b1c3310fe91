"""Messages and tools as OpenAI's protocol has them, checked and put into the form that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from infllm_plus.errors import InputError
from infllm_plus.files import check_text

Message = dict[str, Any]
ROLES = ("system", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def turns(*texts: str) -> list[Message]:
    """The user's and the model's messages in turn."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def checked_messages(messages: Any, name: str = "messages") -> list[Message]:
    """Copies in which `content` is a str, reasoning is under `reasoning_content`, and a call's arguments are a dict."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"{name} must be a list of at least one message. Give dicts with a role and a content.")
    return [_checked_message(message, f"{name}[{number}]") for number, message in enumerate(messages)]


def check_tools(tools: Any) -> None:
    if not isinstance(tools, list) or not all(map(function_of, tools)):
        raise InputError('tools must be a list of {"type": "function", "function": {"name": ..., "parameters": ...}}.')


def tool_call(call: Any, name: str = "A tool call") -> Message:
    if not (function := function_of(call)):
        raise InputError(f'{name} must be {{"type": "function", "function": {{"name": ..., "arguments": ...}}}}.')
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError(f"{name} has arguments that are not a JSON object. Correct them.")
    checked = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return checked if call.get("id") is None else {"id": call["id"], **checked}


def _checked_message(message: Any, name: str) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    role = "system" if role == "developer" else role
    if role not in ROLES:
        raise InputError(f"{name} must be a dict whose role is one of {', '.join(ROLES)}. Correct it.")
    checked = {"role": role} | {key: message[key] for key in ("name", "tool_call_id") if message.get(key)}
    if role == "assistant":
        if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
            check_text(reasoning, f"The reasoning of {name}", may_be_blank=True)
            checked["reasoning_content"] = reasoning
        if calls := message.get("tool_calls"):
            calls = calls if isinstance(calls, list) else [None]
            checked["tool_calls"] = [tool_call(call, f"Each of {name}.tool_calls") for call in calls]
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_text_of(part, name) for part in content)
    elif content is None and checked.keys() & {"tool_calls", "reasoning_content"}:
        content = ""
    elif not isinstance(content, str):
        raise InputError(f"The content of {name} must be a str or a list of text parts. Correct it.")
    check_text(content, f"The content of {name}", may_be_blank=True)
    return checked | {"content": content}


def _text_of(part: Any, name: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
        raise InputError(
            f"The content of {name} has a part of type {str(kind)[:40]}, and only text can be read. "
            'Give parts as {"type": "text", "text": ...}.'
        )
    return part[kind]


def function_of(entry: Any) -> Any:
    """Of a tool or a call. transformers also takes the function alone."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    return function if isinstance(function, Mapping) and isinstance(function.get("name"), str) else None
