"""Sequences that join, leave and fail in a running engine, each against its own solo run."""

import re
from pathlib import Path

import pytest
import torch

from infllm_plus import NotFiniteError
from infllm_plus.config import types
from infllm_plus.engine import decoding
from infllm_plus.engine.engine import Engine
from infllm_plus.engine.patch import require_patch
from infllm_plus.engine.sequence import Sequence
from infllm_plus.methods.step import Call, Phase
from tests.support.runs import assert_close, calibrated, in_calls, patched
from tests.support.tiny import TYPES, random_ids, tiny_model


class Client:
    """A prompt, and then the rest of `ids` one at a time, as a server would decode them."""

    def __init__(self, engine, model, prompt, seed):
        self.engine, self.model, self.prompt, self.ids = engine, model, prompt, random_ids(prompt + 12, seed)
        self.sequence, self.states = Sequence(require_patch(model).setup), []

    def go_on(self):
        start = self.sequence.length
        if self.sequence.phase is None and self.sequence.error is None and start < self.ids.shape[1]:
            call = Call(start, start, start + 1, is_decoding=True) if start else Call(0, self.prompt, self.prompt)
            self.engine.prepare(self.sequence, call)
            self.engine.add(self.sequence, call, self.ids[0, start : call.stop])

    def assert_equals_its_solo_run(self):
        solo = in_calls(self.model, self.ids, [self.prompt, *[1] * 12])[0]
        solo = solo[: len(solo) - self.ids.shape[1] + self.sequence.length]  # Under reread, only the prompt's end.
        assert_close(self.model.lm_head(torch.cat(self.states))[-len(solo) :], solo)


def run(engine, clients, steps=None):
    """Returns the most sequences that shared a pass."""
    most = 0
    for _ in range(steps or 1000):
        for client in clients:
            client.go_on()
        if not engine.scheduler.running:
            break
        outputs = engine.step()
        most = max(most, len(outputs))
        for output in outputs:
            next(client for client in clients if client.sequence is output.sequence).states.append(output.states[0])
    return most


def started(kind="inf-llm-plus", **settings):
    model = calibrated(patched(kind, **settings))
    engine = Engine(require_patch(model), most_tokens=40)
    return model, engine, [Client(engine, model, prompt, seed) for seed, prompt in enumerate([100, 110, 30])]


@pytest.mark.parametrize("kind", TYPES)
def test_sequences_that_join_and_leave_while_others_decode_equal_their_solo_runs(kind):
    _, engine, (stays, leaves, joins) = started(kind)
    while leaves.sequence.length < 113:
        run(engine, [stays, leaves], steps=1)
    assert stays.prompt < stays.sequence.length < 110
    assert run(engine, [stays, leaves, joins], steps=2) == 3
    leaves.go_on()
    engine.scheduler.remove(leaves.sequence)
    run(engine, [stays, joins])
    assert [client.sequence.length for client in (stays, leaves, joins)] == [112, 115, 42]
    for client in (stays, leaves, joins):
        client.assert_equals_its_solo_run()


def test_an_idle_step_does_nothing_and_a_sequence_that_is_added_twice_runs_once():
    _, engine, (client, *_) = started()
    assert engine.step() == []
    client.go_on()
    engine.scheduler.add(client.sequence)
    run(engine, [client])
    assert client.sequence.length == 112
    client.assert_equals_its_solo_run()


def test_a_sequence_goes_through_its_phases():
    _, engine, (client, *_) = started()
    client.go_on()
    phases = []
    while client.sequence.length < 101:
        client.go_on()
        phases.append((client.sequence.phase, client.sequence.length))
        engine.step()
    assert phases[-4:] == [(Phase.PREFILL, 76), (Phase.PROBE, 92), (Phase.PREFILL, 92), (Phase.DECODE, 100)]


@pytest.mark.parametrize(
    ("fault", "error"),
    [("id", IndexError), ("nan", NotFiniteError), ("layer", OSError), ("chunk", ValueError), ("selection", KeyError)],
)
def test_one_sequences_error_spoils_no_other(fault, error, monkeypatch):
    model, engine, clients = started()
    failing, others = clients[1], clients[::2]
    while not all(client.sequence.length > client.prompt for client in clients[:2]):
        run(engine, clients[:2], steps=1)

    def fail(*_):
        raise error

    if fault == "id":
        failing.ids[0, 113] = 10_000
    elif fault == "nan":
        failing.ids[0, 112] = 2
        model.model.embed_tokens.weight[2] = torch.nan
    elif fault == "layer":
        monkeypatch.setattr(failing.sequence.method.layers[1], "attend", fail)
    elif fault == "chunk":
        monkeypatch.setattr(failing.sequence.method, "next_chunk", fail)
    else:
        monkeypatch.setattr(failing.sequence.method.selector, "renew", fail)
    run(engine, clients)
    assert isinstance(failing.sequence.error, error) and failing.sequence.phase is None
    for client in others:
        assert client.sequence.length == client.prompt + 12
        client.assert_equals_its_solo_run()


@pytest.mark.parametrize("kind", ["inf-llm-plus", "origin"])
def test_a_sequence_that_cannot_make_room_for_the_decoding_kernel_spoils_no_other(kind, monkeypatch):
    _, engine, clients = started(kind)
    while not all(client.sequence.length > client.prompt for client in clients[:2]):
        run(engine, clients[:2], steps=1)
    survivor, failing = clients[:2]
    while engine.scheduler.running:
        run(engine, clients[:2], steps=1)

    def fail(_):
        raise MemoryError

    passes = iter([True])  # Only the pass that fails goes the kernel's way, so no kernel need run.
    monkeypatch.setattr(decoding, "_can_be_addressed", lambda *_: next(passes, False))
    monkeypatch.setattr(failing.sequence.method.layers[1], "begin_token", fail)
    run(engine, [survivor, failing])
    assert isinstance(failing.sequence.error, MemoryError) and survivor.sequence.length == survivor.prompt + 12
    survivor.assert_equals_its_solo_run()


def test_the_manuals_toy_type_is_one_file_and_one_line(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "code.md").read_text(encoding="utf-8")
    [source] = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "(Method)" in code]
    (tmp_path / "toy_window.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(types.TYPES, "window", types.AttentionType("toy_window:Window"))
    ids, sliding = random_ids(100), tiny_model("mistral", sliding_window=32)
    assert_close(in_calls(patched("window", "mistral"), ids, [70, 1, 29]), sliding(ids).logits)
