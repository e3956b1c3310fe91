"""The Python calls that name a device or ask for one. A build of torch without CUDA must never see its name."""

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from tests.support.pretend_card.card import DEVICE, is_card

_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_ANSWERS = {
    Tensor.device.__get__: DEVICE,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}


def call(card, function, args, kwargs):
    if function in _ANSWERS and card.holds(args[0]):
        return _ANSWERS[function]
    if function in _METHODS:
        return _METHODS[function](card, *args, **kwargs)
    if function in _HOST_ONLY and card.holds(args[0]):
        raise _HOST_ONLY[function](f"{function.__name__} cannot take a tensor on {DEVICE}. Copy it to the host first.")
    if function is torch.device or function is torch._C._nn._parse_to:
        if args and isinstance(args[0], int):  # A bare number means a device of the machine's accelerator.
            args = (f"cuda:{args[0]}", *args[1:])
        return function(*args, **kwargs)
    device = kwargs.get("device")
    if device is None and function in _device_constructors():
        device = _default_device()
    if function in _FROM_DATA and args and isinstance(args[0], Tensor):
        copy = function is torch.tensor or bool(kwargs.get("copy"))
        return _move(card, args[0], device, kwargs.get("dtype"), copy=copy)
    if device is None and not kwargs.get("pin_memory"):
        return function(*args, **kwargs)
    return _create(card, function, args, kwargs, device)


def _default_device():
    """torch's own mode for it lies below ours, and would fill the device in too late."""
    return next((mode.device for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)), None)


def _create(card, function, args, kwargs, device):
    like = args[0] if args and isinstance(args[0], Tensor) else None
    on_card = is_card(device) if device is not None else like is not None and card.holds(like)
    pinned = kwargs.get("pin_memory")
    if on_card and pinned:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if on_card and kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    with card.unwatched():
        result = function(*args, **kwargs | {"device": "cpu" if on_card else device})
    if on_card and function in _FROM_DATA:
        return _move(card, result, DEVICE)
    return card.take(result) if on_card else card.pinned.take(result) if pinned else result


def _move(card, tensor, device=None, dtype=None, non_blocking=False, copy=False, memory_format=torch.preserve_format):
    options = {"dtype": dtype, "memory_format": memory_format}
    from_card = card.holds(tensor)
    to_card = from_card if device is None else is_card(device)
    if from_card == to_card:
        return tensor.to(None if to_card else device, copy=copy, **options)
    with card.unwatched():
        moved = tensor.to("cpu" if to_card else device, copy=True, **options)
    if moved.is_meta:
        return moved
    if from_card and non_blocking:
        card.pinned.take(moved)  # torch pins the target of such a copy itself.
    card.note_copy(tensor if to_card else moved, to_card, non_blocking)
    return card.take(moved) if to_card else moved


def _to(card, tensor, *args, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (DEVICE if card.holds(args[0]) else args[0].device, args[0].dtype, *args[1:])
    elif args and isinstance(args[0], torch.dtype):
        args = (None, *args)
    return _move(card, tensor, *args, **kwargs)


def _cuda(card, tensor, device=None, non_blocking=False, **options):
    return _move(card, tensor, DEVICE if device is None else device, non_blocking=non_blocking, **options)


def _pin_memory(card, tensor):
    if card.holds(tensor):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return tensor if card.pinned.is_pinned(tensor) else card.pinned.take(tensor.clone())


def _new_tensor(card, tensor, data, dtype=None, device=None, **options):
    device = device or (DEVICE if card.holds(tensor) else tensor.device)
    return call(card, torch.tensor, (data,), {"dtype": dtype or tensor.dtype, "device": device, **options})


def _tolist(card, tensor):
    if card.holds(tensor):
        card.wait("tolist")
    with card.unwatched():
        return tensor.tolist()


def _numpy(card, tensor, force=False):
    if card.holds(tensor) and not force:
        raise TypeError(f"can't convert {DEVICE} device type tensor to numpy. Use Tensor.cpu() first.")
    return _move(card, tensor, "cpu").numpy(force=force)


def _deepcopy(card, tensor, memo):
    with card.unwatched():
        twin = tensor.__deepcopy__(memo)
    return card.take(twin) if card.holds(tensor) else twin


_METHODS = {
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda card, tensor, **options: _move(card, tensor, "cpu", **options),
    Tensor.pin_memory: _pin_memory,
    Tensor.is_pinned: lambda card, tensor: card.pinned.is_pinned(tensor),
    Tensor.new_tensor: _new_tensor,
    Tensor.tolist: _tolist,
    Tensor.numpy: _numpy,
    Tensor.__deepcopy__: _deepcopy,
}
_HOST_ONLY = {Tensor.__array__: TypeError, torch._scaled_dot_product_flash_attention_for_cpu: NotImplementedError}
