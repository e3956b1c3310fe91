"""An answer from the model's own `generate()`, on a fork of a cache."""

from array import array
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from transformers import StoppingCriteriaList

from infllm_plus.document.passages import Extent, attended_tokens
from infllm_plus.errors import InputError
from infllm_plus.hf.admission import admit
from infllm_plus.hf.cache import CACHE_ARGUMENT, MemoryCache
from infllm_plus.hf.installed import require_patch
from infllm_plus.plan.shape import Workload
from infllm_plus.text.reply import CONTEXT_TOKENS, ReplyDecoder, ReplyStreamer
from infllm_plus.text.templates import stop_ids

_RESERVED = {
    "inputs",
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "cache",
    "past_key_values",
    "use_cache",
    "question_tokens",
    "return_dict_in_generate",
}


class DefaultLimit(int):
    """A `max_new_tokens` that the caller did not give, so that it yields to a `generation_config`."""


class Reply(NamedTuple):
    text: str
    attended: list[Extent]  # In tokens.
    is_cut: bool


def generate_reply(
    model: Any, start: MemoryCache, ids: array, question_start: int, decoder: ReplyDecoder, options: dict[str, Any]
) -> Reply:
    """`start` holds the first of `ids`, and is left as it is. The tokens from `question_start` on vote."""
    patch, beams, question = require_patch(model), beam_count(model, options), len(ids) - question_start
    held, is_dense = min(question_start, start.get_seq_length()), patch.config.type == "origin"
    admit(patch, patch.setup, Workload(((held, len(ids)),), rows=beams, question=question))
    cache = start.fork()
    if held < cache.get_seq_length():
        cache.crop(held - cache.get_seq_length())
    if beams > 1:
        cache.batch_repeat_interleave(beams)

    ours: dict[str, Any] = {CACHE_ARGUMENT: cache} | ({} if is_dense else {"question_tokens": question})
    if decoder.stop:
        has_stopped = _stop_criterion(decoder, len(ids))
        ours["stopping_criteria"] = StoppingCriteriaList([*(options.get("stopping_criteria") or []), has_stopped])
    prompt = as_tensor(ids)[None].to(model.device)
    with cache.trace() as trace:
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), **_in_one_config(options) | ours)
    new = output[0, len(ids) :].tolist()

    has_ended = new[-1] in _end_tokens(model, options) or decoder.has_stopped(new)
    attended = [Extent(0, question_start)] if is_dense else attended_tokens(trace, patch.sizes, question_start)
    return Reply(decoder.decode(new), attended, len(new) >= options["max_new_tokens"] and not has_ended)


def generation_options(
    model: Any, tokenizer: Any, conv_type: str | None, streamer: ReplyStreamer | None, given: dict[str, Any]
) -> dict[str, Any]:
    """The caller's options over ours: greedy decoding that stops at the end of the model's turn."""
    if reserved := sorted(_RESERVED & given.keys()):
        raise InputError(f"You cannot set {' and '.join(reserved)} for an answer. Leave that out.")
    configured = getattr(given.get("generation_config"), "max_new_tokens", None)
    if configured is not None and isinstance(given["max_new_tokens"], DefaultLimit):
        given = given | {"max_new_tokens": configured}
    if not isinstance(given["max_new_tokens"], int) or given["max_new_tokens"] < 1:
        raise InputError(f"max_new_tokens is {given['max_new_tokens']!r}. Give a whole number of at least 1.")
    options = {"return_dict_in_generate": False, "use_cache": True}
    config = given.get("generation_config")
    defaults: dict[str, Any] = {"do_sample": False} if config is None else {}
    # A config's end tokens add to ours, since a checkpoint's own often lacks the one that ends a turn.
    if stops := sorted({*stop_ids(model, tokenizer, conv_type), *_end_tokens(model, {"generation_config": config})}):
        defaults |= {"eos_token_id": stops, "pad_token_id": stops[0]}
    if _in_force(model, given, "stop_strings"):
        defaults["tokenizer"] = tokenizer
    if streamer is not None:
        if "streamer" in given or beam_count(model, given) > 1:
            raise InputError("stream cannot be combined with streamer or with beam search. Leave one out.")
        defaults["streamer"] = streamer
    if (_in_force(model, given, "num_return_sequences") or 1) > 1:
        raise InputError("There is one answer a call, so num_return_sequences must be 1. Ask again for another sample.")
    return defaults | given | options


def as_tensor(values: array) -> torch.Tensor:
    return torch.frombuffer(values, dtype=torch.int32).long()


def beam_count(model: Any, options: dict[str, Any]) -> int:
    return _in_force(model, options, "num_beams") or 1


def _in_one_config(options: dict[str, Any]) -> dict[str, Any]:
    """transformers deprecates settings beside a `generation_config`, so they go into a copy of it."""
    if (config := deepcopy(options.get("generation_config"))) is None:
        return options
    return config.update(**options) | {"generation_config": config}


def _stop_criterion(decoder: ReplyDecoder, prompt_length: int) -> Callable[..., torch.Tensor]:
    checked = prompt_length

    def has_stopped(rows: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        nonlocal checked
        # Assisted decoding adds several tokens at once, and takes some back.
        first, checked = max(prompt_length, min(checked, rows.shape[1]) - CONTEXT_TOKENS), rows.shape[1]
        return torch.tensor([decoder.has_stopped(row) for row in rows[:, first:].tolist()], device=rows.device)

    return has_stopped


def _end_tokens(model: Any, options: dict[str, Any]) -> list[int]:
    ends = _in_force(model, options, "eos_token_id")
    return [] if ends is None else torch.as_tensor(ends, device="cpu").flatten().tolist()


def _in_force(model: Any, options: dict[str, Any], name: str) -> Any:
    configs = (options.get("generation_config"), model.generation_config)
    values = [options.get(name), *(getattr(config, name, None) for config in configs)]
    return next((value for value in values if value is not None), None)
