"""`infllm-plus demo`: plant facts in a text longer than the model's window, and ask for them."""

import argparse
import time
from typing import TYPE_CHECKING

from infllm_plus.cli.haystack import add_haystack_options, haystack_from
from infllm_plus.cli.options import add_model_options, config_from
from infllm_plus.cli.precision import with_default_precision
from infllm_plus.cli.printing import print_memory
from infllm_plus.cli.terminal import excerpt
from infllm_plus.files.escaping import printable_name
from infllm_plus.question_sets.facts import Fact, PlantedText, first_tokens, generate_facts, plant

if TYPE_CHECKING:
    from infllm_plus.document import Document

SUMMARY = "Plant facts in a long text, read it once, and ask for them."
ANSWER_TOKENS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_haystack_options(parser, tokens="twice the trained window", facts=6)
    parser.add_argument("--seed", type=int, default=0, help="chooses the facts and their places (default: 0)")


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    facts = generate_facts(arguments.facts, arguments.seed)
    haystack, name = haystack_from(arguments)

    from infllm_plus import Document, load_model
    from infllm_plus.engine.patch import require_patch

    print(f"Loading {printable_name(str(config.path))}", flush=True)
    model, tokenizer = load_model(with_default_precision(config, arguments))
    patch = require_patch(model)
    wanted = arguments.tokens or 2 * patch.trained_window
    haystack, taken = first_tokens(tokenizer, haystack, wanted)
    if taken < wanted:
        print(f"{name} has only {taken:,} of the {wanted:,} tokens wanted; --file takes a longer text.")
    planted = plant(haystack, [fact.statement for fact in facts], seed=arguments.seed)
    print(f"Planted {len(facts)} facts at random places in {taken:,} tokens of {name}.")
    print(f"The model was trained on {patch.trained_window:,} tokens.", flush=True)

    started = time.perf_counter()
    document = Document.read(model, tokenizer, planted.text)
    print(f"Read {document.tokens:,} tokens in {time.perf_counter() - started:.0f} s.", flush=True)
    _quiz(document, facts, planted)
    print_memory(document.stats())


def _quiz(document: "Document", facts: list[Fact], planted: PlantedText) -> None:
    right = 0
    for fact, (start, end) in zip(facts, planted.spans, strict=True):
        answer = document.ask(fact.question, ANSWER_TOKENS, fact.answer_prefix)
        recalled = fact.answer in answer.text
        right += recalled
        ranks = [rank for rank, p in enumerate(answer.passages, start=1) if p.start < end and start < p.end]
        found = f"passage {ranks[0]} of {len(answer.passages)}" if ranks else "in no passage"
        print(f"\n{fact.question}  (planted {start / len(planted.text):.0%} in; {found})")
        print(f"  true:  {fact.answer}")
        print(f"  model: {excerpt(answer.text, 60)}  [{'right' if recalled else 'wrong'}]", flush=True)
    print(f"\nRecalled {right} of {len(facts)}.")
