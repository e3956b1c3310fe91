"""CUDA graphs: a decoder's thousand small launches for one token, recorded once and replayed as one."""

import gc
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import itemgetter, methodcaller
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infllm_plus.errors import BackendError, first_line
from infllm_plus.memory.allocation import allocate

MOST_GRAPHS = 8
_TRUSTED_CODE = ("torch.nn.", "transformers.models.", "transformers.activations", "transformers.utils.", "infllm_plus.")
_ROUTING = ("Expert", "Moe", "MoE")  # Which experts run depends on the token, and a graph cannot decide.
_PLAIN_TENSORS = (nn.Parameter, Tensor)


class _Graph(NamedTuple):
    recording: torch.cuda.CUDAGraph
    result: Any


class Replays:
    """One graph for each shape of the inputs. They share memory, so use a result before you let go of `lock`."""

    def __init__(self) -> None:
        self.lock = Lock()
        self._modules: list[nn.Module] = []
        self._fingerprint: list[Any] | None = None
        self._is_usable = False
        self._statics: dict[torch.Size, list[Tensor]] = {}  # A shape's first run is a warm-up, and has no graph yet.
        self._graphs: dict[torch.Size, _Graph] = {}
        self._recording_stream: torch.cuda.Stream | None = None
        self._last_stream: torch.cuda.Stream | None = None

    def __reduce__(self) -> tuple:
        return Replays, ()

    def run(self, decoder: nn.Module, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        """What `function(*inputs)` gives. It must launch the same work at every call."""
        self._follow(decoder)
        shape, device = inputs[0].shape, inputs[0].device
        if not self._is_usable or (shape not in self._statics and len(self._statics) >= MOST_GRAPHS):
            return function(*inputs)
        stream = torch.cuda.current_stream(device)
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)
        self._last_stream, is_warm = stream, shape in self._statics
        if not is_warm:
            self._statics[shape] = [allocate(given.shape, given.dtype, device) for given in inputs]
        for static, given in zip(self._statics[shape], inputs, strict=True):
            static.copy_(given)
        with torch.inference_mode(False), torch.no_grad():  # The same for the warm-up, or torch would compile again.
            if not is_warm:
                return function(*self._statics[shape])
            graph = self._graphs.get(shape) or self._graphs.setdefault(shape, self._record(function, shape))
        graph.recording.replay()
        return graph.result

    def _follow(self, decoder: nn.Module) -> None:
        """Drop all graphs if the decoder has changed. A graph runs no Python, so it would miss a new hook or weight."""
        if fingerprint(self._modules) != self._fingerprint:
            self._modules = list(decoder.modules())
            self._fingerprint, self._statics, self._graphs = fingerprint(self._modules), {}, {}
            self._is_usable = obstacle(decoder) is None

    def _record(self, function: Callable[..., Any], shape: torch.Size) -> _Graph:
        statics, recording = self._statics[shape], torch.cuda.CUDAGraph()
        device, was_collecting = statics[0].device, gc.isenabled()
        pool = next((graph.recording.pool() for graph in self._graphs.values()), None)
        if self._recording_stream is None or self._recording_stream.device != device:
            self._recording_stream = torch.cuda.Stream(device)
        gc.disable()  # Freeing an old graph would spoil the recording.
        try:
            # Not torch.cuda.graph, which first collects garbage and empties the allocator's caches.
            with torch.cuda.device(device), torch.cuda.stream(self._recording_stream):
                torch.cuda.current_blas_handle()  # It cannot be made while recording.
                recording.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    return _Graph(recording, function(*statics))
                finally:
                    recording.capture_end()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # No fallback: a failed recording can leave torch's allocator and random numbers unusable.
            cause = first_line(error.__context__ or error)
            raise BackendError(
                f"This model cannot be recorded as a CUDA graph: {cause}. Restart Python, and set cuda_graphs to false."
            ) from error
        finally:
            if was_collecting:
                gc.enable()


def obstacle(decoder: nn.Module) -> str | None:
    """Why a graph of `decoder` might not do what the decoder does."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "there is a global forward hook"
    for name, module in decoder.named_modules():
        code = [type(module), *module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        code += filter(None, [vars(module).get("forward"), getattr(vars(module).get("forward"), "_inner", None)])
        if not all(str(getattr(part, "__module__", "")).startswith(_TRUSTED_CODE) for part in code):
            return f"{name or 'the decoder'} has a hook, an adapter or quantised weights"
        if any(word in type(module).__name__ for word in _ROUTING):
            return f"{name} routes tokens to experts"
        if module.training:
            return "the model is in training mode"
        if any(type(weight) is not nn.Parameter for weight in module.parameters(recurse=False)):
            return f"{name} has split or quantised weights"
    return None


def fingerprint(modules: Sequence[nn.Module]) -> list[Any]:
    """The hooks, forwards, submodules and weight addresses that a recording depends on.

    The card idles while this runs at each token, so its loops are left to `map` and `chain`.
    """
    fields = list(map(vars, modules))
    marks: list[Any] = [*nn.modules.module._global_forward_hooks, *nn.modules.module._global_forward_pre_hooks]
    marks += map(itemgetter("training"), fields)
    marks += map(methodcaller("get", "forward"), fields)
    marks += _members(fields, "_forward_hooks", "_forward_pre_hooks", "_modules")
    return marks + [
        type(tensor) in _PLAIN_TENSORS and tensor.data_ptr() for tensor in _members(fields, "_parameters", "_buffers")
    ]


def _members(fields: Sequence[dict[str, Any]], *tables: str) -> Iterator[Any]:
    filled = filter(None, chain.from_iterable(map(itemgetter(*tables), fields)))
    return chain.from_iterable(map(methodcaller("values"), filled))
