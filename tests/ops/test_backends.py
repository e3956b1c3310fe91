"""Choosing a backend, the flash-attn adapter, and `doctor`."""

import random
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch

from infllm_plus import BackendError, patch_model
from infllm_plus.cli import main
from infllm_plus.ops import backends, cards, choosing, flash, fused, reference
from infllm_plus.ops.partial import Band, Scoring
from infllm_plus.ops.self_test import SelfTest
from tests.support.pretend_card import pretend_card
from tests.support.runs import assert_close, in_calls, patched
from tests.support.tiny import TINY, random_ids, tiny_model

CPU = torch.device("cpu")
WHERE = CPU, torch.bfloat16, 16

pytestmark = pytest.mark.usefixtures("no_backend_remembered")


def package_named(name):
    package = ModuleType(name)
    package.__spec__ = ModuleSpec(name, None)
    return package


@pytest.fixture
def flash_calls(monkeypatch):
    """Installs a stand-in that does what the docstring of flash_attn_func says, and lists its calls."""
    calls = []

    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
        alibi_slopes=None, deterministic=False, return_attn_probs=False,
    ):  # fmt: skip
        assert dropout_p == 0 and alibi_slopes is None and return_attn_probs and k.shape[1]
        calls.append(causal)
        k, v = (states.float().repeat_interleave(q.shape[2] // k.shape[2], 2) for states in (k, v))
        logits = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * softmax_scale
        if softcap > 0:
            logits = softcap * torch.tanh(logits / softcap)
        ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
        left, right = window_size[0], 0 if causal else window_size[1]
        logits = logits.masked_fill(((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right)), -torch.inf)
        output = torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1).nan_to_num(), v)
        return output.to(q.dtype), logits.logsumexp(-1).nan_to_num(neginf=torch.inf), None

    package = package_named("flash_attn")
    package.flash_attn_func = flash_attn_func
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    return calls


@pytest.fixture
def a_new_card(monkeypatch):
    """The CPU passes for an A100, on which Triton is as good as torch."""
    monkeypatch.setattr(choosing, "is_ampere_or_later", lambda device: True)
    monkeypatch.setitem(sys.modules, "triton", package_named("triton"))
    monkeypatch.setattr(backends, "triton_backend", lambda: backends.Backend("triton", fused.attend))


def broken(*arguments):
    raise RuntimeError("out of resource: shared memory")


def test_the_flash_adapter_equals_the_reference_on_any_band(flash_calls):
    for seed in range(200):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        count, total = rng.choice([1, 2, 7]), rng.choice([0, 1, 7, 30])
        queries, (keys, values) = torch.randn(4, count, 8), torch.randn(2, 2, total, 8)
        offset = rng.choice([total - count, rng.randint(-3, total + 3)])
        band = Band(offset, rng.choice([None, 1, 3, 20]), rng.choice([0, 0, 2]))
        scoring = Scoring(0.3, rng.choice([None, 1.5]), rng.choice([None, None, None, torch.rand(4)]))
        inputs = queries, keys, values, band, scoring
        assert_close(flash.attend(reference.attend, *inputs), reference.attend(*inputs))
    assert flash_calls.count(True) > 30 and flash_calls.count(False) > 10


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm"])
def test_a_model_runs_on_flash_attn(flash_calls, kind):
    model, ids, calls = patched(kind, backend="flash-attn"), random_ids(100), [95, *[1] * 5]
    assert_close(in_calls(model, ids, calls), in_calls(patched(kind), ids, calls))
    assert len(flash_calls) > 30


def test_auto_takes_flash_attn_only_when_asked_and_able(flash_calls, a_new_card):
    assert choosing.choose_backend("auto", True, *WHERE).name == "flash-attn"
    assert choosing.choose_backend("auto", False, *WHERE).name == "triton"
    assert choosing.choose_backend("auto", True, CPU, torch.float32, 16).name == "torch"


