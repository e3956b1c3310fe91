"""The results file: JSON lines, appended as they come, so that a rerun can skip what is done."""

import json
from pathlib import Path
from typing import Any

from infllm_plus.errors import InputError

FORMAT_VERSION = 1
Record = dict[str, Any]

_FIELDS = {
    "run": {"format_version", "settings", "methods"},
    "reply": {"method", "task", "length", "index", "depth", "score", "selected"},
    "losses": {"method", "task", "length", "index", "losses", "continuation"},
}


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "recall.jsonl"
        data = self.path.read_bytes() if self.path.exists() else b""
        self._whole_bytes = data.rfind(b"\n") + 1  # What follows was torn by a kill.
        lines = data[: self._whole_bytes].splitlines()
        records = [self._parse(line, number) for number, line in enumerate(lines, 1) if line.strip()]
        self._runs = [record for record in records if record["kind"] == "run"]
        self._results = {_key(record): record for record in records if record["kind"] != "run"}

    def results(self, kind: str) -> list[Record]:
        return [record for record in self._results.values() if record["kind"] == kind]

    def has(self, method: str, task: str, length: int | None, index: int) -> bool:
        return (method, task, length, index) in self._results

    def check(self, settings: Record, methods: dict[str, Record]) -> None:
        """Refuse a run whose results would not belong in one table with those already here."""
        for run in self._runs:
            self._require_same(run["settings"], settings, "")
            for label in methods.keys() & run["methods"].keys():
                self._require_same(run["methods"][label], methods[label], f" for {label}")

    def begin(self, settings: Record, methods: dict[str, Record], **provenance: Any) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:
            file.seek(self._whole_bytes)
            file.truncate(self._whole_bytes + file.read().rfind(b"\n") + 1)
        run = {"kind": "run", "format_version": FORMAT_VERSION, "settings": settings, "methods": methods}
        self._append(run | provenance)

    def add(self, **record: Any) -> None:
        self._append(record)
        self._results[_key(record)] = record

    def _append(self, record: Record) -> None:
        with self.path.open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")

    def _require_same(self, stored: Record, wanted: Record, whose: str) -> None:
        for key, value in json.loads(json.dumps(wanted)).items():
            if stored.get(key, value) != value:
                raise InputError(
                    f"{self.path} was made with {key}={stored[key]}{whose}, and this run has {value}. "
                    "Use the same setting, or another --output_dir_path."
                )

    def _parse(self, line: bytes, number: int) -> Record:
        try:
            record = json.loads(line)
            version = record.get("format_version", FORMAT_VERSION)
            is_whole = version != FORMAT_VERSION or record.keys() >= _FIELDS[record["kind"]]
        except (ValueError, KeyError, TypeError, AttributeError):
            is_whole = False
        if not is_whole:
            raise InputError(f"{self.path}, line {number}, is not a result. Delete the line, and it will be redone.")
        if version != FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this release reads {FORMAT_VERSION}. "
                "Upgrade, or use another --output_dir_path."
            )
        return record


def _key(record: Record) -> tuple[str, str, int | None, int]:
    return record["method"], record["task"], record["length"], record["index"]
