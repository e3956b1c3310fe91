"""`Document.extend`, against a reading of the whole text."""

import random

import pytest

from infllm_plus import Chat, Document, InputError, patch_model
from infllm_plus.document import reading
from infllm_plus.files import read_files
from infllm_plus.methods.method import Method
from infllm_plus.text.prompt import PromptFormat
from tests.support.chats import merging_tokenizer, random_text
from tests.support.documents import (
    CASES,
    SIZES,
    TEXT,
    TOKENIZER,
    assert_same_answers,
    patched_model,
    read,
    scores_of,
    tokens_run_by,
)
from tests.support.runs import assert_close
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("error:.*read again")


@pytest.mark.parametrize("case", CASES)
def test_a_growing_document_equals_a_reading_of_the_whole(case, tmp_path):
    family, settings = CASES[case]
    model = patch_model(tiny_model(family, vocab_size=len(TOKENIZER), max_position_embeddings=512), SIZES | settings)
    first = read(model, TEXT[:1]).extend(TEXT[1:150], progress=False)
    first.save(tmp_path)
    for start in (first, Document.load(tmp_path, model, TOKENIZER)):
        count, longer = tokens_run_by(model, lambda start=start: start.extend(TEXT[150:], progress=False))
        assert count < longer.tokens - start.tokens + 2 * (SIZES | settings)["exc_block_size"]
        assert longer.text == TEXT
        assert_same_answers(longer, read(model))
    assert_same_answers(first, read(model, TEXT[:150]))


def test_a_cache_that_cannot_crop_answers_as_one_that_can(monkeypatch):
    model = patched_model()
    expected = read(model)
    monkeypatch.setattr(Method, "crop_obstacle", lambda method, length: "it keeps too little")
    document = read(model, TEXT[:150]).extend(TEXT[150:], progress=False)
    assert document.stats().tokens < expected.stats().tokens
    assert_same_answers(document, expected)
    first, second = (Chat(model, TOKENIZER, each) for each in (document, expected))
    assert_close(*(scores_of(lambda chat=chat, **options: chat.send("Who?", 3, **options)) for chat in (first, second)))


def test_an_earlier_save_that_cannot_go_back_is_read_again_with_a_warning(monkeypatch):
    model = patched_model(type="inf-llm")
    with monkeypatch.context() as patch:  # The first releases always read the last step.
        patch.setattr(reading, "_can_take_back", lambda *_: True)
        document = read(model, TEXT[:150])
    with pytest.warns(UserWarning, match="read again"):
        assert_same_answers(document.extend(TEXT[150:], progress=False), read(model))


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@pytest.mark.parametrize("template", [None, "<s>user\n{{ messages[0].content | trim }}</s>"])
def test_the_tokens_are_those_of_the_whole_wherever_it_is_cut(kind, template):
    prompt, rng = PromptFormat(merging_tokenizer(kind, template), None), random.Random(0)
    for _ in range(60):
        text = random_text(rng, rng.choice([3, 30, 300])) + "x</s>"
        cut = rng.randint(len(text) - len(text.lstrip()) + 1, len(text))
        ids, starts = prompt.encode_document(text[:cut])
        kept, *extended = prompt.encode_extension(text[:cut], ids, starts, text[cut:])
        assert tuple(extended) == prompt.encode_document(text) and extended[0][:kept] == ids[:kept]


@pytest.mark.parametrize("follows_text", [False, True])
def test_new_files_keep_their_names_and_lines(tmp_path, follows_text):
    paths = [tmp_path / name for name in "abc"]
    for path in paths:
        path.write_text(f"Text {path.name}.\n")
    text, sources = read_files(paths[0])
    document = Document.read(patched_model(type="origin"), TOKENIZER, text, sources=sources, progress=False)
    passages = document.extend(*read_files(paths[1:], follows_text=follows_text)).ask("Who?", 1).passages
    assert [(passage.source, passage.line) for passage in passages] == [(str(path), 1) for path in paths]
    assert all(f"Text {path.name}." in passage.text for path, passage in zip(paths, passages, strict=True))


@pytest.mark.parametrize(("text", "cause"), [(b"text", "not bytes"), (("a", []), "not tuple"), ("PK\0", "binary")])
def test_bad_new_text_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        read(patched_model(), "A ship.").extend(text)
