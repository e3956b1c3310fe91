"""Time reading and decoding, and measure peak memory, side by side. See docs/benchmarks.md."""

import argparse
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product

from benchmark.command import run_command
from benchmark.setups import TYPES, add_common_options, build_setups, names_from, read_haystack
from benchmark.speed.contenders import (
    ALL_MISS,
    FLOOR,
    NO_CONTEXT,
    NO_GRAPHS,
    OFFLOADED,
    UNPATCHED,
    Contender,
    Measurement,
    Workload,
)
from benchmark.speed.dtypes import at_best_dtypes, at_dtype, candidate_dtypes, run_trial
from benchmark.speed.race import race
from benchmark.speed.report import outcome, tables
from benchmark.speed.shapes import SHAPES
from infllm_plus.config import load_config
from infllm_plus.config.counts import at_least
from infllm_plus.config.sources import DEFAULT_CONFIG
from infllm_plus.errors import InfLLMError, InputError
from infllm_plus.files.escaping import printable_name
from infllm_plus.files.json_files import write_json

FORMAT_VERSION = 1
BASELINES = (FLOOR, UNPATCHED, OFFLOADED, NO_CONTEXT)
EXTRAS = (ALL_MISS, NO_GRAPHS)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_options(argv)
    if options.serving:
        from benchmark.speed.serving import measure_serving  # It needs the extra `serve`.

        measure_serving(options)
        return 0
    deadline = time.monotonic() + (options.time_limit or math.inf)
    contenders, folder = _contenders(options), options.output_dir_path
    haystack = "" if options.shape else read_haystack(options.haystack)
    workload = Workload(
        max(options.lengths),
        options.new_tokens,
        options.repeats,
        haystack,
        options.shape,
        options.threads,
        options.seed,
        options.turn_tokens,
        decode_seconds=options.decode_seconds or math.inf,
        timeout=options.timeout or math.inf,
        deadline=deadline,
    )
    folder.mkdir(parents=True, exist_ok=True)

    contenders, trial = _choose_dtypes(contenders, options.dtypes, workload)
    contenders = [variant for contender in contenders for variant in _with_and_without_cudnn(contender)]
    if trial:
        print(f"The trial of dtypes:\n\n{tables(trial)}\n", flush=True)
    results: list[Measurement] = []
    together = options.side_by_side or len(contenders)
    for length, first in product(options.lengths, range(0, len(contenders), together)):
        results += race(contenders[first : first + together], replace(workload, length=length), _announce)
        stored = {
            "format_version": FORMAT_VERSION,
            "options": vars(options) | {"output_dir_path": str(folder)},
            "dtype_trial": list(map(asdict, trial)),
            "results": list(map(asdict, results)),
        }
        write_json(folder / "speed.json", stored)
        (folder / "speed.md").write_text(tables(results) + "\n", encoding="utf-8")
        if not options.no_plot:
            from benchmark.speed.plots import draw  # Imports matplotlib, which --help should not wait for.

            draw(results, folder / "speed.png")
        if first + together >= len(contenders):
            if all(result.is_refused and result.error == results[0].error for result in results):
                raise InfLLMError(results[0].error)  # Such as a missing model, which no other length would mend.
            print(f"\n{tables([result for result in results if result.length == length])}\n", flush=True)
    print(f"The results are in {printable_name(folder)}")
    return int(any(result.error for result in results))


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmark.speed", description=__doc__)
    add_common_options(parser, output="results/speed", lengths="4k,16k")
    add, names = parser.add_argument, ("config", *TYPES, *BASELINES, *EXTRAS)
    add("--contenders", type=names_from(names), help=f"some of: {', '.join(names)} (default: config and the baselines)")
    add("--shape", choices=SHAPES, type=str.lower, help="random weights of this shape, in place of a checkpoint")
    add("--new_tokens", type=at_least(1), default=64, help="tokens to decode after reading (default: 64)")
    add("--turn_tokens", type=at_least(1), default=1, help="tokens that a contender decodes in a turn (default: 1)")
    add("--repeats", type=at_least(1), default=1, help="report the median of this many runs (default: 1)")
    add("--dtypes", type=names_from(("float32", "bfloat16", "float16")), help="those to try for the unpatched model")
    add("--side_by_side", type=at_least(1), help="contenders loaded at once, each with its own weights (default: all)")
    add("--short_floor", action="store_true", help="let the floor read only two spans, and time only its decoding")
    add("--no_plot", action="store_true", help="write only the tables, which needs no matplotlib")
    add("--decode_seconds", type=at_least(1), help="stop a contender's decoding after this long, and keep its mean")
    add("--timeout", type=at_least(1), help="seconds after which a contender fails, its loading included")
    add("--time_limit", type=at_least(1), help="seconds for all contenders together")
    add("--serving", action="store_true", help="time the server instead: a second question, and eight clients at once")
    return parser.parse_intermixed_args(argv)


def _announce(result: Measurement) -> None:
    # A refusal says what to change, which its stack would only bury. speed.json has the stack.
    print(outcome(replace(result, stack="") if result.is_refused else result), flush=True)


def _contenders(options: argparse.Namespace) -> list[Contender]:
    import torch

    usable = [name for name in BASELINES if name != OFFLOADED or torch.cuda.is_available()]
    names = options.contenders or ["config", *usable]
    if OFFLOADED in names and OFFLOADED not in usable:
        raise InputError("transformers' offloaded cache needs CUDA. Remove `offloaded` from --contenders.")
    setups = build_setups(options, names, (*BASELINES, *EXTRAS), None if options.shape else DEFAULT_CONFIG)
    contenders = []
    for setup in setups:
        decode_only = setup.method == NO_GRAPHS or (options.short_floor and setup.method == FLOOR)
        config = load_config(setup.config, cuda_graphs=False) if setup.method == NO_GRAPHS else setup.config
        method = "inf-llm-plus" if setup.method in EXTRAS else "stream-llm" if setup.method == FLOOR else setup.method
        contenders.append(Contender(replace(setup, method=method, config=config), decode_only))
    return contenders


def _choose_dtypes(
    contenders: list[Contender], dtypes: list[str] | None, workload: Workload
) -> tuple[list[Contender], list[Measurement]]:
    stock = [contender for contender in contenders if contender.setup.method in (UNPATCHED, OFFLOADED)]
    dtypes = dtypes or candidate_dtypes()
    if not stock or len(dtypes) == 1:
        return [at_dtype(one, dtypes[0]) if one in stock else one for one in contenders], []
    trial = run_trial(stock[0], dtypes, workload)
    chosen = [best for one in contenders for best in (at_best_dtypes(one, trial) if one in stock else [one])]
    return chosen, list(trial.values())


def _with_and_without_cudnn(contender: Contender) -> list[Contender]:
    """cuDNN's attention may read fastest, and yet build a new plan for every decoded token, whose keys are one more."""
    import torch

    if contender.setup.method != UNPATCHED or not torch.cuda.is_available():
        return [contender]
    without = replace(contender.setup, label=f"{contender.setup.label}, no cuDNN")
    return [replace(contender, cudnn=True), Contender(without, decode_only=True, cudnn=False)]


if __name__ == "__main__":
    run_command(main)
