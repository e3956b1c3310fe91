"""`infllm-plus calibrate`: print the retrieval heads, or refine them on a question set."""

import argparse
import json
from typing import Any

from infllm_plus.cli.options import add_model_options, config_from, positive_integer
from infllm_plus.config import load_config
from infllm_plus.errors import InputError
from infllm_plus.question_sets.forms import Entry, read_entries
from infllm_plus.question_sets.records import load_records
from infllm_plus.question_sets.texts import join_entries

SUMMARY = "Print a model's retrieval heads as a line for the YAML file, or refine them on your own questions."
_QUESTION_SET_TOKENS = 32768


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--questions", metavar="SET", help="refine the heads on this set; see docs/benchmarks.md")
    parser.add_argument(
        "--tokens",
        type=positive_integer,
        default=_QUESTION_SET_TOKENS,
        metavar="N",
        help="how much of the set's text to read (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    if config.type == "reread" and not config.read_layers:  # It has these heads only once they are named.
        config = load_config(config, type="inf-llm-plus", read_layers=None)
    entries = read_entries(load_records(arguments.questions, None, None)) if arguments.questions else None
    if entries is None and config.block_scorer is not None:
        raise InputError("A block_scorer takes the place of the heads. Leave it out.")

    from infllm_plus import load_model
    from infllm_plus.engine.heads import find_heads
    from infllm_plus.engine.patch import require_patch

    model, tokenizer = load_model(config)
    patch = require_patch(model)
    if not patch.setup.retriever.ropes:
        raise InputError("Only inf-llm-plus and reread, with a topk above 0, select by heads. Calibrate with one.")
    if entries is not None:
        _print_refined(model, tokenizer, entries, arguments.tokens)
    else:
        find_heads(patch, patch.setup, patch.sizes.chunk_size)
        print(f"retrieval_heads: {json.dumps(patch.setup.retriever.head_names)}")


def _print_refined(model: Any, tokenizer: Any, entries: list[Entry], tokens: int) -> None:
    from infllm_plus.cli.refining import refine_heads

    text = join_entries(entries, lambda text: len(tokenizer.encode(text, verbose=False)), tokens, "--tokens")[0]
    found = refine_heads(model, tokenizer, text)
    print(f"# The first {len(text.questions)} of {sum(len(entry.questions) for entry in entries)} questions were read.")
    print("# The mean of 1 / (the rank of the evidence), on the half of them that the search did not see:")
    print(f"#   calibrated  {found.calibrated_score:.3f}  {' '.join(found.calibrated)}")
    print(f"#   refined     {found.refined_score:.3f}  {' '.join(found.refined)}")
    best = found.refined if found.refined_score > found.calibrated_score else found.calibrated
    print(f"retrieval_heads: {json.dumps(best)}")
