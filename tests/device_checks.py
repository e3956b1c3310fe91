"""Checks of the Triton backend: on CUDA if there is a card, and otherwise in Triton's interpreter.

test_kernels.py runs them under pytest. `python -m tests.device_checks` runs them without it, several at a time.
"""

import argparse
import importlib
import math
import os
import sys
import time
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import torch

from infllm_plus.config.counts import at_least
from tests.support.check_pool import run_checks

ON_CUDA = torch.cuda.device_count() > 0
DEVICE = torch.device("cuda", 0) if ON_CUDA else torch.device("cpu")
if not ON_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"
# The workers are forked from a process that has imported these, so none of them may ask anything of a card on import.
PRELOAD = ["infllm_plus.hf.patch", "transformers.models.llama.modeling_llama", "tests.support.tiny"]


def all_checks():
    """Their names, and the module and function of each with its arguments."""
    from tests.support.tiny import EVERY_FAMILY

    checks = {f"ops: {name}": ("kernel_cases", "check_ops", "triton", name) for name in _names("kernel_cases")}
    if ON_CUDA:
        checks |= {
            f"torch ops: {name}": ("kernel_cases", "check_ops", "torch", name) for name in _names("kernel_cases")
        }
    checks |= {f"model: {name}": ("device_runs", "check_run", name) for name in _names("device_runs")}
    families = EVERY_FAMILY if ON_CUDA else ["gemma2"]
    checks |= {f"family: {family}": ("device_runs", "check_family", family) for family in families}
    plain = (
        ["float16_past_its_range"],
        ["batch", "decoding_is_lean", *(["changed_model", "threads", "pinning"] * ON_CUDA)],
    )
    for module, names in zip(("kernel_cases", "device_runs"), plain, strict=True):
        checks |= {name.replace("_", " "): (module, f"check_{name}") for name in names}
    return checks


def run_check(module, function, *arguments):
    with warnings.catch_warnings(), nullcontext() if ON_CUDA else _mended_interpreter():
        warnings.filterwarnings("error", message=".*backend")  # A fallback is a failure here.
        warnings.filterwarnings("ignore", category=RuntimeWarning)  # The interpreter computes masked lanes too.
        getattr(importlib.import_module(f"tests.support.{module}"), function)(*arguments)


def _names(module):
    return importlib.import_module(f"tests.support.{module}").CASES


@contextmanager
def _mended_interpreter():
    """Triton 3.6's interpreter takes int() of an array with one element, which NumPy 2.4 refuses.

    It also spends most of its time on needless work: it replaces all of triton.language anew at every inner call,
    rebuilds its table of dtypes for every value, and tests integers for overflow only to discard the result.
    """
    from triton.runtime import interpreter

    patch_tensor, launch, patched = interpreter._patch_lang_tensor, interpreter.InterpretedFunction.run, set()
    inner_call, find_dtype, dtypes = interpreter.InterpretedFunction.__call__, interpreter._get_np_dtype, {}
    builder = interpreter.interpreter_builder

    def numpy_dtype(dtype):
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = find_dtype(dtype)
        return dtypes[name]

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
        patch.multiple(interpreter, _patch_lang_tensor=with_index, _get_np_dtype=numpy_dtype),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug)),
        patch.multiple(interpreter.InterpretedFunction, run=launch_afresh, __call__=call),
    ):
        yield


def _run_alone(*check):
    torch.set_num_threads(1)
    run_check(*check)
    if ON_CUDA:
        torch.cuda.synchronize()  # A kernel's error is raised by a later call, which must not be the next check's.


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.device_checks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="run only the checks that have one of these in their name")
    add("--workers", type=at_least(1), default=min(os.cpu_count(), 12), help="processes (default: %(default)s)")
    add("--timeout", type=at_least(1), default=150, help="seconds that one check may take (default: %(default)s)")
    add("--time_limit", type=at_least(1), default=math.inf, help="seconds for all checks together")
    options = parser.parse_intermixed_args(argv)
    deadline, checks = time.monotonic() + options.time_limit, all_checks()
    for part in options.parts:
        if not any(part in name for name in checks):
            parser.error(f"no check has {part!r} in its name. Choose from: {'; '.join(checks)}.")
    names = [name for name in checks if not options.parts or any(part in name for part in options.parts)]
    # torch.compile is slow to start, and the other workers should not have to wait for it at the end.
    calls = {name: checks[name] for name in sorted(names, key=lambda name: "compiled" not in name)}
    print("On CUDA:\n" if ON_CUDA else "In Triton's interpreter:\n", flush=True)
    return int(not run_checks(_run_alone, calls, options.workers, options.timeout, deadline, PRELOAD))


if __name__ == "__main__":
    sys.exit(main())
