"""`Document.update` and `ask saved notes`, against a fresh read of the same folder."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from infllm_plus import Document, InputError, patch_model
from infllm_plus.cli import main
from infllm_plus.document import storage
from infllm_plus.document.passages import Extent, cut_passages
from infllm_plus.files import Source, read_files, updating
from tests.support import worded
from tests.support.commands import checkpoint, in_a_folder_with_a_book, model_options  # noqa: F401
from tests.support.documents import CASES, SIZES, TEXT, TOKENIZER, assert_same_answers, patched_model, tokens_run_by
from tests.support.pdfs import pdf_of
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


def write(**texts):
    for name, text in texts.items():
        (path := Path("notes", name.replace("__", "/"))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def read(model, *paths):
    text, sources = read_files(paths or "notes")
    return Document.read(model, TOKENIZER, text, sources=sources, progress=False)


def test_any_changes_to_a_folder_give_the_text_and_sources_of_a_fresh_read():
    rng, names = random.Random(0), [f"{folder}{name}" for folder in ("", "sub__", "sub__x__") for name in "abz"]
    write(a="First.")
    text, sources = read_files("notes")
    for _ in range(150):
        write(**{name: rng.choice(["One.", "Two.\n", "File: x\n\n", " "]) for name in rng.sample(names, 2)})
        for name in rng.sample(names, 5):
            Path("notes", name.replace("__", "/")).unlink(missing_ok=True)
        write(**{rng.choice(names): "Kept."})
        fresh = read_files("notes")
        gone = updating.removed_files(sources, fresh[1], ["notes"], (), True)
        update = updating.merge(text, sources, *fresh, gone)
        text, sources = update.text, list(update.sources)
        assert (text, sources) == fresh


@pytest.mark.filterwarnings("ignore:.*read again")
@pytest.mark.parametrize("case", CASES)
def test_an_updated_save_answers_as_a_fresh_read(case):
    family, settings = CASES[case]
    model = patch_model(tiny_model(family, vocab_size=len(TOKENIZER), max_position_embeddings=512), SIZES | settings)
    write(a=TEXT[:70], b="The rent is 400.", c=TEXT[70:120])
    (first := read(model)).save("saved")
    write(b="The rent is 550 now.")
    assert_same_answers(Document.load("saved", model, TOKENIZER).update(*read_files("notes/b")), read(model))
    assert "400" in first.text
    write(a="Short.")  # Now all of it fits in view.
    short = first.update(*read_files("notes/a"), remove=["notes/b", "notes/c"], progress=False)
    assert_same_answers(short, read(model, "notes/a"))


def test_the_word_index_of_an_updated_save_finds_the_new_words_and_not_the_old():
    filler = "The ship sails on the sea. A whale swims by.\n" * 20
    write(a=filler, b="The rent is low.", c=filler)
    model = worded.model_for(tokenizer := worded.tokenizer_for(f"{filler} The rent is low. The deposit is high."))

    def fresh():
        text, sources = read_files("notes")
        return Document.read(model, tokenizer, text, sources=sources, progress=False)

    fresh().save("saved")
    write(b="The deposit is high now.")
    newer = Document.load("saved", model, tokenizer).update(*read_files("notes"), progress=False)
    assert "deposit" in newer.search("What is the deposit?")[0].text
    for question in ("What is the deposit?", "What is the rent?", "Where is the whale?"):
        assert newer.search(question) == fresh().search(question)
        assert newer.ask(question, 4).text == fresh().ask(question, 4).text


def test_only_what_follows_the_first_change_is_read_again():
    write(a=TEXT, b="The rent is 400.")
    first = read(model := patched_model())
    for text in ("The rent is 400.", "The rent is 550."):
        write(b=text)
        count, newer = tokens_run_by(model, lambda: first.update(*read_files("notes"), progress=False))
        assert newer.text.endswith(text) and count <= 2 * SIZES["exc_block_size"]


def test_what_is_not_given_again_stays_where_it_is():
    write(a="A.", b="B.", z="Z.")
    Path("paper.pdf").write_bytes(pdf_of(["One.", "Two."]))
    first = read(patched_model(type="origin"), "notes/a", "paper.pdf", "notes/z").extend(" Typed.", progress=False)
    write(z="New.")
    newer = first.update(*read_files(["notes/b", Path("notes/z").absolute(), "book.txt"]), progress=False)
    starts = [(Path(own.name).name, newer.text[own.body_start(newer.text) :][:4].strip()) for own in newer.sources]
    assert starts[:5] == [("a", "A."), ("paper.pdf", "One."), ("paper.pdf", "Two."), ("b", "B."), ("z", "New.")]
    assert "New. Typed.\n\nFile: book.txt" in newer.text and "Z." not in newer.text


def test_a_pipe_adds_to_the_pipe_before_it_and_a_doubled_file_becomes_one():
    piped = [Source(0, "standard input")]
    assert updating.merge("One.", piped, "Two.", piped).text == "One.\n\nFile: standard input\n\nTwo."
    doubled = "File: a\n\n400\n\nFile: a\n\n500", [Source(0, "a"), Source(12, "a")]
    assert updating.merge(*doubled, "550", [Source(0, "a")]).text == "550"


def test_bad_updates_are_refused():
    write(a="A.")
    document = read(patched_model(type="origin"))
    for cause, arguments in {"needs a source": ("x", []), "no source named 'b'": ("", [], ["b"])}.items():
        with pytest.raises(InputError, match=cause):
            document.update(*arguments[:2], remove=arguments[2] if arguments[2:] else ())
    with pytest.raises(InputError, match="is empty"):
        document.update("", [], remove=["notes/a"])


def test_a_file_that_is_named_twice_is_read_once():
    write(a="A.", b="B.")
    assert read_files(["notes", "notes/b", "./notes/../notes"]) == read_files("notes")
    assert read_files(["notes/a", "notes/a"])[0] == "A."


def test_a_citation_says_when_its_file_has_changed_or_gone(monkeypatch):
    write(a="The rent is 400.", b="The keys.", c="The door.")
    read(model := patched_model(type="origin")).save("saved")
    write(a="The rent is 550.", b="The keys.")
    Path("notes/c").unlink()
    document = Document.load("saved", model, TOKENIZER)
    monkeypatch.chdir("notes")
    passages = document.ask("Who?", 1).passages
    assert [(one.is_stale, "changed" in one.place) for one in passages] == [(True, True), (False, False), (True, True)]
    assert not document.update(*read_files("a"), progress=False).ask("Who?", 1).passages[0].is_stale


def test_a_citation_names_the_slide_or_the_sheet_and_row():
    text = "Slide 2\n\nbolts\nnuts\n"
    sources = [Source(0, "a", has_lines=False, slide=2), Source(9, "b", has_lines=False, sheet="Stock", row=7)]
    passages = cut_passages(text, [Extent(0, 7), Extent(14, 19)], sources, widens=False)
    assert [one.place.partition(", char")[0] for one in passages] == ["a, slide 2", "b, sheet Stock, row 8"]


@pytest.fixture
def follow(model_options, capsys):  # noqa: F811
    """Saves the folder `notes`, and gives a function that brings the save into step."""

    def run(*arguments, status=0):
        assert main(["ask", "saved", *arguments, "--save", "saved"]) == status
        return json.loads(Path("saved", storage.MANIFEST).read_text())["content"]["text"], capsys.readouterr().err

    write(keys="The keys hang by the door.", rent="The rent is 400.", sub__old="Old.")
    assert main(["ask", "notes", "--save", "saved", *model_options]) == 0
    return run


def test_the_command_brings_a_save_into_step_and_says_what_changed(follow):
    write(rent="The rent is 550.", new="New.")
    shutil.rmtree("notes/sub")
    text, said = follow("notes/")
    assert text == read_files("notes")[0]
    assert "Edited: notes/rent\nAdded: notes/new\nRemoved: notes/sub/old\n" in said
    assert "No file has changed" in follow("notes", "--include", "keys")[1]
    assert "Removed: notes/new\n" in follow("notes", "--exclude", "new")[1]


def test_a_folder_or_file_that_is_missing_or_unreadable_costs_the_save_nothing(follow, monkeypatch):
    whole, listdir = read_files("notes")[0], os.listdir
    Path("notes/rent").write_bytes(bytes(99))

    def unless_sub(folder="."):
        if Path(folder).name == "sub":
            raise PermissionError(13, "Permission denied")
        return listdir(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", unless_sub)
        text, said = follow("notes")
    assert text == whole and "Kept as they were, though they have changed or gone: notes/rent\n" in said
    shutil.rmtree("notes")
    assert follow("notes", status=1)[0] == whole
    os.mkdir("notes")  # As a disk that is not mounted.
    assert follow("notes", status=1)[0] == whole


def test_an_update_that_is_stopped_leaves_the_earlier_save(follow, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    write(rent="The rent is 550.")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "_flush", stop)
        assert "400" in follow("notes", status=130)[0]
    assert "Edited: notes/rent" in follow("notes")[1]
