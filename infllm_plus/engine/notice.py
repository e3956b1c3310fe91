"""Telling the user what is in force when a text first exceeds the span."""

import logging

from infllm_plus.config.sizes import is_span_fixed
from infllm_plus.engine.patch import Patch


def tell_span_once(patch: Patch, tokens: int) -> None:
    """Log what a step attends to. A warning would stop a program that runs with -W error, for no fault of its own."""
    config, sizes = patch.config, patch.sizes
    if patch.has_told_span or tokens <= sizes.span or not patch.setup.method.is_bounded:
        return
    patch.has_told_span = True
    # Where every layer has a sliding window, that window is all that the model learnt to attend to.
    trained = min(
        patch.trained_window, *(own.window or patch.trained_window for own in patch.setup.layers if own.is_global)
    )
    selected = f", {sizes.topk:,} selected blocks of {sizes.block_size:,}" if sizes.topk else ""
    message = (
        f"This text exceeds the span of {sizes.span:,} tokens, so each step attends to the first {sizes.n_init:,} "
        f"tokens{selected} and the latest {sizes.n_local:,}. The model was trained to attend to {trained:,}"
    )
    if sizes.span + sizes.block_size > trained:
        message += ", which the span fills."
    elif is_span_fixed(config):
        message += f". To use more, raise n_local{' or topk' if sizes.topk else ''}."
    else:
        message += f". To use more, raise span, as in span={min(4 * sizes.span, trained)}."
    logging.getLogger("infllm_plus").warning(message)
