"""The results file: JSON lines, appended as they come, so that a rerun can skip what is done."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from benchmark.provenance import check_same_revision, resumed_config
from infllm_plus.errors import InputError
from infllm_plus.files.json_files import encode_row, field, read_rows, replacing

Record = dict[str, Any]

_RUN_FIELDS = {"format_version": int, "settings": dict, "methods": dict}


class BaseJournal:
    """A benchmark's subclass gives the format. A later result replaces an earlier one with the same key."""

    file_name: ClassVar[str]
    format_version: ClassVar[int]
    key_fields: ClassVar[dict[str, Any]]  # The name and type of each field that identifies a result.
    result_fields: ClassVar[dict[str, dict[str, Any]]]  # The other fields of each kind of result.

    def __init__(self, folder: Path) -> None:
        self.path = folder / self.file_name
        self._lap: Callable[[], Record] = dict
        records = self._read()
        self._runs = [record for record in records if record["kind"] == "run"]
        self._results = {self._key(record): record for record in records if record["kind"] != "run"}

    def results(self, kind: str) -> list[Record]:
        return [record for record in self._results.values() if record["kind"] == kind]

    def has(self, *key: Any) -> bool:
        """`key` is in the order of `key_fields`."""
        return key in self._results

    def check(self, settings: Record, methods: dict[str, Record]) -> None:
        """Refuse a run whose results would not belong in one table with those already here."""
        for run in self._runs:
            self._require_same(run["settings"], settings, "")
            for label in methods.keys() & run["methods"].keys():
                wanted = json.loads(json.dumps(methods[label]))
                self._require_same(resumed_config(self.path, run["methods"][label], wanted), wanted, f" for {label}")

    def begin(self, settings: Record, methods: dict[str, Record], **provenance: Any) -> None:
        from benchmark.costs import Meter  # It imports torch, which a report does without.

        check_same_revision(self.path, self._runs, provenance)
        run = {"kind": "run", "format_version": self.format_version, "settings": settings, "methods": methods}
        records = [*self._read(), run | provenance]
        with replacing(self.path) as file:  # Drops a line that a kill tore.
            file.writelines(map(encode_row, records))
        self._lap = Meter().lap

    def add(self, **record: Any) -> None:
        """With the time and peak memory since the last result, unless `record` has its own."""
        record |= {name: cost for name, cost in self._lap().items() if name not in record}
        with self.path.open("ab") as file:
            file.write(encode_row(record))
        self._results[self._key(record)] = record

    def _require_same(self, stored: Record, wanted: Record, whose: str) -> None:
        for key, value in json.loads(json.dumps(wanted)).items():
            if stored.get(key, value) != value:
                raise InputError(
                    f"{self.path} was made with {key}={stored[key]}{whose}, and this run has {value}. "
                    "Use the same setting, or another --output_dir_path."
                )

    def _read(self) -> list[Record]:
        records = []
        kinds = {"run": _RUN_FIELDS} | {kind: self.key_fields | own for kind, own in self.result_fields.items()}
        for place, record in read_rows(self.path, drop_torn_end=True) if self.path.exists() else ():
            if (version := record.get("format_version", self.format_version)) != self.format_version:
                raise InputError(
                    f"{self.path} has format version {version}, and this release reads {self.format_version}. "
                    "Upgrade, or use another --output_dir_path."
                )
            if (kind := field(record, place, ["kind"])) not in kinds:
                raise InputError(f"{place}: {kind!r} is no kind of result. Remove the line.")
            for name, expected in kinds[kind].items():
                field(record, place, [name], expected)
            records.append(record)
        return records

    def _key(self, record: Record) -> tuple[Any, ...]:
        return tuple(record[name] for name in self.key_fields)
