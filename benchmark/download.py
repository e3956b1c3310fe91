"""Download LongBench, LongBench v2 and InfiniteBench, with their official prompts."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmark.command import run_command
from benchmark.suites.examples import survey
from benchmark.suites.files import DOWNLOAD_FOLDER, copy_into, download_task, local_rows
from benchmark.suites.pinned import pinned_files
from benchmark.suites.tasks import Task, parse_tasks
from infllm_plus.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.download", description=__doc__)
    parser.add_argument("--datasets", help="tasks or groups, separated by commas (default: all)")
    parser.add_argument("--data_dir", type=Path, help="copy from this folder instead of downloading")
    parser.add_argument("--output_dir", type=Path, default=DOWNLOAD_FOLDER, help="default: benchmark/data")
    args = parser.parse_args(argv)

    tasks = parse_tasks("all" if args.datasets is None else args.datasets)
    if args.data_dir is not None:
        tasks = _tasks_present(tasks, args.data_dir, all_required=args.datasets is not None)
    for task in tasks:
        if args.data_dir is None:
            count, _ = survey(task, download_task(task, args.output_dir)[0])
        else:
            count = _copy_task(task, args.data_dir, args.output_dir)
        print(f"{task.name}: {count} rows")
    print(f"The data is in {args.output_dir}.")
    return 0


def _tasks_present(tasks: list[Task], data_dir: Path, all_required: bool) -> list[Task]:
    absent = [task for task in tasks if local_rows(task, data_dir) is None]
    names = ", ".join(task.name for task in absent)
    if absent == tasks or (absent and all_required):
        raise InputError(f"{data_dir} has no rows for {names}. It should hold files such as {absent[0].data_file}.")
    if absent:
        print(f"Not in {data_dir}: {names}")
    return [task for task in tasks if task not in absent]


def _copy_task(task: Task, data_dir: Path, output_dir: Path) -> int:
    rows = local_rows(task, data_dir)
    assert rows is not None
    count, _ = survey(task, rows)
    for name in (rows.relative_to(data_dir), *pinned_files(task)):
        if (data_dir / name).is_file():
            copy_into(output_dir / name, (data_dir / name).open("rb"))
        else:
            print(f"{name} is not in {data_dir}; benchmark.pred will download it.")
    return count


if __name__ == "__main__":
    run_command(main)
