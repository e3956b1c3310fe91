"""Choose blocks with your own function. docs/block-scorers.md has the contract, and how benchmarks name one.

python examples/block_scorer.py book.txt "Who is the captain?"
"""

import argparse
from collections.abc import Iterable

import torch
from torch import Tensor

from infllm_plus import Document, load_model, patch_model
from infllm_plus.files import read_text

CONFIG = "smollm2"


def mean_key(queries: Tensor, keys: Iterable[Tensor], layer: int) -> Tensor:
    """Let the mean of its keys stand for a block. Axes: block, KV head, head of its group, query, feature."""
    logits = torch.cat([torch.einsum("hgqf,bhf->bhgq", queries, tile.mean(2)) for tile in keys])
    return logits.softmax(0).sum((1, 2))


BLOCK_SCORERS = {"mean_key": mean_key}

if __name__ == "__main__":  # A benchmark loads this file only for the table above.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("question")
    parser.add_argument("--config", default=CONFIG)
    arguments = parser.parse_args()
    text = read_text(arguments.file)

    model, tokenizer = load_model(arguments.config)
    for name, scorer in {"built in": None, **BLOCK_SCORERS}.items():
        patch_model(model, arguments.config, block_scorer=scorer)
        answer = Document.read(model, tokenizer, text).ask(arguments.question)
        print(f"{name}: {answer.text!r}, best passage at {answer.passages[0].place}")
