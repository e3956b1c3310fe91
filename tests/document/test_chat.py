"""`Chat` against the unpatched model, and against a fresh read of the same conversation."""

import random
from copy import deepcopy

import pytest
import torch

from infllm_plus import Chat, Document, InputError, patch_model
from infllm_plus.document.document import with_prompt
from infllm_plus.text.tokens import Encoder
from tests.support.chats import REWRITING, forced, templated, turns
from tests.support.documents import SIZES, TEXT, TOKENIZER, patched_model, plain_model, read, scores_of
from tests.support.tiny import TYPES, tiny_model


def logits(chat, message, tokens=3):
    return scores_of(lambda **options: chat.send(message, tokens, min_new_tokens=tokens, **options))


def assert_answers_as_if_fresh(chat, fresh, message):
    fresh.messages = deepcopy(chat.messages)
    torch.testing.assert_close(logits(chat, message), logits(fresh, message), atol=1e-4, rtol=0)


def count_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda module, ids, output: counts.append(ids[0].numel()))
    return counts


@pytest.mark.parametrize(
    ("kind", "template"), [*((kind, TOKENIZER.chat_template) for kind in TYPES), ("inf-llm-plus", REWRITING)]
)
def test_a_short_conversation_gets_the_unpatched_answers(kind, template):
    tokenizer, stock = templated(template), plain_model()
    chat = Chat(patched_model(type=kind, n_local=176), tokenizer, system="Be brief.")
    for message in ("Hi", " 谁?\n", "Why"):
        conversation = [{"role": "system", "content": "Be brief."}, *chat.messages, *turns(message)]
        prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
        expected = stock(prompt["input_ids"]).logits[:, -1]
        ours = scores_of(lambda message=message, **options: chat.send(message, 1, **options))
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
        chat.messages[-1]["content"] = "hm</think> So."


@pytest.mark.parametrize(
    ("kind", "family", "text"),
    [
        ("inf-llm-plus", "llama", None),
        ("inf-llm-plus", "llama", TEXT),
        ("inf-llm-plus", "ministral", None),
        ("inf-llm", "llama", TEXT[:90]),
        ("stream-llm", "llama", None),
    ],
    ids=["alone", "document", "sliding layers", "inf-llm", "stream-llm"],
)
def test_any_edits_leave_the_answers_of_a_fresh_read(kind, family, text):
    model = patch_model(tiny_model(family, vocab_size=len(TOKENIZER), max_position_embeddings=256), **SIZES, type=kind)
    document, rng = text and read(model, text), random.Random(1)
    chat = Chat(model, TOKENIZER, document, progress=False)
    for change in ("none", "none", "none", "same length", "undo", "undo two", "none", "clear"):
        if change == "same length":
            chat.messages[2]["content"] = chat.messages[2]["content"][:-1] + "!"
        del chat.messages[{"undo": -2, "undo two": -4, "clear": 0}.get(change, 99) :]
        message = "".join(rng.choices("ab c", k=rng.choice([2, 20, 90]))) + "?"
        assert_answers_as_if_fresh(chat, Chat(model, TOKENIZER, document, progress=False), message)


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_the_first_turn_is_the_documents_answer_also_after_saving(tmp_path, system):
    model = patched_model()
    document = Document.read(model, TOKENIZER, TEXT, system=system, progress=False)
    document.save(tmp_path / "saved")
    chat = Chat(model, TOKENIZER, Document.load(tmp_path / "saved", model, TOKENIZER), system=system)
    expected = scores_of(lambda **options: document.ask("Who?", 3, min_new_tokens=3, **options))
    assert torch.equal(logits(chat, "Who?"), expected)


@pytest.mark.parametrize("text", [TEXT, "A ship", "def f():\n    pass\n"], ids=["long", "unfinished", "code"])
def test_the_first_turn_has_the_documents_passages(text):
    model = patched_model()
    document = read(model, text)
    assert Chat(model, TOKENIZER, document).send("Who?", 2) == document.ask("Who?", 2)


def test_the_first_message_alone_has_no_passages_and_displays():
    answer = Chat(patched_model(), TOKENIZER).send("Who?", 1)
    assert answer.passages == [] and "Who?" in answer._repr_html_()


def test_another_system_prompt_reads_the_document_again_and_says_so():
    model = patched_model()
    with pytest.warns(UserWarning, match="read again"):
        chat = Chat(model, TOKENIZER, read(model), system="Be brief.", progress=False)
    fresh = Chat(model, TOKENIZER, Document.read(model, TOKENIZER, TEXT, system="Be brief.", progress=False))
    assert_answers_as_if_fresh(chat, fresh, "Who?")


@pytest.mark.filterwarnings("error:.*read again")
def test_reread_shows_all_of_another_system_prompt_without_reading_or_tokenizing_the_text_again(monkeypatch, tmp_path):
    model, system = patched_model(type="reread"), "Be brief, be kind, and speak like a sailor."
    document, seen, lengths, window = read(model, TEXT * 9), [], [], Encoder._window
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].flatten().tolist()))
    monkeypatch.setattr(Encoder, "_window", lambda own, text, *at: lengths.append(len(text)) or window(own, text, *at))
    with_prompt(document, system, None).save(tmp_path)
    for ask in (Chat(model, TOKENIZER, document, system=system).send, Document.load(tmp_path, model, TOKENIZER).ask):
        for options in ({}, {"num_beams": 2}):
            seen.clear()
            passages = ask("Who?", 1, **options).passages
            assert f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n" in TOKENIZER.decode(seen)
            assert len(seen) < document.tokens / 2 and passages[0].text in document.text
    assert max(lengths) < len(document.text) / 2


