import hashlib
import io
import json
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from benchmark.download import main
from benchmark.prediction.job import prepare_job
from benchmark.suites.pinned import MIRROR_VARIABLE, PINNED
from benchmark.suites.tasks import GROUPS, TASKS
from infllm_plus import InputError

ARCHIVE = "/datasets/THUDM/LongBench/resolve/main/data.zip"
SOURCES = {
    "longbench/dataset2prompt.json": '{"qasper": "L {context}"}',
    "longbench/dataset2maxlen.json": '{"qasper": 5}',
    "longbench/v2/0shot.txt": "V $DOC$",
    "infinitebench/prompts.json": '1 / 0\ngpt4_templates = {}\nyarn_mistral_templates = {"code_run": "I {func}"}',
    "infinitebench/max_new_tokens.json": 'import absent\nDATA_NAME_TO_MAX_NEW_TOKENS = {"code_run": 7}',
}


def hub_files():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        for name in ("qasper", "qasper_e"):
            members.writestr(
                f"data/{name}.jsonl", json.dumps({"context": name, "input": "", "answers": ["a"], "length": 1})
            )
    texts = ["context", "question", "length", "difficulty", "answer", *(f"choice_{letter}" for letter in "ABCD")]
    code_run = {"id": 0, "context": "", "input": "func_1(2)", "answer": [3]}
    return {
        ARCHIVE: archive.getvalue(),
        "/datasets/THUDM/LongBench-v2/resolve/main/data.json": json.dumps([dict.fromkeys(texts, "A")]).encode(),
        "/datasets/xinrongzhang2022/InfiniteBench/resolve/main/code_run.jsonl": json.dumps(code_run).encode(),
    }


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path, b"")
        self.send_response(200 if content else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def served(monkeypatch, tmp_path):
    """The files of a local server that stands in for both the hub and GitHub."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = hub_files()
        for name, text in SOURCES.items():
            server.files[f"/{PINNED[name].source}"] = text.encode()
            monkeypatch.setitem(PINNED, name, replace(PINNED[name], sha256=hashlib.sha256(text.encode()).hexdigest()))
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv(MIRROR_VARIABLE, address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        download = partial(huggingface_hub.hf_hub_download, endpoint=address, cache_dir=tmp_path / "cache", token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.files
        server.shutdown()


def download(folder, *arguments):
    return main(["--output_dir", str(folder), *map(str, arguments)])


def test_every_suite_downloads_once_into_a_usable_folder(served, tmp_path):
    expected = {
        "qasper": ("L qasper", 5),
        "qasper_e": ("L qasper_e", 5),
        "longbench_v2": ("V A", 128),
        "code_run": ("I func_1", 7),
    }
    assert download(tmp_path / "data", "--datasets", ",".join(expected)) == 0
    served.clear()
    assert download(tmp_path / "data", "--datasets", ",".join(expected)) == 0
    for name, prompt_and_limit in expected.items():
        job = prepare_job(TASKS[name], tmp_path / "data", "official", None)
        assert (job.recipe.fill(next(job.examples()).fields), job.recipe.max_new_tokens) == prompt_and_limit


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        (f"/{PINNED['longbench/dataset2prompt.json'].source}", b'{"qasper": "changed"}', "sha256"),
        (f"/{PINNED['longbench/dataset2prompt.json'].source}", b"", "404.*--data_dir"),
        (ARCHIVE, b"", "THUDM/LongBench.*--data_dir"),
        (ARCHIVE, b"<html>", "Cannot take qasper.jsonl"),
    ],
)
def test_a_wrong_or_missing_file_is_refused_and_not_kept(served, tmp_path, path, content, message):
    served[path] = content
    with pytest.raises(InputError, match=message):
        download(tmp_path / "data", "--datasets", "qasper")
    kept = {file.name for file in (tmp_path / "data").rglob("*.*")}
    assert kept == ({"dataset2prompt.json", "dataset2maxlen.json"} if path == ARCHIVE else set())


def test_a_local_folder_replaces_the_network(served, tmp_path, capsys):
    source, copy = tmp_path / "source", tmp_path / "copy"
    download(source, "--datasets", "qasper")
    served.clear()
    assert download(copy, "--data_dir", source) == download(copy, "--data_dir", copy) == 0
    assert "narrativeqa" in capsys.readouterr().err
    contents = [{file.name: file.read_bytes() for file in folder.rglob("*.*")} for folder in (source, copy)]
    assert contents[0] == contents[1]
    for arguments in ([source, "--datasets", "qasper,lcc"], [tmp_path], [tmp_path / "absent"]):
        with pytest.raises(InputError, match="does not exist"):
            download(copy, "--data_dir", *arguments)


def test_the_suites_are_complete():
    assert [len(GROUPS[name]) for name in ("longbench", "longbench_e", "infinitebench", "all")] == [21, 13, 12, 47]


@pytest.mark.parametrize("name", ["longbench/dataset2prompt.json", "longbench/dataset2maxlen.json"])
def test_pins_match_the_official_files(shared_data, name):
    assert hashlib.sha256((shared_data / name).read_bytes()).hexdigest() == PINNED[name].sha256
