import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmark.speed import workers
from tests import device_checks

SCRIPT = Path(__file__).parents[1] / "scripts" / "gpu_check.sh"
NOT_NEEDED = ["accelerate", "chardet", "matplotlib", "omegaconf", "pathspec", "psutil", "pytest", "scipy", "llguidance"]
needs_timeout = pytest.mark.skipif(sys.platform != "linux", reason="the script needs GNU timeout")


def run_script(*arguments, **variables):
    environment = {**os.environ, "INFLLM_PLUS_PYTHON": sys.executable, **variables}
    return subprocess.run([SCRIPT, *arguments], env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels only for Linux")
def test_the_tiny_run_writes_one_report_with_only_the_packages_that_the_engine_imports(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({NOT_NEEDED}))")
    done = run_script("--tiny", tmp_path / "a folder", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "a folder" / "report.md").read_text()
    for expected in (
        torch.__version__,
        "`auto` takes it",
        "1 of 1 checks passed",
        "all-miss",
        "hit rate",
        "All sections",
        "s: float16 past its range",
        "s: no-graphs at 600 tokens",
        "s: all-miss at 1200 tokens",
        "s: reread at 1200 tokens",
    ):
        assert expected in report
    assert "reading speed / dense" in report.partition("## Summary")[2]


def test_a_section_that_fails_is_named_and_sets_the_status(tmp_path):
    done = run_script("--tiny", tmp_path, INFLLM_PLUS_PYTHON="false")
    assert done.returncode == 1
    assert (
        "Failed: Versions and backends, Speed, Correctness, Speed under reread, Speed with"
        in (tmp_path / "report.md").read_text()
    )


@needs_timeout
def test_without_pydantic_the_report_says_how_to_get_it_with_no_network(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['pydantic'] = None")
    done = run_script("--tiny", tmp_path, PYTHONPATH=str(tmp_path))
    sections, _, summary = (tmp_path / "report.md").read_text().partition("## Summary")
    assert done.returncode == 1 and sections.count("Traceback") == 1
    assert "lacks pydantic" in summary and "pip install pydantic --target site" in summary


def test_the_full_run_is_refused_without_a_card(tmp_path):
    done = run_script(tmp_path, INFLLM_PLUS_PYTHON="false")
    assert done.returncode == 1 and "--tiny" in done.stderr


def stand_in(tmp_path, commands):
    """A script to run in place of Python."""
    path = tmp_path / "python"
    path.write_text(f"#!/bin/sh\n{commands}\n")
    path.chmod(0o755)
    return str(path)


@needs_timeout
def test_sections_run_in_the_order_given_and_get_their_options(tmp_path):
    (tmp_path / "128k").mkdir()
    (tmp_path / "128k" / "speed.json").write_text("from an earlier run")
    options = ["--sections", "checks,128k", "--check", "a b", "--check", "c", "--contenders", "config"]
    done = run_script(tmp_path, *options, INFLLM_PLUS_PYTHON=stand_in(tmp_path, "printf '[%s]' \"$@\""))
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0 and done.stdout.endswith(report)
    assert re.findall("^## (.*)", report, re.MULTILINE) == ["Correctness", "Speed at 128K tokens", "Summary"]
    assert "[a b][c]" in report and "[--contenders][config]" in report
    assert not (tmp_path / "128k" / "speed.json").exists()


@pytest.mark.parametrize(
    "arguments", [["--sections", "2m"], ["--sections"], ["--seconds", "5"], ["--seconds", "9m"], ["-x"], ["a", "b"]]
)
def test_bad_arguments_are_refused_with_the_usage(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    done = run_script("--tiny", *arguments)
    assert done.returncode == 2 and done.stderr.startswith("error: ") and "usage: " in done.stderr
    assert not list(tmp_path.iterdir())


# It ignores SIGTERM. While it lives it holds the script's output open, so the tests below would time out.
STUBBORN = "(trap '' TERM; echo started; exec sleep 700) &"


@needs_timeout
def test_a_section_that_hangs_is_named_and_leaves_no_process(tmp_path):
    # bash counts on from an inherited SECONDS, so only a few of the 60 are left.
    variables = {"INFLLM_PLUS_PYTHON": stand_in(tmp_path, f"{STUBBORN} wait"), "SECONDS": "44"}
    done = run_script("--tiny", "--seconds", "60", "--sections", "doctor,checks", tmp_path, **variables)
    assert done.returncode == 1 and "Versions and backends: timed out" in done.stdout
    assert "Not run: the time was up" in done.stdout and "Failed: Versions and backends, Correctness" in done.stdout


@needs_timeout
def test_a_script_that_is_stopped_leaves_its_report_and_no_process(tmp_path):
    environment = {**os.environ, "INFLLM_PLUS_PYTHON": stand_in(tmp_path, f"{STUBBORN} wait")}
    with subprocess.Popen([SCRIPT, "--tiny", tmp_path], env=environment, stdout=subprocess.PIPE, text=True) as script:
        assert "started\n" in script.stdout
        script.terminate()
        script.communicate(timeout=60)
    assert script.returncode == -signal.SIGTERM and "started" in (tmp_path / "report.md").read_text()


def test_a_part_that_names_no_check_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        device_checks.main(["no such thing"])
    assert "Choose from: ops: " in capsys.readouterr().err


def test_what_the_fork_server_imports_does_not_start_cuda():
    """Its forks could not use the card. Asking whether there is one is harmless, since NVML answers that."""
    program = f"""
import os, torch
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda._lazy_init = lambda: os._exit(3)
import {", ".join([*workers.PRELOAD, *device_checks.PRELOAD])}
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=SCRIPT.parents[1]).returncode == 0
