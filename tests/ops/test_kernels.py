"""The Triton kernels: their results, on CUDA or in the interpreter, and that they compile for real cards."""

import os
import subprocess
import sys

import pytest

from tests.device_checks import all_checks, run_check

pytest.importorskip("triton", reason="Triton has wheels only for Linux")

CHECKS = all_checks()


@pytest.mark.parametrize("name", CHECKS)
def test_check(name):
    run_check(*CHECKS[name])


def test_every_kernel_compiles_within_the_shared_memory_of_real_cards():
    # The interpreter replaces Triton's functions on import, so this needs a process of its own.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.kernel_builds"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
