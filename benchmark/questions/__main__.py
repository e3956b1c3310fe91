"""Join a question set into long texts, read each once, and measure what is retrieved. See docs/benchmarks.md."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmark.command import run_command
from benchmark.questions.journal import Journal
from benchmark.questions.tables import cost_table, score_table
from benchmark.replies import add_reasoning_option, reasoning_note
from benchmark.setups import add_setup_options, build_setups, names_from, token_counts
from infllm_plus.config.counts import at_least
from infllm_plus.config.sources import DEFAULT_CONFIG, load_config
from infllm_plus.errors import ConfigError, InputError
from infllm_plus.files.escaping import printable_name
from infllm_plus.question_sets.forms import read_entries
from infllm_plus.question_sets.records import load_records

METHODS = ("ask", "generate", "bm25", "embedding", "fusion", "gold")
# Those that have both a Snowball stemmer and a list of stop words in bm25s.
LANGUAGES = ("english", "dutch", "french", "german", "italian", "portuguese", "russian", "spanish", "swedish")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    journal = Journal(options.output_dir_path)
    if not options.report_only:
        setups = build_setups(options, ["config"], (), DEFAULT_CONFIG)
        if other := next((setup for setup in setups if setup.method not in ("inf-llm-plus", "reread")), None):
            raise ConfigError(f"{other.label} has no single selection to measure. Use type=inf-llm-plus or reread.")
        setups = [replace(setup, config=load_config(setup.config, type=setup.method)) for setup in setups]
        entries = read_entries(load_records(options.data, options.subset, options.split), options.entries)
        from benchmark.questions.run import Run  # Imports torch, which --help should not wait for.

        Run(options, setups, entries, journal).execute()
    report(journal)


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmark.questions", description=__doc__)
    add_setup_options(parser, output="results/questions")
    add = parser.add_argument
    add("--data", help="a file or a Hub name, in the form of SQuAD, HotpotQA, MuSiQue or QMSum")
    add("--subset", help="of a set on the Hub")
    add("--split", help="of a set on the Hub (default: validation)")
    add("--entries", type=_slice, default=":", help="a slice of the articles or multi-hop questions, as :16 or 16:")
    add("--name", help="the set's name in the results (default: from --data and --entries)")
    add("--max_tokens", type=at_least(1), default="60k", help="in one text; k is 1,024 (default: 60k)")
    add("--texts", type=at_least(1), help="only the first so many texts (default: all)")
    add("--questions", type=at_least(1), help="a sample of so many for each text (default: all)")
    add("--budgets", type=token_counts, default="256,512,1024", help="selected tokens (default: 256,512,1024)")
    add("--methods", type=names_from(METHODS), help=f"some of: {', '.join(METHODS)} (default: all that apply)")
    add("--answers", action="store_true", help="also let the model answer, and score that")
    add("--answer_tokens", type=at_least(1), default=32, help="the most in an answer (default: 32)")
    add("--language", choices=LANGUAGES, default="english", help="of BM25's stemmer and stop words (default: english)")
    add("--bm25_windows", type=token_counts, default="48,64,96,128,192", help="tokens (default: 48,64,96,128,192)")
    add("--embedding_windows", type=token_counts, default="96", help="tokens, also of fusion (default: 96)")
    add("--embedding_model", default="intfloat/e5-small-v2", help="(default: intfloat/e5-small-v2)")
    add(
        "--embedding_prefixes",
        nargs=2,
        default=["query: ", "passage: "],
        metavar=("QUESTION", "PASSAGE"),
        help="(default: 'query: ' 'passage: ')",
    )
    add("--report_only", action="store_true", help="tabulate what the output folder holds")
    add_reasoning_option(parser)
    options = parser.parse_intermixed_args(argv)
    if options.report_only:
        return options
    if not options.data:
        parser.error("--data must name a question set.")
    options.methods = options.methods or [method for method in METHODS if options.answers or method != "gold"]
    if "gold" in options.methods and not options.answers:
        parser.error("The gold passage has only answers to score. Add --answers.")
    options.name = options.name or _default_name(options)
    return options


def report(journal: Journal) -> None:
    if not (results := journal.results("question")):
        raise InputError(f"{journal.path} holds no results. Check --output_dir_path, or run the benchmark first.")
    text = f"{score_table(results)}{reasoning_note(results)}\n\n{cost_table(results, journal.results('reading'))}"
    journal.path.with_suffix(".md").write_text(text + "\n", encoding="utf-8")
    print(f"\n{text}\n\nResults are in {printable_name(journal.path.parent)}")


def _default_name(options: argparse.Namespace) -> str:
    name = "/".join(filter(None, [Path(options.data).stem, options.subset, options.split]))
    start, stop = options.entries.start, options.entries.stop
    return f"{name}[{start or ''}:{stop or ''}]" if start or stop else name


def _slice(text: str) -> slice:
    if not (match := re.fullmatch(r"([0-9]*):([1-9][0-9]*|)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no slice. Write :16 for the first 16, or 16: for the rest.")
    return slice(*(int(part) if part else None for part in match.groups()))


if __name__ == "__main__":
    run_command(main)
