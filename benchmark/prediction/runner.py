"""Answer the rows that a run still lacks."""

import gc
import sys
from argparse import Namespace
from dataclasses import asdict
from itertools import islice

import torch
from tqdm import tqdm

from benchmark.costs import Meter
from benchmark.prediction.answering import Answerer
from benchmark.prediction.job import Job
from benchmark.prediction.peers import Peers
from benchmark.prediction.plans import answer_by_plan
from benchmark.prediction.shards import Shard
from benchmark.provenance import describe_environment
from benchmark.run_folder import RunFolder
from benchmark.suites.examples import Example
from infllm_plus import Config, InfLLMError, InputError, load_model
from infllm_plus.files.escaping import printable_name
from infllm_plus.files.json_files import Row


class Runner:
    def __init__(self, config: Config, options: Namespace, folder: RunFolder, shard: Shard) -> None:
        self.options, self.folder, self.shard = options, folder, shard
        model, tokenizer = load_model(config)
        self.answerer = Answerer(
            model, tokenizer, options.seed, options.gold_logprob, options.bm25, options.max_reasoning_tokens
        )
        self.peers = Peers() if shard.has_peers else None

    def run(self, jobs: list[Job]) -> list[Row]:
        """Return the failed rows of this shard, those of earlier launches included."""
        selected = {job.task.name: self._select(job) for job in jobs}
        if not any(selected.values()):
            raise InputError(f"No prompt is within --max_prompt_tokens {self.options.max_prompt_tokens}. Raise it.")
        self.folder.register(selected, self._describe_launch())

        own = {name: set(self.shard.own(indices)) for name, indices in selected.items()}
        pending = {name: indices - self._finished(name) for name, indices in own.items()}
        total, left = (sum(map(len, rows.values())) for rows in (own, pending))
        with tqdm(total=total, initial=total - left, unit="row", smoothing=0, disable=not self.shard.writes) as bar:
            for job in jobs:
                bar.set_description(job.task.name)
                for example in job.examples(pending[job.task.name]):
                    self._answer(job, example)
                    bar.update()
        failed = [row for name in own for row in self._merge(name) if "error" in row and row["index"] in own[name]]
        if self.peers:
            self.peers.leave()
        return failed

    def _select(self, job: Job) -> list[int]:
        longest = self.options.max_prompt_tokens
        if longest is None:
            return list(range(job.row_count))[: self.options.limit]
        fitting = (row.index for row in job.examples() if len(self.answerer.encode(job.recipe, row)) <= longest)
        indices = list(islice(fitting, self.options.limit))
        _say(f"{job.task.name}: taking {len(indices)} of {job.row_count} rows, each of at most {longest} tokens.")
        return indices

    def _finished(self, task: str) -> set[int]:
        return {row["index"] for row in self._merge(task) if not (self.options.retry_failed and "error" in row)}

    def _merge(self, task: str) -> list[Row]:
        rows = self.folder.merge(task)
        return self.folder.merge(task, self.peers.pool(rows)) if self.peers else rows

    def _answer(self, job: Job, example: Example) -> None:
        name, row = job.task.name, {"index": example.index, "pred": "", **example.label}
        meter = Meter()
        try:
            if self.options.plans:
                row |= answer_by_plan(self.answerer.model, self.answerer.tokenizer, job.task, job.recipe, example)
            else:
                row |= self.answerer.answer(job.task, job.recipe, example)
        except Exception as error:
            row["error"] = f"{type(error).__name__}: {error}"
            _say(f"{name}, row {example.index} failed. {row['error']}")
            if self.answerer.config.tensor_parallel > 1 and not isinstance(error, InputError):
                # The group's other ranks may be waiting in a collective that this one has left.
                self.folder.append(name, row)
                raise InfLLMError("A tensor-parallel rank failed. Run again to go on with the next row.") from None
        row |= meter.lap()
        if "error" in row:
            gc.collect()
            torch.cuda.empty_cache()
        if self.shard.writes:
            self.folder.append(name, row)

    def _describe_launch(self) -> Row:
        return describe_environment(self.answerer.model) | {
            "limit": self.options.limit,
            "shards": self.shard.count,
            "dtype": str(self.answerer.model.dtype).removeprefix("torch."),
            "sizes": asdict(self.answerer.sizes),
            "max_len": self.answerer.max_len,
        }


def _say(message: str) -> None:
    tqdm.write(printable_name(message), file=sys.stderr)
