"""A model's `Setup`: its sizes, and which of its layers retrieve."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pkgutil import resolve_name
from typing import Any

import torch

from infllm_plus.config import Config, Sizes, derive_sizes
from infllm_plus.config.heads import layer_and_head
from infllm_plus.config.types import TYPES
from infllm_plus.errors import ConfigError
from infllm_plus.index.retriever import Retriever
from infllm_plus.memory.allocator import Allocator
from infllm_plus.memory.spill import open_spill_dir
from infllm_plus.memory.transfers import Host
from infllm_plus.methods.context import LayerSetup
from infllm_plus.methods.method import Method
from infllm_plus.methods.setup import Setup
from infllm_plus.models import families
from infllm_plus.models.hybrids import RECURRENT_LAYERS
from infllm_plus.models.parallel import Ranks
from infllm_plus.models.rotary import RopeSource, no_rotation, rope_changes_after
from infllm_plus.models.shapes import head_dim, kv_heads
from infllm_plus.ops.self_test import Traits


def describe_setup(
    hf_config: Any, config: Config, ropes: Sequence[RopeSource | None] = (), ranks: Ranks | None = None
) -> Setup:
    """Check the settings against the model, and derive its `Setup`. Without `ropes`, that serves only a plan."""
    windows, retrieving = families.sliding_windows(hf_config), families.retrieving_layers(hf_config)
    trained = min([families.trained_window(hf_config), *filter(None, (windows[number] for number in retrieving))])
    changes_after = rope_changes_after(hf_config)
    sizes = derive_sizes(config, min(trained, changes_after or trained))
    method: type[Method] = resolve_name(TYPES[config.type].method)
    if method.rereads:
        _check_rereading(config, sizes, changes_after)
    if method.is_bounded:
        _warn_of_long_span(config, method.positions_used(sizes), trained)
    layers = _layers(hf_config, ropes)
    selects, is_named = method.selects_by_heads and sizes.topk, config.retrieval_heads or config.retrieval_layers
    reads_ahead = not method.rereads or config.read_layers or is_named
    searched = _searched_layers(hf_config, config, retrieving) if selects and reads_ahead else ()
    reranking = _first_two_thirds(retrieving)[len(retrieving) // 3 :] if selects and method.rereads else ()
    heads, sum_over_ranks = hf_config.num_attention_heads, ranks.sum if ranks else torch.clone
    retriever = Retriever(
        config,
        sizes,
        {number: layers[number].rope_for(sizes.span) for number in searched},
        min(trained, changes_after or trained),
        ranks.own_heads(heads) if ranks else range(heads),
        heads // kv_heads(hf_config),
        sum_over_ranks,
        {number: layers[number].rope_for(1) for number in reranking},
    )
    allocator = Allocator(Host(config.pin_memory, config.async_global_stream), open_spill_dir(config.spill_dir))
    alike: dict[int, list[LayerSetup]] = {}
    for layer in layers:
        if layer.attends:
            alike.setdefault(head_dim(hf_config, layer.number), []).append(layer)
    others = {width: _traits(hf_config, sizes, own) for width, own in alike.items()}
    traits = others.pop(head_dim(hf_config))
    keeps_initial_queries = config.question_first and method.selects_by_heads and method.stores_blocks
    return Setup(
        config,
        sizes,
        layers,
        changes_after,
        sum_over_ranks,
        allocator,
        traits,
        retriever,
        longest_step=sizes.exc_block_size if method.is_bounded else sizes.chunk_size,
        initial_queries=sizes.n_init if keeps_initial_queries else 0,
        other_traits=others,
        method=method,
    )


def _layers(hf_config: Any, ropes: Sequence[RopeSource | None]) -> tuple[LayerSetup, ...]:
    kinds, windows = families.layer_kinds(hf_config), families.sliding_windows(hf_config)
    attending, retrieving = families.attending_layers(hf_config), families.retrieving_layers(hf_config)
    recurrence = families.family_of(hf_config).recurrence
    return tuple(
        LayerSetup(
            number,
            rope or no_rotation,
            window,
            is_global=number in retrieving,
            is_chunked=kind == "chunked_attention",
            attends=number in attending,
            state=recurrence.size(hf_config) if recurrence and kind in RECURRENT_LAYERS else None,
        )
        for number, (rope, kind, window) in enumerate(zip_longest(ropes, kinds, windows))
    )


def _traits(hf_config: Any, sizes: Sizes, layers: Sequence[LayerSetup]) -> Traits:
    ropes = (layer.rope_for(1) for layer in layers)
    return Traits(
        group=hf_config.num_attention_heads // kv_heads(hf_config, layers[0].number),
        block_size=sizes.block_size,
        softcap=getattr(hf_config, "attn_logit_softcapping", None),
        has_slopes=bool(families.uses_alibi(hf_config)),
        rotations=tuple(sorted({(rope.width, rope.interleaved) for rope in ropes})),
    )


def _searched_layers(hf_config: Any, config: Config, retrieving: list[int]) -> list[int]:
    """The layers in which retrieval heads may lie, or for which a block scorer is called."""
    if config.read_layers is not None:
        return _within_read_layers(hf_config, config, retrieving)
    if config.retrieval_heads:
        allowed = _named_layers(hf_config, config, retrieving) if config.retrieval_layers else None
        return sorted({_layer_of_head(name, hf_config, retrieving, allowed) for name in config.retrieval_heads})
    if named := _named_layers(hf_config, config, retrieving):
        return named
    if config.block_scorer is not None:
        return retrieving[len(retrieving) // 2 :]
    return _first_two_thirds(retrieving)


def _first_two_thirds(retrieving: list[int]) -> list[int]:
    """Deeper heads mostly copy the answer that earlier ones have found."""
    return retrieving[: -(-2 * len(retrieving) // 3)]


def _within_read_layers(hf_config: Any, config: Config, retrieving: list[int]) -> list[int]:
    count, is_named = config.read_layers or 0, config.retrieval_heads or config.retrieval_layers
    layers = _searched_layers(hf_config, replace(config, read_layers=None), retrieving) if is_named else retrieving
    if count > hf_config.num_hidden_layers:
        raise ConfigError(f"read_layers is {count}, and this model has {hf_config.num_hidden_layers} layers. Lower it.")
    if is_named and layers[-1] >= count:
        raise ConfigError(
            f"read_layers is {count}, but retrieval_heads or retrieval_layers names layer {layers[-1]}. "
            f"Raise it to {layers[-1] + 1}, or leave it out."
        )
    if layers[0] >= count:
        raise ConfigError(
            f"read_layers is {count}, which leaves no layer that can retrieve: the first that attends to the whole "
            f"text is layer {layers[0]}. Raise it to at least {layers[0] + 1}."
        )
    return [layer for layer in layers if layer < count]


def _check_rereading(config: Config, sizes: Sizes, changes_after: int | None) -> None:
    if config.block_scorer is not None:
        raise ConfigError(
            f"type {config.type} cannot honour block_scorer, since it keeps no keys for one to score. "
            "Leave it out, or use type inf-llm-plus."
        )
    if changes_after is not None and sizes.span > changes_after:
        raise ConfigError(
            f"type {config.type} cannot span {sizes.span:,} tokens, since this model changes its rotation after "
            f"{changes_after:,}. Lower span, or use type inf-llm-plus."
        )


def _named_layers(hf_config: Any, config: Config, retrieving: list[int]) -> list[int]:
    named = config.retrieval_layers or ()
    layers = {number + hf_config.num_hidden_layers if number < 0 else number for number in named}
    if not layers <= set(retrieving):
        raise ConfigError(
            f"retrieval_layers is {list(named)}, but the layers of this model that attend globally are {retrieving}. "
            "Choose among those, or leave the key out."
        )
    return sorted(layers)


def _layer_of_head(name: str, hf_config: Any, retrieving: list[int], allowed: list[int] | None) -> int:
    (layer, head), layers, heads = layer_and_head(name), hf_config.num_hidden_layers, hf_config.num_attention_heads
    if layer >= layers or head >= heads:
        fault = f"which does not exist: this model has layers 0 to {layers - 1}, each with heads 0 to {heads - 1}"
    elif layer not in retrieving:
        sight = "sees only a sliding window" if layer in families.attending_layers(hf_config) else "has no attention"
        fault = f"whose layer {sight} and cannot retrieve. The layers that can are {retrieving}"
    elif allowed is not None and layer not in allowed:
        fault = f"which lies outside retrieval_layers, {allowed}"
    else:
        return layer
    raise ConfigError(f"retrieval_heads names {name}, {fault}. Correct it, or leave the key out to have heads found.")


def _warn_of_long_span(config: Config, span: int, trained: int) -> None:
    if span * config.distance_scale > trained:
        warnings.warn(
            f"These settings span {span} tokens, and the model was trained to attend to {trained}. "
            f"Expect worse answers: lower {'span' if config.span else 'n_local (tokens) or topk (blocks)'}.",
            stacklevel=5,
        )
