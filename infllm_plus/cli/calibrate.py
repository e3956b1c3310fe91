"""`infllm-plus calibrate`: print the retrieval heads, refine them on a question set, or rank the layers."""

import argparse
import json
from typing import Any

from infllm_plus.cli.haystack import add_haystack_options, haystack_from
from infllm_plus.cli.options import add_model_options, config_from, positive_integer
from infllm_plus.errors import InputError
from infllm_plus.question_sets.facts import first_tokens
from infllm_plus.question_sets.forms import Entry, read_entries
from infllm_plus.question_sets.records import load_records
from infllm_plus.question_sets.texts import join_entries

SUMMARY = "Print a model's retrieval heads as a line for the YAML file, or refine them on your own questions."
_SPANS_READ = 3
_QUESTION_SET_TOKENS = 32768
_FACTS, _LAYERS = 16, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--questions", metavar="SET", help="refine the heads on this set; see docs/benchmarks.md")
    parser.add_argument(
        "--layers",
        type=positive_integer,
        metavar="N",
        help=f"rank whole layers on planted facts, and keep so many; --file and --facts imply {_LAYERS}",
    )
    add_haystack_options(parser, f"{_SPANS_READ} spans, or {_QUESTION_SET_TOKENS:,} of a question set", _FACTS)
    parser.set_defaults(facts=None)


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    plants_facts = arguments.facts or arguments.file or (arguments.tokens and not arguments.questions)
    ranks_layers = arguments.layers or plants_facts
    if ranks_layers and arguments.questions:
        raise InputError("--questions refines heads, while --layers, --file and --facts rank layers. Give one kind.")
    haystack = haystack_from(arguments)[0] if ranks_layers else None
    entries = read_entries(load_records(arguments.questions, None, None)) if arguments.questions else None

    from infllm_plus import load_model

    model, tokenizer = load_model(config)
    if haystack is not None:
        _print_layers(model, tokenizer, haystack, arguments)
    elif entries is not None:
        _print_refined(model, tokenizer, entries, arguments.tokens or _QUESTION_SET_TOKENS)
    else:
        _print_heads(model)


def _print_heads(model: Any) -> None:
    from infllm_plus.calibration import require_selection
    from infllm_plus.engine.heads import find_heads
    from infllm_plus.engine.patch import require_patch

    require_selection(patch := require_patch(model))
    if patch.config.block_scorer is not None:
        raise InputError("A block_scorer takes the place of the heads. Leave it out, or rank its layers with --layers.")
    find_heads(patch, patch.setup, patch.sizes.chunk_size)
    print(f"retrieval_heads: {json.dumps(patch.setup.retriever.head_names)}")


def _print_refined(model: Any, tokenizer: Any, entries: list[Entry], tokens: int) -> None:
    from infllm_plus.calibration import refine_heads

    text = join_entries(entries, lambda text: len(tokenizer.encode(text, verbose=False)), tokens, "--tokens")[0]
    found = refine_heads(model, tokenizer, text)
    print(f"# The first {len(text.questions)} of {sum(len(entry.questions) for entry in entries)} questions were read.")
    print("# The mean of 1 / (the rank of the evidence), on the half of them that the search did not see:")
    print(f"#   calibrated  {found.calibrated_score:.3f}  {' '.join(found.calibrated)}")
    print(f"#   refined     {found.refined_score:.3f}  {' '.join(found.refined)}")
    best = found.refined if found.refined_score > found.calibrated_score else found.calibrated
    print(f"retrieval_heads: {json.dumps(best)}")


def _print_layers(model: Any, tokenizer: Any, haystack: str, arguments: argparse.Namespace) -> None:
    from infllm_plus.calibration import score_layers
    from infllm_plus.engine.patch import require_patch

    haystack, _ = first_tokens(tokenizer, haystack, arguments.tokens or _SPANS_READ * require_patch(model).sizes.span)
    scores = score_layers(model, tokenizer, haystack, arguments.facts or _FACTS)
    ranked = sorted(scores, key=lambda layer: -scores[layer])
    print("# Each layer selecting alone: the mean of 1 / (the rank of the fact's block).")
    for layer in ranked:
        print(f"#   layer {layer:3}  {scores[layer]:.2f}")
    best = sorted(ranked[: arguments.layers or _LAYERS])
    print(f"retrieval_layers: {best}")
