"""The records of a question set, from a file or the Hub."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from infllm_plus.errors import InputError, MissingDependencyError
from infllm_plus.files.json_files import Row, read_json, read_rows


def load_records(source: str, subset: str | None, split: str | None) -> Iterator[tuple[str, Row]]:
    """Yield each record with its place, for messages. `source` is a file, or a folder or name for `load_dataset`."""
    path = Path(source)
    if path.suffix not in (".json", ".jsonl", ".parquet"):
        if path.is_file():
            raise InputError(f"{path} must end in .json, .jsonl or .parquet. Convert or rename it.")
        return _numbered(source, _from_hub(source, subset, split or "validation"))
    if subset or split:
        raise InputError(f"{path} is one file, which has no subsets or splits. Leave out --subset and --split.")
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check --data.")
    if path.suffix == ".parquet":
        return _numbered(source, _from_parquet(path))
    # JSON does not go through `datasets`, which guesses types: it turns HotpotQA's title "1984" into a number.
    return read_rows(path) if path.suffix == ".jsonl" else _numbered(source, _from_json(path))


def _numbered(source: str, records: Iterable[Any]) -> Iterator[tuple[str, Row]]:
    for number, record in enumerate(records, 1):
        place = f"{source}, record {number}"
        if not isinstance(record, dict):
            raise InputError(f"{place} must be an object, not {record!r:.40}. Fix or remove it.")
        yield place, record


def _from_json(path: Path) -> list[Any]:
    content = read_json(path)
    records = content.get("data") if isinstance(content, dict) else content
    if not isinstance(records, list):
        raise InputError(f"{path} must hold a list of records, or an object with that list under `data`. Fix the file.")
    return records


def _require_datasets() -> None:
    if find_spec("datasets") is None:
        raise MissingDependencyError("Parquet files and sets on the Hub need `datasets`: pip install datasets")


def _from_parquet(path: Path) -> list[Row]:
    _require_datasets()
    from datasets import Dataset  # Slow to import.
    from datasets.exceptions import DatasetsError

    with TemporaryDirectory() as cache:  # So that an edited file is never answered from an old copy.
        try:
            return list(Dataset.from_parquet(str(path), cache_dir=cache, keep_in_memory=True))
        except (DatasetsError, ValueError) as error:
            raise InputError(f"{path} cannot be read as Parquet: {error.__cause__ or error} Save it again.") from None


def _from_hub(name: str, subset: str | None, split: str) -> Iterable[Row]:
    _require_datasets()
    from datasets import load_dataset
    from datasets.exceptions import DatasetsError

    try:
        return load_dataset(name, subset, split=split)
    except (DatasetsError, OSError, ValueError) as error:
        raise InputError(f"Cannot load the question set {name}: {error} Check --data, --subset and --split.") from None
