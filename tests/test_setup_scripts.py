"""scripts/env.sh and scripts/test.sh, in a copy of the checkout whose Python only records how it is called."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from scripts import check_gpu

ROOT = Path(__file__).parents[1]
RECORDING_PYTHON = """#!/bin/sh
echo "$*" >>"$LOG"
case "$*" in *"$FAIL"*) exit 1 ;; esac
"""

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the scripts need bash")


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    for file in ("pyproject.toml", "setup.py", "constraints.txt"):
        shutil.copy(ROOT / file, root)
    write_program(root / ".venv/bin/python", RECORDING_PYTHON)
    write_program(root / "bin/nvidia-smi", '#!/bin/sh\necho "$CARDS"')
    return root


def run(checkout, command, **variables):
    """Return the finished process, and what Python was asked to do."""
    log = checkout / "log"
    log.write_text("")
    environment = {"PATH": f"{checkout}/bin:{os.environ['PATH']}", "LOG": str(log), "FAIL": "nothing fails"}
    process = subprocess.run(
        ["bash", "-euc", command], cwd=checkout, env=environment | variables, text=True, capture_output=True
    )
    return process, log.read_text()


def installs(checkout, extras="", **variables):
    _, calls = run(checkout, f"source scripts/env.sh; prepare_environment {extras}", **variables)
    return [call for call in calls.splitlines() if "pip install" in call]


def suite_runs(checkout, arguments, **variables):
    """The exit status, and each call of a benchmark module without the words that all have."""
    process, calls = run(checkout, f"scripts/longbench.sh {arguments}", **variables)
    calls = calls.replace(f"{checkout}/", "").replace(" --datasets longbench ", " ").replace("--output_dir_path ", "")
    return process.returncode, [call.partition(".")[2] for call in calls.splitlines() if "-m benchmark." in call]


@pytest.mark.parametrize(("output", "parent"), [("", "results/longbench"), ("--output_dir_path=out", "out")])
def test_every_config_is_run_and_scored_in_a_folder_of_its_own(checkout, output, parent):
    status, calls = suite_runs(checkout, f"--config_path 'my dir/a.yaml' --limit 2 --config_path=b {output} topk=8")
    assert status == 0 and calls == [
        f"pred {parent}/a --config_path my dir/a.yaml --limit 2 topk=8",
        f"eval --dir_path {parent}/a",
        f"pred {parent}/b --config_path b --limit 2 topk=8",
        f"eval --dir_path {parent}/b",
    ]


@pytest.mark.parametrize(
    ("arguments", "folder"),
    [
        ("", "results/longbench/trial"),
        ("--limit 2", "results/longbench/smollm2"),
        ("--config_path a --output_dir_path out", "out"),
    ],
)
def test_one_config_keeps_its_released_folder(checkout, arguments, folder):
    assert suite_runs(checkout, arguments)[1][1:] == [f"eval --dir_path {folder}"]


def test_a_failed_config_sets_the_status_and_the_next_still_runs(checkout):
    status, calls = suite_runs(checkout, "--config_path a --config_path b", FAIL="--config_path a")
    assert status == 1 and [call.split()[0] for call in calls] == ["pred", "pred", "eval"]


@pytest.mark.parametrize("arguments", ["--config_path x/a.yaml --config_path y/a.yaml", "--limit 2 --config_path"])
def test_configs_without_a_name_of_their_own_are_refused_before_any_runs(checkout, arguments):
    assert suite_runs(checkout, arguments) == (1, [])


def test_it_installs_again_only_when_something_changed(checkout):
    counts = [len(installs(checkout, extras)) for extras in ("", "", "dev", "", "dev", "pdf")]
    assert counts == [1, 0, 1, 0, 0, 1]
    (checkout / "constraints.txt").write_text("tqdm==4.66.0\n")
    assert [len(installs(checkout, "dev")) for _ in range(2)] == [1, 0]


def test_a_failed_installation_stops_the_script_and_is_tried_again(checkout):
    process, calls = run(checkout, "scripts/demo.sh", FAIL="pip install")
    assert process.returncode == 1 and "installation failed" in process.stderr and "demo" not in calls.split()
    assert len(installs(checkout)) == 1


def test_torch_is_pinned_unless_the_user_has_one(checkout):
    [fresh] = installs(checkout, FAIL=") torch")
    assert f"--constraint {checkout}/constraints.txt" in fresh
    own_torch, package = installs(checkout, INFLLM_PLUS_TORCH="torch==2.12.0 --no-index")
    assert own_torch.endswith("torch==2.12.0 --no-index") and "without-torch" in package
    assert "torch==" not in (checkout / ".venv/constraints-without-torch.txt").read_text()
    assert installs(checkout, INFLLM_PLUS_TORCH="torch==2.12.0 --no-index") == installs(checkout) == []


def test_nothing_is_installed_into_the_users_own_python(checkout):
    process, calls = run(checkout, "scripts/demo.sh --file 'a b'", INFLLM_PLUS_PYTHON=".venv/bin/python")
    assert process.returncode == 0 and "pip" not in calls and calls.endswith("-m infllm_plus demo --file a b\n")


def test_another_transformers_gets_its_own_environment(checkout):
    write_program(checkout / ".venv-transformers-5.17.0/bin/python", RECORDING_PYTHON)
    [call] = installs(checkout, INFLLM_PLUS_TRANSFORMERS="5.17.0")
    assert call.endswith("transformers==5.17.0") and not (checkout / ".venv/infllm-plus-installed").exists()


CHECKS = ["ruff check", "ruff format", "-m mypy", "importlinter", "-m pytest"]


@pytest.mark.parametrize("failing", CHECKS)
def test_any_failed_check_fails_the_run_and_the_others_still_run(checkout, failing):
    process, calls = run(checkout, "scripts/test.sh -k quick", FAIL=failing)
    assert process.returncode == 1 and "checks failed" in process.stderr
    assert all(check in calls for check in CHECKS) and re.search("^-m pytest .* -k quick$", calls, re.MULTILINE)


def test_a_run_in_which_every_check_passes_succeeds(checkout):
    process, _ = run(checkout, "scripts/test.sh")
    assert process.returncode == 0 and "== types" in process.stdout


@pytest.mark.parametrize(("fail", "visible"), [("check_gpu", ""), ("nothing fails", "all")])
def test_a_card_is_hidden_only_if_torch_cannot_use_it(checkout, fail, visible):
    command = 'source scripts/env.sh; prepare_environment; echo "${CUDA_VISIBLE_DEVICES-all}"'
    process, calls = run(checkout, command, CARDS="Tesla V100, 535.1", FAIL=fail)
    assert "check_gpu.py Tesla V100, 535.1" in calls and process.stdout == f"{visible}\n"


def test_the_card_check_names_the_cause_and_the_remedy(monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "init", refuse)
    with pytest.raises(SystemExit, match=r"(?s)Tesla V100.*too old.*INFLLM_PLUS_TORCH=.*cu126"):
        check_gpu.main("Tesla V100, 535.1")
