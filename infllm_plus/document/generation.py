"""Answers from the model's own `generate()`, on a fork of a cache."""

from array import array
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import StoppingCriteriaList

from infllm_plus.config.counts import DefaultLimit
from infllm_plus.document.passages import Extent, attended_tokens
from infllm_plus.document.reading import catch_up, fork_at
from infllm_plus.engine.admission import admit, try_to_admit
from infllm_plus.engine.patch import require_patch
from infllm_plus.errors import InputError
from infllm_plus.hf.cache import CACHE_ARGUMENT, MemoryCache, require_state
from infllm_plus.index.boundaries import SentenceBoundaries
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
# Under these a row would see its padding, share random numbers with others, or be refused in a batch.
_NOT_IN_A_BATCH = (
    "do_sample",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "min_length",
    "stop_strings",
    "max_time",
    "guidance_scale",
    "watermarking_config",
    "prompt_lookup_num_tokens",
    "assistant_model",
    "custom_generate",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
)
_MOST_ROWS = 16


class Replies(NamedTuple):
    """Replies that are yet to be generated: a parser to hold each, and the `options` for `generate()`."""

    parsers: list[ReplyParser]
    options: dict[str, Any]


def prepare_replies(
    model: Any,
    prompt: PromptFormat,
    cue: str,
    given: dict[str, Any],
    stops: Sequence[str] = (),
    prefix: str = "",
    rows: int = 1,
) -> Replies:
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
    new_parser = partial(
        ReplyParser,
        prompt.tokenizer,
        cue,
        tools=prompt.options.get("tools"),
        stops=stops,
        end_ids=set(_end_tokens(model, options)) & set(stop_ids(model, prompt.tokenizer, prompt.conv_type)),
        max_new_tokens=limit,
        max_reasoning_tokens=budget,
        follows_text=bool(prefix),
    )
    parsers = [new_parser() for _ in range(rows)]

    def send(delta: Delta) -> None:
        if callback := callbacks.get(delta.kind):
            callback(delta.value)

    if not has_beams and (is_streamed or stops or parsers[0].most_tokens > limit):
        options = watched(options, parsers, send)
    return Replies(parsers, options)


def watched(
    options: dict[str, Any], parsers: Sequence[ReplyParser], callback: Callable[[Delta], object] | None = None
) -> dict[str, Any]:
    """`options` under which `generate()` feeds each row's parser, and stops when they are done."""
    streamer = ReplyStreamer(parsers, callback, options.get("streamer"))
    criteria = StoppingCriteriaList([*(options.get("stopping_criteria") or []), streamer])
    most = max(parser.most_tokens for parser in parsers)
    return options | {"streamer": streamer, "stopping_criteria": criteria, "max_new_tokens": most}


def generate_replies(
    model: Any, start: MemoryCache, context: array, questions: Sequence[array], replies: Replies, is_document: bool
) -> list[list[Extent]]:
    """Fill each parser with the reply to `context + question`. Returns the tokens that each reply attended to.

    `start` holds the first of the `context`, and is left as it is. All tokens of a question select.
    """
    parsers, options = replies
    patch, beams = require_patch(model), beam_count(model, options)
    admit(patch, patch.setup, _workload(start, context, questions, beams))
    cache = fork_at(start, model, len(context))
    require_state(cache).boundary = SentenceBoundaries(parsers[0].tokenizer)
    if is_document:
        catch_up(cache, model, context)
    if beams * len(questions) > 1:
        cache.batch_repeat_interleave(beams * len(questions))

    prompts, mask = (tensor.to(model.device) for tensor in _padded(context, questions))
    is_dense, width = not patch.setup.method.is_bounded, prompts.shape[1]
    ours: dict[str, Any] = {CACHE_ARGUMENT: cache} | ({} if is_dense else {"question_tokens": width - len(context)})
    with cache.trace() as trace:
        output = model.generate(prompts, attention_mask=mask, **_in_one_config(options) | ours)

    ends, attended = _end_tokens(model, options), []
    for row, (parser, question, new) in enumerate(zip(parsers, questions, output[:, width:].tolist(), strict=True)):
        length = next((count for count, token in enumerate(new, start=1) if token in ends), len(new))
        if not parser.is_done:
            parser.feed(new[:length])
            parser.finish()
        parser.is_cut &= new[parser.tokens - 1] not in ends  # The caller's own are part of the text.
        # A row that has ended goes on with padding, and what that selects is no part of its answer.
        place = range(len(context), len(context) + len(question))
        last = place.stop + parser.tokens - 1
        own = trace if len(questions) == 1 else [entry for entry in trace if entry.row == row and entry.position < last]
        window = 0 if is_dense else patch.setup.method.window_start(patch.sizes, place)
        attended.append(attended_tokens(own, patch.sizes, place.start, window))
    return attended


def rows_that_fit(model: Any, start: MemoryCache, context: array, questions: Sequence[array], one: Replies) -> int:
    """How many of the first `questions` may share a batch, with room for answers as long as `one` allows."""
    patch, rows = require_patch(model), min(len(questions), _MOST_ROWS)
    longest = one.parsers[0].most_tokens
    while rows > 1 and not try_to_admit(
        patch, patch.setup, _workload(start, context, questions[:rows], 1, longest), ()
    ):
        rows -= 1
    return rows


def can_share_a_batch(model: Any, given: dict[str, Any]) -> bool:
    """Whether a reply under the caller's options is the same among others as alone."""
    options = given if given.get("generation_config") else {"do_sample": False} | given
    return beam_count(model, options) == 1 and not any(_in_force(model, options, name) for name in _NOT_IN_A_BATCH)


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


def _workload(start: MemoryCache, context: array, questions: Sequence[array], beams: int, answer: int = 0) -> Workload:
    held = min(len(context), start.get_seq_length())
    reads = tuple((held, len(context) + len(question) + answer) for question in questions)
    longest = max(map(len, questions))
    return Workload(reads, beams * len(reads), question=longest, generates=answer > 0, decoded=answer)


def _padded(context: array, questions: Sequence[array]) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and their mask, both [rows, tokens]. The cache holds the context, so the padding lies after that.

    A row is padded with a token that it has anyway, so that a repetition penalty finds nothing new.
    """
    width = max(map(len, questions))
    ids = torch.stack([as_tensor(context + own[:1] * (width - len(own)) + own) for own in questions])
    mask = torch.ones_like(ids)
    for row, own in enumerate(questions):
        mask[row, len(context) : -len(own)] = 0
    return ids, mask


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
