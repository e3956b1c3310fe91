import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[1] / "scripts" / "gpu_check.sh"
NOT_NEEDED = ["accelerate", "charset_normalizer", "matplotlib", "omegaconf", "psutil", "pytest", "scipy", "xxhash"]


def run_script(*arguments, **variables):
    environment = {**os.environ, "INFLLM_PLUS_PYTHON": sys.executable, **variables}
    return subprocess.run([SCRIPT, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels only for Linux")
def test_the_tiny_run_writes_one_report_with_only_torch_triton_and_transformers(tmp_path):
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
    ):
        assert expected in report


def test_a_section_that_fails_is_named_and_sets_the_status(tmp_path):
    done = run_script("--tiny", tmp_path, INFLLM_PLUS_PYTHON="false")
    assert done.returncode == 1
    assert "Failed: Versions and backends, Correctness, Speed" in (tmp_path / "report.md").read_text()


def test_the_full_run_is_refused_without_a_card(tmp_path):
    done = run_script(tmp_path, INFLLM_PLUS_PYTHON="false")
    assert done.returncode == 1 and "--tiny" in done.stderr
