"""Replies that come token by token, against the same decoded whole, and in each family's way of writing them."""

import random
import re

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from infllm_plus.text.reply import ReplyParser
from tests.support.thinking import CHANNELS, THINK, TOOLS, spelt, thinking_tokenizer
from tests.support.tiny import tiny_tokenizer

STOP = "\nQuestion:"
WORDS = {"mixed": ["a", " b", " ", "  ", "\n", "\nQuest", ".", "é", "曹", "🐋", "<|pad|>"], "chinese": ["曹", "操"]}


def sentencepiece_tokenizer():
    vocabulary = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(vocabulary)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<|pad|>")


def watched(tokenizer, monkeypatch):
    """The length of each call to decode."""
    lengths, decode = [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options))
    return lengths


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("words", WORDS)
@pytest.mark.parametrize(("follows_text", "stops"), [(False, []), (True, [STOP])])
def test_a_long_reply_is_streamed_from_its_latest_tokens(monkeypatch, make_tokenizer, words, follows_text, stops):
    tokenizer, rng = make_tokenizer(), random.Random(0)
    ids = tokenizer.encode(" " + "".join(rng.choices(WORDS[words], k=250)) + STOP + " a" * 50 + " \n")
    anchor = tokenizer.encode("a") * follows_text

    def whole(ids):
        text = tokenizer.decode(anchor + ids, skip_special_tokens=True)[follows_text:]
        return text.partition(STOP)[0] if stops else text

    expected, so_far = whole(ids), [whole(ids[:end]) for end in range(1, len(ids) + 1)]
    lengths, sent = watched(tokenizer, monkeypatch), ""
    parser = ReplyParser(tokenizer, "", stops=stops, follows_text=follows_text)
    for token, text in zip(ids, so_far, strict=True):
        sent += "".join(delta.value for delta in parser.feed([token]))
        assert sent.startswith(re.sub(r"(\s|\ufffd|\nQ[a-z]*)*\Z", "", text))  # Only what may change is held back.
    assert parser.is_done == bool(stops)
    assert sent + "".join(delta.value for delta in parser.finish()) == parser.text == expected
    assert max(lengths) < 200 < len(ids) / 2


def parsed(tokenizer, reply, cue="", **options):
    """Reasoning, text and calls. The deltas must add up to the same."""
    ids = tokenizer.encode(reply) if isinstance(reply, str) else reply
    parser = ReplyParser(tokenizer, cue, end_ids=[tokenizer.eos_token_id], **options)
    deltas = [delta for token in ids for delta in parser.feed([token])] + parser.finish()
    parts = [[value for kind, value in deltas if kind == wanted] for wanted in ("reasoning", "text", "tool_call")]
    assert ("".join(parts[0]), "".join(parts[1]), parts[2]) == (parser.reasoning, parser.text, parser.tool_calls)
    return parser.reasoning, parser.text, [tuple(call["function"].values()) for call in parser.tool_calls]


ANALYSIS, FINAL = "<|channel|>analysis<|message|>A b.<|end|>", "<|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("added", "cue", "reply", "reasoning", "text"),
    [
        (THINK, "", "\n<think>\nA b.\n</think>\n\nAhab.<|im_end|>", "A b.", "Ahab."),
        (THINK, "<think>\n", "A b.\n</think>\n\nAhab.\n", "A b.", "Ahab.\n"),
        (THINK, "<think>\n\n</think>\n\n", " Ahab.", "", " Ahab."),
        (THINK, "", "<think>A <tool_call> b", "A <tool_call> b", ""),
        ([], "", "<think>A b.</think> Ahab.", "A b.", "Ahab."),
        ([], "<think>", "A b.</think> Ahab.", "A b.", "Ahab."),
        ([], "", "Write <think>A</think>.", "", "Write <think>A</think>."),
        (["<|channel>", "<channel|>"], "", "<|channel>thought\nA b.\n<channel|>Ahab.", "A b.", "Ahab."),
        (["[THINK]", "[/THINK]"], "", "[THINK]A b.[/THINK]Ahab.", "A b.", "Ahab."),
        (CHANNELS, "", f"{ANALYSIS}{FINAL}Ahab.<|im_end|>", "A b.", "Ahab."),
        (CHANNELS, "", f"{ANALYSIS}<|start|>assistant<|channel|>fin", "A b.", ""),
        (CHANNELS, "", "No channel.", "", "No channel."),
        (THINK, None, "<think>A</think> b", "", "<think>A</think> b"),
    ],
)
def test_reasoning_is_kept_apart(added, cue, reply, reasoning, text):
    assert parsed(thinking_tokenizer(added, "x"), reply, cue) == (reasoning, text, [])


