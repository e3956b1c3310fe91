"""Find a task's files in a data folder, or download them into one."""

import shutil
import zipfile
from pathlib import Path
from typing import IO

from benchmark.json_files import replacing
from benchmark.suites.pinned import fetch_pinned, pinned_files
from benchmark.suites.tasks import Task
from infllm_plus.errors import InputError

DOWNLOAD_FOLDER = Path(__file__).resolve().parents[1] / "data"


def locate_files(task: Task, data_dir: Path | None) -> list[Path]:
    """The task's rows, then its pinned files. Rows are downloaded only when no `data_dir` is named."""
    if data_dir is None:
        return download_task(task, DOWNLOAD_FOLDER)
    rows = local_rows(task, data_dir)
    if rows is None:
        raise InputError(
            f"{data_dir / task.data_file} does not exist. Check --data_dir and --datasets, or fetch it with "
            f"`python -m benchmark.download --datasets {task.name} --output_dir {data_dir}`."
        )
    pinned = (
        data_dir / name if (data_dir / name).is_file() else _download_pinned(name, DOWNLOAD_FOLDER)
        for name in pinned_files(task)
    )
    return [rows, *pinned]


def local_rows(task: Task, data_dir: Path) -> Path | None:
    """Rows made by a task's recipe, not taken from the hub, may stand in a `rebuilt` folder."""
    if not data_dir.is_dir():
        raise InputError(f"The data folder {data_dir} does not exist. Check --data_dir.")
    path = data_dir / task.data_file
    return next((place for place in (path, path.parent / "rebuilt" / path.name) if place.is_file()), None)


def download_task(task: Task, folder: Path) -> list[Path]:
    """Fetch those of the task's files that `folder` lacks."""
    pinned = [_download_pinned(name, folder) for name in pinned_files(task)]
    return [(folder.is_dir() and local_rows(task, folder)) or _download_rows(task, folder / task.data_file), *pinned]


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
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot download {name} of the data set {repository} ({cause}). "
            "Check the connection, set HF_ENDPOINT to a mirror, or pass --data_dir with a local copy."
        ) from None
