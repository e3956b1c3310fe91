"""Whatever a check does, it is reported, and costs no other check its result."""

import ctypes
import os
import re
import resource
import signal
import time

import pytest

from benchmark.speed import children
from benchmark.speed.workers import PRELOAD
from tests.support.check_pool import run_checks

spoilt = []  # Stands for a CUDA context: once it has an error, all later work in the process fails.


def act(action, log):
    with open(log, "a") as file:
        print(os.getpid(), file=file)
    assert not spoilt
    if action == "raise":
        spoilt.append(True)
        raise RuntimeError("CUDA error: an illegal memory access\nand advice")
    if action == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    if action == "hang":
        ctypes.PyDLL(None).sleep(600)  # It keeps the interpreter's lock, as a stuck driver may.
    if action == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)


@pytest.fixture
def run(tmp_path, capsys):
    def run(*actions, workers=1, **limits):
        calls = {f"{action} {number}": (action, tmp_path / "log") for number, action in enumerate(actions)}
        # A process has one fork server, which the speed benchmark's tests share.
        passed = run_checks(act, calls, workers, preload=PRELOAD, **limits)
        pids = list(map(int, (tmp_path / "log").read_text().split()))
        for pid in pids:
            with pytest.raises(ProcessLookupError):
                os.kill(pid, 0)
        return passed, re.sub(r" in [\d.]+ s", "", capsys.readouterr().out), pids

    return run


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_goes_on_after_a_pass(run, workers):
    passed, report, pids = run(*["pass"] * 5, workers=workers)
    assert passed and len(set(pids)) == workers
    assert report.count("- passed: pass") == 5 and "5 of 5 checks passed" in report


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("raise", "RuntimeError: CUDA error: an illegal memory access\n"),
        ("crash", "its process ended with status -6"),
        ("hang", "it timed out"),
    ],
)
def test_a_failure_is_named_with_its_stack_and_costs_only_its_own_check(run, action, cause):
    passed, report, pids = run("pass", action, "pass", timeout=3)
    assert not passed and pids[0] == pids[1] != pids[2]
    before, _, after = report.partition(f"- FAILED: {action} 1: {cause}")
    assert "- passed: pass 0" in before and "in act" in after and "- passed: pass 2" in after
    assert "2 of 3 checks passed" in after and f"These failed: {action} 1." in after


def test_a_worker_that_cannot_end_itself_is_killed(run, monkeypatch):
    monkeypatch.setattr(children, "GRACE_SECONDS", 0)
    _, report, _ = run("freeze", "pass", workers=2, timeout=3)
    assert "- FAILED: freeze 0: it timed out" in report and "- passed: pass 1" in report


def test_the_deadline_names_the_check_that_was_running_and_those_that_were_not(run):
    run("pass")  # The fork server's start must not use up the time.
    passed, report, _ = run("hang", "pass", deadline=time.monotonic() + 2)
    assert not passed and "- FAILED: hang 0: it timed out" in report
    assert "0 of 2 checks passed" in report and "before these began: pass 1." in report