@pytest.mark.filterwarnings("error")
def test_fattn_without_the_package_changes_nothing_but_naming_it_raises(a_new_card, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert choosing.choose_backend("auto", True, *WHERE).name == "triton"
    with pytest.raises(BackendError, match="flash_attn"):
        choosing.choose_backend("flash-attn", False, *WHERE)


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), "torch"), ((7, 5), "torch"), ((8, 0), "triton")])
def test_cards_before_the_a100_start_with_torch(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setitem(sys.modules, "triton", package_named("triton"))
    suited = [
        name
        for name in choosing.order(torch.float16)[1:]
        if not choosing.unsuited(name, torch.device("cuda"), torch.float16)
    ]
    assert suited[0] == expected and suited[-1] == "reference"


def test_failures_give_one_warning_with_their_causes_and_a_named_backend_raises(a_new_card, monkeypatch):
    monkeypatch.setattr(fused, "attend", broken)
    with pytest.warns(UserWarning, match="triton.*shared memory.*torch.*shared memory.*reference") as caught:
        for _ in range(2):
            assert choosing.choose_backend("auto", False, *WHERE) is backends.REFERENCE
    assert len(caught) == 1
    with pytest.raises(BackendError, match="shared memory"):
        choosing.choose_backend("torch", False, *WHERE)


@pytest.mark.parametrize("op", ["attend", "received_mass", "append", "place", "encode", "quantize", "scan"])
def test_the_self_test_catches_a_wrong_result_in_each_op(op):
    def wrong(*arguments):
        flipped = next(index for index, argument in enumerate(arguments) if torch.is_tensor(argument))
        return getattr(backends.REFERENCE, op)(*(a.flip(0) if i == flipped else a for i, a in enumerate(arguments)))

    with pytest.raises(AssertionError, match="differs from the reference"):
        SelfTest(*WHERE).run(backends.REFERENCE._replace(**{op: wrong}))


def test_doctor_names_a_failing_backend_and_sets_the_status(monkeypatch, capsys):
    assert main(["doctor", "--head-size", "16"]) == 0
    assert "`auto` takes it" in capsys.readouterr().out
    monkeypatch.setattr(fused, "attend", broken)
    assert main(["doctor", "--head-size", "32"]) == 1
    assert "FAILS: out of resource: shared memory" in capsys.readouterr().out


def test_the_self_test_catches_a_chunk_that_forgets_its_initial_tokens():
    def wrong(queries, keys, values, stairs, scoring):
        return fused.attend_chunk(queries, keys, values, stairs._replace(initial=None), scoring)

    with pytest.raises(AssertionError, match="over a chunk differs"):
        SelfTest(*WHERE).run(backends.REFERENCE._replace(attend_chunk=wrong))


@pytest.mark.filterwarnings("error:The .* backend fails")
def test_windows_with_neither_flash_attention_nor_triton_runs_on_torch_and_passes_doctor(capsys):
    with pretend_card(capability=(8, 9), flash=False, triton=False):
        assert choosing.choose_backend("auto", True, torch.device("cuda", 0), torch.bfloat16, 16).name == "torch"
        assert main(["doctor", "--head-size", "16"]) == 0
    assert "triton      not tried: the package is not installed" in capsys.readouterr().out


@pytest.mark.filterwarnings("error")
def test_a_flash_attn_release_with_another_interface_is_passed_over(a_new_card, monkeypatch, tmp_path):
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)  # All that flash-attn 4 installs.
    (tmp_path / "flash_attn" / "cute" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert choosing.choose_backend("auto", True, *WHERE).name == "triton"
    assert main(["doctor", "--head-size", "16", "--dtype", "bfloat16"]) == 0


@pytest.mark.filterwarnings("error")
def test_apples_gpu_takes_the_reference_without_a_warning():
    assert choosing.choose_backend("auto", True, torch.device("mps"), torch.float16, 64) is backends.REFERENCE


def test_rocm_neither_records_graphs_nor_needs_the_int8_product(monkeypatch):
    with pretend_card(capability=(9, 4)):
        card = torch.device("cuda", 0)
        assert cards.is_nvidia(card)
        monkeypatch.setattr(torch.version, "hip", "7.0")
        monkeypatch.setattr(torch, "_int_mm", broken)
        assert not cards.is_nvidia(card)
        assert choosing.choose_backend("torch", False, card, torch.bfloat16, 16).name == "torch"


@pytest.mark.parametrize(
    ("feature", "dtype", "settings", "warns"),
    [
        ("avx2", torch.bfloat16, {}, True),
        ("avx2", torch.bfloat16, {"dtype": "bfloat16"}, False),
        ("avx2", torch.float32, {}, False),
        ("avx512_bf16", torch.bfloat16, {}, False),
        ("bf16", torch.bfloat16, {}, False),
    ],
)
def test_bfloat16_on_a_cpu_without_its_instructions_warns_once(monkeypatch, feature, dtype, settings, warns):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch_model(patch_model(tiny_model().to(dtype), TINY | settings), TINY | settings)
    assert sum("model.float()" in str(warning.message) for warning in caught) == warns