@pytest.mark.parametrize(("added", "quote"), [(THINK, "</think>"), (THINK, "<think>"), (CHANNELS, "<|end|>")])
def test_a_fence_that_the_model_spells_is_text(added, quote):
    tokenizer = thinking_tokenizer(added)
    before, after = ("<think>", "</think>") if added == THINK else ("<|channel|>analysis<|message|>", "<|end|>" + FINAL)
    ids = [*tokenizer.encode(before), *spelt(f"<{quote}!"), *tokenizer.encode(after), *spelt(f"{quote}<")]
    assert parsed(tokenizer, ids) == (f"<{quote}!", f"{quote}<", [])


HERMES = '<tool_call>\n{"name": "find", "arguments": {"city": "007", "days": 2}}\n</tool_call>'
ARGUMENTS = '{"city": "007", "days": 2}'


@pytest.mark.parametrize(
    ("added", "template", "reply", "count"),
    [
        (THINK, "x", f"{HERMES}\n{HERMES}", 2),
        ([], "x", HERMES, 1),
        (
            THINK,
            "<function=",
            "<tool_call>\n<function=find>\n<parameter=city>\n007\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
            "</function>\n</tool_call>",
            1,
        ),
        (
            THINK,
            "<arg_key>",
            "<tool_call>find\n<arg_key>city</arg_key>\n<arg_value>007</arg_value>"
            "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
            1,
        ),
        (
            ["<|tool_call>", "<tool_call|>", '<|"|>'],
            "<|tool_call>",
            '<|tool_call>call:find{city:<|"|>007<|"|>,days:2}<tool_call|>',
            1,
        ),
        (["[TOOL_CALLS]", "[ARGS]"], "[ARGS]", f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}" * 2, 2),
        (["[TOOL_CALLS]"], "[TOOL_CALLS]", f'[TOOL_CALLS] [{{"name": "find", "arguments": {ARGUMENTS}}}]', 1),
        (["<|eot_id|>"], "ipython", f'{{"name": "find", "parameters": {ARGUMENTS}}}<|eot_id|>', 1),
        (["<|eot|>"], "ipython", f'{{"name": "find", "parameters": {ARGUMENTS}}}<|eot|>', 1),
        (["<|tool_call|>"], "<|tool_call|>", f'<|tool_call|>[{{"name": "find", "arguments": {ARGUMENTS}}}]', 1),
        (
            ["<|observation|>", "<|assistant|>"],
            "<|observation|>",
            f"find\n{ARGUMENTS}<|assistant|>find\n{ARGUMENTS}",
            2,
        ),
        ([], "directly-answer", f'Action: ```json\n[{{"tool_name": "find", "parameters": {ARGUMENTS}}}]\n```', 1),
        (CHANNELS, "x", f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ARGUMENTS}<|call|>", 1),
        (CHANNELS, "x", f" to=functions.find<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>", 1),
    ],
)
def test_each_familys_tool_calls(added, template, reply, count):
    calls = [("find", {"city": "007", "days": 2})] * count
    assert parsed(thinking_tokenizer(added, template), reply, tools=TOOLS) == ("", "", calls)


DEEPSEEK = [
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
]
JSON = '{"city": "CITY", "days": 2}'
ENCLOSED = [  # The opening, the closing, what lies between them, and any other sign or tokens.
    ("<tool_call>", "</tool_call>", f'{{"name": "find", "arguments": {JSON}}}', []),
    ("<TOOLCALL>", "</TOOLCALL>", f'[{{"name": "find", "arguments": {JSON}}}]', []),
    ("<|tools_prefix|>", "<|tools_suffix|>", f'[{{"find": {JSON}}}]', []),
    ("<|START_ACTION|>", "<|END_ACTION|>", f'[{{"tool_call_id": "0", "tool_name": "find", "parameters": {JSON}}}]', []),
    ("<|tool_call_start|>", "<|tool_call_end|>", "[find(city='CITY', days=2)]", []),
    ("<function_calls>", "</function_calls>", 'find(city="CITY", days=2)\n', []),
    ("<|tool_call>", "<tool_call|>", 'call:find{city:<|"|>CITY<|"|>,days:2}', ['<|"|>']),
    (
        "<tool_call>",
        "</tool_call>",
        "\n<function=find>\n<parameter=city>\nCITY\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n",
        [],
    ),
    (
        "<minimax:tool_call>",
        "</minimax:tool_call>",
        '\n<invoke name="find">\n<parameter name="city">CITY</parameter>\n'
        '<parameter name="days">2</parameter></invoke>',
        [],
    ),
    (*DEEPSEEK[:2], "{2}find{3}JSON{4}".format(*DEEPSEEK).replace("JSON", JSON), DEEPSEEK[2:]),
    (*DEEPSEEK[:2], "{2}function{3}find\n```json\nJSON\n```{4}".format(*DEEPSEEK).replace("JSON", JSON), DEEPSEEK[2:]),
]


