"""Whole models under `quantization: 8bit` on a CPU."""

import copy
import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

from infllm_plus import (
    CacheError,
    ConfigError,
    Document,
    MemoryCache,
    UnsupportedModelError,
    load_model,
    patch_model,
    plan_memory,
    settings_of,
)
from infllm_plus.cli import main
from infllm_plus.int8.choice import Choice, choose_kernel
from infllm_plus.int8.linear import Int8Linear
from infllm_plus.loading import load_unpatched
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.models.fingerprint import weight_samples
from infllm_plus.models.quick_norms import QuickNorm, use_quick_norms
from tests.support.tiny import (
    EVERY_FAMILY,
    LATENT,
    TINY,
    TYPES,
    random_ids,
    save_tiny_checkpoint,
    tiny_model,
    tiny_tokenizer,
)

DATA = Path(__file__).parents[1] / "data"
BOOK = " ".join(f"Room {n} holds {n * 7 % 11} lamps." for n in range(8))
ON_THE_CPU = {"device_map": "cpu", "dtype": "float32"}

pytestmark = [
    pytest.mark.skipif(choose_kernel().kernel is None, reason="no 8-bit kernel suits this processor"),
    pytest.mark.filterwarnings("ignore:No 8-bit kernel suits"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_tiny_checkpoint(tmp_path_factory.mktemp("model"), tie_word_embeddings=True, attention_bias=True))


def in_8_bits(path, **settings):
    return load_model(ON_THE_CPU | TINY | settings, path=str(path), quantization="8bit")


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def with_random_vectors(model):
    """Norms start at one and biases at zero, which would hide that they are left out."""
    for name, weight in model.named_parameters():
        if "norm" in name or name.endswith("proj.bias"):
            weight += 0.2 * torch.randn_like(weight)
    return model


def save(model, path):
    model.save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return path


@pytest.mark.filterwarnings("ignore:The tokenizer of")
@pytest.mark.parametrize("family", [*EVERY_FAMILY, *LATENT, "gemma3"])
@torch.no_grad()
def test_every_family_stays_close_to_float32(family, tmp_path):
    exact, ids = with_random_vectors(tiny_model(family, initializer_range=0.04)), random_ids(9)
    kind = "origin" if family == "mpt" else "reread"
    model, _ = load_model(ON_THE_CPU, path=str(save(exact, tmp_path)), type=kind, quantization="8bit")
    steps = model.generate(ids, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    expected = exact(steps.sequences[:, :-1]).logits[0, -3:]
    most = 0.2 if "gemma4" in family else 0.08  # It does not scale its attention down, which magnifies any noise.
    assert 1e-4 < relative_error(torch.cat(steps.logits), expected) < most


@pytest.mark.parametrize("kind", [*TYPES, "reread"])
def test_every_type_decodes_and_reads_on_past_its_span(folder, kind):
    model, _ = in_8_bits(folder, type=kind, retrieval_heads=["1.0"], renew_every=8)
    ids, options = random_ids(100), {"min_new_tokens": 10, "max_new_tokens": 10, CACHE_ARGUMENT: MemoryCache(model)}
    for _ in range(2):
        result = model.generate(ids, **options, output_logits=True, return_dict_in_generate=True)
        assert all(logits.isfinite().all() and not logits.is_inference() for logits in result.logits)
        ids = torch.cat([result.sequences, random_ids(12)], 1)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "olmo2", "qwen3", "gpt_oss"])
@pytest.mark.parametrize("tokens", [1, 5])
@torch.no_grad()
def test_quick_norms_change_nothing(family, tokens):
    model, ids = with_random_vectors(tiny_model(family)), random_ids(tokens)
    expected = model(ids).logits
    use_quick_norms(model)
    assert isinstance(model.model.norm.forward, QuickNorm)
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_layers_that_share_a_product_take_any_inputs_in_any_order(folder):
    attention = in_8_bits(folder)[0].model.layers[0].self_attn
    exact = load_unpatched(ON_THE_CPU, path=folder)[0].model.layers[0].self_attn
    first, second = torch.randn(2, 3, 64).unbind()
    for name, states in [
        ("k_proj", first),
        ("q_proj", second),
        ("v_proj", first),
        ("v_proj", first),
        ("q_proj", first),
    ]:
        found = getattr(attention, name)(states)
        assert relative_error(found, getattr(exact, name)(states)) < 0.03
        found.zero_()


