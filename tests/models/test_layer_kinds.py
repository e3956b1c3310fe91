"""Hybrids, Gemma 4, Llama 4, latent attention and wrappers: every way to run one agrees with a plain run."""

from functools import partial
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM

from infllm_plus import (
    CacheError,
    ConfigError,
    Document,
    InputError,
    MemoryCache,
    NotFiniteError,
    UnsupportedModelError,
    load_model,
    patch_model,
    plan_memory,
    unpatch_model,
)
from infllm_plus.engine.patch import require_patch
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from tests.support.naive import NaiveModel
from tests.support.peaks import PeakMemory
from tests.support.runs import assert_close, calibrated, feed, in_calls, naive_in_calls, patched
from tests.support.tiny import (
    HYBRIDS,
    LATENT,
    TINY,
    TYPES,
    WRAPPER_SETTINGS,
    random_ids,
    save_tiny_checkpoint,
    tiny_model,
)

ON_THE_CPU = {"device_map": "cpu", "dtype": "float32"}
KINDS = [*HYBRIDS, "gemma4", "gemma4_unified", "llama4", "mistral3", "qwen2_5_vl", "qwen3_vl"]


def read(model, ids):
    cache = MemoryCache(model)
    feed(model, cache, ids, read_only=True, logits_to_keep=1)
    return cache


@pytest.mark.parametrize(("family", "kind"), [*product(KINDS, ["inf-llm-plus"]), *product(KINDS + LATENT, ["reread"])])
def test_chunks_batches_beams_forks_and_saves_agree_with_a_plain_run_and_memory_is_as_planned(family, kind):
    model, stock, ids = patched(kind, family, renew_every=0), tiny_model(family), random_ids(96, rows=2)
    kept = 21 if kind == "reread" else 96  # It has no logits for the tokens that it only indexes.
    plain = model(ids[:1], logits_to_keep=kept).logits
    assert_close(patched(kind, family, chunk_size=24)(ids[:1], logits_to_keep=kept).logits, plain)

    mask = torch.ones_like(ids)
    mask[1, :75] = 0
    both = model(ids, attention_mask=mask, logits_to_keep=kept).logits
    assert_close(both[:1], plain)
    assert_close(both[1:, -21:], stock(ids[1:, 75:]).logits)

    beams = {"max_new_tokens": 4, "num_beams": 3, "return_dict_in_generate": True, "output_scores": True}
    ours, theirs = (own.generate(ids[:1, :20], **beams) for own in (model, stock))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.sequences_scores, theirs.sequences_scores)

    for length in (60, 80):  # Inside the span of 76, and past it.
        document = read(model, ids[:1, :length])
        loaded, fork = MemoryCache.import_state(model, *document.export_state()), document.fork()
        feed(model, document.fork(), ids[1:, 80:])  # Another question must leave no trace.
        for own in (fork, loaded, document):
            assert_close(feed(model, own, ids[:1, length:], logits_to_keep=16), plain[:, -16:])

    windows = []
    for prompt in (115, 155):  # With the 9 tokens that follow, each fills the span.
        feed(model, cache := MemoryCache(model), random_ids(prompt + 9), score_from=prompt, logits_to_keep=1)
        windows.append(cache.stats().device_bytes - cache.stats().index_bytes)
    plan = plan_memory(model, tokens=172)  # Under reread, three whole pieces.
    assert windows[0] == windows[1] == pytest.approx(plan.cache_bytes - plan.index_bytes, rel=0.05)
    assert plan.index_bytes == pytest.approx(read(model, random_ids(172)).stats().index_bytes, rel=0.05)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "granitemoehybrid", "nemotron_h", "gemma4", "llama4"])
def test_device_memory_stops_growing_and_is_planned_in_16_bits(family):
    model, held = calibrated(patched(family=family, dtype="bfloat16", faiss=True).bfloat16()), []
    for tokens in (130, 215):
        held.append(read(model, random_ids(tokens)).stats().device_bytes)
        assert plan_memory(model, tokens=tokens).cache_bytes == held[-1]
    assert held[0] == held[1]


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "gemma4", "llama4"])
def test_under_reread_the_plan_holds_and_forks_crops_and_rows_leave_no_trace(family):
    model, ids = calibrated(patched("reread", family)), random_ids(140, rows=2)
    cache = read(model, ids[:1, :76])
    assert plan_memory(model, tokens=76).cache_bytes == pytest.approx(cache.stats().device_bytes, rel=0.05)
    both = model(ids, score_from=136, logits_to_keep=4).logits
    feed(model, cache.fork(), ids[1:], logits_to_keep=1)
    cache.crop(-6)
    assert_close(feed(model, cache, ids[:1, 70:], score_from=66, logits_to_keep=4), both[:1])


