"""One task of a run, checked before the model loads."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from benchmark.suites.examples import Example, read_examples, survey
from benchmark.suites.files import locate_files
from benchmark.suites.recipes import Recipe, load_recipe
from benchmark.suites.tasks import Task
from infllm_plus.files.json_files import Row


@dataclass(frozen=True)
class Job:
    task: Task
    recipe: Recipe
    path: Path
    row_count: int
    data_sha256: str

    def examples(self, indices: Collection[int] | None = None) -> Iterator[Example]:
        every = read_examples(self.task, self.path)
        if indices is None:
            return every
        return islice((example for example in every if example.index in indices), len(indices))

    def describe(self) -> Row:
        source = {"data_file": "/".join(self.path.parts[-2:]), "rows_in_file": self.row_count}
        return {**source, "data_sha256": self.data_sha256, **self.recipe.describe()}


def prepare_job(task: Task, data_dir: Path | None, protocol: str, max_new_tokens: int | None) -> Job:
    rows, *pinned = locate_files(task, data_dir)
    recipe = load_recipe(task, protocol, *pinned)
    if max_new_tokens is not None:
        recipe = replace(recipe, max_new_tokens=min(max_new_tokens, recipe.max_new_tokens))
    job = Job(task, recipe, rows, *survey(task, rows))
    recipe.fill(next(job.examples()).fields)  # A faulty template fails here, not once for every row.
    return job
