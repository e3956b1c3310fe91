"""A message that compares two amounts must show which is the larger."""

import random
import re
from dataclasses import replace
from fractions import Fraction

import pytest

from infllm_plus import plan_memory
from infllm_plus.config.amounts import as_bytes, show_apart, show_at_least, show_bytes
from infllm_plus.plan import budgets
from tests.support.tiny import TINY, tiny_config

UNITS = ["B", "KiB", "MiB", "GiB", "TiB"]
AMOUNT = rf"([\d,.]+ (?:{'|'.join(UNITS)}))"


def value(shown):
    number, unit = shown.replace(",", "").split()
    return Fraction(number) * 1024 ** UNITS.index(unit)


def amounts(pattern, text):
    """The amounts that stand at each # of the pattern."""
    found = re.search(pattern.replace("#", AMOUNT), text, re.DOTALL)
    assert found, text
    return list(map(value, found.groups()))


def close_pairs(count):
    """At every scale, and often where a digit or the unit is about to change."""
    draw = random.Random(0)
    for _ in range(count):
        unit = 1024 ** draw.randrange(5)
        centre = draw.choice([unit, unit * draw.randrange(20, 20480) // 20, draw.randrange(1024 * unit)])
        yield sorted(max(0, centre + draw.choice([-1, 1]) * int(unit ** draw.random() - 1)) for _ in range(2))


def test_two_amounts_read_in_their_true_order():
    for low, high in close_pairs(5000):
        shown = show_apart(low, high)
        assert show_apart(high, low) == shown[::-1]
        assert value(shown[0]) < value(shown[1]) if low < high else shown[0] == shown[1]
        assert [float(value(text)) for text in shown] == pytest.approx([low, high], rel=0.05)
        if value(show_bytes(low)) != value(show_bytes(high)):
            assert shown == (show_bytes(low), show_bytes(high))


def test_no_more_digits_are_shown_than_it_takes():
    assert show_apart(as_bytes("14.52GiB"), as_bytes("14.5GiB")) == ("14.52 GiB", "14.50 GiB")
    assert show_apart(2**34 + 1, 2**34) == ("17,179,869,185 B", "17,179,869,184 B")


def test_an_amount_to_allow_is_enough_and_reads_above_a_budget_that_was_not():
    for low, high in close_pairs(5000):
        allowed = show_at_least(high)
        assert high <= value(allowed) <= 1.1 * high
        assert high < 1000 or as_bytes(allowed) >= high
        assert low == high or value(allowed) > value(show_apart(low, high)[0])


@pytest.mark.parametrize("seed", range(8))
def test_a_refusal_by_a_few_bytes_shows_the_need_above_the_budget(seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    tokens, short = draw.randrange(5000, 50_000), int(4 ** draw.uniform(0, 7))
    sizes = TINY | {"chunk_size": 8, "max_cached_block": 3, "faiss": True}  # The plan has no setting left to lower.

    def plan(device_memory="1GiB", host_memory="1GiB", **settings):
        budget = {"device_memory": device_memory, "host_memory": host_memory}
        return plan_memory(tiny_config(), sizes, tokens=tokens, **budget, **settings)

    roomy = plan()
    least = roomy.device_bytes
    while (tighter := plan(device_memory=least - 1)).fits:  # A scan takes smaller tiles in a smaller budget.
        least = tighter.device_bytes
    text = str(plan(device_memory=least - short))
    for pattern in ("device +#  of #", r"needs #, which exceeds device_memory \(#\)"):
        needed, budget = amounts(pattern, text)
        assert needed > budget
    assert amounts("Allow # of device_memory", text)[0] > budget

    text = str(plan(device_memory=roomy.items["weights"] - short))
    weights, budget = amounts(r"alone \(#\) exceed device_memory \(#\)", text)
    assert weights > budget

    host = roomy.host_bytes + roomy.staging_bytes
    text = str(plan(host_memory=host - short))
    needed, budget = amounts("host store +#  of #", text)
    assert needed > budget
    budget, excess, allowed = amounts(r"exceed host_memory \(#\) by #.*Allow # of host_memory", text)
    assert allowed > budget and excess > 0

    monkeypatch.setattr(budgets, "free_space", lambda _: host // 2 - short)
    text = str(plan(host_memory=host - host // 2, spill_dir=tmp_path))
    excess, free, wanted = amounts("by #, and spill_dir has only # free.*a folder with # free", text)
    assert excess > free and wanted > free

    text = str(replace(roomy, items=roomy.items | {"index": roomy.index_bytes - short}))
    on_the_device, in_all = amounts("index +#  of # in all", text)
    assert on_the_device < in_all
