"""How much of a system prompt `reread` keeps in view, and what that takes."""

from dataclasses import replace

import pytest

from infllm_plus import InputError
from infllm_plus.engine.admission import current_plan
from infllm_plus.engine.patch import require_patch
from infllm_plus.methods.step import Marks
from infllm_plus.methods.view import frame_at
from infllm_plus.plan.shape import Workload
from tests.support.runs import patched


# The span is 76 of a trained window of 128, with 4 initial tokens and 24 for the passages.
@pytest.mark.parametrize(
    ("opening", "shown", "extra", "room"), [(0, 4, 0, 24), (30, 30, 26, 24), (68, 68, 52, 12), (69, 4, 0, 24)]
)
def test_an_opening_widens_the_view_then_takes_room_and_at_last_is_searched(opening, shown, extra, room):
    frame = frame_at(require_patch(patched("reread")).setup, 1000, range(0), Marks(opening_end=opening))
    assert (frame.empty.lead, frame.empty.extra, frame.room) == ((range(shown),), extra, room)
    assert frame.hidden == range(shown, frame.empty.window)


def test_a_new_opening_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match="69 tokens, and only 68"):
        frame_at(require_patch(patched("reread")).setup, 1000, range(0), Marks(opening_end=9, opening=(5,) * 69))


def test_the_plan_counts_the_keys_and_values_of_a_wider_view():
    patch, work = require_patch(patched("reread")), Workload(((0, 1000),))
    plain, wider = (current_plan(patch, patch.setup, replace(work, opening=n), ()).device_bytes for n in (0, 44))
    assert wider - plain >= 40 * 2 * 2 * 2 * 16 * 4  # Tokens, layers, keys and values, KV heads, features, bytes.
