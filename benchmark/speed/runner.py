"""One contender's model and cache. It lives in a process of its own, so its peak memory is its own."""

import gc
from dataclasses import asdict
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from benchmark.costs import memory_figures, reset_peaks
from benchmark.provenance import describe_environment
from benchmark.setups import TYPES
from benchmark.speed.attention import AttentionProbe, attention_kernels, try_first_attention
from benchmark.speed.clock import timed
from benchmark.speed.contenders import ALL_MISS, NO_CONTEXT, OFFLOADED, Contender, Workload
from benchmark.speed.shapes import SHAPES
from infllm_plus.config import Config
from infllm_plus.engine.patch import require_patch
from infllm_plus.errors import InputError
from infllm_plus.hf.cache import MemoryCache, state_of
from infllm_plus.hf.patch import patch_model, unpatch_model
from infllm_plus.loading import load_model
from infllm_plus.loading.placement import choose_dtype
from infllm_plus.methods.inf_llm_plus import InfLLMPlus
from infllm_plus.methods.span import SpanLayer
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.text.tokens import encode_text

CPU_WARM_UP_TOKENS = 256
WARM_UP_NEW_TOKENS = 3
GPU_WARM_UP_NEW_TOKENS = 70
NO_CONTEXT_ROW = 64


class Runner:
    def __init__(self, contender: Contender, workload: Workload) -> None:
        if workload.threads:
            torch.set_num_threads(workload.threads)
        torch.manual_seed(workload.seed)
        self.contender, self.method = contender, contender.setup.method
        self.model, self.ids = _load(contender.setup.config, workload)
        loaded = require_patch(self.model)
        self.sizes = loaded.sizes
        if self.method in TYPES:
            patch = require_patch(patch_model(self.model, contender.setup.patch_config(loaded.trained_window)))
            self.config, self.sizes = patch.config, patch.sizes
        else:
            self.config = loaded.config
            unpatch_model(self.model)
        self.cached: dict[str, Any] = {}
        self.chunks: list[torch.Tensor] = []
        self.in_one_call, self.reads_with_cudnn = workload.in_one_call, contender.cudnn
        self.attention: dict[str, str] = {}
        self._warm_up()

    def begin(self, length: int | None = None) -> int:
        """Start a new sequence, and return the number of turns that reading it takes."""
        ids = self.ids[:, :length]
        self.cached, self.token = {}, ids[:, -1:]
        gc.collect()
        if self.method in TYPES:
            self.cached = {CACHE_ARGUMENT: MemoryCache(self.model)}
        elif self.method != NO_CONTEXT:
            self.cached = {CACHE_ARGUMENT: DynamicCache(config=self.model.config, offloading=self.method == OFFLOADED)}
        if self.contender.decode_only and self.method in TYPES:
            self.chunks = []
            timed(lambda: self._forward(ids[:, -2 * self.sizes.span :]))
        elif self.contender.decode_only:
            self.chunks = []
            self._fill_with_noise(ids.shape[1])
        elif self.method == NO_CONTEXT or (self.method in TYPES and not self.in_one_call):
            # Cut back from the end, as the default type cuts one long call.
            size = max(1, self.sizes.chunk_size // self.sizes.exc_block_size) * self.sizes.exc_block_size
            self.chunks = [ids[:, max(0, end - size) : end] for end in range(ids.shape[1], 0, -size)]
        else:
            self.chunks = [ids]  # In one call the stock model needs no mask, and is at its fastest.
        return len(self.chunks)

    def read(self) -> tuple[float, float]:
        chunk = self.chunks.pop()
        if self.method == NO_CONTEXT:
            return timed(lambda: self._read_in_short_rows(chunk))
        options = {"read_only": True} if self.chunks else {}
        with attention_kernels(self.reads_with_cudnn):
            return timed(lambda: self._forward(chunk, **options))

    def decode(self) -> tuple[float, float]:
        if self.contender.setup.label == ALL_MISS:
            self._empty_block_caches_before_a_renewal()
        with attention_kernels(self.contender.cudnn):
            return timed(lambda: self._forward(self.token))

    def details(self) -> dict[str, Any]:
        details = {"dtype": str(self.model.dtype).removeprefix("torch."), "config": asdict(self.config)}
        if self.method in TYPES:
            details |= {"sizes": asdict(self.sizes), "cache": asdict(self.cached[CACHE_ARGUMENT].stats())}
        details |= {"attention": self.attention} if self.attention else {}
        return details | memory_figures() | describe_environment(self.model)

    def _forward(self, ids: torch.Tensor, **options: Any) -> None:
        logits = self.model(ids, logits_to_keep=1, use_cache=bool(self.cached), **self.cached, **options).logits
        self.token = logits[-1:, -1:].argmax(-1)

    def _empty_block_caches_before_a_renewal(self) -> None:
        state = state_of(self.cached[CACHE_ARGUMENT])
        assert state is not None
        for sequence in state.sequences:
            renews = (
                isinstance(method := sequence.method, InfLLMPlus) and sequence.length == method.selector.state.renew_at
            )
            for layer in method.layers if renews else ():
                if isinstance(layer, SpanLayer):
                    layer.forget_cached_blocks()

    def _read_in_short_rows(self, chunk: torch.Tensor) -> None:
        """The same matrix products as reading, with next to no attention."""
        ragged = chunk.shape[1] % NO_CONTEXT_ROW
        for rows in (chunk[:, :ragged], chunk[:, ragged:].reshape(-1, NO_CONTEXT_ROW)):
            if rows.numel():
                self._forward(rows)

    def _fill_with_noise(self, length: int) -> None:
        """Dense attention takes the same time whatever its keys are."""
        sample = DynamicCache(config=self.model.config)
        with torch.no_grad():
            self.model(self.token, **{CACHE_ARGUMENT: sample})
        for index, layer in enumerate(sample.layers):
            keys, values = (torch.randn_like(x.expand(-1, -1, length, -1)) for x in (layer.keys, layer.values))
            self.cached[CACHE_ARGUMENT].update(keys, values, index)

    def _warm_up(self) -> None:
        # A GPU compiles kernels on first use, so it reads far enough to evict and select, and decodes past a renewal.
        for _ in range(self.begin(2 * self.sizes.span if torch.cuda.is_available() else CPU_WARM_UP_TOKENS)):
            self.read()
        renews_on_gpu = torch.cuda.is_available() and self.method in TYPES
        for _ in range(GPU_WARM_UP_NEW_TOKENS if renews_on_gpu else WARM_UP_NEW_TOKENS):
            self.decode()
        if self.contender.cudnn is not None:
            self._try_attention()
        self.cached = {}
        gc.collect()
        reset_peaks()

    def _try_attention(self) -> None:
        """Note which kernels the stock model gets, and let cuDNN build its plan for the whole length off the clock."""
        with AttentionProbe() as probe:
            self.decode()
        decoding = probe.kernel
        if not self.contender.decode_only:
            self.begin()
            self.reads_with_cudnn, self.attention["reading"] = try_first_attention(lambda: self._forward(self.ids))
        self.attention["decoding"] = decoding


def _load(config: Config, workload: Workload) -> tuple[Any, torch.Tensor]:
    """A patched model, and the tokens to read. A haystack that is too short is repeated."""
    if workload.shape is None:
        model, tokenizer = load_model(config)
        ids = encode_text(tokenizer, workload.haystack)
        if not ids:
            raise InputError("The haystack is empty. Give a text file with --haystack, or leave the option out.")
        return model, torch.tensor([(ids * -(-workload.length // len(ids)))[: workload.length]], device=model.device)
    hf_config = LlamaConfig(**SHAPES[workload.shape])
    # Drawn first, so that they do not depend on the weights' dtype.
    random_ids = torch.randint(hf_config.vocab_size, (1, workload.length), device="cpu")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(hf_config, dtype=choose_dtype(config, hf_config)).eval()
    return patch_model(model, config), random_ids.to(model.device)
