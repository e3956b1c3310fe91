"""The settings. docs/configuration.md gives the meaning, unit and default of each."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal

from infllm_plus.config.amounts import Bytes, Fraction
from infllm_plus.config.calibrated import LayersByModel
from infllm_plus.config.heads import head_names
from infllm_plus.config.limits import check_limits
from infllm_plus.config.scorers import find_scorer
from infllm_plus.config.template_options import TemplateOptions
from infllm_plus.config.types import TypeName
from infllm_plus.config.values import convert

CacheStrategy = Literal["lru", "fifo", "lru-s"]


@dataclass(frozen=True)
class Config:
    """An experiment file, flattened. `None` means "derive it from the model"."""

    type: TypeName = "inf-llm-plus"

    n_init: int | None = None
    n_local: int | None = None
    block_size: int | None = None
    topk: int | None = None
    exc_block_size: int | None = None
    base: float | None = None
    distance_scale: float = 1.0

    retrieval_layers: tuple[int, ...] | None = None
    renew_every: int = 32
    renew_queries: int = 8

    repr_topk: int | None = None
    perhead: bool = False

    device_memory: Bytes | Fraction | None = None
    host_memory: Bytes | None = None
    spill_dir: str | None = None
    kv_dtype: Literal["bfloat16", "int8"] | None = None
    max_cached_block: int | None = None
    cache_strategy: CacheStrategy = "lru"
    score_decay: float = 0.1
    chunk_size: int | None = None
    backend: Literal["auto", "flash-attn", "triton", "torch", "reference"] = "auto"
    fattn: bool = False
    pin_memory: bool = True
    async_global_stream: bool = True
    faiss: bool = False
    chunk_topk_calc: int | None = None

    path: str | None = None
    tokenizer_path: str | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    quantization: Literal["4bit", "8bit"] | None = None
    trust_remote_code: bool = False
    allow_unlisted: bool = False
    device_map: str | None = None
    tensor_parallel: int = 1

    max_len: int | None = None
    truncation: Literal["suffix", "middle"] | None = None
    conv_type: Literal["mistral-inst", "vicuna", "qwen", "minicpm", "llama-3-inst"] | None = None

    # Newer settings come last, so that positional arguments keep their meaning.
    calibrated_layers: LayersByModel | None = None
    block_scorer: str | Callable[..., Any] | None = None
    cuda_graphs: bool = False
    compile_decoding: bool = False
    best_last: bool = True
    question_first: bool = False
    renew_early: bool = True
    span: int | None = None
    retrieval_heads: tuple[str, ...] | None = None
    chat_template_kwargs: TemplateOptions | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "retrieval_heads":
                value = None if value is None else head_names(value)
            else:
                value = field.default if value is None else convert(field.name, value, field.type)
            object.__setattr__(self, field.name, value)
        check_limits(vars(self))
        if self.block_scorer is not None:
            find_scorer(self.block_scorer)
