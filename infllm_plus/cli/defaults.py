"""What the commands use where the user names no config, type or model: a first answer soon, on this machine."""

import argparse
from dataclasses import replace
from typing import NamedTuple

from infllm_plus.cli.printing import print_note
from infllm_plus.config import Config, load_config, parse_overrides


class Model(NamedTuple):
    path: str
    billions: float  # Of weights. Each takes two bytes to download.
    chat_template_kwargs: dict[str, bool] | None = None
    last_file: str = "model.safetensors"  # An interrupted download leaves the small files, but not this.


# The best first. SmolLM3 would otherwise think for minutes before it answers.
MODELS = (
    Model("HuggingFaceTB/SmolLM3-3B", 3.08, {"enable_thinking": False}, "model-00002-of-00002.safetensors"),
    Model("HuggingFaceTB/SmolLM2-1.7B-Instruct", 1.71),
    Model("HuggingFaceTB/SmolLM2-360M-Instruct", 0.36),
    Model("HuggingFaceTB/SmolLM2-135M-Instruct", 0.135),
)
_PATIENCE, _STARTING_SECONDS = 65, 12
# From start to answer, for a billion weights in 8 bits on one core with AVX2. Loading gains little from more cores.
_LOADING_SECONDS, _ANSWERING_SECONDS = 10, 51
_GAIN_FROM_CORES = 0.75  # The speed grows as this power of their number.
_SPARE_BYTES = 1.5e9
# 512 selected tokens, and room for a long question or several turns. A text that fits the span is read whole.
_SIZES = {"n_init": 64, "n_local": 1024, "block_size": 32, "topk": 16, "exc_block_size": 512}
_SPAN = 2144
_NEEDS_STORED_KEYS = ("block_scorer", "kv_dtype", "max_cached_block")


def with_defaults(arguments: argparse.Namespace, config: Config) -> Config:
    """`config` is what the options alone give. A --config is left as it is. This imports torch."""
    from infllm_plus.loading.checkpoint import read_hf_config
    from infllm_plus.models.families import trained_window

    given = parse_overrides(arguments.set)
    if arguments.config:
        return config
    if not (arguments.model or "path" in given):
        config = _with_model(load_config(None, **given))
    if "type" not in given and not any(getattr(config, name) is not None for name in _NEEDS_STORED_KEYS):
        config = replace(config, type="reread")
    if config.type != "reread" or "span" in given or trained_window(read_hf_config(config).get_text_config()) < _SPAN:
        return config
    sizes = _SIZES | {  # A step must fit the window, whichever of the two the user has set.
        "exc_block_size": min(_SIZES["exc_block_size"], config.n_local or _SPAN),
        "n_local": max(_SIZES["n_local"], config.exc_block_size or 0),
    }
    return load_config(config, **{name: size for name, size in sizes.items() if name not in given})


def choose_model(cores: int | None, free_bytes: int) -> Model:
    """The best that fits, and that should answer in about a minute on so many `cores`, or on a card if that is None.

    It goes by the machine's make and not by a timing, so that a busy moment does not download another model.
    """

    def suits(model: Model) -> bool:
        seconds = model.billions * (_LOADING_SECONDS + _ANSWERING_SECONDS / cores**_GAIN_FROM_CORES) if cores else 0
        return _STARTING_SECONDS + seconds <= _PATIENCE and 2e9 * model.billions + _SPARE_BYTES <= free_bytes

    return next(filter(suits, MODELS), MODELS[-1])


def _with_model(config: Config) -> Config:
    import torch
    from huggingface_hub import try_to_load_from_cache

    from infllm_plus.loading.placement import choose_devices
    from infllm_plus.plan.machine import device_memory

    device = choose_devices(config)[0]
    free = device_memory(device).free // (2 if config.dtype == "float32" else 1)
    model = choose_model(torch.get_num_threads() if device.type == "cpu" else None, free)
    is_here = isinstance(try_to_load_from_cache(model.path, model.last_file), str)
    size = f"{2 * model.billions:.1f} GB, {'already downloaded' if is_here else 'to be downloaded once'}"
    print_note(f"Using {model.path} ({size}), the best that is quick on this machine. --model names another.")
    options = (model.chat_template_kwargs or {}) | dict(config.chat_template_kwargs or {})
    return load_config(config, path=model.path, chat_template_kwargs=options or None)
