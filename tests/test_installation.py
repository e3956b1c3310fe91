"""A wheel and a git URL, each installed in a new environment and used from another folder."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from subprocess import PIPE

import pytest

from infllm_plus import __version__
from infllm_plus.config.sources import shipped_configs
from infllm_plus.question_sets.facts import generate_facts
from tests.support.serving import Server, as_messages, listening_url
from tests.support.tiny import save_tiny_checkpoint

ROOT = Path(__file__).resolve().parents[1]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
# One process for all the commands, since each would wait for torch.
COMMANDS = """
import sys
from importlib.metadata import distribution

(entry,) = distribution("infllm-plus").entry_points
main, model = entry.load(), ["--config", "smollm2", "--model", sys.argv[1]]
assert sys.modules["infllm_plus"].__file__.startswith(sys.prefix)
assert main(["demo", "--tokens", "200", "--facts", "1", *model]) == 0
assert main(["ask", "book.txt", "-q", "Who?", "--json", "--max-new-tokens", "2", *model]) == 0
assert main(["serve", "--port", "0", *model]) == 0
"""

pytestmark = pytest.mark.skipif(os.name == "nt" or not shutil.which("git"), reason="needs git and a POSIX layout")


def clean_variables():
    ours = ("PYTHONPATH", "GIT_", "INFLLM_PLUS_API_KEY")
    return {key: value for key, value in os.environ.items() if not key.startswith(ours)}


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=clean_variables() | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that the test covers what is not committed yet."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("infllm_plus", "configs", "benchmark"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "data"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "Test"]):
        run("git", *command, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


def install(repository, folder, as_a_wheel):
    """A new environment. It borrows the dependencies of the running one, which would take minutes to install."""
    venv.create(folder, symlinks=True)
    borrowed = [path for path in sys.path if path and not Path(path, "infllm_plus").exists()]
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(borrowed))
    pip, source = [folder / "bin/python", "-m", "pip"], f"git+{repository.as_uri()}"
    if as_a_wheel:
        run(*pip, "wheel", *OFFLINE, repository, cwd=folder)
        (source,) = folder.glob("*.whl")
    run(*pip, "install", *OFFLINE, "--ignore-installed", "--no-compile", source, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def environment(repository, tmp_path_factory):
    return install(repository, tmp_path_factory.mktemp("environment").resolve(), as_a_wheel=True)


def installed_files(environment):
    (package,) = environment.glob("lib/*/site-packages/infllm_plus")
    paths = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package): path.read_bytes() for path in paths}


def test_a_git_url_installs_the_same_files_and_command_as_a_wheel(environment, repository, tmp_path):
    from_git = install(repository, tmp_path.resolve() / "environment", as_a_wheel=False)
    assert installed_files(from_git) == installed_files(environment)
    assert {path.name for path in from_git.glob("lib/*/site-packages/*") if not path.suffix} == {"infllm_plus"}
    assert run(from_git / "bin/infllm-plus", "--version", cwd=tmp_path).stdout == f"infllm-plus {__version__}\n"


def test_it_installs_one_package_with_its_configs_and_type_marker(environment):
    (packages,) = environment.glob("lib/*/site-packages")
    assert {path.name for path in packages.iterdir() if not path.suffix} == {"infllm_plus"}
    assert {path.stem for path in packages.glob("infllm_plus/configs/*.yaml")} == set(shipped_configs())
    assert (packages / "infllm_plus/py.typed").exists()


def test_the_command_answers_without_torch(environment, tmp_path):
    command = environment / "bin/infllm-plus"
    assert run(command, "--version", cwd=tmp_path).stdout == f"infllm-plus {__version__}\n"
    result = run(command, "chat", "--help", cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    assert "--system" in result.stdout
    assert "infllm_plus.cli" in result.stderr and not re.search(r"\btorch\b", result.stderr)


def test_demo_ask_and_serve_run_from_another_folder_with_a_shipped_config(environment, tmp_path):
    checkpoint = save_tiny_checkpoint(tmp_path / "tiny", max_position_embeddings=8192)
    (tmp_path / "book.txt").write_text("The captain is Ahab.")
    command, pipes = [environment / "bin/python", "-c", COMMANDS, checkpoint], {"stdout": PIPE, "stderr": PIPE}
    with subprocess.Popen(command, cwd=tmp_path, env=clean_variables(), text=True, **pipes) as process:
        try:
            client = Server(listening_url(process.stderr)[0]).client
            reply = client.chat.completions.create(model=str(checkpoint), messages=as_messages("Who?"), max_tokens=1)
        finally:
            process.terminate()
        *demo, answer = process.communicate()[0].splitlines()
    assert process.returncode == 0 and reply.usage.completion_tokens == 1
    [fact] = generate_facts(1, seed=0)
    assert any(re.fullmatch(rf"{re.escape(fact.question)}.*passage 1 of 1\)", line) for line in demo)
    assert [passage["text"] for passage in json.loads(answer)["passages"]] == ["The captain is Ahab."]
