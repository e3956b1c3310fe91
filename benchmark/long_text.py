"""Read one very long text in tenths, and ask for the facts that were planted in it. A rerun goes on where it stopped.

The text is the source code of the installed packages, which is long enough and does not repeat.
"""

import argparse
import sysconfig
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmark.command import run_command
from benchmark.journal import BaseJournal
from benchmark.markdown import markdown_table
from benchmark.provenance import describe_config, describe_environment, describe_heads
from benchmark.setups import add_setup_options, build_setups, model_settings
from infllm_plus import Document, InputError, load_model
from infllm_plus.config.counts import at_least
from infllm_plus.engine.patch import require_patch
from infllm_plus.files.json_files import digest
from infllm_plus.models.attention_hook import attention_modules
from infllm_plus.question_sets.facts import Fact, generate_facts, plant
from infllm_plus.text.tokens import encode_text

PARTS = 10
_LONGEST_FILE = 200_000  # Characters. Longer files are mostly generated tables.
_ANSWER_TOKENS = 8


class Journal(BaseJournal):
    file_name, format_version = "long_text.jsonl", 1
    key_fields = {"kind": str, "number": int}
    result_fields = {
        "part": {"tokens": int, "new_tokens": int, "cpu_seconds": float, "kept_bytes": int},
        "question": {"selected": bool, "right": bool, "selection_seconds": float, "cpu_seconds": float},
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.long_text", description=__doc__)
    add_setup_options(parser, "results/long_text")
    parser.add_argument("--tokens", type=at_least(1000), default=10_000_000, help="(default: 10000000)")
    parser.add_argument("--facts", type=at_least(1), default=48, help="(default: 48)")
    options = parser.parse_intermixed_args(argv)
    setup = build_setups(options, ["config"], (), "smollm2-reread")[0]
    if options.threads:
        torch.set_num_threads(options.threads)
    options.output_dir_path.mkdir(parents=True, exist_ok=True)
    journal, facts = Journal(options.output_dir_path), generate_facts(options.facts, options.seed)
    model, tokenizer = load_model(setup.config)
    depths = [(number + 0.5) / len(facts) for number in range(len(facts))]
    planted = plant(source_code(tokenizer, options.tokens), [fact.statement for fact in facts], depths=depths)
    settings, methods = (
        {**model_settings([setup]), "text": digest(planted.text)},
        {"config": describe_config(setup.config)},
    )
    journal.check(settings, methods)
    journal.begin(settings, methods, dtype=str(model.dtype), **describe_environment(model))

    document = read_in_parts(model, tokenizer, planted.text, options.output_dir_path / "document", journal)
    for number, (fact, span) in enumerate(zip(facts, planted.spans, strict=True)):
        if not journal.has("question", number):
            journal.add(kind="question", number=number, **ask(model, document, fact, span))
    (options.output_dir_path / "long_text.md").write_text(text := report(journal), encoding="utf-8")
    print(text)


def source_code(tokenizer: Any, tokens: int) -> str:
    """Whole files, until they hold `tokens`."""
    files, count = dict[str, None](), 0
    for text in _source_files():
        if text not in files:
            files[text], count = None, count + len(encode_text(tokenizer, text))
        if count >= tokens:
            return "\n".join(files)
    raise InputError(f"The installed packages hold only {count:,} tokens of source code. Lower --tokens.")


def _source_files() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        # One character outside ASCII would make Python keep the whole text in up to four bytes a character.
        if path.stat().st_size <= _LONGEST_FILE and (content := path.read_bytes()).isascii() and b"\0" not in content:
            yield content.decode()


def read_in_parts(model: Any, tokenizer: Any, text: str, folder: Path, journal: Journal) -> Document:
    document = Document.load(folder, model, tokenizer) if journal.results("part") else None
    for number in range(PARTS):
        done, end = len(document.text) if document else 0, len(text) * (number + 1) // PARTS
        if end <= done:
            continue
        before, started = document.tokens if document else 0, time.process_time()
        document = document.extend(text[done:end]) if document else Document.read(model, tokenizer, text[:end])
        seconds, stats = time.process_time() - started, document.stats()
        document.save(folder)
        # A document also keeps each token's id and its place in the text, in four bytes each.
        kept = stats.device_bytes + stats.host_bytes + stats.disk_bytes + 8 * document.tokens
        sizes = {"tokens": document.tokens, "new_tokens": document.tokens - before, "kept_bytes": kept}
        journal.add(kind="part", number=number, cpu_seconds=seconds, **sizes, **describe_heads(model))
    assert document is not None
    return document


def ask(model: Any, document: Document, fact: Fact, span: tuple[int, int]) -> dict[str, Any]:
    """The selection ends where the first pass through the whole model begins."""
    layers = attention_modules(require_patch(model).decoder)
    passes, whole_passes = [time.process_time()], list[float]()  # When each began.
    with (
        layers[0].register_forward_pre_hook(lambda *_: passes.append(time.process_time())),
        layers[-1].register_forward_pre_hook(lambda *_: whole_passes.append(passes[-1])),
    ):
        answer = document.ask(fact.question, _ANSWER_TOKENS, fact.answer_prefix)
    return {
        "selected": any(passage.start <= span[0] and span[1] <= passage.end for passage in answer.passages),
        "right": fact.answer in answer.text,
        "reply": answer.text,
        "selection_seconds": whole_passes[0] - passes[0],
        "cpu_seconds": time.process_time() - passes[0],
    }


def report(journal: Journal) -> str:
    parts, questions = journal.results("part"), journal.results("question")
    rows = [
        [
            f"{part['tokens']:,}",
            f"{1000 * part['cpu_seconds'] / part['new_tokens']:.3f}",
            f"{part['kept_bytes'] / part['tokens']:.0f}",
            _peak([part]),
        ]
        for part in parts
    ]
    selected, right = (sum(question[key] for question in questions) for key in ("selected", "right"))
    selecting, asking = (median(one[key] for one in questions) for key in ("selection_seconds", "cpu_seconds"))
    return (
        f"{markdown_table(['tokens', 'CPU ms a token', 'bytes a token', 'peak GiB'], rows)}\n\n"
        f"Of {len(questions)} facts, {selected} were selected and {right} answered. The median selection took "
        f"{selecting:.1f} s of CPU time, and a whole question {asking:.1f} s, with a peak of {_peak(questions)} GiB.\n"
    )


def _peak(records: Sequence[dict[str, Any]]) -> str:
    peaks = [record["peak_host_bytes"] for record in records]
    return f"{max(peaks) / 2**30:.2f}" if all(peaks) else "unknown"


if __name__ == "__main__":
    run_command(main)
