"""Copies of blocks between a device and the host. On CUDA each direction has a stream beside the model's."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from infllm_plus.memory.allocation import allocate, map_pages
from infllm_plus.memory.pinning import PinnablePages, Pinner, release_staging_memory
from infllm_plus.memory.staging import StagingBuffer

_Streams = dict[torch.device, torch.cuda.Stream]


class Host:
    """How host memory is allocated, written and read."""

    def __init__(self, pinned: bool, asynchronous: bool) -> None:
        self._settings = pinned, asynchronous
        self.pinned = pinned  # Until the system refuses.
        self._asynchronous = asynchronous
        self._offloading: _Streams = {}
        self._fetching: _Streams = {}
        self._staging_buffers: dict[torch.device, StagingBuffer] = {}
        self._has_staged = False
        self._pinner = Pinner(partial(_synchronize, self._offloading, self._fetching))

    def __reduce__(self) -> tuple:
        return Host, self._settings

    def allocate_pinned(self, shape: Sequence[int], like: Tensor) -> tuple[Tensor, Future]:
        """The tensor may be written once the future has gone through `finish_pinning`."""
        pages, tensor = map_pages(shape, like.dtype, PinnablePages)
        return tensor, self._pinner.pin(pages, like.device)

    def finish_pinning(self, pinning: Future) -> None:
        if (refusal := pinning.result()) and self.pinned:
            self.pinned = False
            warnings.warn(
                f"The system will pin no more host memory ({refusal}), as happens under WSL. Further blocks are "
                "stored unpinned, which is slower and gives the same output. Set pin_memory to false to silence this.",
                stacklevel=1,
            )

    def offload(self, target: Tensor, source: Tensor) -> None:
        """Start a copy to the host. `source` must not change afterwards, and `target` is ready only after `settle`."""
        if not (self._asynchronous and source.is_cuda):
            target.copy_(source)
            return
        stream = _stream_in(self._offloading, source.device)
        stream.wait_stream(torch.cuda.current_stream(source.device))
        with torch.cuda.stream(stream):
            if target.is_pinned():
                target.copy_(source, non_blocking=True)
            else:
                staging = self._staging_buffers.get(source.device) or self._staging_buffers.setdefault(
                    source.device, StagingBuffer(stream)
                )
                staging.send(target, source)
                self._has_staged = True
        source.record_stream(stream)

    def settle(self) -> None:
        _synchronize(self._offloading)
        for staging in list(self._staging_buffers.values()):
            staging.drain()

    def release(self) -> None:
        """When the last cache has gone, give back the pinned memory through which its blocks passed."""
        if self._has_staged:
            self._has_staged = False
            self.settle()
            release_staging_memory()

    def fetch(self, pool: Tensor, slots: Sequence[int], blocks: Sequence[Tensor]) -> None:
        """Copy `blocks`, each [2, KV heads, size, head_dim], into `pool` [2, KV heads, slots, size, head_dim]."""
        if not pool.is_cuda:
            for slot, block in zip(slots, blocks, strict=True):
                pool[:, :, slot] = block
            return
        if not self._asynchronous:
            arrived = torch.stack(list(blocks)).to(pool.device)
        else:
            stream, computing = _stream_in(self._fetching, pool.device), torch.cuda.current_stream(pool.device)
            with torch.cuda.stream(stream):
                arrived = self._upload(blocks, pool.device)
            computing.wait_stream(stream)
            arrived.record_stream(computing)
        pool.index_copy_(2, numbers_on(pool.device, slots), arrived.movedim(0, 2))

    def _upload(self, blocks: Sequence[Tensor], device: torch.device) -> Tensor:
        """The card takes pinned blocks from where they lie. Others are gathered first, and go in one copy."""
        shape, dtype = (len(blocks), *blocks[0].shape), blocks[0].dtype
        arrived = allocate(shape, dtype, device)
        if blocks[0].is_contiguous() and all(block.is_pinned() for block in blocks):
            torch._foreach_copy_(arrived.unbind(), list(blocks), non_blocking=True)
            return arrived
        batch, self._has_staged = allocate(shape, dtype, torch.device("cpu"), self.pinned), True
        return arrived.copy_(torch.stack(list(blocks), out=batch), non_blocking=True)


def numbers_on(device: torch.device, numbers: Sequence | Tensor) -> Tensor:
    """Whole numbers as a tensor on `device`. Unlike `torch.tensor(..., device=...)`, it does not wait for a GPU."""
    on_host = torch.as_tensor(numbers, dtype=torch.long, device="cpu")
    if device.type != "cuda":
        return on_host.to(device)
    return allocate(on_host.shape, torch.long, on_host.device, pinned=True).copy_(on_host).to(device, non_blocking=True)


def _stream_in(streams: _Streams, device: torch.device) -> torch.cuda.Stream:
    return streams.get(device) or streams.setdefault(device, torch.cuda.Stream(device))


def _synchronize(*directions: _Streams) -> None:
    for streams in directions:
        for stream in list(streams.values()):
            stream.synchronize()
