"""`infllm-plus serve`, and the manual's clients."""

import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from infllm_plus import InputError
from infllm_plus.cli import _parser, main, serve
from tests.support.commands import checkpoint, in_a_folder_with_a_book, model_options  # noqa: F401
from tests.support.documents import TEXT, TOKENIZER, patched_model
from tests.support.serving import CHAT, NAME, WORDY, Server, as_messages, listening_url, served

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "serving.md").read_text(encoding="utf-8")
KEY, PROMPT = "a-key-for-this-test", "a private matter"


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_it_serves_a_document_logs_no_secret_and_lets_a_request_finish(model_options, monkeypatch):  # noqa: F811
    monkeypatch.setenv(serve.KEY_VARIABLE, KEY)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-m", "infllm_plus", "serve", *model_options, "--port", "0", "--document", "book.txt"]
    command += ["--served-name", NAME, "--max-new-tokens", "150", "--allow-host", "llm.example"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            url, log = listening_url(process.stdout)
            server = Server(url, KEY)
            assert url.startswith("http://127.0.0.1:") and Server(url).raw(f"/v1/models?key={KEY}")[0] == 401
            assert [server.raw("/health", None, {"Host": own})[0] for own in ("llm.example", "page.example")] == [
                200,
                403,
            ]
            assert server.raw(CHAT, {"messages": PROMPT})[0] == 400
            assert server.raw(CHAT, {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 151})[0] == 400
            options = {"max_tokens": 150, "logit_bias": {str(TOKENIZER.eos_token_id): -100}}
            stream = server.chat(PROMPT, stream=True, stream_options={"include_usage": True}, **options)
        finally:
            process.terminate()
        usage = list(stream)[-1].usage
        log += process.stdout.read()
    assert process.returncode == 0 and usage.completion_tokens == 150
    assert usage.prompt_tokens_details.cached_tokens > len(TEXT.encode())
    assert KEY not in log and PROMPT not in log and "warning" not in log


def test_a_shutdown_does_not_wait_for_ever():
    body = {"messages": as_messages("Hi"), "stream": True, "max_tokens": 30_000} | WORDY
    with served(patched_model(type="stream-llm"), shutdown_seconds=0.1, stall_seconds=10**6) as server:
        stalled = server.stall(body)
        server.wait_for(running=1)
    stalled.close()  # Leaving `served` asks uvicorn to end, as SIGTERM does, and waits for it.
    assert not server.worker._thread.is_alive()


@pytest.fixture
def no_model(monkeypatch):
    """The command ends where it would load one, and so never listens."""

    def open_document(*_):
        raise InputError("A model would load.")

    monkeypatch.setattr(serve, "open_document", open_document)
    monkeypatch.delenv(serve.KEY_VARIABLE, raising=False)


@pytest.mark.parametrize(
    ("options", "warns"), [([], False), (["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", KEY], False)]
)
def test_it_warns_when_opened_wider_with_no_key(options, warns, no_model, capsys):
    assert main(["serve", "--port", "0", *options]) == 1
    errors = capsys.readouterr().err
    assert "A model would load" in errors and ("there is no key" in errors) == warns


def test_bad_options_are_refused_before_a_model_loads(no_model, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {"Cannot listen": ["--port", str(taken.getsockname()[1])], "0 to 65535": ["--port", "70000"]}
        for message, options in (cases | {"not empty": ["--port", "0", "--api-key", ""]}).items():
            assert main(["serve", *options]) == 1 and message in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "--port", "0"]) == 1 and "pip install uvicorn" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("curl") or not shutil.which("bash"), reason="needs curl and bash")
def test_the_manuals_clients_run(capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("book.txt").write_text(TEXT, encoding="utf-8")
    [start, curl], programs = (re.findall(rf"```{kind}\n(.*?)```", PAGE, re.DOTALL) for kind in ("bash", "python"))
    arguments = _parser().parse_args(start.partition("infllm-plus ")[2].split())
    url = f"http://{arguments.host}:{arguments.port}"
    with served(patched_model()) as server:

        def aimed_at_ours(code):
            assert code.count("http://") == code.count(url) == 1
            return code.replace(url, server.url).replace(f'"{arguments.served_name}"', f'"{NAME}"')

        assert b'"chat.completion"' in subprocess.run(["bash", "-c", aimed_at_ours(curl)], capture_output=True).stdout
        for program in programs:
            exec(aimed_at_ours(program), {})
        assert server.metrics()["responses_total 200"] == 4
    cold, warm = map(int, re.findall(r"^Cached: (\d+)", capsys.readouterr().out, re.MULTILINE))
    assert cold == 0 and warm > len(TEXT)
