"""Read and score a folder of predictions: ours, the official programs' or InfLLM's."""

from dataclasses import dataclass
from pathlib import Path

from benchmark.run_folder import in_order, read_record
from benchmark.scoring.scorer import Scorer
from benchmark.suites.labels import checked_label
from benchmark.suites.tasks import KNOWN_TASKS, TASKS, Task
from infllm_plus.errors import InputError
from infllm_plus.files.json_files import Row, field, read_rows


@dataclass(frozen=True)
class ScoredFolder:
    """Each row has its label, `score`, `truncated`, `reasoning_cut`, `gold_logprob` and, if it failed, `error`."""

    path: Path
    record: Row | None
    rows: dict[Task, list[Row]]

    def missing(self, task: Task) -> int:
        """Rows that the run selected and has not reached."""
        selected = self.record["selected"].get(task.name, []) if self.record else []
        return len(set(selected) - {row["index"] for row in self.rows[task]})


def score_folder(folder: Path, scorer: Scorer, e_sets: bool = False) -> ScoredFolder:
    files = _find_files(folder, e_sets)
    record = read_record(folder)
    rows = {}
    for task in TASKS.values():
        if task in files:
            # With a record, a row that a kill tore is counted among the missing.
            stored = read_rows(files[task], drop_torn_end=record is not None)
            scored = [_score(task, row, place, scorer, record is not None) for place, row in stored]
            if not scored and record is None:
                raise InputError(f"{files[task]} holds no predictions. Run that task again, or remove the file.")
            rows[task] = scored if record is None else in_order(scored)
        elif record and record["selected"].get(task.name):
            rows[task] = []
    errors = [row.get("error") for scored in rows.values() for row in scored]
    if all(errors):
        cause = f"Every row failed, the first with {errors[0]}" if errors else "Run benchmark.pred to fill it."
        raise InputError(f"{folder} holds no predictions to score. {cause}")
    return ScoredFolder(folder, record, rows)


def _find_files(folder: Path, e_sets: bool) -> dict[Task, Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Pass the --output_dir_path of benchmark.pred as --dir_path.")
    files: dict[Task, Path] = {}
    for path in sorted(folder.glob("[!.]*.jsonl")):
        task = _task_of(path, e_sets)
        if task in files:
            raise InputError(f"{files[task]} and {path} both hold {task.name}. Give each its own folder.")
        files[task] = path
    if not files:
        raise InputError(f"{folder} holds no predictions (no <task>.jsonl). Run benchmark.pred, and check its errors.")
    return files


def _task_of(path: Path, e_sets: bool) -> Task:
    name = path.stem.removeprefix("preds_")
    if e_sets and f"{name}_e" in TASKS:
        return TASKS[f"{name}_e"]
    if name in TASKS:
        return TASKS[name]
    # The official LongBench v2 program names its file after the model.
    _, first_row = next(read_rows(path), ("", {}))
    if {"response", "difficulty"} <= set(first_row):
        return TASKS["longbench_v2"]
    raise InputError(f"{path} is not named after a task. Rename it, or move it away. {KNOWN_TASKS}")


def _score(task: Task, row: Row, place: str, scorer: Scorer, ours: bool) -> Row:
    # In the official LongBench v2 rows, `pred` is only the letter found in `response`.
    prediction = field(row, place, ["response", "prediction", "pred"])
    label = checked_label(task, row, place)
    scored = label | {
        "index": field(row, place, ["index"], int) if ours else None,
        "id": row.get("id", row.get("_id")),
        "truncated": bool(row.get("truncated_tokens")),
        "reasoning_cut": bool(row.get("reasoning_cut")),
        "gold_logprob": field(row, place, ["gold_logprob"], int | float) if "gold_logprob" in row else None,
    }
    if row.get("error"):
        return scored | {"score": 0.0, "error": str(row["error"])}
    return scored | {"score": scorer.score(task, prediction, label)}
