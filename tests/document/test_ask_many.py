"""`Document.ask_many`, against `ask`."""

from dataclasses import replace

import pytest
import torch

from infllm_plus import Document, InputError, MemoryBudgetError, patch_model
from tests.support.chats import merging_tokenizer
from tests.support.documents import SIZES, TEXT, patched_model, read
from tests.support.thinking import taught_model, thinking_tokenizer
from tests.support.tiny import TYPES, tiny_model

QUESTIONS = ["Who?", "Where is the white ship?", "谁?", "Who?"]


def batches_of(model):
    """A list that gets the number of tokens that are chosen after each pass."""
    rows = []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    return rows


def assert_as_alone(document, questions, *arguments, **options):
    torch.manual_seed(0)
    answers = document.ask_many(questions, *arguments, **options)
    torch.manual_seed(0)
    for question, answer in zip(questions, answers, strict=True):
        alone = document.ask(question, *arguments, **options)
        passages = [replace(passage, score=pytest.approx(passage.score, abs=1e-4)) for passage in alone.passages]
        assert answer == replace(alone, passages=passages)
    return answers


@pytest.mark.parametrize("kind", TYPES)
def test_a_batch_gives_the_answers_and_passages_of_ask(kind):
    document = read(model := patched_model(type=kind))
    rows = batches_of(model)
    assert_as_alone(document, QUESTIONS, 9, repetition_penalty=1.5)
    assert max(rows) == len(QUESTIONS)


def test_a_row_that_has_ended_gains_no_text_and_no_passage():
    document, seen = read(patched_model(renew_every=2, renew_queries=2)), []
    document.ask("Who?", 3, logits_processor=[lambda ids, scores: seen.append(int(scores.argmax())) or scores])
    answers = assert_as_alone(document, QUESTIONS[:3], 12, eos_token_id=seen[-1])
    assert not answers[0].is_cut and any(answer.is_cut for answer in answers)


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}, {"no_repeat_ngram_size": 1}], ids=str)
def test_options_that_a_batch_would_change_give_the_answers_of_ask_too(options):
    assert_as_alone(read(patched_model(), "A ship."), QUESTIONS[:2], 4, **options)


def test_questions_that_merge_differently_with_the_document_keep_their_order():
    tokenizer = merging_tokenizer("metaspace", None)
    model = patch_model(tiny_model(vocab_size=len(tokenizer)), SIZES)
    document = Document.read(model, tokenizer, "the whale. " * 50 + "\n", progress=False)
    assert_as_alone(document, ["the?", "\n\nwhale", "user", "12 the whale?"], 3)


def test_each_row_has_its_own_reasoning():
    tokenizer = thinking_tokenizer()
    model = patch_model(taught_model(tokenizer, "<think>\n", "Hm, so.</think>Ahab.<|im_end|>"), SIZES)
    seen, document = [], Document.read(model, tokenizer, "A ship.", progress=False)
    assert document.ask_many(iter(QUESTIONS[:3]), on_answer=seen.append) == seen
    assert [(answer.reasoning, answer.text) for answer in seen] == [("Hm, so.", "Ahab.")] * 3


def test_a_small_budget_makes_smaller_batches(monkeypatch):
    monkeypatch.setattr("infllm_plus.generation.loop.TOKENS_IN_A_PASS", 1)  # Drafts would be counted as rows.
    for kib in range(500, 2000, 100):
        try:
            document = read(model := patched_model(device_memory=f"{kib}KiB"), TEXT[:100])
            document.ask(QUESTIONS[1], 2)
        except MemoryBudgetError:
            continue
        rows = batches_of(model)
        document.ask_many(QUESTIONS * 2, 20, min_new_tokens=20)
        break
    assert sum(rows) == 8 * 20 and max(rows) < 8


@pytest.mark.parametrize(
    ("questions", "options", "cause"),
    [
        ("Who?", {}, "list of questions"),
        (["Who?", " "], {}, "empty"),
        (["Who?", "Why? " * 20], {}, "too long"),
        (["Who?"], {"stream": print}, "on_answer"),
    ],
)
def test_bad_questions_are_refused_before_any_is_answered(questions, options, cause):
    document = read(model := patched_model(), "A ship.")
    rows = batches_of(model)
    with pytest.raises(InputError, match=cause):
        document.ask_many(questions, **options)
    assert not rows