@pytest.mark.parametrize("family", ["qwen3_5_text", *LATENT])
def test_under_reread_the_plans_total_is_a_little_above_the_measured_peak(family):
    sizes = {"n_init": 16, "n_local": 512, "block_size": 32, "topk": 16, "exc_block_size": 64, "chunk_size": 512}
    model = calibrated(patch_model(tiny_model(family, max_position_embeddings=2048), sizes, type="reread"))
    plan = plan_memory(model, tokens=1500)
    with PeakMemory(model) as memory:
        model.generate(random_ids(1500), max_new_tokens=1)
    assert memory.peak < plan.device_bytes + plan.host_bytes < 1.3 * memory.peak  # It allows for a full span.


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_the_plans_total_is_near_a_hybrids_measured_peak(family):
    wide = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "ssm_state_size": 32, "chunk_size": 64}
    sizes = {"n_init": 16, "n_local": 128, "block_size": 32, "topk": 2, "exc_block_size": 64, "chunk_size": 256}
    model = calibrated(patch_model(tiny_model(family, max_position_embeddings=512, **wide), sizes))
    plan = plan_memory(model, tokens=600)
    with PeakMemory(model) as memory:
        model.generate(random_ids(600), max_new_tokens=1)
    assert plan.device_bytes + plan.host_bytes == pytest.approx(memory.peak, rel=0.15)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3_5_text", "inf-llm"),
        ("nemotron_h", "stream-llm"),
        ("llama4_text", "infinite-lm"),
        ("gemma4_text", "inf-llm"),
    ],
)
def test_the_other_types_agree_with_the_naive_model(family, kind):
    ids, calls = random_ids(90), [86, *[1] * 4]
    naive = NaiveModel(tiny_model(family), type=kind, **TINY)
    assert_close(in_calls(patched(kind, family), ids, calls), naive_in_calls(naive, ids, calls))


def test_granite_with_rotation_equals_the_unpatched_model():
    model, ids = tiny_model("granitemoehybrid", position_embedding_type="rope"), random_ids(50)
    expected = model(ids).logits
    assert_close(in_calls(patch_model(model, TINY), ids, [1, 2, 40, 7]), expected)
    assert torch.equal(unpatch_model(model)(ids).logits, expected)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "nemotron_h"])
def test_a_crop_is_exact_or_refused(family):
    model, ids = patched("origin", family, chunk_size=40), random_ids(240)
    expected, cache = tiny_model(family)(ids).logits, MemoryCache(model)
    for count, back in ((70, 32), (1, 0), (1, 1), (33, 9), (64, 0), (1, 0), (1, 30), (5, 2), (90, 32), (2, 0)):
        start = cache.get_seq_length()
        assert_close(feed(model, cache, ids[:, start : start + count]), expected[:, start : start + count])
        if count > 60:
            with pytest.raises(CacheError, match="layer 0 keeps a running state.*unchanged"):
                cache.crop(-65)
        cache.crop(-back)
        if count in (33, 64):
            cache = MemoryCache.import_state(model, *cache.export_state())


def test_drafts_are_taken_back_from_a_recurrent_state():
    model, ids = patched(family="lfm2"), random_ids(50).repeat(1, 2)
    drafted = model.generate(ids, max_new_tokens=10, prompt_lookup_num_tokens=3)
    assert torch.equal(drafted, model.generate(ids, max_new_tokens=10))


def test_a_pass_that_runs_out_of_memory_is_undone_in_recurrent_layers():
    model, ids = calibrated(patched(family="qwen3_5_text", chunk_size=32)), random_ids(96)
    expected, calls = model(ids).logits, []

    def fail_once(module, inputs):
        calls.append(True)
        if len(calls) == 2:
            raise torch.OutOfMemoryError("out of memory")

    model.model.layers[2].linear_attn.out_proj.register_forward_pre_hook(fail_once)
    with pytest.warns(UserWarning, match="ran out of memory"):
        assert_close(model(ids).logits, expected)


@pytest.mark.parametrize(("kind", "layer"), [*product(["inf-llm-plus"], range(3)), ("reread", 1)])
def test_a_nan_is_traced_to_its_layer_in_a_hybrid(kind, layer):
    model = patched(kind, "nemotron_h")
    cache = read(model, random_ids(10))
    [*model.model.layers[layer].parameters()][-1].fill_(torch.nan)  # The projection at its end.
    with pytest.raises(NotFiniteError, match=f"first in layer {layer}\\."):
        model(random_ids(10))
    feed(model, cache, random_ids(1))
    # After decoding only what the layers hold is left to look at, and an MLP holds nothing.
    with pytest.raises(NotFiniteError, match="first in layers 2 to 3" if layer == 2 else "first in layers 0 to 1"):
        feed(model, cache, random_ids(5))


