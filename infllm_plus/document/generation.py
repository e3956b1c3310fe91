"""The arguments that a question passes to the model's own `generate()`."""

from typing import Any

from infllm_plus.document.reply import ReplyStreamer
from infllm_plus.errors import InputError
from infllm_plus.hf.prompts import stop_ids

_SET_BY_ASK = {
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


def generation_options(
    model: Any, tokenizer: Any, conv_type: str | None, streamer: ReplyStreamer | None, given: dict[str, Any]
) -> dict[str, Any]:
    """The caller's options over ours: greedy decoding that stops at the end of the model's turn."""
    if reserved := sorted(_SET_BY_ASK & given.keys()):
        raise InputError(f"ask() sets {' and '.join(reserved)} itself. Leave that out.")
    if not isinstance(given["max_new_tokens"], int) or given["max_new_tokens"] < 1:
        raise InputError(f"max_new_tokens is {given['max_new_tokens']!r}. Give a whole number of at least 1.")
    options = {"return_dict_in_generate": False, "use_cache": True}
    defaults: dict[str, Any] = {} if "generation_config" in given else {"do_sample": False}
    if "generation_config" not in given and (stops := stop_ids(model, tokenizer, conv_type)):
        defaults |= {"eos_token_id": stops, "pad_token_id": stops[0]}
    if "stop_strings" in given:
        defaults["tokenizer"] = tokenizer
    if streamer is not None:
        if "streamer" in given or beam_count(model, given) > 1:
            raise InputError("stream cannot be combined with streamer or with beam search. Leave one out.")
        defaults["streamer"] = streamer
    if _in_force(model, given, "num_return_sequences") > 1:
        raise InputError("ask() returns one answer, so num_return_sequences must be 1. Ask again for another sample.")
    return defaults | given | options


def beam_count(model: Any, options: dict[str, Any]) -> int:
    return _in_force(model, options, "num_beams")


def _in_force(model: Any, options: dict[str, Any], name: str) -> int:
    configs = (options.get("generation_config"), model.generation_config)
    return next(filter(None, [options.get(name), *(getattr(config, name, None) for config in configs)]), 1)
