"""`infllm-plus chat`, piped and at a terminal."""

import io
import json
import os
import signal
import sys

import pytest
from prompt_toolkit.input import create_pipe_input

from infllm_plus import Chat, Document, load_model
from infllm_plus.cli import main
from infllm_plus.text.reply import ReplyParser
from tests.support.chats import forced, turns
from tests.support.commands import checkpoint, in_a_folder_with_a_book, model_options  # noqa: F401
from tests.support.documents import SIZES, TEXT
from tests.support.pdfs import pdf_of

# ruff: noqa: F811

CTRL_C, CTRL_D = "\x03", "\x04"


class Terminal(io.BytesIO):
    def isatty(self):
        return True


@pytest.fixture
def keyboard(monkeypatch):
    with create_pipe_input() as keys:
        monkeypatch.setattr("prompt_toolkit.input.create_input", lambda **options: keys)
        yield keys


@pytest.fixture
def chat(model_options, keyboard, monkeypatch, capsys):
    """Runs the command on piped bytes, or on a list of typed lines and keys."""

    def run(entries, *arguments, status=0, options=model_options):
        if isinstance(entries, bytes):
            reading, writing = os.pipe()
            os.write(writing, entries)
            os.close(writing)
            stream = os.fdopen(reading, "rb")
        else:
            stream = Terminal()
            keyboard.send_bytes("\r".join([*entries, CTRL_D]).encode(errors="surrogateescape"))
        with io.TextIOWrapper(stream) as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            assert main(["chat", "--max-new-tokens", "6", *arguments, *options]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The model answers "ok" and an escape; this lists the conversation at each turn. "stop" presses Ctrl-C."""
    seen, send = [], Chat.send

    def watched(self, message, stream=None, **options):
        def interrupting(piece):
            stream(piece)
            raise KeyboardInterrupt

        seen.append([*self.messages, *turns(message)])
        if message == "stop early":
            raise KeyboardInterrupt
        return send(self, message, stream=interrupting if message == "stop" else stream, **options, **forced("ok\x1b"))

    monkeypatch.setattr(Chat, "send", watched)
    return seen


def texts(conversation):
    return [message["content"] for message in conversation]


def records(output):
    return [json.loads(line) for line in output.out.splitlines()]


def test_a_file_and_a_saved_document_give_the_librarys_answers(chat, checkpoint):
    model, tokenizer = load_model(path=checkpoint, type="reread", **SIZES)
    library = Chat(model, tokenizer, Document.read(model, tokenizer, TEXT, system="Be brief."))
    expected = [library.send(message, 6).text for message in ("Who?", "谁?")]
    lines = "Who?\n\n谁?".encode()
    first = chat(lines, "book.txt", "--json", "--system", "Be brief.", "--save", "saved")
    second = chat(lines, "saved", "--json", options=[])
    assert [record["answer"] for record in records(first)] == expected
    assert records(second) == records(first) and "Reading" not in second.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_piped_lines_read_alike_however_they_were_saved(chat, prompts, encoding):
    script = 'Un café?\r\n"""/reset\r\n\r\n  two\r\n"""\r\n//help\r\n/usr/bin is?\r\n"""a""" or b?\r\n/quit\r\nunread'
    chat(script.encode(encoding))
    assert texts(prompts[-1])[::2] == ["Un café?", "/reset\n\n  two", "/help", "/usr/bin is?", '"""a""" or b?']


def test_commands_change_the_conversation(chat, prompts):
    chat(["a", "b", "c", "/undo 2", "d", '/edit """e', 'f"""', "/retry", "/reset", "g"])
    asked = [texts(conversation)[::2] for conversation in prompts[3:]]
    assert asked == [["a", "d"], ["a", "e\nf"], ["a", "e\nf"], ["g"]]


def test_ctrl_c_stops_an_answer_and_keeps_the_conversation(chat, prompts):
    output = chat(["a", "stop", f"half{CTRL_C}", "stop early", "/edit stop early", "b"])
    assert texts(prompts[-1]) == ["a", "ok\x1b", "stop", "o", "b"]
    assert output.out == "ok\\x1b\nook\\x1b\n" and output.err.count("not part of the conversation") == 2


def test_pasted_lines_are_one_message_and_a_line_can_be_edited(chat, prompts):
    output = chat(["\x1b[200~one\r\n/reset\x1b[201~", "typo\x7f\x7fre"])
    assert texts(prompts[-1])[::2] == ["one\n/reset", "tyre"]
    assert ">" not in output.out


def test_a_piped_document_needs_a_terminal_for_the_messages(chat):
    assert "no terminal" in chat(b"A book.", "-", status=1).err


MISTAKES = {
    "/pasages": "not a command",
    "/undo": "Cannot take back 1 of 0",
    "/undo 0": "at least 1",
    "/retry": "no turn",
    "/edit": "needs the new message",
    "/passages": "Send a message first",
    "/quit now": "takes nothing",
    "caf\udce9": "wrongly decoded",
}


def test_a_mistake_at_a_terminal_is_named_and_the_chat_goes_on(chat, prompts):
    errors = [line for line in chat([*MISTAKES, "a"]).err.splitlines() if "error:" in line]
    assert all(cause in error for cause, error in zip(MISTAKES.values(), errors, strict=True))
    assert texts(prompts[-1]) == ["a"]


@pytest.mark.parametrize(("script", "cause"), [(b"/pasages\na\n", "not a command"), (b'"""a\nb\n', "Close it")])
def test_a_mistake_ends_a_piped_chat(chat, prompts, script, cause):
    assert cause in chat(script, status=1).err and not prompts


def test_passages_name_files_and_pages_and_memory_is_shown(chat, prompts, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.pdf").write_bytes(pdf_of(["One.", "Two."]))
    (tmp_path / "notes" / "b.md").write_bytes("Trois, déjà.".encode("cp1252"))
    output = chat(b"Who?\n/passages 9\n/memory\n/history\n/help\n", "notes", "--set=n_local=128")
    assert all(shown in output.out for shown in ("a.pdf, page 2", "déjà", "Device memory", "1 assistant: ok\\x1b"))
    assert "/undo [N]" in output.err


def test_a_seed_repeats_a_sample_and_temperature_zero_is_greedy(chat):
    options = [[], ["--temperature", "0"], *(["--temperature", "5", "--seed", seed] for seed in "112")]
    greedy, zero, first, again, other = (chat(b"Who?\n", *option).out for option in options)
    assert greedy == zero != first == again != other


def test_the_least_temperature_is_as_good_as_greedy(chat):
    assert chat(b"Who?\n", "--temperature", "0.000001").out == chat(b"Who?\n").out


def test_a_cut_answer_is_reported(chat):
    assert "--max-new-tokens" in chat(b"Who?\n").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--save", "saved"], "there is none"),
        (["--system", " "], "system prompt is empty"),
        (["--temperature", "0", "--top-p", "0.5"], "greedy"),
        (["--temperature", "1e-45"], "at least 0.000001"),
        (["absent.txt"], "Cannot read absent.txt"),
    ],
)
def test_bad_options_are_refused_before_the_model_loads(chat, arguments, cause):
    assert cause in chat(b"", *arguments, status=1, options=["--model", "./no-model-here"]).err


