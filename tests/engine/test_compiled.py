"""compile_decoding, on the CPU. It compiles with fullgraph, so a graph break is an error."""

import pickle
from copy import deepcopy
from functools import partial

import pytest
import torch

from infllm_plus import BackendError
from tests.support.runs import assert_close, in_calls, patched
from tests.support.tiny import random_ids

CALLS = [90, *[1] * 20]
RENEWING = {"renew_every": 6, "renew_queries": 2}


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are traced. Building C++ for them would take a minute."""
    traced = []

    def keep(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=keep))
    return traced


@pytest.mark.parametrize(("kind", "family"), [("inf-llm-plus", "llama"), ("inf-llm", "gemma2")])
def test_one_graph_decodes_through_evictions_and_renewals_for_every_cache(graphs, kind, family):
    model = patched(kind, family, compile_decoding=True, **RENEWING)
    for seed in range(2):
        ids = random_ids(sum(CALLS), seed)
        assert_close(in_calls(model, ids, CALLS), in_calls(patched(kind, family, **RENEWING), ids, CALLS))
    assert len(graphs) == 1
    assert sum("infllm_plus.attend" in str(node.target) for node in graphs[0].graph.nodes) == 2


def test_a_copy_of_a_compiled_model_decodes_with_its_own_weights(graphs):
    model, ids = patched(compile_decoding=True), random_ids(12)
    expected = in_calls(model, ids, [10, 1, 1])
    copies = [deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.model.norm.weight.zero_()
    for copy in copies:
        assert_close(in_calls(copy, ids, [10, 1, 1]), expected)


def test_a_model_that_cannot_be_compiled_names_the_setting(graphs):
    model = patched(compile_decoding=True)
    model.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    with pytest.raises(BackendError, match="compile_decoding"):
        in_calls(model, random_ids(11), [10, 1])
