"""Blocks that are stored in fewer bits than the model computes in."""

import pytest
import torch

from infllm_plus import CacheError, Document, MemoryCache, patch_model
from infllm_plus.methods.span import SpanLayer
from infllm_plus.ops.encoding import decode, encode
from tests.support.runs import assert_close, feed, in_calls, patched
from tests.support.tiny import TINY, random_ids, tiny_model, tiny_tokenizer

CALLS = [150, *[1] * 20, 30]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_int8_is_within_half_a_level_of_each_features_own_range(dtype):
    blocks = torch.randn(3, 2, 2, 7, 6, generator=torch.Generator().manual_seed(0))
    blocks[..., 0] += 300
    blocks[..., 1] = 0.5
    blocks[..., 2] = 65504 * blocks[..., 2].sign()
    blocks = blocks.to(dtype)
    error = (decode(encode(blocks, torch.int8), dtype).float() - blocks.float()).abs()
    assert error[..., 0].max() < 0.02
    assert error[..., 1].max() == 0
    assert error[..., 2].max() < 65504 / 250
    assert (error <= (blocks.amax(-2, True).float() - blocks.amin(-2, True).float()) / 480)[..., 3:].all()


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm"])
@pytest.mark.parametrize(("kv_dtype", "part"), [("bfloat16", 1 / 2), ("int8", 12 / 32)])
def test_a_smaller_store_changes_the_output_a_little(kind, kv_dtype, part):
    sizes, logits = [], []
    for model in (patched(kind, topk=9, n_local=16), patched(kind, topk=9, n_local=16, kv_dtype=kv_dtype)):
        cache = MemoryCache(model)
        logits.append(feed(model, cache, random_ids(90)))
        sizes.append(cache.export_state()[0]["0.blocks.0"][0].nbytes)
    assert sizes[1] == part * sizes[0]
    assert 0 < (logits[1] - logits[0]).norm() < 0.02 * logits[0].norm()


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "int8"])
def test_a_block_that_slides_in_the_span_equals_one_that_is_fetched(kv_dtype, monkeypatch):
    model, ids, arrange = patched(kv_dtype=kv_dtype), random_ids(200), SpanLayer._arrange
    sliding = in_calls(model, ids, CALLS)

    def fetch_everything(layer, *arguments):
        layer._layout = None
        arrange(layer, *arguments)

    monkeypatch.setattr(SpanLayer, "_arrange", fetch_everything)
    assert_close(in_calls(model, ids, CALLS), sliding, 1e-5)


@pytest.mark.parametrize("settings", [{}, {"type": "inf-llm"}, {"type": "inf-llm", "perhead": True}])
def test_an_exported_int8_text_goes_on_as_the_original(settings):
    model, ids = patched(kv_dtype="int8", **settings), random_ids(200, seed=1)
    cache = MemoryCache(model)
    feed(model, cache, random_ids(200), read_only=True)
    restored = MemoryCache.import_state(model, *cache.export_state())
    assert_close(in_calls(model, ids, CALLS, restored), in_calls(model, ids, CALLS, cache))


def test_a_crop_brings_rounded_blocks_back():
    logits = []
    for model in (patched(topk=9, n_local=16), patched(topk=9, n_local=16, kv_dtype="int8")):
        cache = MemoryCache(model)
        feed(model, cache, random_ids(90))
        cache.crop(30)
        logits.append(feed(model, cache, random_ids(20, seed=1)))
    assert 0 < (logits[1] - logits[0]).norm() < 0.02 * logits[0].norm()


def test_a_saved_document_records_its_kv_dtype(tmp_path):
    tokenizer = tiny_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=256)
    patch_model(model, TINY, n_local=64, kv_dtype="int8", host_memory="20KiB", spill_dir=tmp_path)
    document = Document.read(model, tokenizer, "One word after another. " * 12, progress=False)
    assert document.stats().disk_bytes > 0
    document.save(tmp_path / "saved")
    assert Document.load(tmp_path / "saved", model, tokenizer).ask("Why?", 4).text == document.ask("Why?", 4).text
    with pytest.raises(CacheError, match="kv_dtype=int8"):
        Document.load(tmp_path / "saved", patch_model(model, TINY, n_local=64), tokenizer)


def test_rejected_drafts_cost_less_than_the_rounding_itself():
    """Every block is in the span, so the exact store gives the truth."""
    ids, errors = random_ids(120), {}
    for case in ("exact", "plain", "drafts"):
        model = patched(topk=20, n_local=16, max_cached_block=20, kv_dtype=None if case == "exact" else "int8")
        cache, logits = MemoryCache(model), []
        feed(model, cache, ids[:, :40])
        for position in range(40, 120):
            if case == "drafts":
                feed(model, cache, random_ids(7, seed=position), score_from=0)
                cache.crop(position)
            logits.append(feed(model, cache, ids[:, position : position + 1]))
        errors[case] = torch.cat(logits, 1)
    plain, drafts = ((errors[case] - errors["exact"]).norm() for case in ("plain", "drafts"))
    assert not torch.equal(errors["plain"], errors["drafts"])
    assert drafts < 2 * plain < 0.04 * errors["exact"].norm()


def test_a_long_question_gives_the_same_answer_in_any_chunks():
    options = {"max_new_tokens": 4, "question_tokens": 30, "output_logits": True, "return_dict_in_generate": True}
    first, second = (
        torch.cat(patched(kv_dtype="int8", chunk_size=chunk).generate(random_ids(200), **options).logits)
        for chunk in (8, 64)
    )
    assert_close(first, second, 1e-2)
