"""How far `quantization: 8bit` moves a model's predictions from float32, on a text. See docs/performance.md."""

import argparse
from collections.abc import Sequence
from typing import Any

from benchmark.command import run_command
from benchmark.markdown import markdown_table
from benchmark.setups import read_haystack
from infllm_plus.config.counts import at_least
from infllm_plus.errors import InputError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.speed.divergence", description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="Hugging Face names or folders")
    add("--haystack", help="a text file (default: Python's language reference)")
    add("--pieces", type=at_least(1), default=4, help="spread evenly over the text, and read apart (default: 4)")
    add("--piece_tokens", type=at_least(2), default=448, help="(default: 448)")
    options = parser.parse_args(argv)
    text = read_haystack(options.haystack)
    rows = [[name, *_compare(name, text, options.pieces, options.piece_tokens)] for name in options.models]
    print(markdown_table(["model", "KL", "same top token", "perplexity in float32", "in 8 bits"], rows))


def _compare(name: str, text: str, pieces: int, piece_tokens: int) -> list[str]:
    """The divergence is KL(float32 || 8 bits) in nats, as a mean over the tokens."""
    ids, exact = _log_probabilities(name, None, text, pieces, piece_tokens)
    _, rounded = _log_probabilities(name, "8bit", text, pieces, piece_tokens)
    divergence = (exact.exp() * (exact - rounded)).sum(-1).mean()
    agreement = (exact.argmax(-1) == rounded.argmax(-1)).float().mean()
    perplexities = (own[:, :-1].gather(-1, ids[:, 1:, None]).mean().neg().exp() for own in (exact, rounded))
    return [f"{divergence:.4f}", f"{agreement:.1%}", *(f"{perplexity:.2f}" for perplexity in perplexities)]


def _log_probabilities(name: str, quantization: str | None, text: str, pieces: int, size: int) -> tuple[Any, Any]:
    """The ids [pieces, size], and the prediction after each [pieces, size, vocabulary]."""
    import torch  # Slow to import, which --help should not wait for.

    from infllm_plus.loading import load_unpatched
    from infllm_plus.text.tokens import encode_text

    dtype = None if quantization else "float32"  # Beside 8 bits, the one that a user of this processor gets.
    model, tokenizer = load_unpatched(path=name, device_map="cpu", dtype=dtype, quantization=quantization)
    tokens = encode_text(tokenizer, text)
    if len(tokens) < pieces * size:
        raise InputError(f"The text has {len(tokens):,} tokens, and {pieces * size:,} are needed. Give a longer one.")
    starts = [(2 * piece + 1) * len(tokens) // (2 * pieces) - size // 2 for piece in range(pieces)]
    ids = torch.tensor([tokens[start : start + size] for start in starts])
    with torch.no_grad():
        return ids, torch.cat([model(row[None], use_cache=False).logits.float().log_softmax(-1) for row in ids])


if __name__ == "__main__":
    run_command(main)
