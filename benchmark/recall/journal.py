"""The results file: JSON lines, appended as they come, so that a rerun can skip what is done."""

import json
from pathlib import Path
from typing import Any

from benchmark.json_files import encode_row, field, read_rows, replacing
from benchmark.provenance import warn_of_newer_settings
from infllm_plus.errors import InputError

FORMAT_VERSION = 1
Record = dict[str, Any]

_KEY_FIELDS = {"method": str, "task": str, "length": int | None, "index": int}
_FIELDS: dict[str, dict[str, Any]] = {
    "run": {"format_version": int, "settings": dict, "methods": dict},
    "reply": {**_KEY_FIELDS, "depth": int | float, "score": int | float, "selected": int | float | None},
    "losses": {**_KEY_FIELDS, "losses": list, "ending": str, "continuation": str},
    "reading": {**_KEY_FIELDS, "notes": list},
}


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "recall.jsonl"
        records = self._read()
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
                stored = {"block_scorer": None} | run["methods"][label]  # The first runs did not name it.
                self._require_same(stored, methods[label], f" for {label}")
                warn_of_newer_settings(self.path, stored, methods[label])

    def check_questions(self, asked: dict[tuple[str, int], str]) -> None:
        """Refuse to pair replies to two wordings. `asked` holds each question by its task and index."""
        for reply in self.results("reply"):
            wanted = asked.get((reply["task"], reply["index"]))
            if wanted and reply.get("question", wanted) != wanted:
                raise InputError(
                    f"{self.path} holds a reply to {reply['question']!r}, where {reply['task']} now asks {wanted!r}. "
                    "Use another --output_dir_path."
                )

    def begin(self, settings: Record, methods: dict[str, Record], **provenance: Any) -> None:
        run = {"kind": "run", "format_version": FORMAT_VERSION, "settings": settings, "methods": methods}
        records = [*self._read(), run | provenance]
        with replacing(self.path) as file:  # Drops a line that a kill tore.
            file.writelines(map(encode_row, records))

    def add(self, **record: Any) -> None:
        with self.path.open("ab") as file:
            file.write(encode_row(record))
        self._results[_key(record)] = record

    def _require_same(self, stored: Record, wanted: Record, whose: str) -> None:
        for key, value in json.loads(json.dumps(wanted)).items():
            if stored.get(key, value) != value:
                raise InputError(
                    f"{self.path} was made with {key}={stored[key]}{whose}, and this run has {value}. "
                    "Use the same setting, or another --output_dir_path."
                )

    def _read(self) -> list[Record]:
        records = []
        for place, record in read_rows(self.path, drop_torn_end=True) if self.path.exists() else ():
            if (version := record.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has format version {version}, and this release reads {FORMAT_VERSION}. "
                    "Upgrade, or use another --output_dir_path."
                )
            if (kind := field(record, place, ["kind"])) not in _FIELDS:
                raise InputError(f"{place}: {kind!r} is no kind of result. Remove the line.")
            for name, expected in _FIELDS[kind].items():
                field(record, place, [name], expected)
            records.append(record)
        return records


def _key(record: Record) -> tuple[str, str, int | None, int]:
    return record["method"], record["task"], record["length"], record["index"]
