"""CUDA's rules for each aten operator: which devices it may mix, and whether the host must wait for it."""

from functools import cache

import torch
from torch import Tensor

from tests.support.pretend_card.card import DEVICE
from tests.support.pretend_card.kernels import KERNELS

# The host needs a value from the card, as the result or to know the result's size.
_WAITING = {
    "_local_scalar_dense": "item",
    **{name: name for name in ("equal", "allclose", "nonzero", "masked_select", "bincount")},
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive"), "unique"),
}
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_MIXED = "Expected all tensors to be on the same device, but {} found at least two devices, {} and cpu!"


def run(card, operator, args, kwargs):
    name, tensors = operator._opname, _tensors((*args, *kwargs.values()))
    on_host = [tensor for tensor in tensors if not card.holds(tensor)]
    if len(on_host) == len(tensors):
        return operator(*args, **kwargs)
    is_launch = not (operator.is_view or "empty" in name)
    card.launches += is_launch
    if name in ("copy_", "_foreach_copy_"):
        _note_copies(card, *args, **kwargs)
        return operator(*args, **kwargs)
    if name == "fill_" and not card.holds(args[0]):  # A CPU assigns a 0-dim tensor like this, where CUDA copies it.
        _note_copies(card, *args)
        return operator(*args, **kwargs)
    if name in _INDEXING:
        _check_indexing(card, operator, *args[:3])
    elif on_host:
        _check_scalars(card, operator, on_host, args, kwargs)
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in _WAITING:
        card.wait(_WAITING[name])
    elif operator is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None:
        card.wait(name)
    if card.thread.launch_error and is_launch:
        status, card.thread.launch_error = card.thread.launch_error, None
        raise torch.AcceleratorError(f"CUDA error: {status.text}")

    kernel = KERNELS.get(name)
    result = kernel(card, *args, **kwargs) if kernel else operator(*args, **kwargs)
    for tensor in _tensors((result,)):
        card.take(tensor)
    return result


@cache
def is_composite(operator):
    """Such an operator is made of others. It arrives whole only under inference mode."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _note_copies(card, targets, sources, non_blocking=False):
    for target, source in zip(_tensors((targets,)), _tensors((sources,)), strict=True):
        if (to_card := card.holds(target)) != card.holds(source):
            card.note_copy(source if to_card else target, to_card, non_blocking)


def _check_scalars(card, operator, on_host, args, kwargs):
    """A 0-dim CPU tensor goes to a kernel as a number, so it can be read but not written."""
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    written = _tensors(given.get(argument.name) for argument in schema if argument.is_write)
    if any(tensor.ndim for tensor in on_host) or not all(map(card.holds, written)):
        raise RuntimeError(_MIXED.format(operator, DEVICE))


def _check_indexing(card, operator, indexed, indices, values=None):
    """Indices may lie on the host. torch then copies them to the card, and that copy blocks."""
    if not card.holds(indexed) or (values is not None and values.ndim and not card.holds(values)):
        raise RuntimeError(_MIXED.format(operator, DEVICE))
    indices = _tensors(indices)
    is_host_number = values is not None and not card.holds(values)
    if is_host_number and len(indices) == 1 and indices[0].dtype == torch.bool and card.holds(indices[0]):
        return  # It becomes masked_fill_.
    for index in indices:
        if not card.holds(index):
            card.wait("copy to the card")
        elif index.dtype == torch.bool:
            card.wait("nonzero")
