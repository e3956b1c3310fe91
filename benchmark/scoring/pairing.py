"""Find the rows that several folders have in common."""

from collections import Counter

from benchmark.scoring.predictions import ScoredFolder
from benchmark.suites.tasks import Task
from infllm_plus.errors import InputError
from infllm_plus.files.json_files import Row, digest


def paired_rows(folders: list[ScoredFolder]) -> list[dict[Task, list[Row]]]:
    """For each folder, the rows that all folders have, in the same order."""
    paired: list[dict[Task, list[Row]]] = [{} for _ in folders]
    for task in folders[0].rows:
        versions = [folder.rows.get(task, []) for folder in folders]
        # The official LongBench rows and InfLLM's have no id; their answers and length tell them apart.
        names = [name for name in ("id", "length") if all(row[name] is not None for rows in versions for row in rows)]
        keyed = [_by_key(rows, ["answers", *names]) for rows in versions]
        if common := [key for key in keyed[0] if all(key in rows for rows in keyed)]:
            for own, rows in zip(paired, keyed, strict=True):
                own[task] = [rows[key] for key in common]
    if not paired[0]:
        raise InputError("The folders have no row in common, so they cannot be compared. Score each alone.")
    return paired


def caveats(folders: list[ScoredFolder], paired: dict[Task, list[Row]]) -> list[str]:
    """What a reader of the comparison must know: rows left out, and prompts or data that differ."""
    notes = []
    for folder in folders:
        if unpaired := sum(len(rows) - len(paired.get(task, [])) for task, rows in folder.rows.items()):
            notes.append(f"{unpaired} row(s) of {folder.path} are not in every folder, and are left out.")
    for task in paired:
        recorded = [folder.record["tasks"].get(task.name, {}) for folder in folders if folder.record]
        keys = {key for entry in recorded for key in entry if entry[key] != recorded[0].get(key)}
        if keys:
            notes.append(f"{task.name} differs between the folders in {', '.join(sorted(keys))}.")
    return notes


def _by_key(rows: list[Row], names: list[str]) -> dict[tuple[str, int], Row]:
    """Rows that look alike are paired in their order."""
    seen: Counter[str] = Counter()
    keyed = {}
    for row in rows:
        key = digest([row[name] for name in names])
        keyed[key, seen[key]] = row
        seen[key] += 1
    return keyed