@pytest.mark.parametrize("template", [TOKENIZER.chat_template, REWRITING], ids=["chatml", "rewriting"])
@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm"])
def test_a_turn_reads_about_one_turn_however_long_the_conversation(kind, template):
    model, tokenizer = patched_model(type=kind), templated(template)
    chat = Chat(model, tokenizer, system="Be brief, and be kind.")
    counts, costs = count_tokens(model), []
    for _ in range(14):
        counts.clear()
        chat.send("And what happened then?", 1)
        chat.messages[-1]["content"] = "Let me think about it.</think> It sank."
        costs.append(sum(counts))
    assert max(costs) < 190 < chat.stats().tokens / 2
    del chat.messages[-2:]
    counts.clear()
    chat.send("Oh?", 1)
    assert sum(counts) < 190


@pytest.mark.parametrize("layer_calls", [1, 2, 6, 9])
def test_an_interrupt_between_two_layers_keeps_the_conversation(layer_calls):
    model, pieces = patched_model(), []
    chat = Chat(model, TOKENIZER, progress=False)
    chat.messages = turns("a ship " * 20, "yes")
    chat.send("a whale " * 5, 2)
    chat.messages[-1]["content"], calls = "the sea " * 10, iter(range(layer_calls, -99, -1))
    before = deepcopy(chat.messages)

    def interrupt(*unused):
        if next(calls) == 1:
            raise KeyboardInterrupt

    hook = model.model.layers[0].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        chat.send("Who?", 20, stream=pieces.append, **forced("abcdefghijklmnopqrst"))
    hook.remove()
    assert bool(pieces) == (layer_calls > 5)
    assert chat.messages == before + (turns("Who?", "".join(pieces)) if pieces else [])
    assert_answers_as_if_fresh(chat, Chat(model, TOKENIZER, progress=False), "Go on.")


def test_passages_come_from_the_document_and_from_earlier_turns():
    model = patched_model()
    chat = Chat(model, TOKENIZER, read(model), progress=False)
    chat.messages = turns("The cook is Ned. " * 6, "Noted.", "The cat is Tom.", "I see.")
    passages = chat.send("Who?", 1).passages
    said = {f"turn {number // 2 + 1}, {m['role']}": m["content"] for number, m in enumerate(chat.messages)}
    for passage in passages:
        if passage.source is None:
            assert passage.text == TEXT[passage.start : passage.end]
        else:
            assert passage.text.strip() in said[passage.source]
    assert {None, "turn 2, assistant"} <= {passage.source for passage in passages}
    assert "turn 3, user" not in {passage.source for passage in passages}


def test_a_model_without_a_template_stops_before_it_asks_itself():
    chat, pieces = Chat(patched_model(), templated(None)), []
    answer = chat.send("Who?", stream=pieces.append, **forced(" Ned\nQuest.\nQuestion: Why?"))
    assert answer.text == "".join(pieces) == " Ned\nQuest." and not answer.is_cut


@pytest.mark.parametrize(("most", "is_cut"), [(2, True), (3, False), (4, False)])
def test_an_answer_says_whether_it_was_cut(most, is_cut):
    assert Chat(patched_model(), TOKENIZER).send("Who?", most, **forced("ab")).is_cut == is_cut


def test_an_empty_or_binary_answer_does_not_end_the_conversation():
    chat = Chat(patched_model(), TOKENIZER)
    for reply in ("", "a\0b", "ok"):
        assert chat.send("Who?", **forced(reply)).text == reply


@pytest.mark.parametrize(
    ("messages", "message", "cause"),
    [
        ([], " ", "message is empty"),
        (turns("a"), "b", "whole turns"),
        ([{"role": "system", "content": "a"}, *turns("a")], "b", "whole turns"),
        ([], {"role": "tool", "content": "a"}, "whole turns"),
        ([{"role": "robot", "content": "a"}], "b", r"messages\[0\] must be a dict whose role"),
        (turns("a", None), "b", r"messages\[1\] must be a str"),
    ],
)
def test_a_bad_turn_is_refused_and_changes_nothing(messages, message, cause):
    chat = Chat(patched_model(), TOKENIZER)
    chat.messages = list(messages)
    with pytest.raises(InputError, match=cause):
        chat.send(message)
    assert chat.messages == messages


def test_a_document_of_another_model_is_refused():
    for document in ("text", read(patched_model(), "A ship.")):
        with pytest.raises(InputError, match="same model"):
            Chat(patched_model(), TOKENIZER, document)


@pytest.mark.parametrize("text", [None, TEXT], ids=["alone", "document"])
def test_an_answer_longer_than_the_window_has_passages_from_before_its_message(text):
    def latest_first(queries, keys, layer):
        return torch.arange(float(sum(map(len, keys))))

    model = patched_model(block_scorer=latest_first)
    chat = Chat(model, TOKENIZER, text and read(model, text))
    chat.messages = turns("abc " * 20, "def " * 20)
    answer = chat.send("QQQ?", 160, **forced("Z" * 150))
    assert answer.text == "Z" * 150 and answer.passages
    assert not any({"Q", "Z"} & set(passage.text) for passage in answer.passages)
