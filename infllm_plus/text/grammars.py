"""JSON schemas and tools as grammars for llguidance, in its dialect of Lark.

A reply that must be JSON from a model that thinks gets `start: (<think> TEXT </think> SPACE)? %json {...}`.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits
from pydantic import BaseModel

from infllm_plus.errors import InputError
from infllm_plus.text.messages import Message, function_of
from infllm_plus.text.reply_formats import reasoning_frame
from infllm_plus.text.tokens import any_of, control_tokens

MOST_SCHEMA_BYTES = 256 << 10
LIMITS = LLParserLimits(verbose_errors=False)  # Or an error would quote the reply.
# One way to space JSON. Free white space lets a small model write blank lines until its limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TERMINALS = "SPACE: /[ \\n]{1,4}/\nTEXT: /(?s:.+)/\n"


class SchemaError(InputError):
    """A schema cannot be enforced."""


def json_rule(schema: Any) -> str:
    """The rule for JSON that fits `schema`: a pydantic class or a JSON schema. Nothing is ever fetched."""
    if is_pydantic_class(schema):
        schema = schema.model_json_schema()
        for part in _objects(schema):  # pydantic would drop other keys, so they need not be written.
            if part.get("type") == "object" and "properties" in part:
                part.setdefault("additionalProperties", False)
    try:
        text = json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise SchemaError("A schema must be a pydantic class, or a JSON schema as a dict. Convert it.") from None
    if len(text) > MOST_SCHEMA_BYTES:
        raise SchemaError(f"The schema is larger than {MOST_SCHEMA_BYTES:,} bytes. Shorten it.")
    for reference in (part.get("$ref") for part in _objects(schema)):
        if isinstance(reference, str) and not reference.startswith("#"):
            raise SchemaError(f"The schema refers to {reference[:100]!r}, which is not fetched. Put it under $defs.")
    # A warning says that llguidance would enforce something else than the schema asks for.
    if problems := LLMatcher.validate_grammar_with_warnings(f"start: %json {text}", limits=LIMITS)[1]:
        cause = re.sub(r"^at \d+\(\d+\): ", "", problems[0].splitlines()[0])[:300]
        raise SchemaError(f"The schema cannot be enforced: {cause.rstrip('.')}. Correct or simplify that part.")
    return f"%json {text}"


def call_rule(tools: Sequence[Message], strict_only: bool = False) -> str:
    """The rule for `{"name": ..., "arguments": ...}` with any of `tools`. Each schema is its own root for `$ref`."""
    if len(json.dumps(tools)) > 4 * MOST_SCHEMA_BYTES:
        raise SchemaError(
            f"The tools are larger than {4 * MOST_SCHEMA_BYTES:,} bytes, too many to enforce. Offer fewer."
        )
    rules = []
    for function in map(function_of, tools):
        schema = function.get("parameters") or {"additionalProperties": False}
        schema = {} if strict_only and not function.get("strict") else schema
        start = json.dumps(f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "arguments": ')
        rules.append(f'{start} {json_rule({**schema, "type": "object"} if isinstance(schema, Mapping) else None)} "}}"')
    return f"({' | '.join(rules)})"


def reply_grammar(tokenizer: Any, cue: str | None, rule: str) -> str:
    """A reply that is any reasoning, and then `rule`. `cue` is the template's text at the end of the prompt."""
    frame, rules = reasoning_frame(tokenizer, cue), _TERMINALS
    opening, closing, answer_opening = (spelt(tokenizer, text) for text in frame)
    space = "" if answer_opening else "SPACE?"
    thought = f"TEXT? {closing} {space}"
    if frame.closing and not closing.startswith("<["):  # As ordinary text, it would be swallowed by TEXT.
        thought, rules = f"thought {space}", rules + f"thought[lazy]: /(?s:.*)/ {closing}\n"
    reasoning = f"({opening} {thought})?" if frame.opening else thought if frame.closing else ""
    return f"start: {reasoning} {answer_opening} ({rule})\n{rules}"


def call_grammar(tools: Sequence[Message], closing: str) -> str:
    """What follows `<tool_call>` if some tools are strict. `closing` is the rule for the tag that ends it."""
    return f"start: SPACE? {call_rule(tools, strict_only=True)} SPACE? {closing}\n{_TERMINALS}"


def spelt(tokenizer: Any, text: str) -> str:
    """The rule for exactly `text`, with each control token in it as its id."""
    controls = control_tokens(tokenizer)
    parts = filter(None, re.split(f"({any_of(controls).pattern})", text))
    return " ".join(
        f"<[{tokenizer.convert_tokens_to_ids(own)}]>" if own in controls else json.dumps(own) for own in parts
    )


def is_pydantic_class(schema: Any) -> bool:
    return isinstance(schema, type) and issubclass(schema, BaseModel)


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    """Every dict in `value`, at any depth."""
    unseen = [value]
    while unseen:
        if isinstance(own := unseen.pop(), dict):
            yield own
            unseen += own.values()
        elif isinstance(own, list):
            unseen += own
