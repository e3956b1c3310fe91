"""Time 8 bits on a CPU beside float32, llama.cpp and CTranslate2: the same weights, prompts and threads."""

import argparse
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmark.command import run_command
from benchmark.setups import names_from
from benchmark.speed.children import Child, ChildFailed
from benchmark.speed.peers.engines import FLOAT32, INT8, PACKAGES, Engine, Generated, Job, peer_versions
from benchmark.speed.peers.tables import Result, tables
from infllm_plus.config import load_config
from infllm_plus.config.counts import at_least
from infllm_plus.config.versions import cpu_name, package_versions, source_commit
from infllm_plus.errors import InfLLMError, InputError, MissingDependencyError
from infllm_plus.files.json_files import write_json
from infllm_plus.question_sets.forms import read_entries
from infllm_plus.question_sets.records import load_records

FORMAT_VERSION = 1
CONTENDERS = (INT8, FLOAT32, *PACKAGES)
ANSWER_TOKENS = 64
_QUESTION_ROOM = 48  # Of a prompt's tokens, for the template and the question.


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse_options(argv)
    needed = {module: package for name in options.contenders for module, package in PACKAGES.get(name, {}).items()}
    if missing := [package for module, package in needed.items() if find_spec(module) is None]:
        raise MissingDependencyError(f"Leave those peers out of --contenders, or: pip install {' '.join(missing)}")
    jobs, results = _jobs(options), []
    options.output_dir_path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="infllm-plus-peers-") as folder:
        for threads in options.threads:
            results += _race(options, jobs, threads, Path(folder))
    stored = {
        "format_version": FORMAT_VERSION,
        "options": vars(options) | {"output_dir_path": str(options.output_dir_path)},
        "versions": package_versions(("torch", "transformers")) | peer_versions(options.contenders),
        "commit": source_commit(),
        "cpu": cpu_name(),
        "results": list(map(asdict, results)),
    }
    write_json(options.output_dir_path / "peers.json", stored)
    shown = tables(results, options.prompt_tokens, options.clock)
    (options.output_dir_path / "peers.md").write_text(shown + "\n", encoding="utf-8")
    print(shown)


def _parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmark.speed.peers", description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="a question set, as benchmark.questions takes it; each round uses one entry")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a name or folder (default: %(default)s)")
    add("--contenders", type=names_from(CONTENDERS), default=",".join(CONTENDERS), help="(default: %(default)s)")
    add("--threads", type=at_least(1), nargs="+", default=[1, 2], help="one race for each (default: 1 2)")
    add("--prompt_tokens", type=at_least(2 * _QUESTION_ROOM), default=448, help="(default: %(default)s)")
    add("--new_tokens", type=at_least(2), default=17, help="to generate without drafts (default: %(default)s)")
    add("--rounds", type=at_least(1), default=3, help="each has new prompts (default: %(default)s)")
    add("--clock", choices=("wall", "cpu"), default="wall", help="cpu suits one thread of a busy machine")
    add("--output_dir_path", type=Path, default=Path("results/peers"), help="(default: %(default)s)")
    return parser.parse_args(argv)


def _jobs(options: argparse.Namespace) -> list[tuple[Job, Job]]:
    """For each round, a text to go on from, and a question. Both start with the paragraph that holds the answer."""
    from infllm_plus.loading.checkpoint import open_checkpoint  # Slow to import.
    from infllm_plus.loading.tokenizer import load_tokenizer
    from infllm_plus.text.tokens import encode_text

    entries = [entry for entry in read_entries(load_records(options.data, None, None)) if entry.questions]
    config, size, jobs = load_config(path=options.model), options.prompt_tokens, []
    tokenizer: Any = load_tokenizer(open_checkpoint(config), config)
    for entry in entries:
        asked = entry.questions[0]
        paragraphs = dict.fromkeys([*(evidence.paragraph for evidence in asked.evidence), *entry.paragraphs])
        if len(ids := encode_text(tokenizer, "\n\n".join(paragraphs))[:size]) < size:
            continue
        turn = {"role": "user", "content": f"{tokenizer.decode(ids[:-_QUESTION_ROOM])}\n\n{asked.question}"}
        prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True, return_dict=False)
        jobs.append((Job(ids, options.new_tokens), Job(prompt, ANSWER_TOKENS, is_answer=True, may_end=True)))
        if len(jobs) == options.rounds:
            return jobs
    raise InputError(f"Only {len(jobs)} entries of {options.data} fill a prompt. Lower --rounds or --prompt_tokens.")


def _race(options: argparse.Namespace, jobs: list[tuple[Job, Job]], threads: int, folder: Path) -> list[Result]:
    """The contenders take turns, so that a change in the machine's load falls on all alike."""
    results = {name: Result(name, threads) for name in CONTENDERS if name in options.contenders}
    context = max(len(job.ids) + job.tokens for pair in jobs for job in pair)
    with ExitStack() as stack:
        engines = {name: Engine(name, options.model, folder, threads, context) for name in results}
        children = {
            name: stack.enter_context(closing(Child(engines[name], ["infllm_plus.loading"]))) for name in results
        }

        def run(name: str, job: Job) -> Generated:
            children[name].send(job)
            try:
                return children[name].receive()
            except ChildFailed as failure:
                raise InfLLMError(f"{name} failed: {failure}\n{'' if failure.is_refusal else failure.stack}") from None

        for name in tqdm(results, "loading and warming up", leave=False, disable=None):
            run(name, Job(jobs[0][0].ids[:32], 3))
        for plain, answer in tqdm(jobs, f"{threads} threads", unit="round", leave=False, disable=None):
            for name, result in results.items():
                result.plain.append(run(name, plain))
            for name in [name for name in results if name != FLOAT32 and INT8 in results]:
                results[name].answers.append(reply := run(name, answer))
                # Ours goes first. The peers get its length, so that none wins by a shorter reply.
                answer = answer._replace(tokens=len(reply.tokens), may_end=False)
    return list(results.values())


if __name__ == "__main__":
    run_command(main)
