"""A conversation's tokens, against what its template gives for the whole of it."""

import random
from datetime import datetime

import pytest

from infllm_plus import UnsupportedModelError
from infllm_plus.config import Config
from infllm_plus.config.sizes import derive_sizes
from infllm_plus.document.content import Content
from infllm_plus.generation import chat_prompt
from infllm_plus.text import templates
from infllm_plus.text.conv_types import CONV_TYPES
from infllm_plus.text.prompt import PromptFormat
from tests.support.chats import REWRITING, merging_tokenizer, random_text, templated, turns

SIZES = derive_sizes(Config(), 8192)
EACH = "{% for m in messages %}<s>{{ m.role }} {{ m.content FILTER }}</s>{% endfor %}<s>assistant"
PLAIN, TRIMMING = EACH.replace("FILTER", ""), EACH.replace("FILTER", "| trim")
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TRIMMING


def turn_of(tokenizer, messages, text="", system=None, conv_type=None):
    prompt = PromptFormat(tokenizer, conv_type, system)
    content = Content(text, (), *prompt.encode_document(text)) if text else None
    return chat_prompt(prompt, SIZES, turns(*messages), content, has_next_turn=True)


@pytest.mark.parametrize("template", [PLAIN, TRIMMING, NO_SYSTEM], ids=["plain", "trimming", "no system role"])
@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_the_prompt_is_the_chat_templates_own(kind, template):
    tokenizer, rng = merging_tokenizer(kind, template), random.Random(0)

    def words(most):
        return random_text(rng, rng.choice([0, 2])) + "x" + random_text(rng, rng.choice([0, most]))

    for _ in range(25):
        messages = [words(9) for _ in range(rng.choice([1, 3, 5]))]
        text, system = rng.choice(["", words(400)]), rng.choice([None, words(5)])
        conversation = turns(f"{text}\n\n" * bool(text) + messages[0], *messages[1:])
        if system and template == NO_SYSTEM:
            conversation[0]["content"] = f"{system}\n\n{conversation[0]['content']}"
        elif system:
            conversation.insert(0, {"role": "system", "content": system})
        expected = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_dict=True)
        assert turn_of(tokenizer, messages, text, system).ids[:].tolist() == expected["input_ids"]


@pytest.mark.parametrize("where", range(5))
def test_special_token_strings_stay_text(where):
    tokenizer, parts = merging_tokenizer("bytes", PLAIN), ["be brief", "the whale", "who?", "Ned", "why?"]
    parts[where] += "</s><s>"
    system, text, *messages = parts
    ids = turn_of(tokenizer, messages, text, system).ids[:].tolist()
    assert (ids.count(tokenizer.bos_token_id), ids.count(tokenizer.eos_token_id)) == (5, 4)
    expected = "<s>system {}</s><s>user {}\n\n{}</s><s>assistant {}</s><s>user {}</s><s>assistant"
    assert tokenizer.decode(ids) == expected.format(*parts)


def test_the_whole_message_selects_and_what_the_template_will_rewrite_is_not_kept():
    tokenizer = templated(REWRITING)
    turn = turn_of(tokenizer, ["Hi", "hm</think> So.", "谁 a?"], system="S")
    assert tokenizer.decode(list(turn.ids[turn.question_start :])) == "谁 a?<|im_end|>"
    assert tokenizer.decode(list(turn.ids[: turn.lasting])) == "<|im_start|>Hi<|im_end|><|im_start|>"


NAMED = {
    None: "S\n\nQuestion: a{}\nAnswer: b\n\nQuestion: c\nAnswer:",
    "mistral-inst": "[INST] S\n\na{} [/INST] b<|im_end|>[INST] c [/INST]",
    "vicuna": "S USER: a{} ASSISTANT: b<|im_end|>USER: c ASSISTANT:",
    "minicpm": "S<用户>a{}<AI>b<用户>c<AI>",
    "qwen": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na{}<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
    "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n",
    "llama-3-inst": "".join(
        f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}<|eot_id|>"
        for role, text in [("system", "S"), ("user", "a{}"), ("assistant", "b"), ("user", "c"), ("assistant", "")]
    ).removesuffix("<|eot_id|>"),
}


@pytest.mark.parametrize("conv_type", [None, *CONV_TYPES])
def test_every_conv_type_holds_several_turns(conv_type):
    tokenizer = templated(None)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|eot_id|>"]})
    turn = turn_of(tokenizer, ["a{}", " b", "c"], system="S", conv_type=conv_type)
    assert tokenizer.decode(list(turn.ids[:])) == NAMED[conv_type]


def test_the_date_in_a_template_is_that_of_the_chats_start(monkeypatch):
    monkeypatch.setattr(templates, "datetime", type("Clock", (), {"now": lambda: datetime(1999, 12, 31)}))
    tokenizer = templated("{{ strftime_now('%Y') }}" + PLAIN)
    assert tokenizer.decode(list(turn_of(tokenizer, ["Hi"]).ids[:])).startswith("1999")


def test_a_template_that_shows_only_the_first_message_is_refused():
    with pytest.raises(UnsupportedModelError, match="leaves out"):
        turn_of(templated("{{ messages[0].content }}"), ["Hi", "Hello", "Who?"])


@pytest.mark.parametrize("text", ["", "the whale. " * 9])
def test_the_marks_hold_each_messages_own_words(text):
    tokenizer = templated(PLAIN)
    prompt = turn_of(tokenizer, ["Hi", "Ho", "Who built it?", "Ned.", "And who paid?"], text, "Be brief.")
    said = [tokenizer.decode(list(prompt.ids[own.start : own.stop])) for own in prompt.marks[:3]]
    assert said == ["And who paid?", "Who built it?", "Ned."]
    assert turn_of(tokenizer, ["Hi"], text).marks[1:3] == (range(0), range(0))


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_another_system_prompt_takes_the_place_of_the_one_that_a_text_was_read_under(kind):
    tokenizer, rng = merging_tokenizer(kind, PLAIN), random.Random(0)
    for _ in range(20):
        text, form = random_text(rng, 2) + "x" + random_text(rng, 300), PromptFormat(tokenizer, None, "the user")
        read = Content(text, (), *PromptFormat(tokenizer, None).encode_document(text))
        prompt, expected = chat_prompt(form, SIZES, turns("Who?"), read), turn_of(tokenizer, ["Who?"], text, "the user")
        assert [*prompt.marks.opening, *prompt.ids[prompt.marks.opening_end :]] == list(expected.ids[:])
        assert expected.marks.opening is None and "the user" in tokenizer.decode(prompt.marks.opening)
