"""Measuring the most tensor memory that is alive at once."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    """Counts every storage that an op returns inside the block, for as long as it lives."""

    def __init__(self, model, earlier=()):
        super().__init__()
        self.peak = self._alive = 0
        self._seen = {}
        self._count([*model.parameters(), *model.buffers(), *earlier])

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.logsumexp.default:  # It makes a shifted copy of its input, which no op returns.
            self._count([torch.empty_like(args[0])])
        result = op(*args, **kwargs or {})
        self._count([result] if isinstance(result, torch.Tensor) else tree_leaves(result))
        return result

    def _count(self, results):
        for storage in (result.untyped_storage() for result in results if isinstance(result, torch.Tensor)):
            if id(storage) not in self._seen:
                self._seen[id(storage)] = weakref.finalize(storage, self._release, id(storage), storage.nbytes())
                self._alive += storage.nbytes()
        self.peak = max(self.peak, self._alive)

    def _release(self, key, size):
        del self._seen[key]
        self._alive -= size
