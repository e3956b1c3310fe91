"""Download LongBench, LongBench v2 and InfiniteBench, with their official prompts."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmark.command import run_command
from benchmark.suites.examples import survey
from benchmark.suites.files import DOWNLOAD_FOLDER, available_tasks, copy_into, download_task, rows_path
from benchmark.suites.pinned import pinned_files
from benchmark.suites.tasks import Task
from infllm_plus.files.escaping import printable_name


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.download", description=__doc__)
    parser.add_argument("--datasets", default="all", help="tasks or groups, separated by commas (default: all)")
    parser.add_argument("--data_dir", type=Path, help="copy from this folder instead of downloading")
    parser.add_argument("--output_dir", type=Path, default=DOWNLOAD_FOLDER, help="default: benchmark/data")
    args = parser.parse_args(argv)

    for task in available_tasks(args.datasets, args.data_dir):
        if args.data_dir is None:
            count, _ = survey(task, download_task(task, args.output_dir)[0])
        else:
            count = _copy_task(task, args.data_dir, args.output_dir)
        print(f"{task.name}: {count} rows")
    print(f"The data is in {printable_name(args.output_dir)}.")
    return 0


def _copy_task(task: Task, data_dir: Path, output_dir: Path) -> int:
    rows = rows_path(task, data_dir)
    count, _ = survey(task, rows)
    for name in (str(rows.relative_to(data_dir)), *pinned_files(task)):
        if (data_dir / name).is_file():
            copy_into(output_dir / name, (data_dir / name).open("rb"))
        else:
            print(f"{name} is not in {printable_name(data_dir)}; benchmark.pred will download it.")
    return count


if __name__ == "__main__":
    run_command(main)
