"""A patched model is still an ordinary model."""

import copy
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from infllm_plus import ConfigError, InputError, UnsupportedModelError, patch_model, unpatch_model
from infllm_plus.engine.patch import patch_of
from tests.support.runs import assert_close, patched
from tests.support.tiny import TINY, TYPES, random_ids, tiny_model

IDS = random_ids(120)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_unpatching_leaves_nothing_behind(implementation):
    model = tiny_model(attn_implementation=implementation)
    expected, attributes = model(IDS).logits, [dict(vars(module)) for module in model.modules()]
    assert patch_model(model, TINY) is model
    assert_close(model(IDS).logits, patched()(IDS).logits)
    assert not torch.allclose(model(IDS).logits, expected, atol=1e-2)
    assert unpatch_model(unpatch_model(model)) is model
    assert [dict(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(model(IDS).logits, expected)


def test_patching_twice_replaces_the_settings():
    model = patch_model(patched(base=100.0, topk=1), TINY, type="stream-llm")
    assert torch.equal(model(IDS).logits, patched("stream-llm")(IDS).logits)
    assert torch.equal(unpatch_model(model)(IDS).logits, tiny_model()(IDS).logits)


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"retrieval_layers": [7]}, {"max_cached_block": 1}], ids=str)
@pytest.mark.parametrize("make", [tiny_model, patched])
def test_bad_settings_leave_the_model_as_it_was(make, settings):
    model = make()
    with pytest.raises(ConfigError):
        patch_model(model, **settings)
    assert torch.equal(model(IDS).logits, make()(IDS).logits)


def test_the_callers_settings_and_models_that_share_the_config_are_untouched():
    first, settings = tiny_model(), dict(TINY)
    second = LlamaForCausalLM(first.config).eval()
    expected, config = second(IDS).logits, first.config.to_dict()
    patch_model(first, settings, base=50.0)
    assert settings == TINY
    assert first.config.to_dict() == config
    assert torch.equal(second(IDS).logits, expected)


@pytest.mark.parametrize("kind", TYPES[:4])
@pytest.mark.parametrize("window", [128, 4096, 131072])
def test_derived_sizes_fit_the_trained_window_and_use_most_of_it(kind, window):
    span = patch_of(patch_model(tiny_model(max_position_embeddings=window), type=kind)).sizes.span
    assert 0.95 * min(window, 8192) < span <= min(window, 8192)


def test_a_span_beyond_the_trained_window_warns():
    with pytest.warns(UserWarning, match="span 844 tokens.*128"):
        patched(topk=99)


def test_a_copy_stands_alone():
    model = patched()
    twin = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.zero_()
    unpatch_model(model)
    assert torch.equal(twin.generate(IDS, max_new_tokens=5), patched().generate(IDS, max_new_tokens=5))
    assert torch.equal(unpatch_model(twin)(IDS).logits, tiny_model()(IDS).logits)


def test_it_saves_as_the_plain_model(tmp_path):
    patched().save_pretrained(tmp_path)
    assert "infllm" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, tiny_model()(IDS).logits)


def test_a_cast_before_the_patch_does_not_blur_the_rotation():
    rounded = tiny_model().to(torch.bfloat16).float()
    exact = tiny_model()
    exact.load_state_dict(rounded.state_dict())
    assert torch.equal(patch_model(rounded, TINY)(IDS).logits, patch_model(exact, TINY)(IDS).logits)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        logits = patched(family="qwen3")(IDS[:, :60]).logits
    exact = tiny_model("qwen3")(IDS[:, :60]).logits
    assert (logits - exact).norm() < 0.06 * exact.norm()


def test_threads_do_not_disturb_each_other():
    model, prompts = patched(), [random_ids(100 + 17 * seed, seed) for seed in range(4)]

    def answer(ids):
        return model.generate(ids, max_new_tokens=20).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, prompts)) == [answer(ids) for ids in prompts]


def test_wrappers_are_seen_through():
    compiled = patch_model(torch.compile(tiny_model(), backend="eager"), TINY)
    assert_close(compiled(IDS).logits, patched()(IDS).logits)


def test_lora_adapters_apply():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(patched(), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    merged = patch_model(unpatch_model(copy.deepcopy(model)).merge_and_unload(), TINY)
    assert_close(model(IDS).logits, merged(IDS).logits)
    assert torch.equal(model.generate(IDS, max_new_tokens=5), merged.generate(IDS, max_new_tokens=5))


def test_an_adapter_that_lengthens_the_prompt_is_refused():
    from peft import PromptTuningConfig, get_peft_model

    model = get_peft_model(patched(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=20))
    with pytest.raises(InputError, match="prompt tuning"):
        model.generate(IDS, max_new_tokens=2)


def test_a_model_and_its_decoder_cannot_both_be_patched():
    model = patched()
    with pytest.raises(UnsupportedModelError, match="already patched"):
        patch_model(model.model, TINY)
    assert torch.equal(model(IDS).logits, patched()(IDS).logits)


def test_hooks_that_accelerate_adds_later_survive_unpatching():
    model = patched()
    for module in (model, model.model):
        add_hook_to_module(module, ModelHook())
    assert torch.equal(model.generate(IDS, max_new_tokens=5), patched().generate(IDS, max_new_tokens=5))
    assert torch.equal(unpatch_model(model)(IDS).logits, tiny_model()(IDS).logits)


def test_labels_hidden_states_and_tuples_are_as_the_unpatched_models():
    ids, options = IDS[:, :60], {"output_hidden_states": True, "use_cache": False, "return_dict": False}
    assert_close(patched(chunk_size=16)(ids, labels=ids, **options), tiny_model()(ids, labels=ids, **options))
    assert_close(patched(chunk_size=16)(IDS, logits_to_keep=21).logits, patched()(IDS).logits[:, -21:])


def test_a_decoder_without_a_head():
    assert torch.equal(patch_model(tiny_model().model, TINY)(IDS)[0], patched().model(IDS)[0])


def test_training_is_refused():
    loss = patched().requires_grad_()(IDS, labels=IDS).loss
    with pytest.raises(InputError, match="inference only"):
        loss.backward()


def test_a_patch_that_does_not_take_effect_raises():
    model = patched()
    model.model.layers[1].self_attn = tiny_model().model.layers[1].self_attn
    with pytest.raises(UnsupportedModelError, match="1 of 2 layers"):
        model(IDS[:, :1])


def test_remote_code_is_pointed_to_load_model():
    model = tiny_model()
    model.__class__ = type("InternLM2ForCausalLM", (LlamaForCausalLM,), {"__module__": "transformers_modules.x"})
    model.config.name_or_path = "internlm/internlm2-7b"
    with pytest.raises(UnsupportedModelError, match=r"load_model\(path='internlm/internlm2-7b'\)"):
        patch_model(model)


def test_importing_registers_nothing():
    code = (
        "from infllm_plus import patch_model, load_model; import sys, transformers;"
        "assert 'infllm_plus' not in transformers.AttentionInterface(); assert 'omegaconf' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
