"""Checks of the Triton backend: on CUDA if there is a card, and otherwise in Triton's interpreter.

test_kernels.py runs them under pytest. `python -m tests.device_checks` runs them without it, several at a time.
"""

import importlib
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch

ON_CUDA = torch.cuda.device_count() > 0
DEVICE = torch.device("cuda", 0) if ON_CUDA else torch.device("cpu")
if not ON_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"


def all_checks():
    """Their names, and the module and function of each with its arguments."""
    from tests.tiny import FAMILY_SETTINGS

    checks = {f"ops: {name}": ("kernel_cases", "check_ops", "triton", name) for name in _names("kernel_cases")}
    if ON_CUDA:
        checks |= {
            f"torch ops: {name}": ("kernel_cases", "check_ops", "torch", name) for name in _names("kernel_cases")
        }
    checks |= {f"model: {name}": ("device_runs", "check_run", name) for name in _names("device_runs")}
    families = FAMILY_SETTINGS if ON_CUDA else ["gemma2"]
    checks |= {f"family: {family}": ("device_runs", "check_family", family) for family in families}
    plain = ["float16_past_its_range"], ["batch", "decoding_is_lean", *(["changed_model", "threads"] * ON_CUDA)]
    for module, names in zip(("kernel_cases", "device_runs"), plain, strict=True):
        checks |= {name.replace("_", " "): (module, f"check_{name}") for name in names}
    return checks


def run_check(module, function, *arguments):
    with warnings.catch_warnings(), nullcontext() if ON_CUDA else _mended_interpreter():
        warnings.filterwarnings("error", message=".*backend")  # A fallback is a failure here.
        warnings.filterwarnings("ignore", category=RuntimeWarning)  # The interpreter computes masked lanes too.
        getattr(importlib.import_module(f"tests.{module}"), function)(*arguments)


def _names(module):
    return importlib.import_module(f"tests.{module}").CASES


@contextmanager
def _mended_interpreter():
    """Triton 3.6's interpreter takes int() of an array with one element, which NumPy 2.4 refuses.

    It also replaces all of triton.language anew at every inner call, which is most of its time.
    """
    from triton.runtime import interpreter

    patch_tensor, launch, patched = interpreter._patch_lang_tensor, interpreter.InterpretedFunction.run, set()
    inner_call = interpreter.InterpretedFunction.__call__

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def call(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return inner_call(function, *arguments, **options)

    with (
        patch.object(interpreter, "_patch_lang_tensor", with_index),
        patch.multiple(interpreter.InterpretedFunction, run=launch_afresh, __call__=call),
    ):
        yield


def _attempt(check):
    torch.set_num_threads(1)
    try:
        run_check(*check)
    except Exception:
        return traceback.format_exc(limit=-6)
    return None


def main(wanted):
    """Print a Markdown report. `wanted` are parts of names; with none, every check runs."""
    started = time.perf_counter()
    checks = {name: check for name, check in all_checks().items() if not wanted or any(part in name for part in wanted)}
    failures, context = 0, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(len(checks), os.cpu_count(), 12), context) as pool:
        names = {pool.submit(_attempt, check): name for name, check in checks.items()}
        for done in as_completed(names):
            if failure := done.exception() or done.result():
                failures += 1
                print(f"Failed: {names[done]}\n\n```\n{failure}\n```\n", flush=True)
    where = "CUDA" if ON_CUDA else "Triton's interpreter"
    seconds = time.perf_counter() - started
    print(f"{len(checks) - failures} of {len(checks)} checks passed on {where}, in {seconds:.0f} s.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