@torch.no_grad()
def test_threads_copies_and_other_dtypes_give_the_same_model(folder, monkeypatch):
    model, ids = in_8_bits(folder)[0], random_ids(12)
    expected = model(ids).logits
    assert torch.equal(copy.deepcopy(model)(ids).logits, expected)
    assert relative_error(in_8_bits(folder, dtype="bfloat16")[0](ids).logits.float(), expected) < 0.1
    with torch.autocast("cpu"):
        assert relative_error(model(ids).logits.float(), expected) < 0.1
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(in_8_bits(folder)[0](ids).logits, expected)


@torch.no_grad()
def test_a_tied_head_follows_its_embeddings(folder):
    (model, _), (exact, _) = in_8_bits(folder), load_unpatched(ON_THE_CPU, path=folder)
    assert isinstance(model.lm_head, Int8Linear)
    for own in (model, exact):
        own.resize_token_embeddings(200)
    assert relative_error(model(random_ids(9)).logits, exact(random_ids(9)).logits) < 0.1


def test_an_adapter_works_but_cannot_be_merged(folder):
    peft = pytest.importorskip("peft")
    lora, ids = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False), random_ids(9)
    models = []
    for quantization in (None, "8bit"):
        base, _ = load_unpatched(ON_THE_CPU, path=folder, quantization=quantization)
        torch.manual_seed(0)
        models.append(peft.get_peft_model(base, lora).eval())
    with torch.no_grad():
        exact, rounded = (model(ids).logits for model in models)
        with models[0].disable_adapter():
            assert relative_error(rounded, exact) < 0.1 < relative_error(models[0](ids).logits, exact)
    with pytest.raises(UnsupportedModelError, match="merge an adapter"):
        models[1].merge_and_unload()


def test_gradients_and_saving_are_refused_by_name(folder, tmp_path):
    model, _ = load_unpatched(ON_THE_CPU, path=folder, quantization="8bit")
    loss = model(random_ids(9), labels=random_ids(9)).loss
    with pytest.raises(UnsupportedModelError, match="Gradients cannot pass"):
        loss.backward()
    with pytest.raises(UnsupportedModelError, match="save_pretrained cannot"):
        model.save_pretrained(tmp_path / "copy")
    assert not list(tmp_path.rglob("*.*"))


@pytest.mark.parametrize("obstacle", ["tensor_parallel", "compile_decoding", "adapter"])
def test_what_cannot_work_is_refused_before_a_weight_is_read(folder, tmp_path, obstacle):
    path = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    if obstacle == "adapter":
        (path / "adapter_config.json").write_text("{}")
    settings = {"tensor_parallel": {"tensor_parallel": 2}, "compile_decoding": {"compile_decoding": True}}
    with pytest.raises(ConfigError, match=obstacle):
        load_model(
            settings.get(obstacle, {}) | ({} if "tensor" in obstacle else ON_THE_CPU),
            path=str(path),
            quantization="8bit",
        )


@pytest.mark.parametrize("fault", ["missing", "wrongly shaped"])
@pytest.mark.parametrize("name", ["model.layers.1.self_attn.k_proj.weight", "model.norm.weight"])
def test_a_damaged_checkpoint_is_refused(folder, tmp_path, name, fault):
    file = shutil.copytree(folder, tmp_path / "model") / "model.safetensors"
    weights = load_file(file)
    weight = weights.pop(name)
    save_file(weights | ({} if fault == "missing" else {name: weight[..., :32].clone()}), tmp_path / "new")
    (tmp_path / "new").replace(file)
    with pytest.raises(UnsupportedModelError, match=fault):
        in_8_bits(file.parent)


