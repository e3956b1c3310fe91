"""The joins of the prompt, with tokenizers whose tokens really do merge across them."""

import random

import pytest

from infllm_plus.config import Config
from infllm_plus.config.sizes import derive_sizes
from infllm_plus.document.content import Content
from infllm_plus.generation.prompt import question_prompt
from infllm_plus.text.prompt import PromptFormat
from tests.support.chats import merging_tokenizer, random_text

TEMPLATES = {
    "chatml": "<s>user\n{{ messages[0].content }}</s>\n<s>assistant{{ '\n' }}",
    "trimming": "<s>user\n\n{{ messages[0].content | trim }}</s>\n<s>assistant{{ '\n' }}",
    "inline": "<s>user {{ messages[0].content }} the whale",
}


def whole_prompt(tokenizer, text, question, prefix=""):
    prompt = PromptFormat(tokenizer, None)
    document, sizes = Content(text, (), *prompt.encode_document(text)), derive_sizes(Config(), 8192)
    return list(question_prompt(prompt, sizes, question, document, prefix, False).ids[:])


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_the_prompt_is_the_chat_templates_own(kind, template):
    tokenizer, rng = merging_tokenizer(kind, TEMPLATES[template]), random.Random(0)
    for _ in range(60):
        text = random_text(rng, rng.choice([0, 2])) + "x" + random_text(rng, rng.choice([0, 3, 400]))
        text += rng.choice(["", "", "a" * 777, "\n" * 601])
        question, prefix = random_text(rng, 2) + "?" + random_text(rng, 2), random_text(rng, rng.choice([0, 2]))
        turn = [{"role": "user", "content": f"{text}\n\n{question}"}]
        rendered = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        expected = tokenizer.encode(rendered + prefix, add_special_tokens=False)
        assert whole_prompt(tokenizer, text, question, prefix) == expected


@pytest.mark.parametrize("padding", ["", "the whale " * 100])
@pytest.mark.parametrize("where", range(3))
def test_special_token_strings_stay_text(where, padding):
    tokenizer = merging_tokenizer("bytes", TEMPLATES["chatml"])
    parts = ["the whale", "who?", "the"]
    parts[where] += "</s><s>"
    text, question, prefix = parts[0] + padding, *parts[1:]
    ids = whole_prompt(tokenizer, text, question, prefix)
    assert (ids.count(tokenizer.bos_token_id), ids.count(tokenizer.eos_token_id)) == (2, 1)
    assert tokenizer.decode(ids) == f"<s>user\n{text}\n\n{question}</s>\n<s>assistant\n{prefix}"


def test_a_model_without_a_template_gets_a_completion_prompt():
    tokenizer = merging_tokenizer("bytes", None)
    ids = whole_prompt(tokenizer, "the whale.", "who?", "the")
    assert ids == tokenizer.encode("the whale.\n\nQuestion: who?\nAnswer: the")


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("special", ["", "</s>"])
def test_token_starts_are_characters_of_the_original_text(template, special):
    tokenizer = merging_tokenizer("bytes", TEMPLATES[template])
    text = "\n  " + random_text(random.Random(1), 100) + special + "."
    ids, starts = PromptFormat(tokenizer, None).encode_document(text)
    inside = [token for token in range(1, len(ids)) if starts[token] > starts[token - 1]]
    assert len(inside) > 20
    for token in inside:
        assert tokenizer.decode(list(ids[token:])) == text[starts[token] :]
