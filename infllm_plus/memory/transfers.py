"""Copies of blocks between a device and the host. On CUDA each direction has a stream beside the model's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from infllm_plus.memory.allocation import allocate
from infllm_plus.memory.relay import Relay


class Host:
    """How host memory is allocated, written and read."""

    def __init__(self, pinned: bool, asynchronous: bool) -> None:
        self.pinned = pinned
        self._asynchronous = asynchronous
        self._offloading: dict[torch.device, torch.cuda.Stream] = {}
        self._fetching: dict[torch.device, torch.cuda.Stream] = {}
        self._relays: dict[torch.device, Relay] = {}

    def __reduce__(self) -> tuple:
        return Host, (self.pinned, self._asynchronous)

    def offload(self, target: Tensor, source: Tensor) -> None:
        """`source` must not change afterwards, and `target` may be read only after `settle`."""
        if not (self._asynchronous and source.is_cuda):
            target.copy_(source)
            return
        stream = _stream_in(self._offloading, source.device)
        stream.wait_stream(torch.cuda.current_stream(source.device))
        with torch.cuda.stream(stream):
            if target.is_pinned():
                target.copy_(source, non_blocking=True)
            else:
                relay = self._relays.get(source.device) or self._relays.setdefault(source.device, Relay(stream))
                relay.send(target, source)
        source.record_stream(stream)

    def settle(self) -> None:
        for stream in list(self._offloading.values()):
            stream.synchronize()
        for relay in list(self._relays.values()):
            relay.drain()

    def fetch(self, pool: Tensor, slots: Sequence[int], blocks: Sequence[Tensor]) -> None:
        """Put `blocks` into those slots of `pool`, whose third axis counts them. A GPU gets them in one copy."""
        if not pool.is_cuda:
            for slot, block in zip(slots, blocks, strict=True):
                pool[:, :, slot] = block
            return
        batch = allocate((len(blocks), *blocks[0].shape), pool.dtype, torch.device("cpu"), self.pinned)
        torch.stack(list(blocks), out=batch)
        pool.index_copy_(2, numbers_on(pool.device, slots), self._upload(batch, pool.device).movedim(0, 2))

    def _upload(self, batch: Tensor, device: torch.device) -> Tensor:
        if not self._asynchronous:
            return batch.to(device)
        stream, computing = _stream_in(self._fetching, device), torch.cuda.current_stream(device)
        with torch.cuda.stream(stream):
            arrived = batch.to(device, non_blocking=True)
        computing.wait_stream(stream)
        arrived.record_stream(computing)
        return arrived


def numbers_on(device: torch.device, numbers: Sequence) -> Tensor:
    """Unlike `torch.tensor(..., device=...)`, this does not wait for a GPU."""
    is_cuda = device.type == "cuda"
    return torch.tensor(numbers, dtype=torch.long, device="cpu", pin_memory=is_cuda).to(device, non_blocking=is_cuda)


def _stream_in(streams: dict[torch.device, torch.cuda.Stream], device: torch.device) -> torch.cuda.Stream:
    return streams.get(device) or streams.setdefault(device, torch.cuda.Stream(device))