@pytest.mark.parametrize(
    ("changes", "names"), [({"family": "mixtral"}, "experts"), ({"intermediate_size": 100}, "down_proj")]
)
def test_layers_that_suit_no_kernel_are_named_once_and_planned(tmp_path, changes, names):
    path = save_tiny_checkpoint(tmp_path, hidden_size=256, head_dim=64, **changes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, _ = in_8_bits(path)
    [message] = [str(warning.message) for warning in caught if "8-bit" in str(warning.message)]
    assert f"floating point: {names}." in message
    planned, loaded = (plan_memory(source, settings_of(model), tokens=9).items["weights"] for source in (path, model))
    assert planned == pytest.approx(loaded, rel=0.01)


def test_with_no_kernel_the_model_stays_in_float32_and_says_so(folder, monkeypatch):
    monkeypatch.setattr("infllm_plus.loading.quantization.choose_kernel", lambda: Choice(None, "riscv64", ()))
    with pytest.warns(UserWarning, match="stay in floating point, since torch has no kernel for riscv64"):
        model, _ = in_8_bits(folder)
    assert type(model.lm_head) is torch.nn.Linear


@pytest.mark.parametrize("changes", [{}, {"family": "qwen2_moe", "intermediate_size": 100}, {"family": "gemma3"}])
def test_a_model_has_one_identity_here_and_under_bitsandbytes(tmp_path, changes):
    model, _ = in_8_bits(save(tiny_model(vocab_size=300, **changes), tmp_path))
    theirs = type(model).from_pretrained(
        tmp_path, quantization_config=BitsAndBytesConfig(load_in_8bit=True), **ON_THE_CPU
    )
    assert list(weight_samples(model)) == list(weight_samples(theirs))


def test_a_save_that_bitsandbytes_read_still_opens(tmp_path, monkeypatch, capsys):
    """Commit b9c4e08 wrote it, under `quantization: 8bit` on a CPU."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DATA / "bitsandbytes-8bit", "save")
    tiny_tokenizer().save_pretrained(shutil.copytree(DATA / "release-0.1.0" / "model", "model"))
    model, tokenizer = in_8_bits("model", type="inf-llm-plus")
    document = Document.load("save", model, tokenizer)
    assert document.text == BOOK
    assert main(["ask", "save", "-q", "Who?", "--max-new-tokens", "6", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["answer"] == document.ask("Who?", 6).text


def test_a_document_keeps_its_precision(folder, tmp_path):
    models = {"8bit": in_8_bits(folder), None: load_model(ON_THE_CPU | TINY, path=folder)}
    patch_model(models["8bit"][0], TINY)  # Its settings no longer name the 8 bits.
    for then, now in [("8bit", None), (None, "8bit")]:
        Document.read(*models[then], "A short text.", progress=False).save(tmp_path / "save")
        with pytest.raises(CacheError, match=f"pass quantization={then!r} to load_model"):
            Document.load(tmp_path / "save", *models[now])


@pytest.mark.parametrize(
    ("options", "bits"), [([], "8bit"), (["--set=dtype=float32"], None), (["--set=quantization=null"], None)]
)
def test_the_commands_default_to_8_bits_and_a_save_keeps_what_it_had(folder, tmp_path, capsys, options, bits):
    (text := tmp_path / "book.txt").write_text("A short text.")
    (config := tmp_path / "config.yaml").write_text(json.dumps({"path": folder, "device_map": "cpu"}))
    ask, save = ["ask", "--config", str(config), "-q", "Who?", "--max-new-tokens", "4"], tmp_path / "save"
    assert main([*ask, str(text), "--save", str(save), *options]) == 0
    first = capsys.readouterr()
    assert first.err.count("Computing in 8 bits") == bool(bits)
    assert (
        json.loads(next(save.glob("*.json")).read_text())["content"]["identity"]["remembered"]["quantization"] == bits
    )
    assert main([*ask, str(save)]) == 0
    assert capsys.readouterr().out == first.out


def test_doctor_names_the_kernel(capsys):
    main(["doctor", "--head-size", "16"])
    assert f"8-bit products: {choose_kernel().kernel.name} on " in capsys.readouterr().out
