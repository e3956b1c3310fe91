"""A model's `Setup`: its sizes, and which of its layers retrieve and vote."""

import warnings
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch

from infllm_plus.config import Config, Sizes, derive_sizes
from infllm_plus.config.calibrated import layers_for
from infllm_plus.errors import ConfigError
from infllm_plus.hf import families
from infllm_plus.hf.parallel import Ranks
from infllm_plus.hf.rotary import RopeSource, no_rotation, rope_changes_after
from infllm_plus.hf.shapes import kv_heads
from infllm_plus.memory.ledger import Ledger
from infllm_plus.memory.spill import open_spill_dir
from infllm_plus.memory.transfers import Host
from infllm_plus.methods.setup import LayerSetup, Setup
from infllm_plus.ops.trial import Traits


def describe_setup(
    hf_config: Any, config: Config, ropes: Sequence[RopeSource | None] = (), ranks: Ranks | None = None
) -> Setup:
    """With no `ropes` and `ranks` it serves a plan only."""
    windows = families.sliding_windows(hf_config)
    # Where every layer slides, every layer retrieves, and its window is taken as the trained one.
    retrieving = [number for number, window in enumerate(windows) if window is None or all(windows)]
    trained = min([families.trained_window(hf_config), *filter(None, (windows[number] for number in retrieving))])
    changes_after = rope_changes_after(hf_config)
    sizes = derive_sizes(config, min(trained, changes_after or trained))
    if config.type == "origin":
        retrieving = []
    else:
        _warn_of_long_span(config, sizes, trained)
    voting = _voting_layers(hf_config, config, retrieving) if config.type == "inf-llm-plus" and sizes.topk else ()
    layers = tuple(
        LayerSetup(number, rope or no_rotation, window, number in retrieving, number in voting)
        for number, (rope, window) in enumerate(zip_longest(ropes, windows))
    )
    ledger = Ledger(Host(config.pin_memory, config.async_global_stream), open_spill_dir(config.spill_dir))
    traits = _traits(hf_config, sizes, layers)
    return Setup(config, sizes, layers, changes_after, ranks.sum if ranks else torch.clone, ledger, traits)


def _traits(hf_config: Any, sizes: Sizes, layers: Sequence[LayerSetup]) -> Traits:
    ropes = (layer.rope_for(1) for layer in layers)
    return Traits(
        group=hf_config.num_attention_heads // kv_heads(hf_config),
        block_size=sizes.block_size,
        softcap=getattr(hf_config, "attn_logit_softcapping", None),
        has_slopes=bool(families.uses_alibi(hf_config)),
        rotations=tuple(sorted({(rope.width, rope.interleaved) for rope in ropes})),
    )


def _voting_layers(hf_config: Any, config: Config, retrieving: list[int]) -> list[int]:
    if named := config.retrieval_layers or layers_for(config.calibrated_layers, str(hf_config.name_or_path)):
        voting = [number + hf_config.num_hidden_layers if number < 0 else number for number in named]
        if set(voting) <= set(retrieving):
            return voting
        misfit = f"{list(named)}, but the layers of this model that attend globally are {retrieving}."
        if config.retrieval_layers:
            raise ConfigError(f"retrieval_layers is {misfit} Choose among those, or leave the key out.")
        # It only shares a name with the calibrated model, as a pruned copy does.
        warnings.warn(f"calibrated_layers gives {misfit} The upper half will vote: calibrate again.", stacklevel=5)
    return retrieving[len(retrieving) // 2 :]


def _warn_of_long_span(config: Config, sizes: Sizes, trained: int) -> None:
    # The other types place every key within n_local of its query, the initial tokens apart.
    span = sizes.span if config.type == "inf-llm-plus" else sizes.n_local + sizes.n_init * (config.type == "stream-llm")
    if span * config.distance_scale > trained:
        warnings.warn(
            f"These settings span {span} tokens, and the model was trained to attend to {trained}. "
            f"Expect worse answers: lower {'span' if config.span else 'n_local (tokens) or topk (blocks)'}.",
            stacklevel=5,
        )
