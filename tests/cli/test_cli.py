import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from infllm_plus import Document, __version__, load_model
from infllm_plus.cli import main
from infllm_plus.cli.printing import print_passages
from infllm_plus.document import Answer
from infllm_plus.document.passages import Extent, cut_passages
from infllm_plus.files import Source
from infllm_plus.files.escaping import printable
from infllm_plus.files.limits import MAX_FILE_BYTES
from infllm_plus.question_sets.facts import generate_facts
from tests.support.chats import forced
from tests.support.commands import checkpoint, in_a_folder_with_a_book, model_options  # noqa: F401
from tests.support.documents import SIZES, TEXT

# ruff: noqa: F811


def answers(capsys, *arguments):
    assert main(["ask", *arguments, "--json", "--max-new-tokens", "6"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(("option", "shown"), [("--help", "demo"), ("--version", __version__)])
def test_help_and_version_do_not_import_torch(option, shown):
    command = [sys.executable, "-X", "importtime", "-m", "infllm_plus", option]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert shown in result.stdout
    assert "infllm_plus.cli" in result.stderr and "torch" not in result.stderr


@pytest.mark.parametrize("command", [["ask", "-q", "Who?"], ["chat"]])
def test_a_file_past_the_limit_is_refused_without_waiting_for_torch(tmp_path, command):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    arguments = [sys.executable, "-X", "importtime", "-m", "infllm_plus", *command, tmp_path / "huge.txt"]
    result = subprocess.run(arguments, input="", capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 1 and "limit of 256 MiB" in result.stderr and "torch" not in result.stderr


def test_a_file_standard_input_and_a_saved_document_give_the_librarys_answer(
    checkpoint, model_options, capsys, monkeypatch
):
    document = Document.read(*load_model(path=checkpoint, type="reread", **SIZES), TEXT)
    expected = [document.ask(question, 6) for question in ("Who?", "谁?")]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    for source, arguments in [
        ("book.txt", ["book.txt", "--save", "saved", *model_options]),
        ("standard input", model_options),
        ("book.txt", ["saved"]),
    ]:
        records = answers(capsys, *arguments, "-q", "Who?", "-q", "谁?")
        for record, answer in zip(records, expected, strict=True):
            assert (record["question"], record["answer"]) == (answer.question, answer.text)
            passages = [(p["start"], p["text"], p["source"]) for p in record["passages"]]
            assert passages == [(p.start, p.text, source) for p in answer.passages]


def test_a_saved_document_grows_in_its_own_folder_as_if_all_files_were_read_at_once(tmp_path, model_options, capsys):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(f"The ship of {name}\nsails.\n" * 3)
    expected = answers(capsys, "book.txt", "a.txt", "b.txt", "-q", "Who?", *model_options)
    answers(capsys, "book.txt", "a.txt", "--save", "saved", *model_options)
    for files in (["saved", "b.txt", "--save", "saved"], ["saved"]):
        (record,) = answers(capsys, *files, "-q", "Who?")
        assert record["answer"] == expected[0]["answer"]
        assert record["passages"] == [
            p | {"score": pytest.approx(p["score"], abs=1e-4)} for p in expected[0]["passages"]
        ]


def test_repeated_questions_are_printed_in_order_as_each_is_alone(model_options, capsys):
    def printed(*questions):
        assert main(["ask", "book.txt", *questions, "--max-new-tokens=4", "--answer-prefix=It", *model_options]) == 0
        return capsys.readouterr().out

    assert printed("-qWho?", "-qWhy so?") == f"> Who?\n{printed('-qWho?')}\n> Why so?\n{printed('-qWhy so?')}\n"


def test_a_saved_document_answers_alike_from_another_folder(tmp_path, model_options, capsys, monkeypatch):
    shutil.copytree(model_options[1], tmp_path / "tiny")
    options = [*model_options, "--model", "./tiny", "--set=retrieval_layers=[0]", "--save", "saved"]
    first = answers(capsys, "book.txt", "-q", "Who?", *options)
    monkeypatch.chdir(tmp_path / "saved")
    assert answers(capsys, ".", "-q", "Who?") == first


def test_a_long_question_is_refused_before_the_reading(model_options, capsys):
    assert main(["ask", "book.txt", "-q", "Who?", "-q", "Why? " * 20, *model_options]) == 1
    error = capsys.readouterr().err
    assert "local window holds 48" in error and "Reading" not in error


def test_plain_output_shows_the_answer_and_its_passages(model_options, capsys):
    arguments = ["book.txt", "-q", "Who?", "--answer-prefix", "It is", "--max-new-tokens", "2", "--passages", "1"]
    assert main(["ask", *arguments, *model_options]) == 0
    output = capsys.readouterr().out
    assert output.startswith("It is") and "[1] book.txt, characters" in output and "[2]" not in output


@pytest.mark.parametrize("sentence", ["It was  late.\n\n\n", "天色已晚。"])
@pytest.mark.parametrize("best", [0, 17, 39])
def test_the_excerpt_of_a_long_passage_shows_its_best_block(capsys, sentence, best):
    blocks = [sentence * 10 + f"<{number}>" + sentence * 10 for number in range(10, 50)]
    size, text = len(blocks[0]), "Opening. " * 200 + "".join(blocks)
    extents = [Extent(1800 + n * size, 1800 + (n + 1) * size, 1 + (n == best), True) for n in range(40)]
    print_passages(Answer("Who?", "", cut_passages(text, extents), len(text)), 1)
    shown = "".join(capsys.readouterr().out.split())
    assert f"<{10 + best}>" in shown and len(shown) < 700 and shown.count("[...]") == 1 + (best == 17)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_save_brings_its_dtype_to_a_config_that_names_none(tmp_path, model_options, capsys, dtype):
    (tmp_path / "own.yaml").write_text("model: {type: reread}")
    first = answers(capsys, "book.txt", "-q", "Who?", "--save", "saved", f"--set=dtype={dtype}", *model_options)
    assert answers(capsys, "saved", "-q", "Who?", "--config", "own.yaml", *model_options) == first
    assert main(["ask", "saved", "-q", "Who?", "--set=dtype=float16"]) == 1
    assert f"load the model with dtype={dtype}" in capsys.readouterr().err


def test_a_save_without_its_manifest_is_named(tmp_path, model_options, capsys):
    assert main(["ask", "book.txt", "--save", "saved", *model_options]) == 0
    (tmp_path / "saved" / "infllm-document.json").unlink()
    assert main(["ask", "saved/", "-q", "Who?"]) == 1
    assert "incomplete saved document" in capsys.readouterr().err


def test_the_options_for_folders_reach_the_reader(tmp_path, model_options, capsys):
    (code := tmp_path / "code").mkdir()
    for name, text in {".gitignore": "*.html", "a.html": "<b>A</b>", "b.html": "B", "c.txt": "C"}.items():
        (code / name).write_text(text)
    options = ["--no-ignore", "--raw", "--include", "*.html", "--exclude", "b.*", "-q", "Who?", "--json"]
    assert main(["ask", "code", *options, "--max-new-tokens", "1", *model_options]) == 0
    output = capsys.readouterr()
    assert [(p["text"], p["line"]) for p in json.loads(output.out)["passages"]] == [("<b>A</b>", 1)]
    assert "b.html: it matches --exclude" in output.err and "c.txt: it matches no --include" in output.err


@pytest.mark.parametrize("name", ["a\n.py", "standard input"])
def test_code_is_printed_in_whole_lines_with_their_indentation(capsys, name):
    text = "".join(f'def f{n}():\n    """Returns."""\n    return  {n}\n\n' for n in range(200))
    at = text.index("return  100")
    extents = [Extent(at - 900, at + 900, 1.0, True), Extent(at, at + 5, 2.0, True)]
    print_passages(Answer("Who?", "", cut_passages(text, extents, [Source(0, name)]), len(text)), 1)
    place, first, *lines, last = capsys.readouterr().out.strip().split("\n")
    assert place.startswith("[1] " + name.replace("\n", "\\x0a")) and first.strip() == last.strip() == "[...]"
    shown = "\n".join(line[4:] for line in lines)
    assert f"\n{shown}\n" in text and "\n    return  100\n" in shown and len(shown) <= 600


def test_control_characters_do_not_reach_the_terminal():
    assert printable("a\x1b[2J\tb\n") == "a\\x1b[2J\tb\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ask", "book.txt"], "nothing to do"),
        (["ask", "book.txt", "-q", " "], "question is empty"),
        (["ask", "book.txt", "-q", "Who?", "--answer-prefix", "\udce9"], "answer prefix holds"),
        (["ask", "absent.txt", "-q", "Who?"], "Cannot read absent.txt"),
        (["ask", "empty.txt", "-q", "Who?"], "empty.txt is empty"),
        (["ask", "image.png", "-q", "Who?"], "binary file"),
        (["ask", "book.txt", "--save", "."], "holds other files"),
        (["ask", "book.txt", "-q", "Who?", "--set", "top_k=2"], "topk"),
        (["ask", "book.txt", "saved", "-q", "Who?"], "pass it first"),
        (["ask", "saved", "-q", "Who?"], "truncated"),
        (["demo", "--file", "empty.txt", "--encoding", "cp1252"], "empty.txt is empty"),
        (["demo", "--facts", "9999"], "distinct facts"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_the_model_loads(tmp_path, capsys, arguments, cause):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "image.png").write_bytes(bytes(20))
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "infllm-document.json").write_text('{"format_version": 1, "con')
    assert main([*arguments, "--model", "./no-model-here"]) == 1
    output, (error,) = (captured := capsys.readouterr()).out, captured.err.splitlines()
    assert not output and cause in error


