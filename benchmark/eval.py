"""Score folders of predictions. Several folders are also compared, row by row, with the first."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmark.command import run_command
from benchmark.markdown import markdown_text
from benchmark.scoring.pairing import caveats, paired_rows
from benchmark.scoring.predictions import ScoredFolder, score_folder
from benchmark.scoring.scorer import INFINITEBENCH_SCORERS, Scorer
from benchmark.scoring.summary import store_results
from benchmark.scoring.tables import folder_table, logprob_comparison, score_comparison
from infllm_plus.files.escaping import printable_name


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.eval", description=__doc__)
    add = parser.add_argument
    add("--dir_path", required=True, type=Path, nargs="+", action="extend", help="one folder, or several")
    add("--infinitebench_scorer", choices=INFINITEBENCH_SCORERS, default="2024_09", help="published tables: 2024_06")
    add("--math_calc_skip_first", action="store_true", help="ignore the first number, as the official GPT-4 score does")
    add("--e", action="store_true", help="the files hold LongBench-E rows, under the plain task names")
    args = parser.parse_args(argv)

    scorer = Scorer(args.infinitebench_scorer, args.math_calc_skip_first)
    folders = [score_folder(path, scorer, args.e) for path in args.dir_path]
    for folder in folders:
        print(f"{markdown_text(str(folder.path))}{_scope(folder)}\n\n{folder_table(folder)}\n")
        store_results(folder, scorer)
    if len(folders) > 1:
        _print_comparison(folders)
    problems = [problem for folder in folders for problem in _problems(folder)]
    for problem in problems:
        print(f"error: {printable_name(problem)}", file=sys.stderr)
    return 1 if problems else 0


def _scope(folder: ScoredFolder) -> str:
    """Say so wherever a run is less than the whole benchmark."""
    if folder.record is None:
        return " (no run record: truncated and missing rows cannot be counted)"
    settings, notes = folder.record["settings"], []
    selected = sum(map(len, folder.record["selected"].values()))
    available = sum(task["rows_in_file"] for task in folder.record["tasks"].values())
    if selected < available:
        notes.append(f"{selected} of {available} rows")
    for key, subject in (("max_prompt_tokens", "only prompts of"), ("max_new_tokens", "answers cut to")):
        if settings.get(key):
            notes.append(f"{subject} at most {settings[key]} tokens")
    if settings.get("bm25"):
        notes.append("texts cut by BM25")
    if settings.get("plans"):
        notes.append("whole-text plans, not the official protocol")
    return f" ({'; '.join(notes)})" if notes else ""


def _print_comparison(folders: list[ScoredFolder]) -> None:
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    paired = paired_rows(folders)
    print(f"Scores, paired by row\n\n{score_comparison(names, paired)}\n")
    if table := logprob_comparison(names, paired):
        print(f"Mean log-probability of the gold answer's tokens, paired by row\n\n{table}\n")
    for note in caveats(folders, paired[0]):
        print(f"Note: {markdown_text(note)}")


def _problems(folder: ScoredFolder) -> list[str]:
    problems = []
    for task, rows in folder.rows.items():
        where = f"{folder.path}, {task.name}"
        if errors := [row["error"] for row in rows if "error" in row]:
            problems.append(f"{where}: {len(errors)} row(s) failed and count as 0, the first with {errors[0]}")
        if missing := folder.missing(task):
            problems.append(f"{where}: {missing} row(s) are missing. Run benchmark.pred again to finish them.")
    return problems


if __name__ == "__main__":
    run_command(main)
