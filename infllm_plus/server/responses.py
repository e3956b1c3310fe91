"""`/v1/responses`, with no stored state: its body becomes a chat's, and the reply's tokens become items and events."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal

from pydantic import Field

from infllm_plus.server.bodies import MOST_MESSAGES, MOST_TOOLS, Body, ChatBody, Strict
from infllm_plus.server.completions import Json, Wire
from infllm_plus.server.errors import ApiError
from infllm_plus.server.job import Token
from infllm_plus.text.messages import Message

# A refusal names the chat's option. These are their names here.
OWN_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
OWN_NAMES |= {"reasoning_effort": "reasoning.effort"}
_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "tool_choice", "tools", "top_p"}
_PART_TYPES = {"text": "output_text", "reasoning": "reasoning_text"}


class _Text(Strict):
    format: dict[str, Any] = {"type": "text"}
    verbosity: Literal["medium"] | None = None


class _Reasoning(Strict):
    effort: str | None = None
    summary: Literal["auto"] | None = None  # All of the reasoning comes as the item's content.


class ResponsesBody(Body):
    neutral = Body.neutral | {"background": False, "truncation": "disabled", "top_logprobs": 0}

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    tools: list[dict[str, Any]] = Field([], max_length=MOST_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    # It asks for reasoning in a form that can be sent back, which the plain one is.
    include: list[Literal["reasoning.encrypted_content"]] = []

    def as_chat(self) -> ChatBody:
        if any(tool.get("type") != "function" for tool in self.tools):
            raise ApiError("This server runs no tools of its own. Give only tools of the type function.", "tools")
        functions = [
            {key: own for key, own in tool.items() if key != "type" and own is not None} for tool in self.tools
        ]
        form, system = self.text.format, [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        return ChatBody.model_construct(
            **{name: value for name, value in self if name in ChatBody.model_fields and name != "tools"},
            messages=system + _messages(self.input),
            tools=[{"type": "function", "function": own} for own in functions],
            max_tokens=self.max_output_tokens,
            response_format={"type": "json_schema", "json_schema": form} if form.get("type") == "json_schema" else form,
            reasoning_effort=self.reasoning.effort,
        )


def _messages(items: Any) -> list[Message]:
    """The model's reasoning, text and calls are items of their own here, and parts of one message in a chat."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list) or len(items) > MOST_MESSAGES or not all(isinstance(own, dict) for own in items):
        raise ApiError(f"input must be a text, or a list of at most {MOST_MESSAGES:,} items.", "input")
    messages: list[Message] = []
    for item in items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": _text(item.get("output"))})
        elif kind == "message" and item.get("role") != "assistant":
            messages.append({"role": item.get("role"), "content": _text(item.get("content"))})
        elif kind in ("message", "reasoning", "function_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
            if kind == "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                messages[-1]["tool_calls"].append({"id": item.get("call_id"), "function": function})
            else:
                key = "content" if kind == "message" else "reasoning_content"
                messages[-1][key] = "\n\n".join(filter(None, [messages[-1][key], _text(item.get("content") or "")]))
        else:
            raise ApiError(f"This server cannot honour an item of the type {str(kind)[:64]}. Leave it out.", "input")
    return messages


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ApiError("Only text can be read. Give a string, or parts of the type input_text.", "input")
    return "\n".join(part["text"] for part in parts)


class ResponsesWire(Wire):
    """An item is added, grows by deltas, and is done when one of another kind begins."""

    def __init__(self, asked: ResponsesBody, *chat: Any) -> None:
        super().__init__(*chat)
        self._head |= {"id": f"resp_{secrets.token_hex(12)}", "created_at": self._head.pop("created")}
        self._head |= asked.model_dump(include=_ECHOED) | {"object": "response", "store": False, "error": None}
        self._items: list[Json] = []
        self._pieces: list[str] = []  # Of the last item, if it is still open.
        self._kind: str | None = None
        self._events, self._last = 0, Token(0, [])

    def whole(self, tokens: Sequence[Token]) -> Json:
        for token in tokens:
            self.add(token)
        return self._response(self._status)

    def begin(self) -> str:
        response = self._head | {"status": "in_progress", "output": []}
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def add(self, token: Token) -> str:
        lines, self._last = "", token
        for kind, value in token.deltas:
            if kind != self._kind or kind == "tool_call":
                lines += self._close("completed") + self._open(kind, value)
            if kind == "tool_call":
                value = json.dumps(value["function"]["arguments"], ensure_ascii=False)
            self._pieces.append(value)
            lines += self._text_event("delta", delta=value)
        return lines + (self._close(self._status) if token.finish_reason else "")

    def end(self) -> str:
        return self._event(self._status, response=self._response(self._status))

    def fail(self, error: ApiError) -> str:
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=failed)

    @property
    def _status(self) -> str:
        return "incomplete" if self._last.finish_reason == "length" else "completed"

    def _open(self, kind: str, value: Any) -> str:
        item: Json = {"type": "message", "role": "assistant", "content": []}
        if kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        elif kind == "tool_call":
            item = {"type": "function_call", "call_id": value["id"], "name": value["function"]["name"], "arguments": ""}
        self._items.append(item | {"id": f"{item['type']}_{secrets.token_hex(12)}", "status": "in_progress"})
        self._kind, self._pieces = kind, []
        lines = self._item_event("output_item.added", item=self._items[-1])
        return lines + (self._part_event("added", "") if kind in _PART_TYPES else "")

    def _close(self, status: str) -> str:
        if self._kind is None:
            return ""
        item, text = self._items[-1], "".join(self._pieces)
        if self._kind == "tool_call":
            item |= {"arguments": text, "status": "completed"}
            lines = self._text_event("done", arguments=text)
        else:
            item |= {"content": [self._part(text)], "status": status}
            lines = self._text_event("done", text=text) + self._part_event("done", text)
        self._kind = None
        return lines + self._item_event("output_item.done", item=item)

    def _part(self, text: str) -> Json:
        return {"type": _PART_TYPES[str(self._kind)], "text": text} | (
            {"annotations": []} if self._kind == "text" else {}
        )

    def _part_event(self, stage: str, text: str) -> str:
        return self._item_event(f"content_part.{stage}", content_index=0, part=self._part(text))

    def _text_event(self, stage: str, **fields: Any) -> str:
        if self._kind == "tool_call":
            return self._item_event(f"function_call_arguments.{stage}", **fields)
        fields |= {"logprobs": []} if self._kind == "text" else {}
        return self._item_event(f"{_PART_TYPES[str(self._kind)]}.{stage}", content_index=0, **fields)

    def _item_event(self, name: str, **fields: Any) -> str:
        fields |= {} if "item" in fields else {"item_id": self._items[-1]["id"]}
        return self._event(name, output_index=len(self._items) - 1, **fields)

    def _event(self, name: str, **fields: Any) -> str:
        event = {"type": f"response.{name}", "sequence_number": self._events} | fields
        self._events += 1
        return f"event: response.{name}\ndata: {json.dumps(event)}\n\n"

    def _response(self, status: str) -> Json:
        counts, passages = self._usage(), self._last.passages
        usage = {"input_tokens": counts["prompt_tokens"], "output_tokens": counts["completion_tokens"]}
        usage["input_tokens_details"] = counts["prompt_tokens_details"] | {"cache_write_tokens": 0}
        usage |= {"output_tokens_details": counts["completion_tokens_details"], "total_tokens": counts["total_tokens"]}
        response = self._head | {"status": status, "output": self._items, "usage": usage}
        response["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        response |= self._last.grounds or {}
        return response | ({} if passages is None else {"passages": [asdict(own) for own in passages]})