def test_only_a_command_loses_its_doubled_slash_and_fenced_text_is_never_one(chat, prompts):
    chat(["a", '"""', "  /reset", '"""', '"""//help"""', "// a comment", "//host/share", "//undo 2"])
    assert texts(prompts[-1])[::2] == ["a", "  /reset", "//help", "// a comment", "//host/share", "/undo 2"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
def test_the_documents_encoding_does_not_garble_a_file_of_messages(
    model_options, prompts, monkeypatch, tmp_path, encoding
):
    (tmp_path / "old.txt").write_text("Капитан Ахав.", encoding="cp1251")
    (tmp_path / "messages.txt").write_text("Кто?\n", encoding=encoding)
    with open("messages.txt") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert main(["chat", "old.txt", "--encoding", "cp1251", *model_options]) == 0
    assert texts(prompts[-1]) == ["Кто?"]


def test_a_fault_in_one_turn_does_not_lose_the_conversation(chat, prompts, monkeypatch):
    send = Chat.send
    monkeypatch.setattr(Chat, "send", lambda self, text, **more: 1 / 0 if text == "bad" else send(self, text, **more))
    assert "ZeroDivisionError" in chat(["a", "bad", "/edit bad", "b"]).err
    assert texts(prompts[-1])[::2] == ["a", "b"]


def test_a_second_ctrl_c_neither_drops_the_turn_nor_ends_the_chat(chat, prompts, monkeypatch):
    def under_ctrl_c(function):
        def pressed(*arguments):
            if len(prompts) == 1:
                signal.raise_signal(signal.SIGINT)
            return function(*arguments)

        return pressed

    monkeypatch.setattr(ReplyParser, "message", under_ctrl_c(ReplyParser.message))
    monkeypatch.setattr("infllm_plus.cli.chat.print_note", under_ctrl_c(print))
    handler = signal.getsignal(signal.SIGINT)
    chat(["stop", "b"])
    assert texts(prompts[-1]) == ["stop", "o", "b"] and signal.getsignal(signal.SIGINT) is handler


def test_a_real_ctrl_c_stops_an_answer(chat, prompts, monkeypatch):
    monkeypatch.setattr("infllm_plus.cli.printing.print_piece", lambda text: signal.raise_signal(signal.SIGINT))
    chat(["a", "b"])
    assert texts(prompts[-1]) == ["a", "o", "b"]
