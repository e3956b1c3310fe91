"""An answer from the model's own `generate()`, on a fork of a cache."""

from array import array
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from transformers import StoppingCriteriaList

from infllm_plus.boundaries import SentenceBoundaries
from infllm_plus.config.counts import DefaultLimit
from infllm_plus.document.passages import Extent, attended_tokens
from infllm_plus.engine.admission import admit
from infllm_plus.engine.patch import require_patch
from infllm_plus.errors import InputError
from infllm_plus.hf.cache import CACHE_ARGUMENT, MemoryCache, require_state
from infllm_plus.plan.shape import Workload
from infllm_plus.text.prompt import PromptFormat
from infllm_plus.text.reply import DEFAULT_REASONING_TOKENS, Delta, ReplyParser, ReplyStreamer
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


class Reply(NamedTuple):
    """A reply that is yet to be generated: the `parser` that will hold it, and the `options` for `generate()`."""

    parser: ReplyParser
    options: dict[str, Any]


def prepare_reply(
    model: Any, prompt: PromptFormat, cue: str, given: dict[str, Any], stops: Sequence[str] = (), prefix: str = ""
) -> Reply:
    """`given` are the keywords of `Document.ask`. `cue` and any answer `prefix` end the prompt."""
    given = dict(given)
    callbacks = {"text": given.pop("stream", None), "reasoning": given.pop("stream_reasoning", None)}
    budget = given.pop("max_reasoning_tokens", None)
    options = generation_options(model, prompt.tokenizer, prompt.conv_type, given)
    limit, is_streamed, has_beams = options["max_new_tokens"], any(callbacks.values()), beam_count(model, options) > 1
    if is_streamed and ("streamer" in given or has_beams):
        raise InputError("stream cannot be combined with streamer or with beam search. Leave one out.")
    if budget is not None:
        _check_limit("max_reasoning_tokens", budget)
        if has_beams:
            raise InputError("max_reasoning_tokens cannot be combined with beam search. Leave one out.")
    elif isinstance(limit, DefaultLimit) and not has_beams:
        budget = DEFAULT_REASONING_TOKENS
    parser = ReplyParser(
        prompt.tokenizer,
        cue,
        tools=prompt.options.get("tools"),
        stops=stops,
        end_ids=set(_end_tokens(model, options)) & set(stop_ids(model, prompt.tokenizer, prompt.conv_type)),
        max_new_tokens=limit,
        max_reasoning_tokens=budget,
        follows_text=bool(prefix),
    )

    def send(delta: Delta) -> None:
        if callback := callbacks.get(delta.kind):
            callback(delta.value)

    if not has_beams and (is_streamed or stops or parser.most_tokens > limit):
        options = watched(options, [parser], send)
    return Reply(parser, options)


def watched(
    options: dict[str, Any], parsers: Sequence[ReplyParser], callback: Callable[[Delta], object] | None = None
) -> dict[str, Any]:
    """`options` under which `generate()` feeds each row's parser, and stops when they are done."""
    streamer = ReplyStreamer(parsers, callback, options.get("streamer"))
    criteria = StoppingCriteriaList([*(options.get("stopping_criteria") or []), streamer])
    most = max(parser.most_tokens for parser in parsers)
    return options | {"streamer": streamer, "stopping_criteria": criteria, "max_new_tokens": most}


def generate_reply(model: Any, start: MemoryCache, ids: array, question_start: int, reply: Reply) -> list[Extent]:
    """Fill `reply.parser`, and return the tokens that the reply attended to.

    `start` holds the first of `ids`, and is left as it is. The tokens from `question_start` on select.
    """
    parser, options = reply
    patch, beams, question = require_patch(model), beam_count(model, options), len(ids) - question_start
    held, is_dense = min(question_start, start.get_seq_length()), not patch.setup.method.is_bounded
    admit(patch, patch.setup, Workload(((held, len(ids)),), rows=beams, question=question))
    cache = start.fork()
    require_state(cache).boundary = SentenceBoundaries(parser.tokenizer)
    if held < cache.get_seq_length():
        cache.crop(held - cache.get_seq_length())
    if beams > 1:
        cache.batch_repeat_interleave(beams)

    ours: dict[str, Any] = {CACHE_ARGUMENT: cache} | ({} if is_dense else {"question_tokens": question})
    prompt = as_tensor(ids)[None].to(model.device)
    with cache.trace() as trace:
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), **_in_one_config(options) | ours)
    new = output[0, len(ids) :].tolist()
    if not parser.is_done:
        parser.feed(new)
        parser.finish()
    parser.is_cut &= new[parser.tokens - 1] not in _end_tokens(model, options)  # The caller's own are part of the text.
    window = 0 if is_dense else patch.setup.method.window_start(patch.sizes, range(question_start, len(ids)))
    return attended_tokens(trace, patch.sizes, question_start, window)


def generation_options(model: Any, tokenizer: Any, conv_type: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The caller's options over ours: greedy decoding that stops at the end of the model's turn."""
    if reserved := sorted(_RESERVED & given.keys()):
        raise InputError(f"You cannot set {' and '.join(reserved)} for an answer. Leave that out.")
    configured = getattr(given.get("generation_config"), "max_new_tokens", None)
    if configured is not None and isinstance(given["max_new_tokens"], DefaultLimit):
        given = given | {"max_new_tokens": configured}
    _check_limit("max_new_tokens", given["max_new_tokens"])
    options = {"return_dict_in_generate": False, "use_cache": True}
    config = given.get("generation_config")
    defaults: dict[str, Any] = {"do_sample": False} if config is None else {}
    # A config's end tokens add to ours, since a checkpoint's own often lacks the one that ends a turn.
    if stops := sorted({*stop_ids(model, tokenizer, conv_type), *_end_tokens(model, {"generation_config": config})}):
        defaults |= {"eos_token_id": stops, "pad_token_id": stops[0]}
    if _in_force(model, given, "stop_strings"):
        defaults["tokenizer"] = tokenizer
    if (_in_force(model, given, "num_return_sequences") or 1) > 1:
        raise InputError("There is one answer a call, so num_return_sequences must be 1. Ask again for another sample.")
    return defaults | given | options


def as_tensor(values: array) -> torch.Tensor:
    return torch.frombuffer(values, dtype=torch.int32).long()


def beam_count(model: Any, options: dict[str, Any]) -> int:
    return _in_force(model, options, "num_beams") or 1


def _check_limit(name: str, value: Any) -> None:
    if not isinstance(value, int) or value < 1:
        raise InputError(f"{name} is {value!r}. Give a whole number of at least 1.")


def _in_one_config(options: dict[str, Any]) -> dict[str, Any]:
    """transformers deprecates settings beside a `generation_config`, so they go into a copy of it."""
    if (config := deepcopy(options.get("generation_config"))) is None:
        return options
    return config.update(**options) | {"generation_config": config}


def _end_tokens(model: Any, options: dict[str, Any]) -> list[int]:
    ends = _in_force(model, options, "eos_token_id")
    return [] if ends is None else torch.as_tensor(ends, device="cpu").flatten().tolist()


def _in_force(model: Any, options: dict[str, Any], name: str) -> Any:
    configs = (options.get("generation_config"), model.generation_config)
    values = [options.get(name), *(getattr(config, name, None) for config in configs)]
    return next((value for value in values if value is not None), None)
