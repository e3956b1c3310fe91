"""The pretend card itself: it must refuse what CUDA refuses, and see every wait."""

import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from importlib.util import find_spec

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from infllm_plus.ops.choosing import choose_backend
from tests.support.pretend_card import pretend_card
from tests.support.runs import assert_close

CUDA = torch.device("cuda", 0)
both_grad_modes = pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])


def operands():
    return torch.arange(4.0, device="cuda"), torch.arange(4.0), torch.zeros(4, pin_memory=True)


def test_tensors_say_where_they_lie():
    with pretend_card():
        there, here, pinned = operands()
        on_card = [there[1:], there + 1, here.cuda(), here.to(0), here.type_as(there), there.new_tensor([1])]
        on_card += [deepcopy(there), torch.zeros_like(here, device=CUDA), torch.nn.Linear(2, 2).to(0).weight]
        for tensor in on_card:
            assert (tensor.device, tensor.is_cuda, tensor.is_cpu) == (CUDA, True, False)
        for tensor in (here, pinned, there.cpu(), there.to(here), there.new_zeros(2, device="cpu")):
            assert (tensor.device.type, tensor.is_cuda, tensor.is_cpu) == ("cpu", False, True)
        assert there.to("cuda") is there and pinned[1:].is_pinned() and not here.is_pinned()


def test_the_default_device_places_what_names_none():
    with pretend_card(default_device=True):
        assert torch.ones(2).is_cuda and torch.tensor([1]).is_cuda and torch.ones(2, device="cpu").is_cpu
        with torch.device("cpu"):
            assert torch.ones(2).is_cpu
        assert torch.get_default_device() == CUDA


@both_grad_modes
def test_a_mix_of_devices_raises(grad_mode):
    with pretend_card(), grad_mode():
        there, here, _ = operands()
        for mix in (
            lambda: there + here,
            lambda: there @ here,
            lambda: torch.cat([there, here]),
            lambda: torch.equal(there, here),
            lambda: here[there.long()],
            lambda: there.index_select(0, here.long()),
            lambda: there.index_put_((there.long(),), here),
            lambda: here[0].add_(there[0]),
            lambda: torch.add(there, there, out=here),
        ):
            with pytest.raises(RuntimeError, match="two devices"):
                mix()
        with pytest.raises(TypeError, match="numpy"):
            there.numpy()
        with pytest.raises(RuntimeError, match="generator"):
            torch.randn(2, device="cuda", generator=torch.Generator())
        for allowed in (there * here[1], there[here.long()], there.clone().copy_(here)):
            assert allowed.is_cuda and allowed.tolist() == [0, 1, 2, 3]


@both_grad_modes
def test_each_wait_is_noted_once(grad_mode):
    with pretend_card() as card, grad_mode():
        there, here, pinned = operands()
        waiting = {
            "item": [there[0].item, lambda: bool(there[0]), lambda: float(there[0])],
            "tolist": [there.tolist],
            "equal": [lambda: torch.equal(there, there)],
            "nonzero": [there.nonzero, lambda: there[there > 1], lambda: torch.where(there > 1)],
            "copy to the host": [there.cpu, lambda: pinned.copy_(there), lambda: here.copy_(there, non_blocking=True)],
            "copy to the card": [pinned.cuda, lambda: torch.tensor([1], device="cuda"), lambda: there[[0, 1]]],
            "stream synchronize": [torch.cuda.Stream().synchronize],
            "event synchronize": [torch.cuda.current_stream().record_event().synchronize],
            "device synchronize": [torch.cuda.synchronize],
        }
        for cause, actions in waiting.items():
            for action in actions:
                card.waits.clear()
                action()
                assert [(wait.cause, wait.module) for wait in card.waits] == [(cause, __name__)]

        card.waits.clear()
        pinned.copy_(there * 2, non_blocking=True).to("cuda", non_blocking=True)
        there[there > 1], there[:2] = 0, 1
        torch.cuda.Stream().wait_stream(torch.cuda.current_stream())
        assert here.tolist() and here.sum().item() and there.to("cpu", non_blocking=True).is_pinned()
        assert card.waits == []


def test_other_threads_see_the_card():
    def work():
        seen.append((there.is_cuda, torch.empty(2, pin_memory=True).is_pinned(), there.sum().item()))

    seen = []
    with ThreadPoolExecutor(1) as older_pool:
        older_pool.submit(int).result()
        with pretend_card() as card:
            there = torch.ones(2, device="cuda")
            older_pool.submit(work).result()
            (thread := threading.Thread(target=work)).start()
            thread.join()
    assert seen == [(True, True, 2)] * 2
    assert (len(card.waits), len(card.background_waits)) == (0, 2)


def test_the_card_s_memory_is_counted_and_runs_out():
    with pretend_card(memory=1000):
        kept = torch.empty(150, device="cuda")[:1]
        assert torch.cuda.mem_get_info() == (400, 1000)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(150, device="cuda")
        del kept
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 600)


