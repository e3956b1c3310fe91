"""The folder of one run: a record of its settings, and a file of predictions for each task."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmark.provenance import check_same_revision, resumed_config
from infllm_plus.errors import ConfigError, InputError
from infllm_plus.files.json_files import Row, encode_row, field, read_json, read_rows, replacing, write_json

FORMAT_VERSION = 1
RECORD_NAME = "run.json"


def read_record(folder: Path) -> Row | None:
    """The run's record, or None for predictions that another program wrote."""
    path = folder / RECORD_NAME
    if not path.exists():
        return None
    record = read_json(path)
    if not isinstance(record, dict) or record.get("format") != FORMAT_VERSION:
        raise InputError(f"{path} is not a run record of format {FORMAT_VERSION}. Use the release that wrote it.")
    for name in ("settings", "tasks", "selected"):
        field(record, str(path), [name], dict)
    field(record, str(path), ["launches"], list)
    return record


class RunFolder:
    """Any number of processes may share one: every change is made under a file lock."""

    def __init__(self, path: Path, settings: Row, tasks: dict[str, Row]) -> None:
        """Refuses a folder that was filled under other `settings`, or from other data or prompts."""
        self.path = path
        self._settings = settings
        self._tasks = tasks
        self._matching_record()
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / ".lock")

    def register(self, selected: dict[str, list[int]], launch: Row) -> None:
        """Record which rows the run must have, so that the scorer notices any that are missing."""
        with self._lock:
            record = self._matching_record()
            check_same_revision(self.path, record["launches"], launch)
            record["tasks"] |= self._tasks
            for task, indices in selected.items():
                record["selected"][task] = sorted({*record["selected"].get(task, []), *indices})
            if launch not in record["launches"]:
                record["launches"].append(launch)
            write_json(self.path / RECORD_NAME, record)

    def append(self, task: str, row: Row) -> None:
        with self._lock:
            path = self._predictions(task)
            if not _ends_with_newline(path):
                self.merge(task)
            with path.open("ab") as file:
                file.write(encode_row(row))
                file.flush()
                os.fsync(file.fileno())

    def merge(self, task: str, others: Iterable[Row] = ()) -> list[Row]:
        """Put the task's file in order, with `others` added and a torn last line dropped. Return its rows."""
        with self._lock:
            path = self._predictions(task)
            stored = read_rows(path, drop_torn_end=True) if path.exists() else ()
            rows = in_order([*(_checked(row, place) for place, row in stored), *others])
            if rows or path.exists():
                with replacing(path) as file:
                    file.writelines(map(encode_row, rows))
        return rows

    def _predictions(self, task: str) -> Path:
        return self.path / f"{task}.jsonl"

    def _matching_record(self) -> Row:
        # Listed first: another process writes its record before any prediction.
        has_predictions = any(self.path.glob("*.jsonl"))
        record = read_record(self.path)
        if record is None:
            if has_predictions:
                raise InputError(f"{self.path} holds predictions but no {RECORD_NAME}. Choose another output folder.")
            return {"format": FORMAT_VERSION, "settings": self._settings, "tasks": {}, "selected": {}, "launches": []}
        config = resumed_config(self.path, record["settings"].get("config", {}), self._settings.get("config", {}))
        changes = _differences(record["settings"] | {"config": config}, self._settings)
        for task in sorted(record["tasks"].keys() & self._tasks.keys()):
            changes += [f"{task}'s {change}" for change in _differences(record["tasks"][task], self._tasks[task])]
        if changes:
            raise ConfigError(
                f"{self.path} was started under another config: {'; '.join(changes)}. "
                "Restore that, choose another --output_dir_path, or delete the folder."
            )
        return record


def in_order(rows: Iterable[Row]) -> list[Row]:
    """One row for each index. A later row replaces an earlier one, but a failure never replaces an answer."""
    latest = {row["index"]: row for row in sorted(rows, key=lambda row: "error" not in row)}
    return [latest[index] for index in sorted(latest)]


def _checked(row: Row, place: str) -> Row:
    field(row, place, ["index"], int)
    field(row, place, ["pred"], str)
    return row


def _differences(stored: Row, current: Row) -> list[str]:
    changes = []
    for key in current:
        before: Any = stored.get(key)  # An option that is newer than the folder was unset.
        if isinstance(before, dict) and isinstance(current[key], dict):
            changes += _differences(before, current[key])
        elif before != current[key]:
            changes.append(f"{key} was {before}, and is now {current[key]}")
    return changes


def _ends_with_newline(path: Path) -> bool:
    if not path.exists() or path.stat().st_size == 0:
        return True
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() == b"\n"
