"""Find a task's files in a data folder, or download them into one.

Rows come through huggingface_hub: `datasets` no longer runs LongBench's loader script, and would turn InfiniteBench's
numeric answers into text. The Hub's revision is not pinned, so each run records a hash of its rows.
"""

import shutil
import sys
import zipfile
from pathlib import Path
from typing import IO

from benchmark.suites.pinned import fetch_pinned, pinned_files
from benchmark.suites.tasks import Task, parse_tasks, split_names
from infllm_plus.errors import InputError, first_line
from infllm_plus.files.escaping import printable_name
from infllm_plus.files.json_files import replacing

DOWNLOAD_FOLDER = Path(__file__).resolve().parents[1] / "data"


def available_tasks(names: str, data_dir: Path | None) -> list[Task]:
    """The named tasks. In a local folder, a group stands for those of its tasks that are there."""
    tasks = parse_tasks(names)
    if data_dir is None:
        return tasks
    if not data_dir.is_dir():
        raise InputError(f"The data folder {data_dir} does not exist. Check --data_dir.")
    absent = [task for task in tasks if not rows_path(task, data_dir).is_file()]
    required = absent if absent == tasks else [task for task in absent if task.name in split_names(names)]
    if required:
        raise InputError(
            f"{data_dir / required[0].data_file} does not exist. Check --data_dir and --datasets, or fetch it with "
            f"`python -m benchmark.download --datasets {required[0].name} --output_dir {data_dir}`."
        )
    if absent:
        print(
            f"Left out, since {printable_name(str(data_dir))} lacks them: {', '.join(task.name for task in absent)}",
            file=sys.stderr,
        )
    return [task for task in tasks if task not in absent]


def locate_files(task: Task, data_dir: Path | None) -> list[Path]:
    """The task's rows, then its pinned files. Rows are downloaded only when no `data_dir` is named."""
    if data_dir is None:
        return download_task(task, DOWNLOAD_FOLDER)
    pinned = (
        data_dir / name if (data_dir / name).is_file() else _download_pinned(name, DOWNLOAD_FOLDER)
        for name in pinned_files(task)
    )
    return [rows_path(task, data_dir), *pinned]


def rows_path(task: Task, folder: Path) -> Path:
    """Rows made by a task's recipe, not taken from the hub, may stand in a `rebuilt` folder."""
    path = folder / task.data_file
    rebuilt = path.parent / "rebuilt" / path.name
    return rebuilt if rebuilt.is_file() and not path.is_file() else path


def download_task(task: Task, folder: Path) -> list[Path]:
    """Fetch those of the task's files that `folder` lacks."""
    pinned = [_download_pinned(name, folder) for name in pinned_files(task)]
    rows = rows_path(task, folder)
    return [rows if rows.is_file() else _download_rows(task, rows), *pinned]


def copy_into(target: Path, source: IO[bytes]) -> None:
    with source, replacing(target) as file:
        shutil.copyfileobj(source, file)


def _download_pinned(name: str, folder: Path) -> Path:
    if not (folder / name).is_file():
        fetch_pinned(name, folder)
    return folder / name


def _download_rows(task: Task, target: Path) -> Path:
    # Not through `datasets`: it no longer runs LongBench's loader script, and turns InfiniteBench's numbers into text.
    if task.suite == "infinitebench":
        copy_into(target, _from_hub("xinrongzhang2022/InfiniteBench", target.name).open("rb"))
    elif task.suite == "longbench_v2":
        copy_into(target, _from_hub("THUDM/LongBench-v2", "data.json").open("rb"))
    else:
        path = _from_hub("THUDM/LongBench", "data.zip")
        try:
            with zipfile.ZipFile(path) as archive:
                copy_into(target, archive.open(f"data/{target.name}"))
        except (zipfile.BadZipFile, KeyError) as error:
            raise InputError(f"Cannot take {target.name} from {path} ({error}). Delete it and try again.") from None
    return target


def _from_hub(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, repo_type="dataset"))
    except Exception as error:  # The errors of the hub's HTTP library have no common base with its own.
        cause = first_line(error)
        raise InputError(
            f"Cannot download {name} of the data set {repository} ({cause}). "
            "Check the connection, set HF_ENDPOINT to a mirror, or pass --data_dir with a local copy."
        ) from None
