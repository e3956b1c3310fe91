"""`infllm-plus calibrate`: choose the layers that vote."""

import argparse
import json

from infllm_plus.cli.haystack import add_haystack_options, haystack_from
from infllm_plus.cli.options import add_model_options, config_from, positive_integer
from infllm_plus.config.calibrated import short_name
from infllm_plus.facts import first_tokens

SUMMARY = "Find the layers that retrieve best, and print the lines for the YAML file."
SPANS_READ = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_haystack_options(parser, tokens=f"{SPANS_READ} spans", facts=16)
    parser.add_argument("--layers", type=positive_integer, default=4, metavar="N", help="how many to keep (default: 4)")


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    haystack, _ = haystack_from(arguments)

    from infllm_plus import load_model
    from infllm_plus.calibration import score_layers
    from infllm_plus.hf.installed import require_patch

    model, tokenizer = load_model(config)
    patch = require_patch(model)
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