@pytest.mark.parametrize("are_tokens", [True, False])
@pytest.mark.parametrize(("opening", "closing", "body", "inner"), ENCLOSED)
def test_a_closing_tag_inside_a_string_does_not_end_the_call(opening, closing, body, inner, are_tokens):
    tokenizer = thinking_tokenizer([opening, closing, *inner] * are_tokens, opening + body.replace("{", ""))
    for city in ("007", f"a {closing} b"):
        reply = f"So.{opening}{body.replace('CITY', city)}{closing}"
        assert parsed(tokenizer, reply * 2, tools=TOOLS) == (
            "",
            "So.\n\nSo.",
            [("find", {"city": city, "days": 2})] * 2,
        )


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"$ref": "#/$defs/count"}, "2", 2),
        ({"allOf": [{"$ref": "#/$defs/count"}]}, "2.0", 2),
        ({"enum": [1, 2]}, "2", 2),
        ({"const": True}, "True", True),
        ({"anyOf": [{"$ref": "#/$defs/count"}, {"type": "null"}]}, "null", None),
        ({"$ref": "#/$defs/tree"}, '{"size": "1", "more": [{"size": "2"}]}', {"size": 1, "more": [{"size": 2}]}),
        ({"type": "array", "items": {"type": "string"}}, "[75001, 'a']", ["75001", "a"]),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"$ref": "#/$defs/count"}, "many", "many"),
        ({"$ref": "#/properties/x"}, "2", "2"),
    ],
)
def test_arguments_get_their_schemas_types_however_that_is_written(schema, written, expected):
    tree = {"size": {"$ref": "#/$defs/count"}, "more": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}
    definitions = {"count": {"type": "integer"}, "tree": {"type": "object", "properties": tree}}
    tools = [{"name": "f", "parameters": {"properties": {"x": schema}, "$defs": definitions}}]
    reply = f"<tool_call><function=f><parameter=x>{written}</parameter></function></tool_call>"
    [(_, arguments)] = parsed(thinking_tokenizer(THINK, "<function="), reply, tools=tools)[2]
    assert repr(arguments) == repr({"x": expected})


def test_a_call_in_python_is_never_run():
    tokenizer = thinking_tokenizer(["<function_calls>", "</function_calls>"], "<function_calls>")
    for call in ("find(city=print('x'))", "find('x')", "import os", "find(**{})", "(" * 500, "find(other={1})"):
        assert parsed(tokenizer, f"<function_calls>{call}</function_calls>", tools=TOOLS)[1:] == (call, [])


def test_a_call_that_cannot_be_made_is_text():
    tokenizer = thinking_tokenizer()
    assert parsed(tokenizer, f"So.\n{HERMES}", tools=TOOLS)[1] == "So."
    assert parsed(tokenizer, f"So.\n{HERMES}") == ("", f"So.\n{HERMES}", [])
    assert parsed(tokenizer, HERMES, tools=TOOLS, max_new_tokens=9) == ("", '\n{"name":'[:8], [])
    for broken in ('{"name": "find", "argu', '{"city": 1}', "[1]"):
        _, text, calls = parsed(tokenizer, f"<tool_call>{broken}</tool_call> Done.", tools=TOOLS)
        assert broken in text and text.endswith(" Done.") and not calls


def test_a_checkpoints_own_response_template_is_used():
    tokenizer = thinking_tokenizer(["<|muse|>", "<|say|>"], "x")
    fields = {"thinking": {"open": "<|muse|>", "close": "<|say|>"}, "content": {"close": "<|im_end|>"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    cue, reply = "assistant\n<|muse|>", "A b.<|say|>Ahab.<|im_end|>"
    expected = tokenizer.parse_response(reply, prefix=cue)
    assert parsed(tokenizer, reply, cue) == (expected["thinking"], expected["content"], []) == ("A b.", "Ahab.", [])


def test_stops_end_the_text_and_not_the_reasoning():
    assert parsed(thinking_tokenizer(), "<think>a; b</think>c;; d; e", stops=["; ", "zz"]) == ("a; b", "c;", [])


@pytest.mark.parametrize(
    ("most", "budget", "expected"),
    [(2, 99, ("A b.", "Ah")), (9, 12, ("A ", "")), (13, None, ("A b", "")), (9, 99, ("A b.", "Ahab."))],
)
def test_reasoning_and_its_headers_have_their_own_budget(most, budget, expected):
    tokenizer = thinking_tokenizer(CHANNELS)
    reply = f"{ANALYSIS}{FINAL}Ahab.<|im_end|>"
    reasoning, text, _ = parsed(tokenizer, reply, max_new_tokens=most, max_reasoning_tokens=budget)
    assert (reasoning, text) == (expected[0].strip(), expected[1])
