"""How each family writes its tool calls: where they stand in a reply, and how they become names and arguments.

A format's `field` is part of a response template, with which transformers finds a call and parses JSON or XML in it.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from infllm_plus.text.messages import Message, function_of, tool_call

# Each matches one string of a call, with its group `open` if the text ends inside it.
_JSON_STRING = r'"(?:\\.|[^"\\])*(?:"|(?P<open>\\?\Z))'
_PYTHON_STRING = r"""(["'])(?:\\.|[^\\])*?(?:\1|(?P<open>\\?\Z))"""
_TAGGED_STRING = r'(?:<parameter[= ]|<arg_value>|<\|"\|>).*?(?:</parameter>|</arg_value>|<\|"\|>|(?P<open>\Z))'
_JSON_TYPES: dict[str, Any] = {"string": str, "integer": int, "number": int | float, "boolean": bool}
_JSON_TYPES |= {"array": list, "object": dict, "null": type(None)}


class CallFormat(NamedTuple):
    """`read` turns what transformers has parsed into calls. `write` is its inverse, for one reply's calls."""

    field: dict[str, Any]
    opening: str = ""  # The token that begins a call, if there is one.
    string: str = _JSON_STRING
    read: Callable[[Any], Any] = lambda value: value
    write: Callable[[list[Message]], str] | None = None
    inner_tokens: str = ""  # Control tokens that `read` needs to see.

    @property
    def closings(self) -> list[str]:
        own = self.field.get("close", [])
        return [own] if isinstance(own, str) else list(own)

    def ends_in_a_string(self, text: str) -> bool:
        """Whether a closing tag after this start of a call would be part of an argument."""
        return any(found["open"] is not None for found in re.finditer(self.string, text, re.DOTALL))


def _python_calls(text: str) -> list[Message]:
    """`[f(a=1), g()]`, or a call on each line. Nothing is run. transformers 5.17 has no parser for these."""
    calls: list[Any] = []
    for statement in ast.parse(text.strip()).body:
        value = getattr(statement, "value", None)
        calls += value.elts if isinstance(value, ast.List) else [value]
    if not all(isinstance(call, ast.Call) and not call.args and all(k.arg for k in call.keywords) for call in calls):
        raise ValueError("These are not calls with keywords.")
    return [
        {
            "name": ast.unparse(call.func).replace(" ", ""),
            "arguments": {k.arg: _literal(k.value) for k in call.keywords},
        }
        for call in calls
    ]


def _literal(node: ast.expr) -> Any:
    """As JSON data. Models mix JSON's true, false and null into Python."""

    class JsonNames(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.Constant:
            return ast.Constant(json.loads(name.id))

    return json.loads(json.dumps(ast.literal_eval(JsonNames().visit(node)), allow_nan=False))


def _minimax_calls(text: str) -> list[Message]:
    parameter = r'<parameter name="([^"]+)">\n?(.*?)\n?</parameter>'
    invocations = re.findall(rf'<invoke name="([^"]+)">((?:\s*{parameter})*)\s*</invoke>', text, re.DOTALL)
    return [{"name": own[0], "arguments": dict(re.findall(parameter, own[1], re.DOTALL))} for own in invocations]


def _deepseek_calls(text: str) -> list[Message]:
    call = (
        r"call▁begin｜>(?:function<｜tool▁sep｜>)?([^\s<]+)(?:<｜tool▁sep｜>|\s*```json)(.*?)(?:```)?<｜tool▁call▁end"
    )
    return [{"name": name, "arguments": arguments} for name, arguments in re.findall(call, text, re.DOTALL)]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_python(call: Message) -> str:
    return f"{call['name']}({', '.join(f'{key}={_as_json(value)}' for key, value in call['arguments'].items())})"


def _json_list(opening: str, closing: str) -> CallFormat:
    field = {"open": opening, "close": closing, "content": "json"}
    return CallFormat(field, opening, write=lambda calls: opening + _as_json(calls) + closing)


def _read_by(read: Callable[[str], list[Message]], opening: str, closing: str, string: str, **more: Any) -> CallFormat:
    return CallFormat({"open": opening, "close": closing}, opening, string, read, **more)


def named_call(opening: str, **field: Any) -> dict[str, Any]:
    """A field whose pattern `opening` has the function's name, and whose content is the arguments."""
    transform = {"function": {"name": "{name}", "arguments": "{content}"}}
    return {"open_pattern": opening, "content": "json", "transform": transform} | field


def _tagged_call(opening: str, closing: Any, argument: str) -> CallFormat:
    field = named_call(opening, close=closing, content="xml-inline", content_args={"tag_pattern": argument})
    return CallFormat(field, "<tool_call>", _TAGGED_STRING)


# Hermes, Qwen2.5, Qwen3, SmolLM3, Granite 4, EXAONE 4 and many more.
HERMES = CallFormat(
    {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "transform": {"function": "{content}"}},
    "<tool_call>",
    write=lambda calls: "\n".join(f"<tool_call>\n{_as_json(call)}\n</tool_call>" for call in calls),
)
# The first whose key stands in the chat template.
_FORMATS = {
    "<function=": _tagged_call(  # Qwen3.5, Qwen3-Coder, Nemotron 3, Seed-OSS
        r"(?:<tool_call>|<seed:tool_call>)\s*<function=(?P<name>[^>\n]+)>",
        ["</tool_call>", "</seed:tool_call>"],
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "<arg_key>": _tagged_call(  # GLM-4.5 and later
        r"<tool_call>(?P<name>[^<\s]+)",
        "</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "<|tool_call>": CallFormat(  # Gemma 4
        named_call(
            r"<\|tool_call>call:(?P<name>[^{\s]+)",
            close="<tool_call|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
        "<|tool_call>",
        _TAGGED_STRING,
    ),
    "[ARGS]": CallFormat(  # Mistral 3
        named_call(
            r"\[TOOL_CALLS\](?P<name>[^[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", close_pattern=r"(?=\[TOOL_CALLS\])|</s>"
        ),
        "[TOOL_CALLS]",
    ),
    "[TOOL_CALLS]": _json_list("[TOOL_CALLS]", "</s>"),  # Earlier Mistrals
    "ipython": CallFormat(  # Llama 3.1 to 4, whose whole reply is the call.
        named_call(
            r"\A\s*(?:<\|python_tag\|>|<\|python_start\|>)?"
            r'\{\s*(?:"type": "\w+",\s*)?"name": "(?P<name>[^"]+)",\s*"parameters":',
            close_pattern=r"\}\s*(?:<\|eot_id\|>|<\|eom_id\|>|<\|eot\|>|<\|eom\|>|<\|python_end\|>)",
        )
    ),
    "<tool_call>": HERMES,
    "<|tool_call|>": _json_list("<|tool_call|>", "<|/tool_call|>")._replace(  # Granite 3, Phi-4-mini
        write=lambda calls: "<|tool_call|>" + _as_json(calls)
    ),
    "<TOOLCALL>": _json_list("<TOOLCALL>", "</TOOLCALL>"),  # Nemotron Nano 2
    "<|tools_prefix|>": _json_list("<|tools_prefix|>", "<|tools_suffix|>"),  # Apertus
    "<|START_ACTION|>": _json_list("<|START_ACTION|>", "<|END_ACTION|>"),  # Command R7B and A
    "directly-answer": CallFormat({"open_pattern": r"\A\s*Action:\s*```json", "close": "```", "content": "json"}),
    "<|tool_call_start|>": _read_by(  # LFM2
        _python_calls,
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        _PYTHON_STRING,
        write=lambda calls: f"<|tool_call_start|>[{', '.join(map(_as_python, calls))}]<|tool_call_end|>",
    ),
    "<function_calls>": _read_by(_python_calls, "<function_calls>", "</function_calls>", _PYTHON_STRING),  # Olmo 3
    "<minimax:tool_call>": _read_by(_minimax_calls, "<minimax:tool_call>", "</minimax:tool_call>", _TAGGED_STRING),
    "<｜tool▁calls▁begin｜>": _read_by(
        _deepseek_calls,
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        _JSON_STRING,
        inner_tokens="<｜tool▁call▁begin｜><｜tool▁sep｜><｜tool▁call▁end｜>",
    ),
    "<|observation|>": CallFormat(  # GLM-4: a name on a line of its own, and then the arguments.
        named_call(r"(?:\A\s*|<\|assistant\|>)(?P<name>[\w.-]+)\n(?=\{)", close_pattern=r"(?=<\|assistant\|>)"),
        write=lambda calls: "<|assistant|>".join(f"{call['name']}\n{_as_json(call['arguments'])}" for call in calls),
    ),
}


def call_format(tokenizer: Any) -> CallFormat:
    """Some templates offer tools and never show a call. Then the tokenizer's added tokens tell."""
    signs = (str(tokenizer.chat_template), {token.content for token in tokenizer.added_tokens_decoder.values()})
    return next((form for known in signs for sign, form in _FORMATS.items() if sign in known), HERMES)


def calls_in(value: Any, tools: Sequence[Message]) -> list[Message]:
    """The calls in what a format has read, as messages hold them. It raises `ValueError` if there is anything else."""
    schemas = {function_of(tool)["name"]: function_of(tool).get("parameters") for tool in tools}
    calls = []
    for entry in value if isinstance(value, list) and value else [value]:
        own = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(own, dict):
            raise ValueError("This is not a call.")
        if len(own) == 1 and own.keys() <= schemas.keys() and isinstance(arguments := [*own.values()][0], dict):
            own = {"name": [*own][0], "arguments": arguments}  # Apertus
        call = tool_call(
            {"name": own.get("name", own.get("tool_name")), "arguments": own.get("arguments", own.get("parameters"))}
        )
        function, schema = call["function"], schemas.get(call["function"]["name"])
        function["arguments"] = _typed(function["arguments"], schema, schema)
        calls.append(call)
    return calls


def _typed(value: Any, schema: Any, root: Any) -> Any:
    """`value` as a type that `schema` allows, if it can be read as one: "2" for an integer, or 75001 for a string."""
    choices = _choices(schema, root)
    types = {name for own in choices for name in _types_of(own)}
    if types and not _is_one_of(value, types):
        other = _decoded(value) if isinstance(value, str) else value
        other = int(other) if isinstance(other, float) and other.is_integer() else other
        if _is_one_of(other, types):
            value = other
        elif "string" in types and not isinstance(value, str | None):
            return _as_json(value)
    if isinstance(value, list):
        return [_typed(item, {"anyOf": [own.get("items") for own in choices]}, root) for item in value]
    if isinstance(value, dict):
        return {
            key: _typed(item, {"anyOf": [_property(own, key) for own in choices]}, root) for key, item in value.items()
        }
    return value


def _choices(schema: Any, root: Any) -> list[Mapping[str, Any]]:
    """`schema` itself, and those that its unions and its references within `root` lead to, each once."""
    found, unseen = {}, [schema]
    while unseen:
        if not isinstance(own := unseen.pop(), Mapping) or id(own) in found:
            continue
        found[id(own)] = own
        unseen += [part for key in ("anyOf", "oneOf", "allOf") if isinstance(own.get(key), list) for part in own[key]]
        if isinstance(reference := own.get("$ref"), str) and reference.startswith("#"):
            target = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            unseen.append(target)
    return list(found.values())


def _types_of(schema: Mapping[str, Any]) -> list[str]:
    declared, listed = schema.get("type"), schema.get("enum")
    values = [schema["const"]] if "const" in schema else listed if isinstance(listed, list) else []
    names = [*(declared if isinstance(declared, list) else [declared]), "null" if schema.get("nullable") else None]
    return [name for name in _JSON_TYPES if name in names or any(_is_one_of(value, {name}) for value in values)]


def _property(schema: Mapping[str, Any], key: str) -> Any:
    named = schema.get("properties")
    return named[key] if isinstance(named, Mapping) and key in named else schema.get("additionalProperties")


def _is_one_of(value: Any, types: set[str]) -> bool:
    return "boolean" in types if isinstance(value, bool) else any(isinstance(value, _JSON_TYPES[n]) for n in types)


def _decoded(text: str) -> Any:
    try:
        return _literal(ast.parse(text.strip(), mode="eval").body)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
