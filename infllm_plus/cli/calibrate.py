"""`infllm-plus calibrate`: choose the layers that vote."""

import argparse
import json
from typing import Any

from infllm_plus.cli.options import add_encoding_option, add_model_options, config_from, positive_integer
from infllm_plus.config.calibrated import short_name
from infllm_plus.facts import default_haystack, first_tokens
from infllm_plus.files import check_text, read_text

SUMMARY = "Find the layers that retrieve best, and print the lines for the YAML file."
SPANS_READ = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--file", help="the text to plant facts in (default: Python's language reference)")
    parser.add_argument("--tokens", type=positive_integer, metavar="N", help="how much of it to use (default: 3 spans)")
    parser.add_argument("--facts", type=positive_integer, default=16, metavar="N", help="default: 16")
    parser.add_argument("--layers", type=positive_integer, default=4, metavar="N", help="how many to keep (default: 4)")
    add_encoding_option(parser)


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    haystack = default_haystack() if arguments.file is None else read_text(arguments.file, arguments.encoding)
    check_text(haystack, arguments.file or "Python's language reference")

    from infllm_plus import load_model
    from infllm_plus.calibration import score_layers
    from infllm_plus.hf.patch import patch_of

    model, tokenizer = load_model(config)
    patch: Any = patch_of(model)
    haystack, _ = first_tokens(tokenizer, haystack, arguments.tokens or SPANS_READ * patch.sizes.span)
    scores = score_layers(model, tokenizer, haystack, arguments.facts)
    ranked = sorted(scores, key=lambda layer: -scores[layer])
    print("# Each layer voting alone: the mean of 1 / (the rank of the fact's block).")
    for layer in ranked:
        print(f"#   layer {layer:3}  {scores[layer]:.2f}")
    best = sorted(ranked[: arguments.layers])
    print(f"retrieval_layers: {best}")
    print("# Or, in a config that serves several models:")
    print(f"# calibrated_layers: {json.dumps({short_name(model.name_or_path): best}, ensure_ascii=False)}")
