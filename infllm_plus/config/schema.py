"""The settings, in the groups of docs/configuration.md, which gives the meaning, unit and default of each."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Literal

from pydantic import Field

from infllm_plus.config.scorers import find_scorer
from infllm_plus.config.values import (
    Bytes,
    Choice,
    Count,
    CountOrZero,
    Flag,
    Fraction,
    Function,
    Heads,
    Layers,
    Number,
    Options,
    Positive,
    Text,
    TypeName,
    convert,
)
from infllm_plus.errors import ConfigError

CacheStrategy = Literal["lru", "fifo", "lru-s"]

# Each row is a setting, the setting that it may not exceed, their unit, and the reason.
_BOUNDS = (
    ("topk", "max_cached_block", "blocks", "the selected blocks must fit the device block cache"),
    ("exc_block_size", "n_local", "tokens", "a step must fit the local window"),
    ("repr_topk", "block_size", "tokens", "a block is represented by some of its own tokens"),
    ("renew_queries", "renew_every", "tokens", "a renewal uses queries decoded since the last one"),
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """An experiment file, flattened. `None` means "derive it from the model"."""

    # What a step attends to.
    type: TypeName = "inf-llm-plus"
    span: Count | None = None
    n_init: CountOrZero | None = None
    n_local: Count | None = None
    block_size: Count | None = None
    topk: CountOrZero | None = None
    exc_block_size: Count | None = None
    base: Positive | None = None
    distance_scale: Positive = 1.0

    # Selection.
    retrieval_heads: Heads | None = None
    retrieval_layers: Layers | None = None
    read_layers: CountOrZero | None = None
    best_last: Flag = True
    question_first: Flag = False
    renew_every: CountOrZero = 32
    renew_queries: Count = 8
    renew_early: Flag = True
    block_scorer: Text | Function | None = None
    repr_topk: Count | None = None
    perhead: Flag = False

    # Memory and speed.
    device_memory: Bytes | Fraction | None = None
    host_memory: Bytes | None = None
    spill_dir: Text | None = None
    kv_dtype: Choice[Literal["bfloat16", "int8"]] | None = None
    max_cached_block: CountOrZero | None = None
    cache_strategy: Choice[CacheStrategy] = "lru"
    score_decay: Annotated[Number, Field(ge=0, le=1)] = 0.1
    chunk_size: Count | None = None
    backend: Choice[Literal["auto", "flash-attn", "triton", "torch", "reference"]] = "auto"
    fattn: Flag = False
    cuda_graphs: Flag = False
    compile_decoding: Flag = False
    pin_memory: Flag = True
    async_global_stream: Flag = True
    faiss: Flag = False
    chunk_topk_calc: Count | None = None

    # Loading.
    path: Text | None = None
    revision: Text | None = None
    tokenizer_path: Text | None = None
    dtype: Choice[Literal["float32", "float16", "bfloat16"]] | None = None
    quantization: Choice[Literal["4bit", "8bit"]] | None = None
    trust_remote_code: Flag = False
    allow_unlisted: Flag = False
    device_map: Text | None = None
    tensor_parallel: Count = 1

    # Prompts.
    chat_template_kwargs: Options | None = field(default=None, hash=False)  # A dict has no hash.
    conv_type: Choice[Literal["mistral-inst", "vicuna", "qwen", "minicpm", "llama-3-inst"]] | None = None
    max_len: Count | None = None
    truncation: Choice[Literal["suffix", "middle"]] | None = None

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not setting.default:
                value = setting.default if value is None else convert(setting.name, value, setting.type)
                object.__setattr__(self, setting.name, value)
        _check_together(self)
        if self.block_scorer is not None:
            find_scorer(self.block_scorer)


def _check_together(config: Config) -> None:
    """Refuse settings that are each valid, but contradict one another."""
    if config.question_first and config.n_init == 0:
        raise ConfigError("question_first looks for the question in the initial tokens, and n_init is 0. Raise n_init.")
    for smaller, larger, unit, reason in _BOUNDS:
        low, high = getattr(config, smaller), getattr(config, larger)
        never_renews = larger == "renew_every" and high == 0
        if low is not None and high is not None and low > high and not never_renews:
            raise ConfigError(
                f"{smaller} ({low} {unit}) exceeds {larger} ({high} {unit}), but {reason}. "
                f"Lower {smaller} or raise {larger}."
            )
