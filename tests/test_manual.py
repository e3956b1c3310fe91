"""The manual's programs, as written and in order, with a tiny model standing in for each that they name.

Python blocks and the commands of `RUN` are run. The other commands download data or go on for long, so only their
options and settings are checked. tests/server runs the clients in serving.md against a server.
"""

import argparse
import functools
import importlib
import io
import re
import shlex
import textwrap
from pathlib import Path
from string import Template

import pytest
import torch
from transformers import AutoModelForCausalLM

from infllm_plus import ConfigError, Document, load_config, patch_model
from infllm_plus.cli import main
from infllm_plus.cli.defaults import MODELS
from infllm_plus.cli.options import config_from
from infllm_plus.config import parse_overrides
from infllm_plus.config.sources import shipped_configs
from infllm_plus.question_sets.facts import default_haystack
from tests.support.office_files import docx, paragraph
from tests.support.pdfs import pdf_of
from tests.support.tiny import TINY, random_ids, tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# As many layers and positions as the manual counts on. Half the tokens end an answer, which keeps it short.
SHAPE = {"num_hidden_layers": 4, "max_position_embeddings": 8192, "hidden_size": 64, "intermediate_size": 64}
SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 259, "eos_token_id": [*range(2, 259, 2)]}
BOOK = default_haystack()[:2600]  # A token for each byte: enough for a selection under `smollm2`.
RUN = {"ask", "chat", "search", "plan"}
SUITE_DEFAULTS = ["--config_path=smollm2", "--output_dir_path=results", "--datasets=longbench"]  # From suite.sh.

pytestmark = pytest.mark.filterwarnings("ignore:These settings span")


def blocks_of(markdown):
    """The language and the text of each block that is a program or a config."""
    blocks = re.findall(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", markdown, re.MULTILINE | re.DOTALL)
    return [(language, textwrap.dedent(text)) for language, text in blocks if language in ("python", "bash", "yaml")]


def make_inputs(program):
    """Write the files and folders that `program` names."""
    for name in set(re.findall(r"\b\w[\w/-]*\.(?:txt|md|pdf|docx)\b|(?<=[ \"])\w+/(?=[ \"\n])", program)):
        path = Path(f"{name}note.txt" if name.endswith("/") else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".pdf":
            path.write_bytes(pdf_of(["It was decided to sail."]))
        elif path.suffix == ".docx":
            docx(path, paragraph("Ahab objected."))
        else:
            path.write_text(BOOK, encoding="utf-8")


def make_models(markdown, checkpoint):
    """transformers takes a folder with the name of a Hub id in its place."""
    hub_ids = re.findall(r"""(?:--model |path=["']?)([\w-]+/[\w.-]+)""", markdown)
    for name in {*hub_ids, *shipped_models()}:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).symlink_to(checkpoint)
    for name in ("configs", "examples"):
        Path(name).symlink_to(ROOT / name)


@functools.cache
def shipped_models():
    return [*(load_config(name).path for name in shipped_configs()), *(model.path for model in MODELS)]


class Parsed(Exception):
    """Ends a program once it has read its command line."""


def options_of(program, words):
    def stopping(parse):
        def parse_and_stop(*arguments):
            raise Parsed(parse(*arguments))

        return parse_and_stop

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed) as raised:
        for name in ("parse_args", "parse_intermixed_args"):
            patch.setattr(argparse.ArgumentParser, name, stopping(getattr(argparse.ArgumentParser, name)))
        program(words)
    return raised.value.args[0]


def check_benchmark(name, words):
    module = (
        f"benchmark.{name}.__main__" if (ROOT / "benchmark" / name.replace(".", "/")).is_dir() else f"benchmark.{name}"
    )
    options = vars(options_of(importlib.import_module(module).main, words))
    for config in options.get("config_path") or [None]:
        for variant in ["", *options.get("variant", [])]:
            load_config(config, **parse_overrides([*options.get("overrides", []), *variant.split()]))


def run_command(words):
    match words:
        case ["infllm-plus", command, *_] if command in RUN:
            assert main(words[1:]) == 0, shlex.join(words)
        case ["infllm-plus", *arguments]:
            if "config" in (options := options_of(main, arguments)):
                config_from(options)
        case ["python", "-m", module, *arguments] if module.startswith("benchmark."):
            check_benchmark(module.removeprefix("benchmark."), arguments)
        case ["scripts/longbench.sh" | "scripts/infinitebench.sh", *arguments]:
            check_benchmark("pred", [*SUITE_DEFAULTS, *arguments])
        case ["scripts/ask.sh", *arguments]:
            run_command(["infllm-plus", "ask", *arguments])
        case [script, *arguments] if script.startswith("scripts/"):
            if module := re.search(r"-m benchmark\.(\w+) \"\$@\"$", (ROOT / script).read_text().strip()):
                check_benchmark(module[1], arguments)


def run_page(markdown, checkpoint, monkeypatch):
    """A Python block may use what an earlier one defined, and these names as if the reader had made them."""
    make_models(markdown, checkpoint)
    names = {"torch": torch, "patch_model": patch_model, "book_ids": random_ids(400), "question_ids": random_ids(8)}
    variables = {}
    for number, (language, text) in enumerate(blocks_of(markdown), start=1):
        make_inputs(text)
        if language == "yaml":
            Path("shown.yaml").write_text(text, encoding="utf-8")
            load_config("shown.yaml")
        elif language == "bash":
            for line in text.replace("\\\n", "").splitlines():
                words = shlex.split(Template(line).safe_substitute(variables), comments=True)
                if words[:1] == ["export"]:
                    monkeypatch.setenv(*words[1].split("=", 1))
                elif len(words) == 1 and "=" in words[0]:
                    variables.update([words[0].split("=", 1)])
                monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Who?\n")))
                run_command(words)
        elif "base_url=" not in text:
            names["model"] = patch_model(AutoModelForCausalLM.from_pretrained(checkpoint), TINY, n_local=256)
            names["tokenizer"] = tiny_tokenizer()
            if "doc." in text and "doc" not in names:
                names["doc"] = Document.read(names["model"], names["tokenizer"], BOOK[:600])
            exec(compile(text, f"block {number}", "exec"), names)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(**SHAPE).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def run(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return lambda markdown: run_page(markdown, checkpoint, monkeypatch)


@pytest.mark.parametrize("page", [name for name, markdown in PAGES.items() if blocks_of(markdown)])
def test_a_pages_programs_run(run, page):
    run(PAGES[page])


def test_the_readme_shows_python_and_commands():
    assert {language for language, _ in blocks_of(PAGES["README.md"])} >= {"python", "bash"}


@pytest.mark.parametrize(
    ("block", "error", "message"),
    [
        ("python\n  model.answer_all()", AttributeError, "answer_all"),
        ("yaml\n  top_k: 8", ConfigError, "top_k"),
        ("bash\n  infllm-plus ask absent.html -q Who", AssertionError, "absent.html"),
        ("bash\n  infllm-plus serve --harbour 80", SystemExit, "2"),
        ("bash\n  infllm-plus serve --config absent", ConfigError, "no such file"),
        ("bash\n  scripts/longbench.sh \\\n  --harbour 80", SystemExit, "2"),
        ('bash\n  both="topk=8 top_k=8"\n  python -m benchmark.recall $both', ConfigError, "top_k"),
    ],
)
def test_a_broken_program_fails(run, block, error, message):
    with pytest.raises(error, match=message):
        run(f"- In a list:\n\n  ```{block}\n  ```")
