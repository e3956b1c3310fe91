"""The settings. docs/configuration.md gives the meaning, unit and default of each."""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from pydantic import Field

from infllm_plus.config.limits import check_limits
from infllm_plus.config.scorers import find_scorer
from infllm_plus.config.values import (
    Bytes,
    CalibratedLayers,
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

CacheStrategy = Literal["lru", "fifo", "lru-s"]


@dataclass(frozen=True)
class Config:
    """An experiment file, flattened. `None` means "derive it from the model"."""

    type: TypeName = "inf-llm-plus"

    n_init: CountOrZero | None = None
    n_local: Count | None = None
    block_size: Count | None = None
    topk: CountOrZero | None = None
    exc_block_size: Count | None = None
    base: Positive | None = None
    distance_scale: Positive = 1.0

    retrieval_layers: Layers | None = None
    renew_every: CountOrZero = 32
    renew_queries: Count = 8

    repr_topk: Count | None = None
    perhead: Flag = False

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
    pin_memory: Flag = True
    async_global_stream: Flag = True
    faiss: Flag = False
    chunk_topk_calc: Count | None = None

    path: Text | None = None
    tokenizer_path: Text | None = None
    dtype: Choice[Literal["float32", "float16", "bfloat16"]] | None = None
    quantization: Choice[Literal["4bit", "8bit"]] | None = None
    trust_remote_code: Flag = False
    allow_unlisted: Flag = False
    device_map: Text | None = None
    tensor_parallel: Count = 1

    max_len: Count | None = None
    truncation: Choice[Literal["suffix", "middle"]] | None = None
    conv_type: Choice[Literal["mistral-inst", "vicuna", "qwen", "minicpm", "llama-3-inst"]] | None = None

    # Newer settings come last, so that positional arguments keep their meaning.
    calibrated_layers: CalibratedLayers | None = None
    block_scorer: Text | Function | None = None
    cuda_graphs: Flag = False
    compile_decoding: Flag = False
    best_last: Flag = True
    question_first: Flag = False
    renew_early: Flag = True
    span: Count | None = None
    retrieval_heads: Heads | None = None
    chat_template_kwargs: Options | None = None
    read_layers: Count | None = None
    revision: Text | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not field.default:
                value = field.default if value is None else convert(field.name, value, field.type)
                object.__setattr__(self, field.name, value)
        check_limits(vars(self))
        if self.block_scorer is not None:
            find_scorer(self.block_scorer)
