"""Structured output from random models, checked by jsonschema and pydantic."""

import json
import random
from typing import Literal

import jsonschema
import pytest
import torch
from pydantic import BaseModel, Field, field_validator

from infllm_plus import Chat, Document, InputError, patch_model, settings_of
from infllm_plus.generation import Loop, chat_prompt, make_request
from infllm_plus.generation.sampling import Sampling
from infllm_plus.text.prompt import PromptFormat
from tests.support.chats import turns
from tests.support.documents import SIZES, TOKENIZER, patched_model, read
from tests.support.thinking import CHANNELS, THINK, THINKING, TOOLS, taught_model, thinking_tokenizer
from tests.support.tiny import tiny_model

YES = {"type": "object", "properties": {"yes": {"const": True}}, "required": ["yes"], "additionalProperties": False}
PLAIN_TURNS = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}<|im_start|>assistant:"


class Verdict(BaseModel):
    guilty: bool
    who: Literal["Ahab", "曹操"]
    years: int = Field(ge=1, le=30)


@pytest.fixture(scope="module")
def document():
    return read(patched_model())


def random_schema(rng, depth=2):
    leaves = [
        {"type": "string", "maxLength": rng.randint(0, 4)},
        {"type": "string", "pattern": rng.choice(["^[a-f]{2}-[0-9]$", "^(ja|nein)$"])},
        {"type": "string", "format": rng.choice(["date", "ipv4"])},
        {"type": "integer", "minimum": rng.randint(-50, 0), "exclusiveMaximum": rng.randint(1, 500)},
        {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": rng.randint(2, 9)},
        {"type": ["boolean", "null"]},
        {"enum": rng.sample(["é", 'a"b', "</think>", "<|im_end|>", 1.5, None, [1], "\n"], 3)},
        {"$ref": "#/$defs/share"},
    ]
    if not depth or rng.random() < 0.25:
        return rng.choice(leaves)
    parts = [random_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    named = dict(zip(rng.sample(["a", "b c", "天", "$d"], len(parts)), parts, strict=True))
    return rng.choice(
        [
            {"type": "object", "properties": named, "required": [*named][:2], "additionalProperties": False},
            {"type": "array", "items": parts[0], "minItems": rng.randint(0, 1), "maxItems": 2},
            {"type": "array", "prefixItems": parts, "items": False},
            {"anyOf": parts},
        ]
    )


def test_every_finished_reply_to_200_generated_schemas_validates():
    model, rng = patched_model(type="origin"), random.Random(0)
    schemas = [random_schema(rng) | {"$defs": {"share": {"enum": [0.25, 0.5]}}} for _ in range(200)]
    prompt = chat_prompt(PromptFormat(TOKENIZER, None), settings_of(model), turns("Go"))
    options = {"max_new_tokens": 40, "do_sample": True, "top_k": 0}
    requests = (
        make_request(model, prompt, options | {"schema": own}, sampling=Sampling(seed=n))
        for n, own in enumerate(schemas)
    )
    parsers = [request.result().parser for request in Loop(model, TOKENIZER).generate(requests)]
    for schema, parser in zip(schemas, parsers, strict=True):
        if parser.is_cut:
            assert parser.parsed is None and parser.tokens == 40
        else:
            jsonschema.validate(json.loads(parser.text), schema)
            assert parser.parsed == json.loads(parser.text)
    assert 150 < sum(not parser.is_cut for parser in parsers) < 200


def test_ask_and_chat_parse_a_class_or_a_schema(document):
    answer, pieces = document.ask("Who?", schema=Verdict), []
    assert answer.parsed == Verdict.model_validate_json(answer.text) and not answer.is_cut
    assert [own.parsed for own in document.ask_many(["Who?", "Why?"], schema=YES)] == [{"yes": True}] * 2
    assert Chat(document._model, TOKENIZER).send("Who?", schema=YES, stream=pieces.append).parsed == {"yes": True}
    assert "".join(pieces) == '{"yes": true}' and document.ask("Who?", 2).parsed is None


@pytest.mark.parametrize("options", [{"max_new_tokens": 1}, {"stop_strings": ["1"]}], ids=str)
def test_an_answer_that_is_broken_off_is_never_parsed(document, options):
    answer = document.ask("How many?", schema={"const": 123}, **options)
    assert (answer.text, answer.is_cut, answer.parsed) == ("1", True, None)
    assert not document.ask("How many?", 3, schema={"const": 123}).is_cut


def test_what_a_class_itself_refuses_is_not_parsed(document):
    class Never(Verdict):
        @field_validator("years")
        @classmethod
        def refuse(cls, years):
            raise ValueError("too long")

    with pytest.warns(UserWarning, match="its class refuses it"):
        assert document.ask("Who?", schema=Never).parsed is None


@pytest.mark.parametrize(
    ("added", "template", "after", "reply"),
    [
        (THINK, THINKING, "<think>\n", "Hm, {so}.</think>"),
        (THINK, PLAIN_TURNS, "assistant:", "<think>Hm, {so}.</think>\n\n"),
        ([], PLAIN_TURNS + "{# </think> #}", "assistant:", "<think>Hm, {so}.</think>"),
        (CHANNELS, PLAIN_TURNS, "assistant:", "<|channel|>analysis<|message|>Hm, {so}.<|end|>"),
    ],
    ids=["opened by the template", "by the model", "in plain text", "channels"],
)
def test_a_thinking_model_thinks_first(added, template, after, reply):
    tokenizer = thinking_tokenizer(added, template)
    model = patch_model(taught_model(tokenizer, after, reply + "Sure!<|im_end|>"), SIZES)
    answer = Document.read(model, tokenizer, "A ship.", progress=False).ask("Who?", schema=YES)
    assert (answer.reasoning, answer.text, answer.parsed) == ("Hm, {so}.", '{"yes": true}', {"yes": True})


def test_a_model_may_call_a_tool_in_place_of_json_and_a_strict_call_fits_its_schema():
    tokenizer, strict = thinking_tokenizer(THINK, PLAIN_TURNS), {"name": "f", "parameters": YES, "strict": True}
    call = '<tool_call>{"name": "f", "arguments": {"no": 1}}</tool_call><|im_end|>'
    model = patch_model(taught_model(tokenizer, "assistant:", call), type="origin")
    for tool, arguments in ((strict, {"yes": True}), (strict | {"strict": False}, {"no": 1})):
        for schema in (None, YES):
            answer = Chat(model, tokenizer, tools=[tool, *TOOLS]).send("Go", 80, schema=schema)
            assert answer.tool_calls[0]["function"]["arguments"] == arguments and answer.parsed is None


def test_a_head_with_more_rows_than_tokens_never_picks_those():
    torch.manual_seed(0)
    chat = Chat(patch_model(tiny_model(vocab_size=len(TOKENIZER) + 500), SIZES), TOKENIZER)
    assert isinstance(chat.send("Who?", schema=Verdict, do_sample=True).parsed, Verdict)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "cannot be enforced"),
        ({"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"schema": {"$ref": "#"}}, "cannot be enforced"),
        ({"schema": {"properties": {"a": {"$ref": "schemas/a.json"}}}}, "not fetched"),
        ({"schema": {"enum": [*range(100_000)]}}, "larger than"),
        ({"schema": json.loads('{"items":' * 300 + "{}" + "}" * 300)}, "cannot be enforced"),
        ({"schema": int}, "pydantic class"),
        ({"schema": YES, "num_beams": 2}, "beams"),
        ({"schema": YES, "answer_prefix": "{"}, "given start"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(document, options, cause):
    with pytest.raises(InputError, match=cause):
        document.ask("Who?", **options)
