"""Plant facts in a long text and ask for them, or measure perplexity by position. See docs/benchmarks.md."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from benchmark.command import run_command
from benchmark.recall.journal import Journal
from benchmark.recall.tasks import MAX_QUESTIONS_PER_TEXT, PERPLEXITY, PLAIN_TASKS, PROMPT_TASKS, TASKS
from benchmark.replies import add_reasoning_option
from benchmark.setups import TYPES, Setup, add_common_options, build_setups, names_from
from infllm_plus.config.counts import at_least
from infllm_plus.config.sources import DEFAULT_CONFIG
from infllm_plus.errors import InputError
from infllm_plus.files.escaping import printable_name

METHODS = ("config", *TYPES, "ceiling", "unpatched", "bm25")
WAYS = ("generate", "ask", "search")  # The last two are methods of a `Document`.


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    journal = Journal(options.output_dir_path)
    if not options.report_only:
        setups = _setups(options)
        from benchmark.recall.run import Run  # Imports torch, which --help should not wait for.

        Run(options, setups, journal).execute()
    report(journal)


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmark.recall", description=__doc__)
    add_common_options(parser, output="results/recall", lengths="16k")
    add, tasks = parser.add_argument, (*TASKS, PERPLEXITY)
    add(
        "--tasks",
        type=names_from(("all", *tasks)),
        default="needle",
        help=f"all (the first six), or some of: {', '.join(tasks)}",
    )
    add("--methods", type=names_from(METHODS), default="config,ceiling", help=f"some of: {', '.join(METHODS)}")
    add("--via", type=names_from(WAYS), default="generate", help=f"some of: {', '.join(WAYS)} (default: generate)")
    add("--questions", type=at_least(1), default=24, help="for each task and length (default: 24)")
    add(
        "--questions_per_text",
        type=at_least(1),
        help=f"keep it the same to add --questions in a rerun (default: all, up to {MAX_QUESTIONS_PER_TEXT})",
    )
    add("--shared_text", action="store_true", help="plant every task's facts in the same text, and read it once")
    add("--batch_size", type=at_least(1), default=8, help="questions answered together (default: 8)")
    add("--fork_steps", type=at_least(1), default=2, help="steps of the text sent with each question (default: 2)")
    add("--ceiling_filler", type=at_least(0), default=1024, help="haystack tokens in the short text (default: 1024)")
    add("--score_last", type=at_least(1), help="perplexity: score only this many tokens, at the end")
    add("--continuation", type=at_least(0), default=48, help="perplexity: greedy tokens to print (default: 48)")
    add("--by_position", action="store_true", help="also report time and memory for each tenth of the reading")
    add("--report_only", action="store_true", help="tabulate and plot what the output folder holds")
    add_reasoning_option(parser)
    options = parser.parse_intermixed_args(argv)
    options.tasks = [
        task for task in tasks if task in options.tasks or ("all" in options.tasks and task in PLAIN_TASKS)
    ]
    options.questions_per_text = options.questions_per_text or min(options.questions, MAX_QUESTIONS_PER_TEXT)
    if options.questions_per_text > MAX_QUESTIONS_PER_TEXT:
        parser.error(f"--questions_per_text is at most {MAX_QUESTIONS_PER_TEXT}. More --questions go in more texts.")
    if "generate" not in options.via and (of_prompts := [task for task in options.tasks if task in PROMPT_TASKS]):
        parser.error(f"Document.ask has no prompt for {of_prompts[0]}. Use --via generate.")
    return options


def report(journal: Journal) -> None:
    from benchmark.recall.plots import draw_heat_map, draw_losses, draw_reading
    from benchmark.recall.tables import perplexity_table, reading_table, recall_table

    replies, losses, folder = journal.results("reply"), journal.results("losses"), journal.path.parent
    if not replies and not losses:
        raise InputError(f"{journal.path} holds no results. Check --output_dir_path, or run the benchmark first.")
    tables = [recall_table(replies)] if replies else []
    if long_replies := [reply for reply in replies if reply["length"]]:
        draw_heat_map(long_replies, folder / "recall.png")
    if losses:
        tables.append(perplexity_table(losses))
        draw_losses(losses, folder / "perplexity.png")
    if readings := journal.results("reading"):
        tables.append(reading_table(readings))
        draw_reading(readings, folder / "reading.png")
    text = "\n\n".join(tables)
    (folder / "recall.md").write_text(text + "\n", encoding="utf-8")
    print(f"\n{text}\n\nResults and plots are in {printable_name(folder)}")


def _setups(options: argparse.Namespace) -> list[Setup]:
    setups = []
    for setup in build_setups(options, options.methods, ("ceiling", "unpatched"), DEFAULT_CONFIG):
        can_ask = setup.method in TYPES and setup.method != "origin"
        if "generate" in options.via or not can_ask:
            setups.append(setup)
        for way in (way for way in options.via if way != "generate" and can_ask):
            setups.append(replace(setup, label=f"{setup.label} via {way}", via_ask=True, only_searches=way == "search"))
    if PERPLEXITY in options.tasks and not any(setup.has_likelihood for setup in setups):
        raise InputError("Perplexity needs an attention type or `unpatched` in --methods, and --via generate.")
    return setups


if __name__ == "__main__":
    run_command(main)