def test_torch_rounds_pinned_memory_up_and_keeps_it():
    with pretend_card(pin_limit=1500) as card:
        torch.empty(600, dtype=torch.uint8, pin_memory=True)
        torch.empty(1000, dtype=torch.uint8).pin_memory()  # It takes the block that the first has left.
        assert card.pinned.bytes == 1024
        with pytest.raises(RuntimeError, match="CUDA error: out of memory"):
            torch.empty(500, dtype=torch.uint8, pin_memory=True)
        torch.accelerator.empty_host_cache()
        assert card.pinned.bytes == 0


def test_registered_memory_is_pinned_until_it_is_unregistered():
    with pretend_card(pin_limit=1000) as card:
        cudart, first, second = torch.cuda.cudart(), torch.zeros(150), torch.zeros(150)
        torch.cuda.check_error(cudart.cudaHostRegister(first.data_ptr(), first.nbytes, 0))
        there = first[10:].to("cuda", non_blocking=True)
        assert first.is_pinned() and (card.pinned.bytes, card.waits) == (600, [])

        with pytest.raises(torch.cuda.CudaError, match="out of memory"):
            torch.cuda.check_error(cudart.cudaHostRegister(second.data_ptr(), second.nbytes, 0))
        with pytest.raises(RuntimeError, match="out of memory"):  # The thread's next kernel finds that error.
            there.add_(1)
        there.add_(1)

        assert cudart.cudaHostUnregister(first.data_ptr()) == cudart.cudaError.success
        assert not first.is_pinned() and card.pinned.bytes == 0
        assert cudart.cudaHostUnregister(first.data_ptr()) != cudart.cudaError.success


def states(dtype=torch.float16, kv_heads=4):
    generator = torch.Generator().manual_seed(0)
    shapes = (4, 3), (kv_heads, 7), (kv_heads, 7)
    return [torch.randn(1, *shape, 8, generator=generator).to(dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("kernel", "options", "diagonal", "lse_shape"),
    [
        ("flash", (), 4, (1, 4, 3)),
        ("efficient", (None, True), 0, (1, 4, 32)),
        ("cudnn", (None, True), 0, (1, 4, 3, 1)),
    ],
)
def test_each_attention_kernel_has_its_own_mask_and_log_sum_exp(kernel, options, diagonal, lse_shape):
    queries, keys, values = (part.float() for part in states())
    seen = torch.ones(3, 7, dtype=torch.bool).tril(diagonal)
    with pretend_card():
        attend = getattr(torch, f"_scaled_dot_product_{kernel}_attention")
        output, lse, *_ = attend(*(part.cuda() for part in states()), *options, is_causal=True, scale=0.5)
        assert output.is_cuda and lse.is_cuda and lse.shape == lse_shape
    assert_close(output.float(), scaled_dot_product_attention(queries, keys, values, seen, scale=0.5), 2e-3)
    assert_close(lse.flatten(2)[..., :3], (queries @ keys.mT / 2).masked_fill(~seen, -torch.inf).logsumexp(3))


@pytest.mark.parametrize(
    ("description", "dtype", "cause"),
    [
        ({"flash": False}, torch.float16, "not enabled"),
        ({"capability": (7, 5)}, torch.float16, "Ampere"),
        ({}, torch.float32, "fp16 and bf16"),
    ],
)
def test_the_flash_kernel_refuses_what_it_cannot_do(description, dtype, cause):
    with pretend_card(**description), pytest.raises(RuntimeError, match=cause):
        torch._scaled_dot_product_flash_attention(*(part.cuda() for part in states(dtype)))


def test_the_efficient_kernel_refuses_shared_heads_and_an_unaligned_bias():
    attend = torch._scaled_dot_product_efficient_attention
    with pretend_card():
        with pytest.raises(RuntimeError, match="heads"):
            attend(*(part.cuda() for part in states(kv_heads=2)), None, True)
        with pytest.raises(RuntimeError, match="aligned"):
            attend(*(part.cuda() for part in states()), torch.zeros(1, 4, 3, 7, device="cuda").half(), True)


def test_it_leaves_no_trace_even_after_an_error():
    def machine():
        holders = torch.cuda, torch.accelerator, torch.Tensor, threading.Thread, ThreadPoolExecutor
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return [dict(vars(holder)) for holder in holders], modes, find_spec("triton"), torch.get_default_device()

    before = machine()
    with pytest.raises(ZeroDivisionError), pretend_card(default_device=True):
        there = torch.ones(2)
        choose_backend("reference", False, CUDA, torch.float32, 16)
        assert find_spec("triton") is None
        raise ZeroDivisionError
    assert machine() == before
    assert there.is_cpu and choose_backend.cache_info().currsize == 0