def test_settings_that_a_hybrid_cannot_honour_are_refused():
    with pytest.raises(ConfigError, match=r"0\.1, whose layer has no attention.*\[1\]"):
        patched(family="lfm2", retrieval_heads=["0.1"])
    with pytest.raises(ConfigError, match="compile_decoding"):
        patched(family="lfm2", compile_decoding=True)


@pytest.mark.parametrize("family", LATENT)
def test_latent_attention_is_loaded_under_reread_which_the_other_types_name(family, tmp_path):
    folder = str(save_tiny_checkpoint(tmp_path / "model", family=family))
    model, tokenizer = load_model(TINY, n_local=48, path=folder, type="reread", **ON_THE_CPU)
    document = Document.read(model, tokenizer, "The whale and the ship. " * 8, progress=False)
    document.save(tmp_path / "saved")
    answer = document.ask("Who?", 4)
    assert answer.passages and answer == Document.load(tmp_path / "saved", model, tokenizer).ask("Who?", 4)
    for kind in set(TYPES) - {"reread"}:
        for attempt in (
            partial(patch_model, model),
            partial(load_model, path=folder),
            partial(plan_memory, folder, tokens=9),
        ):
            with pytest.raises(UnsupportedModelError, match=f"'{family}' uses latent.*{kind}.*Set type to reread"):
                attempt(type=kind)
    assert document.ask("Who?", 4) == answer


@pytest.mark.parametrize("wrapper", WRAPPER_SETTINGS)
def test_a_vision_language_checkpoint_is_planned_loaded_and_read_as_text(wrapper, tmp_path):
    folder, ids = save_tiny_checkpoint(tmp_path, family=wrapper), random_ids(40, rows=3)
    model, _ = load_model(TINY, path=str(folder), **ON_THE_CPU)
    plan = plan_memory(folder, TINY, tokens=40, **ON_THE_CPU)
    assert plan.items["weights"] == sum(weight.nbytes for weight in model.parameters())
    assert plan.cache_bytes == read(model, ids[:1]).stats().device_bytes

    def run():
        model.generate(ids[:2, :5], max_new_tokens=1)  # Qwen's wrappers remember this batch's size.
        cache = model(ids[:, :30], use_cache=True)[CACHE_ARGUMENT]
        return model(ids, labels=ids).loss, model.generate(ids, max_new_tokens=3, **{CACHE_ARGUMENT: cache})

    loss, tokens = run()
    for name in ("pixel_values", "pixel_values_videos", "input_features"):
        for call in (model, model.generate):
            with pytest.raises(InputError, match=f"text only.*{name}"):
                call(ids, **{name: torch.zeros(1, 3, 32, 32)})
    unpatch_model(model)
    assert_close(loss, model(ids, labels=ids).loss)
    assert torch.equal(tokens, model.generate(ids, max_new_tokens=3))


@pytest.mark.parametrize("wrapper", ["gemma4", "llama4", "qwen3_5"])
def test_a_wrapper_never_embeds_more_than_a_chunk(wrapper):
    model, widths = patched("stream-llm", wrapper, chunk_size=16), []
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.register_forward_pre_hook(lambda module, inputs: widths.append(inputs[0].numel()))
    model.generate(random_ids(64), max_new_tokens=1)
    assert max(widths) <= TINY["n_local"]


@pytest.mark.parametrize("wrapper", ["qwen3_5", "gemma4_unified"])
def test_a_saved_document_answers_as_it_did(wrapper, tmp_path):
    folder = save_tiny_checkpoint(tmp_path / "model", family=wrapper)
    model, tokenizer = load_model(TINY, n_local=48, path=str(folder), **ON_THE_CPU)
    document = Document.read(model, tokenizer, "The whale and the ship. " * 5, progress=False)
    document.save(tmp_path / "saved")
    answers = [own.ask("Who?", 4) for own in (document, Document.load(tmp_path / "saved", model, tokenizer))]
    assert answers[0] == answers[1]
    assert require_patch(model).setup.retriever.heads


def test_a_hybrid_loaded_with_transformers_defaults_stays_patched_through_train_and_eval(tmp_path):
    tiny_model("qwen3_5_text").save_pretrained(tmp_path)
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False), random_ids(30)
    expected, had_kernels = model(ids).logits, model.use_kernels
    assert_close(patch_model(model, TINY).train().eval()(ids).logits, expected)
    with pytest.raises(UnsupportedModelError, match="Hub kernels"):
        model.use_kernels = True
    assert unpatch_model(model).use_kernels == had_kernels
    assert torch.equal(model(ids).logits, expected)
