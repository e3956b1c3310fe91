"""configs/mpt-7b.yaml, against the card that it is meant for."""

import pytest
from transformers import MptConfig

from infllm_plus import ConfigError, load_model, plan_memory

MPT_7B = MptConfig(d_model=4096, n_heads=32, n_layers=32, max_seq_len=2048, vocab_size=50432)
T4_GIB = 14.56  # All that torch sees.
MARGIN_GIB = 0.75  # For what no plan counts: the CUDA context's hundreds of MiB, and fragmentation.
BUDGETS = {"device_memory": f"{T4_GIB - MARGIN_GIB}GiB", "host_memory": "128GiB"}


@pytest.mark.parametrize("tokens", ["2k", "128k"])
def test_it_fits_a_t4_with_a_margin(tokens):
    plan = plan_memory(MPT_7B, "mpt-7b", tokens=tokens, **BUDGETS)
    assert plan.items["weights"] / 2 == pytest.approx(6.65e9, rel=0.01)
    assert plan.fits, str(plan)


def test_8_bits_leave_room_for_a_documents_second_window():
    plan = plan_memory(MPT_7B, "mpt-7b", tokens="16k", quantization="8bit", **BUDGETS)
    assert plan.device_bytes + plan.cache_bytes < plan.device_budget


def test_without_a_copy_of_the_model_the_error_says_what_to_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="no folder ./models/mpt-7b. Set `path`"):
        load_model("mpt-7b")
