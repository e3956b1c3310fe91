"""A pretend CUDA card, so that the code for a GPU runs on a machine without one.

    with pretend_card() as card:
        model = patch_model(tiny_model().to("cuda"), TINY, backend="torch")
        model(random_ids(100).to("cuda"))
        print(card.waits)

Its tensors are CPU tensors that say that they lie on cuda:0. Mixing them with others raises as it does on CUDA, and
each wait for the card is noted. All work is done at once, so it shows neither speed nor a race between streams.
"""

import sys
from contextlib import ExitStack, contextmanager

import pytest
import torch

from infllm_plus.ops.rope import NO_ROTATION
from tests.support.pretend_card.card import Card
from tests.support.pretend_card.runtime import stand_ins
from tests.support.pretend_card.threads import on_every_thread

# These packages remember what they have learnt of the machine in functools caches.
_REMEMBERING = ("infllm_plus.", "transformers.utils.", "transformers.integrations.", "torch.utils._triton")


@contextmanager
def pretend_card(*, default_device=False, **description):
    """Yields the `Card`, whose fields are the keywords. `default_device` calls `torch.set_default_device("cuda")`.

    The test is skipped where torch sees a real card.
    """
    if torch.cuda.is_available():
        pytest.skip("a pretend card cannot stand beside another card")
    card = Card(**description)
    with ExitStack() as stack:
        _forget_the_machine()
        stack.callback(_forget_the_machine)
        stack.enter_context(stand_ins(card))
        stack.enter_context(on_every_thread(card))
        stack.callback(torch.set_default_device, None)
        if default_device:
            torch.set_default_device("cuda")
        yield card


def _forget_the_machine():
    NO_ROTATION._placed.clear()  # The one global of the product that keeps a tensor for each device.
    for name, module in list(sys.modules.items()):
        if module is not None and name.startswith(_REMEMBERING):
            for value in list(vars(module).values()):
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()
