"""Summaries, lists and counts over a whole text; routing to them; and flagging guesses. See docs/benchmarks.md."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmark.command import run_command
from benchmark.setups import add_setup_options, build_setups, names_from, token_counts
from benchmark.whole.journal import Journal
from benchmark.whole.tables import tables
from infllm_plus.config.counts import at_least
from infllm_plus.config.sources import DEFAULT_CONFIG
from infllm_plus.errors import ConfigError, InputError
from infllm_plus.files.escaping import printable_name

TASKS = ("routing", "summaries", "list", "mentions", "records", "support")
METHODS = ("whole", "passages", "window")
REQUESTS = Path(__file__).with_name("requests.jsonl")  # Model-written, and kept from the router and from its tuning.


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    journal = Journal(options.output_dir_path)
    if not options.report_only:
        setup, *others = build_setups(options, ["config"], (), DEFAULT_CONFIG)
        if others:
            raise ConfigError("This benchmark measures one config. Run each into its own --output_dir_path.")
        from benchmark.whole.run import Run  # Imports torch, which --help should not wait for.

        Run(options, setup.config, journal).execute()
    if not (results := journal.results("case")):
        raise InputError(f"{journal.path} holds no results. Check --output_dir_path, or run the benchmark first.")
    journal.path.with_suffix(".md").write_text((text := tables(results)) + "\n", encoding="utf-8")
    print(f"\n{text}\n\nResults are in {printable_name(journal.path.parent)}")


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmark.whole", description=__doc__, allow_abbrev=False)
    add_setup_options(parser, output="results/whole")
    add = parser.add_argument
    add("--data_dir", type=Path, default=Path("benchmark/data"), help="holds the sets (default: %(default)s)")
    add("--tasks", type=names_from(TASKS), default=list(TASKS), help=f"some of: {', '.join(TASKS)} (default: all)")
    add("--methods", type=names_from(METHODS), default=list(METHODS), help=f"some of: {', '.join(METHODS)}")
    add("--limit", type=at_least(1), help="cases of each set; of summaries, the shortest texts (default: all)")
    add("--haystack", help="a text file, for lists and mentions (default: Python's language reference)")
    add("--list_tokens", type=token_counts, default="5000,50000", help="(default: 5000,50000)")
    add("--list_spacing", type=at_least(1), default=1250, help="tokens for each planted item (default: 1250)")
    add("--mention_tokens", type=at_least(100), default="1m", help="the haystack is repeated to this (default: 1m)")
    add("--records", type=at_least(1), default=300, help="of CLINC150, in the text (default: 300)")
    add("--answer_tokens", type=at_least(1), default=384, help="the most in a summary or a list (default: 384)")
    add("--requests", type=Path, default=REQUESTS, help="whole-text requests to route: JSON lines with `request`")
    add("--cut_every", type=at_least(1), default=3, help="for support: one in so many loses its evidence (default: 3)")
    add("--bm25", action="store_true", help="for support, answer from BM25's passages, which is quicker")
    add("--report_only", action="store_true", help="tabulate what the output folder holds")
    return parser.parse_intermixed_args(argv)


if __name__ == "__main__":
    run_command(main)
