"""Tiny models under the Triton backend, against the same model on a CPU under the reference."""

import tempfile
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from infllm_plus import MemoryCache, patch_model
from infllm_plus.engine.patch import patch_of
from infllm_plus.hf.cache import state_of
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from tests.device_checks import DEVICE, ON_CUDA
from tests.support.runs import assert_close, calibrated, feed, in_calls
from tests.support.tiny import HYBRIDS, TINY, random_ids, tiny_model

# The interpreter takes a second for every few tokens.
SIZES = TINY if ON_CUDA else {**TINY, "n_local": 8, "topk": 1}
RENEWING = {**SIZES, "renew_every": 6, "renew_queries": 2}
CALLS = [300, *[1] * 30, 20, *[1] * 10] if ON_CUDA else [36, *[1] * 9]
CASES = {
    "default": {},
    "int8 store": {"kv_dtype": "int8"},
    "inf-llm": {"type": "inf-llm", "cache_strategy": "lru-s"},
    "origin": {"type": "origin"},
}
if ON_CUDA:
    CASES |= {
        "inf-llm, per head": {"type": "inf-llm", "perhead": True, "max_cached_block": 6},
        "reread": {"type": "reread"},
        "reread, read ahead": {"type": "reread", "read_layers": 2},
        "stream-llm": {"type": "stream-llm"},
        "infinite-lm": {"type": "infinite-lm"},
        "bfloat16 store": {"kv_dtype": "bfloat16"},
        "no initial tokens": {"n_init": 0},
        "no blocks": {"topk": 0},
        "index on the host": {"faiss": True},
        "small block cache": {"max_cached_block": 3},
        "staged copies": {"pin_memory": False},
        "plain copies": {"pin_memory": False, "async_global_stream": False},
        "spilt to disk": {"host_memory": "32KiB", "spill_dir": tempfile.gettempdir()},
        "no graphs": {"cuda_graphs": False},
        "compiled": {"compile_decoding": True},
        "short chunks": {"chunk_size": 20},
        "torch backend": {"backend": "torch"},
    }


def pair(family="llama", **settings):
    ours = patch_model(
        tiny_model(family).to(DEVICE), {**RENEWING, "backend": "triton", "cuda_graphs": True, **settings}
    )
    plain = {**settings, "backend": "reference", "compile_decoding": False}
    theirs = patch_model(tiny_model(family), {**RENEWING, **plain})
    # The interpreter would need 18 s for the 3,000 tokens of a calibration, so there `ours` recalls the heads instead.
    return ours, theirs if ON_CUDA else calibrated(theirs)


def compare(ours, theirs, tolerance=1e-3):
    ids = random_ids(sum(CALLS))
    assert_close(in_calls(ours, ids.to(DEVICE), CALLS).cpu(), in_calls(theirs, ids, CALLS), tolerance)


def check_run(case):
    # A last bit can move a stored number by a whole code.
    compare(*pair(**CASES[case]), tolerance=0.1 if "kv_dtype" in CASES[case] else 1e-3)


def check_family(family):
    ours, theirs = pair(family)
    compare(ours, theirs)
    if ON_CUDA:
        has_experts = any(word in family for word in ("moe", "mixtral", "gpt_oss", "minimax", "llama4"))
        assert has_graph(ours) != (has_experts or family in HYBRIDS)


def has_graph(model):
    return bool(patch_of(model).replays._graphs)


def check_batch():
    """Rows of different lengths share a launch. Beams fork, and prompt lookup crops."""
    ours, theirs = pair()
    ids = random_ids(CALLS[0], rows=2)
    mask = torch.ones_like(ids)
    mask[1, :-6] = 0
    ways = [(2, {}), (2, {"num_beams": 3}), (1, {"prompt_lookup_num_tokens": 4})]
    for rows, options in ways if ON_CUDA else ways[:1]:
        got, expected = (
            model.generate(
                ids[:rows].to(model.device),
                attention_mask=mask[:rows].to(model.device),
                max_new_tokens=40 if ON_CUDA else 8,
                do_sample=False,
                **options,
            ).tolist()
            for model in (ours, theirs)
        )
        assert got == expected, options


def check_changed_model():
    """A graph must follow a new weight, and give way to a hook."""
    models = pair()
    compare(*models)
    for model in models:
        model.model.layers[0].mlp.up_proj.weight.data = model.model.layers[0].mlp.up_proj.weight.flip(0)
    compare(*models)
    assert has_graph(models[0])
    for model in models:
        model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: -output)
    compare(*models)
    assert not has_graph(models[0])


def check_threads():
    ours, theirs = pair()
    texts = [random_ids(sum(CALLS), seed) for seed in range(3)]

    def run(ids):
        with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
            return in_calls(ours, ids.to(DEVICE), CALLS).cpu()

    compare(ours, theirs)
    with ThreadPoolExecutor(3) as pool:
        for ids, got in zip(texts, pool.map(run, texts), strict=True):
            assert_close(got, in_calls(theirs, ids, CALLS), 1e-3)


def check_pinning():
    """The store is really pinned, and a reset gives it back while copies may still be under way."""
    ours, theirs = pair()
    cache = MemoryCache(ours)
    for _ in range(3):
        feed(ours, cache, random_ids(2000).to(DEVICE), read_only=True, logits_to_keep=1)
        stored = [held.tensor for held in state_of(cache).sequences[0].method.held() if not held.on_device]
        assert stored and all(tensor.is_pinned() for tensor in stored)
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in stored]
        del stored
        cache.reset()
        assert not any(storage() for storage in storages)
    compare(ours, theirs)


class Waits(TorchFunctionMode):
    """Notes the calls that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "cpu", "__bool__", "__int__", "__float__", "equal", "nonzero"):
            self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def check_decoding_is_lean():
    """Between selections nothing waits, not even an eviction. A plain token takes two kernels a layer or one graph."""
    from triton.runtime.jit import KernelInterface

    model, _ = pair(renew_every=100, renew_early=False)
    cache, ids = MemoryCache(model), random_ids(200).to(DEVICE)
    evicts_at = 84 if ON_CUDA else 36
    in_calls(model, ids[:, : evicts_at + 1], [evicts_at - 3, 1, 1, 1, 1], cache)
    launches, start = [], KernelInterface.__getitem__

    def counted(kernel, grid):
        launches.append(kernel.fn.__name__)
        return start(kernel, grid)

    with patch.object(KernelInterface, "__getitem__", counted), Waits() as waits:
        feed(model, cache, ids[:, :1])
        assert Counter(launches) == ({} if ON_CUDA else {"_decode": 2, "_join": 2}), launches
        if ON_CUDA:
            torch.cuda.set_sync_debug_mode("error")
        try:
            in_calls(model, ids[:, : 84 if ON_CUDA else 8], 1, cache)
        finally:
            if ON_CUDA:
                torch.cuda.set_sync_debug_mode("default")
    assert "_quantize" in launches and not waits.names, waits.names
    if ON_CUDA:
        with torch.profiler.profile() as profile:
            model(ids[:, :1], **{CACHE_ARGUMENT: cache})
        calls = Counter(event.name for event in profile.events())
        assert calls["cudaGraphLaunch"] == 1, calls
        assert 0 < sum(count for name, count in calls.items() if "LaunchKernel" in name) <= 25, calls
