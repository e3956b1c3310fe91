"""Replies whose reasoning has a budget of its own, and is kept out of the answer that is scored."""

import argparse
from collections.abc import Sequence
from typing import Any, Protocol

from infllm_plus.config.counts import at_least


class Reply(Protocol):
    """An `Answer`, or a `ReplyParser`."""

    @property
    def text(self) -> str: ...
    @property
    def reasoning(self) -> str: ...
    @property
    def is_cut(self) -> bool: ...


def add_reasoning_option(parser: argparse.ArgumentParser) -> None:
    # Unset is None, which is also what a folder from before this option holds.
    parser.add_argument(
        "--max_reasoning_tokens", type=at_least(1), help="for a model that thinks, beside its answer (default: 4096)"
    )


def generate_replies(model: Any, prompts: Any, parsers: Sequence[Any], limit: int, **options: Any) -> None:
    """Fill the `ReplyParser` of each row of `prompts`. `limit` is that of the answers."""
    from infllm_plus.generation.stock import watched  # It imports torch, which the options need not wait for.

    if max(parser.most_tokens for parser in parsers) > limit:
        model.generate(prompts, **watched(options, parsers))
        return
    output = model.generate(prompts, max_new_tokens=limit, **options)
    for parser, row in zip(parsers, output[:, prompts.shape[1] :].tolist(), strict=True):
        parser.feed(row)
        parser.finish()


def is_cut_in_reasoning(reply: Reply) -> bool:
    return reply.is_cut and bool(reply.reasoning) and not reply.text


def reasoning_note(results: Sequence[dict[str, Any]]) -> str:
    """For the end of a report."""
    if not (cut := sum(bool(result.get("reasoning_cut")) for result in results)):
        return ""
    return f"\n\n{cut} of {len(results)} replies were cut in their reasoning. Raise --max_reasoning_tokens."