def test_the_demo_plants_its_facts_and_scores_the_models_answers(model_options, capsys, monkeypatch):
    """The weights are random, so the model is made to say what the text says, except for the second fact."""
    facts, ask = generate_facts(3, seed=3), Document.ask

    def copying(document, question, tokens, prefix):
        said = re.search(rf"{re.escape(prefix)}( \w+)", document.text)[1]
        return ask(document, question, tokens, prefix, **forced(" nobody" if question == facts[1].question else said))

    monkeypatch.setattr(Document, "ask", copying)
    assert main(["demo", *model_options, "--set=n_local=160", "--tokens", "400", "--facts", "3", "--seed", "3"]) == 0
    output = capsys.readouterr().out
    assert all(fact.question in output and f"true:  {fact.answer}" in output for fact in facts)
    assert re.findall(r"\[(right|wrong)\]", output) == ["right", "wrong", "right"] and "Recalled 2 of 3" in output
    assert "400 tokens" in output and "Device memory" in output and "Host memory" in output


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs a folder that even root cannot write in")
def test_a_save_that_cannot_be_written_is_refused_before_the_model_loads(capsys):
    assert main(["ask", "book.txt", "--save", "/proc/new/saved", "--model", "./no-model-here"]) == 1
    assert "Cannot write in /proc" in capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_output_to_a_full_disk_is_an_error_without_a_traceback(model_options, capsys, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["ask", "book.txt", "-q", "Who?", "--max-new-tokens", "2", *model_options]) == 1
    assert "The disk is full" in capsys.readouterr().err


def test_a_file_cannot_reach_the_terminal_through_a_warning_that_quotes_it(tmp_path, capsys):
    (tmp_path / "a.eml").write_text("Content-Type: image/png; name*=utf-8''%1bc\n\n\0")
    main(["ask", "a.eml", "-q", "Who?", "--model", "./no-model-here"])
    error = capsys.readouterr().err
    assert "\\x1bc" in error and "\x1b" not in error
