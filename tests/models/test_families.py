"""Every family and every RoPE scaling: as the unpatched model inside the window, and as the naive one past it."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, Gemma3ForConditionalGeneration

from infllm_plus import InputError, UnsupportedModelError, patch_model
from infllm_plus.engine.patch import patch_of
from infllm_plus.models.families import FAMILIES, WRAPPERS
from infllm_plus.models.setups import describe_setup
from tests.support.naive import NaiveModel, calibrated_heads
from tests.support.runs import assert_close, feed, in_calls, naive_in_calls, patched
from tests.support.tiny import (
    EVERY_FAMILY,
    FAMILY_SETTINGS,
    TINY,
    TYPES,
    WRAPPER_SETTINGS,
    random_ids,
    tiny_config,
    tiny_model,
)

LONGROPE = {"short_factor": [1.0, 1.5] * 4, "long_factor": [2.0, 5.0] * 4, "original_max_position_embeddings": 48}
SCALINGS = {
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 2.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "longrope": LONGROPE,
}


def scaled(name, family="llama", **overrides):
    return tiny_model(family, rope_parameters={"rope_type": name, "rope_theta": 1e4, **SCALINGS[name]}, **overrides)


def mpt_as_naive(model, **settings):
    """The naive code needs transformers' attention interface, so MPT's weights go into a GPT-NeoX of its shape."""
    twin = tiny_model(
        "gpt_neox",
        hidden_size=48,
        num_attention_heads=6,
        num_key_value_heads=6,
        head_dim=8,
        intermediate_size=192,
        use_parallel_residual=False,
        tie_word_embeddings=True,
    )
    for parameter in twin.parameters():
        parameter.zero_()
    twin.get_input_embeddings().weight.copy_(model.transformer.wte.weight)
    twin.gpt_neox.final_layer_norm.weight.fill_(1)
    for ours, theirs in zip(twin.gpt_neox.layers, model.transformer.blocks, strict=True):
        ours.input_layernorm.weight.fill_(1)
        ours.post_attention_layernorm.weight.fill_(1)
        ours.attention.query_key_value.weight.copy_(
            theirs.attn.Wqkv.weight.view(3, 6, 8, 48).transpose(0, 1).flatten(0, 2)
        )
        ours.attention.dense.weight.copy_(theirs.attn.out_proj.weight)
        ours.mlp.dense_h_to_4h.weight.copy_(theirs.ffn.up_proj.weight)
        ours.mlp.dense_4h_to_h.weight.copy_(theirs.ffn.down_proj.weight)
    slopes = -model.transformer.build_mpt_alibi_tensor(6, 2)[:, 0, 0]
    return NaiveModel(twin, alibi_slopes=slopes, heads=calibrated_heads(model, settings), **settings)


def naive_for(family, kind):
    return (mpt_as_naive if family == "mpt" else NaiveModel)(tiny_model(family), type=kind, **TINY)


def test_every_listed_family_is_tested():
    assert (list(FAMILY_SETTINGS), tuple(WRAPPER_SETTINGS)) == (list(FAMILIES), WRAPPERS)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_a_family_inside_the_window_and_past_it(family):
    model, ids = patched(family=family), random_ids(200)
    stock = tiny_model(family)
    assert_close(in_calls(model, ids[:, :60], [50, 1, 9]), stock(ids[:, :60]).logits)
    assert_close(patched("origin", family, chunk_size=50)(ids[:, :120]).logits, stock(ids[:, :120]).logits)
    assert torch.equal(model.generate(ids[:, :40], max_new_tokens=8), stock.generate(ids[:, :40], max_new_tokens=8))

    calls = [160, *[1] * 10, 30]
    logits = in_calls(model, ids, calls)
    assert_close(logits, naive_in_calls(naive_for(family, "inf-llm-plus"), ids, calls))
    in_two = model(ids[:, :80], read_only=True, use_cache=True)
    assert_close(in_calls(model, ids[:, 80:160], [80], in_two[1]), logits[:, 80:160])


@pytest.mark.parametrize("kind", ["inf-llm", "stream-llm", "infinite-lm"])
@pytest.mark.parametrize("family", ["cohere", "gemma2", "gemma3_text", "glm", "gpt_oss", "mpt", "smollm3"])
def test_the_other_types_with_every_kind_of_layer(family, kind):
    ids, calls = random_ids(150), [140, *[1] * 10]
    assert_close(in_calls(patched(kind, family), ids, calls), naive_in_calls(naive_for(family, kind), ids, calls))


@pytest.mark.parametrize("kind", TYPES)
def test_alibi_stays_finite_in_float16_past_the_trained_length(kind):
    assert feed(patched(kind, "mpt").half(), None, random_ids(400)).isfinite().all()


@pytest.mark.parametrize("family", ["mistral", "phi3"])
def test_a_model_whose_every_layer_slides_retrieves_within_its_window(family):
    ids = random_ids(300)
    model = patch_model(tiny_model(family, sliding_window=64))
    sizes = patch_of(model).sizes
    assert sizes.span <= 64
    names = ("n_init", "n_local", "block_size", "topk", "exc_block_size")
    naive = NaiveModel(tiny_model(family, sliding_window=64), **{name: getattr(sizes, name) for name in names})
    assert_close(model(ids).logits, naive.call(ids))
    assert naive.selections

    with pytest.warns(UserWarning, match="trained to attend to 20"):
        model = patch_model(tiny_model(family, sliding_window=20), TINY)
    assert_close(model(ids[:, :60]).logits, tiny_model(family, sliding_window=20)(ids[:, :60]).logits)


@pytest.mark.parametrize("name", SCALINGS)
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_each_rope_scaling_matches_the_unpatched_model(name, family):
    ids = random_ids(200)
    for kind, length in (("inf-llm-plus", 40), ("inf-llm-plus", 60), ("inf-llm", 32), ("origin", 200)):
        model = patch_model(scaled(name, family), TINY, type=kind, chunk_size=24)
        assert_close(model(ids[:, :length]).logits, scaled(name, family)(ids[:, :length]).logits)


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm", "stream-llm"])
def test_yarns_magnitude_applies_to_far_keys_too(kind):
    ids = random_ids(150)
    expected = NaiveModel(scaled("yarn"), type=kind, **TINY).call(ids)
    assert_close(patch_model(scaled("yarn"), TINY, type=kind)(ids).logits, expected, 2e-4)


def test_phi3_keeps_its_context_where_longrope_changes_tables():
    def one_layer():  # With one layer, rotating the keys again is the same as reading again.
        return scaled("longrope", "phi3", original_max_position_embeddings=48, num_hidden_layers=1)

    output = patch_model(one_layer(), TINY).generate(
        random_ids(40), max_new_tokens=20, return_dict_in_generate=True, output_logits=True
    )
    assert_close(output.logits[-1], one_layer()(output.sequences[:, :-1]).logits[:, -1])


def test_the_text_decoder_of_a_multimodal_gemma():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3", text_config=tiny_config("gemma3_text").to_dict(), vision_config={**vision, "image_size": 32}
    )
    stock = Gemma3ForConditionalGeneration(config).eval()
    model, ids = patch_model(copy.deepcopy(stock), TINY), random_ids(200)
    assert_close(model(ids[:, :60]).logits, stock(ids[:, :60]).logits)
    text = tiny_model("gemma3_text")
    text.model.load_state_dict(stock.model.language_model.state_dict())
    assert torch.equal(
        *(m.generate(ids, max_new_tokens=9, eos_token_id=None) for m in (model, patch_model(text, TINY)))
    )
    with pytest.raises(InputError, match="text only"):
        model(ids, pixel_values=torch.zeros(1, 3, 32, 32))


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("t5", "encoder-decoder"),
        ("gpt2", "learned positions"),
        ("opt", "learned positions"),
        ("mamba", "state-space"),
        ("jamba", "hybrid"),
        ("granitemoehybrid", "no attention layer"),
        ("deepseek_v3", "latent attention.*Set type to reread"),
        ("deepseek_v32", "attention is of the kind"),
        ("gptj", "rotation is built into"),
        ("starcoder2", "allow_unlisted"),
    ],
)
def test_other_kinds_of_model_are_refused_by_name_and_left_untouched(family, cause):
    with torch.device("meta"):
        model = (AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM).from_config(
            AutoConfig.for_model(family)
        )
    before = [set(vars(module)) for module in model.modules()]
    with pytest.raises(UnsupportedModelError, match=f"'{family}'.*{cause}"):
        patch_model(model)
    assert [set(vars(module)) for module in model.modules()] == before


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("diffllama", "attends more than once"),
        ("doge", "masks of their own"),  # They start out as zeros, so a comparison of outputs would pass.
        ("jetmoe", "number and size that its config gives"),
    ],
)
def test_unlisted_attention_that_the_patch_cannot_follow_is_refused_for_that_reason(family, cause):
    model = tiny_model(family, **{"kv_channels": 16} if family == "jetmoe" else {})
    expected = model(random_ids(9)).logits
    with pytest.raises(UnsupportedModelError, match=f"'{family}'.*{cause}"):
        patch_model(model, TINY, allow_unlisted=True)
    assert torch.equal(model(random_ids(9)).logits, expected)


def test_an_unlisted_family_can_be_tried():
    ids = random_ids(60)
    model = patch_model(tiny_model("starcoder2"), TINY, allow_unlisted=True)
    assert_close(model(ids).logits, tiny_model("starcoder2")(ids).logits)


def test_an_unlisted_family_that_differs_when_patched_is_refused():
    model, ids = tiny_model("gemma", use_bidirectional_attention=None), random_ids(20)
    for layer in model.model.layers:
        layer.self_attn.is_causal = False  # It says so nowhere that the patch looks.
    expected = model(ids).logits
    with pytest.raises(UnsupportedModelError, match="differs from its unpatched output"):
        patch_model(model, TINY, allow_unlisted=True)
    assert torch.equal(model(ids).logits, expected)


def test_retrieval_layers_confine_the_heads_in_a_model_and_in_its_plan():
    model = tiny_model(num_hidden_layers=4)
    for named, searched in [(None, [0, 1, 2]), ([0, -2], [0, 2])]:
        patch = patch_of(patch_model(model, TINY, retrieval_layers=named))
        assert describe_setup(model.config, patch.config).retriever.layers == patch.setup.retriever.layers == searched
