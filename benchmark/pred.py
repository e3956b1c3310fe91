"""Answer the rows of LongBench and InfiniteBench tasks. Run the same command again to resume."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from benchmark.command import run_command
from benchmark.prediction.job import prepare_job
from benchmark.prediction.plans import check_has_plans
from benchmark.prediction.shards import find_shard
from benchmark.provenance import describe_config
from benchmark.replies import add_reasoning_option
from benchmark.run_folder import RunFolder
from benchmark.suites.files import available_tasks
from benchmark.suites.recipes import PROTOCOLS
from benchmark.suites.tasks import GROUPS
from infllm_plus.config import load_config, parse_overrides
from infllm_plus.errors import ConfigError
from infllm_plus.files.escaping import printable_name

ROWS_FAILED = 3
# The options that change a row's answer, or what the selected rows stand for. A run cannot resume under others.
_FIXED_OPTIONS = (
    "protocol",
    "seed",
    "max_prompt_tokens",
    "max_new_tokens",
    "gold_logprob",
    "bm25",
    "plans",
    "max_reasoning_tokens",
)


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_intermixed_args(argv)
    if len(set(args.config_path)) > 1:
        raise ConfigError("A results folder holds one config. Run once for each --config_path, as the scripts do.")
    config = load_config(args.config_path[0], **parse_overrides(args.overrides))
    if args.bm25 and config.max_len is None and config.type != "origin":
        raise ConfigError("--bm25 cuts each prompt to max_len, which is not set. Add max_len=N.")
    if args.plans and (args.bm25 or args.gold_logprob):
        raise ConfigError(
            "--plans reads a text piece by piece, so --bm25 and --gold_logprob do not apply. Leave them out."
        )
    if args.bm25:
        import_module("bm25s")  # If it is missing, say so once, and not for every row.
    shard = find_shard(args.rank, args.world_size, config.tensor_parallel)
    tasks = available_tasks(args.datasets, args.data_dir)
    if args.plans:
        check_has_plans(tasks)
    jobs = [prepare_job(task, args.data_dir, args.protocol, args.max_new_tokens) for task in tasks]
    settings = {"config": json.loads(json.dumps(describe_config(config)))}
    settings |= {name: vars(args)[name] for name in _FIXED_OPTIONS}
    folder = RunFolder(args.output_dir_path, settings, {job.task.name: job.describe() for job in jobs})

    # Only now: torch takes seconds to import, and bad input need not wait for it.
    from benchmark.prediction.runner import Runner

    failed = Runner(config, args, folder, shard).run(jobs)
    if failed:
        print(
            f"error: {len(failed)} row(s) failed, the first with {printable_name(failed[0]['error'])}\n"
            "They count as 0. Pass --retry_failed to run them again.",
            file=sys.stderr,
        )
    return ROWS_FAILED if failed else 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmark.pred", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--config_path", required=True, action="append", help="a YAML file, or the name of a shipped config")
    add("--output_dir_path", required=True, type=Path)
    add("--datasets", required=True, help=f"tasks or groups ({', '.join(GROUPS)}), separated by commas")
    add("--data_dir", type=Path, help="a local data folder (default: download into benchmark/data)")
    add("--limit", type=_positive, help="take only the first N rows of each task; raise it later to extend the run")
    add("--max_prompt_tokens", type=_positive, help="take only rows whose whole prompt is at most this long")
    add("--max_new_tokens", type=_positive, help="lower each task's answer limit to this")
    add_reasoning_option(parser)
    add("--protocol", choices=PROTOCOLS, default="official", help="whose prompts and answer limits to use")
    add("--gold_logprob", action="store_true", help="also record the gold answer's mean log-probability")
    # Unset is None, which is also what a folder from before this option holds.
    add("--bm25", action="store_const", const=True, help="cut a prompt to max_len by keeping BM25's best passages")
    add("--plans", action="store_const", const=True, help="summarise or count piece by piece; not official")
    add("--seed", type=int, default=0, help="for tasks that sample; each row derives its own from it")
    add("--retry_failed", action="store_true", help="run the rows that failed earlier again")
    add("--rank", type=int, help="this launch's number, from 0")
    add("--world_size", type=_positive, help="how many launches share the rows")
    add("overrides", nargs="*", metavar="key=value", help="settings that override the config")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= sys.maxsize:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


if __name__ == "__main__":
    run_command(main)
