"""The naive implementation judges the package, so it is first checked against outside references."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.naive import NaiveModel, four_bit_copy

DATA = Path(__file__).parents[1] / "data"
GOLDEN_CASES = json.loads((DATA / "golden/cases.json").read_text())
SIZES = {"n_init": 2, "n_local": 12, "block_size": 4, "topk": 3, "exc_block_size": 5}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = [
    ("llama", {}),
    ("llama", {"rope_parameters": YARN}),
    ("mistral", {"sliding_window": 24}),
    ("qwen2", {"use_sliding_window": True, **MIXED}),
    ("qwen2_moe", {"use_sliding_window": True, "shared_expert_intermediate_size": 16, **MIXED, **EXPERTS}),
    ("qwen3", {}),
    ("qwen3_moe", EXPERTS),
    ("mixtral", {"num_local_experts": 2}),
    ("gemma2", {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4, **MIXED}),
    ("gemma3_text", {"query_pre_attn_scalar": 4, **MIXED}),
    ("phi3", {"partial_rotary_factor": 0.5}),
    ("glm", {}),
    ("granite", {"attention_multiplier": 0.2}),
    ("olmo2", {}),
    ("cohere", {"logit_scale": 1.0}),
    ("cohere2", {"logit_scale": 1.0, **MIXED}),
    ("smollm3", {"no_rope_layers": [1, 0]}),
    ("gpt_neox", {}),
    ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2, **MIXED}),
]


def stock_model(family="llama", **options):
    shape = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, initializer_range=0.15, **shape | heads | tokens | options)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)


def some_ids(length):
    return torch.randint(3, 50, (1, length), generator=torch.Generator().manual_seed(1))


def call_in_parts(naive, ids, lengths):
    return torch.cat([naive.call(part) for part in ids.split(lengths, dim=1)], dim=1)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", GOLDEN_CASES)
def test_matches_the_authors_code(name):
    case, tensors = GOLDEN_CASES[name], load_file(DATA / "golden/cases.safetensors")
    naive = NaiveModel(AutoModelForCausalLM.from_pretrained(DATA / "golden/model"), **case["config"])
    logits = call_in_parts(naive, tensors[f"{name}.input_ids"].view(1, -1), case["calls"])
    assert_same(logits, tensors[f"{name}.logits"].view(logits.shape))


@pytest.mark.parametrize(("family", "options"), FAMILIES, ids=[family for family, _ in FAMILIES])
def test_equals_the_stock_model_until_something_is_left_out(family, options):
    model, ids = stock_model(family, **options), some_ids(40)
    expected = model(ids).logits
    exact_tokens = {"origin": 40, "inf-llm-plus": 30, "inf-llm": 12, "stream-llm": 12, "infinite-lm": 12}
    for kind, length in exact_tokens.items():
        naive = NaiveModel(model, type=kind, **SIZES)
        logits = call_in_parts(naive, ids, [17, 11, 1, 1, 10])
        assert_same(logits[:, :length], expected[:, :length])
        assert torch.allclose(logits, expected, atol=1e-4) == (kind == "origin")


def test_alibi_is_a_bias_on_a_model_that_does_not_rotate():
    model, ids, slopes = stock_model(), some_ids(20), torch.tensor([0.5, 0.25, 0.1, 0.01])
    logits = NaiveModel(model, alibi_slopes=slopes, **SIZES).call(ids)
    distance = torch.arange(20)[:, None] - torch.arange(20)
    bias = (-slopes.view(1, 4, 1, 1) * distance).masked_fill(distance < 0, -torch.inf)
    assert_same(logits, model(ids, attention_mask=bias, position_ids=torch.zeros_like(ids)).logits)


def test_with_one_layer_a_step_is_the_stock_model_on_the_selected_text():
    model, ids = stock_model(num_hidden_layers=1), some_ids(83)
    naive = NaiveModel(model, best_last=False, **SIZES)
    logits = naive.call(ids)
    [(position, blocks)] = naive.selections
    assert position == 78 and len(blocks) == 3 and blocks != [13, 14, 15]
    kept = [0, 1, *(2 + 4 * block + offset for block in blocks for offset in range(4)), *range(66, 83)]
    assert_same(logits[:, 78:], model(ids[:, kept]).logits[:, -5:])
    sliding = [0, 1, *range(46, 78)]
    assert_same(logits[:, 73:78], model(ids[:, sliding]).logits[:, -5:])


def test_the_causal_mode_is_a_prompt_and_then_decoding():
    model, ids, settings = stock_model(), some_ids(70), {**SIZES, "renew_every": 6, "renew_queries": 2}
    settings["renew_early"] = False
    scored, decoded = NaiveModel(model, **settings), NaiveModel(model, **settings)
    assert_same(scored.call(ids, score_from=50), call_in_parts(decoded, ids, [50] + [1] * 20))
    assert [position for position, _ in scored.selections] == [45, 56, 62, 68]
    assert scored.selections == decoded.selections


@pytest.mark.parametrize(
    ("read_only", "renew_every", "positions"), [(False, 8, [36, 44]), (True, 8, []), (False, 0, [])]
)
def test_a_short_prompt_starts_the_renewal_clock_unless_it_is_only_read(read_only, renew_every, positions):
    naive = NaiveModel(stock_model(), renew_every=renew_every, renew_early=False, **SIZES)
    naive.call(some_ids(45), read_only=read_only, score_from=20)
    assert [position for position, _ in naive.selections] == positions


def test_the_four_bit_copy_rounds_to_sixteen_levels():
    keys = torch.tensor([[-1.0, 0.4, 6.6, 14.0], [3.0, 3.0, 3.0, 3.0]])
    assert four_bit_copy(keys).tolist() == [[-1, 0, 7, 14], [3, 3, 3, 3]]
