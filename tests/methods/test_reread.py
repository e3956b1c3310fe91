"""`reread`, against the unpatched model on the tokens that it says it has in view."""

import random
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import cross_entropy

from infllm_plus import (
    CacheError,
    Chat,
    ConfigError,
    Document,
    InputError,
    MemoryCache,
    NotFiniteError,
    patch_model,
    plan_memory,
    settings_of,
    unpatch_model,
)
from infllm_plus.engine.patch import require_patch
from infllm_plus.hf.cache import require_state
from infllm_plus.index.heads import Head
from infllm_plus.index.sentences import spelling_of
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.search import heads as heads_share
from tests.support import documents
from tests.support.naive import NaiveModel
from tests.support.runs import assert_close, calibrated, feed, in_calls, patched
from tests.support.tiny import EVERY_FAMILY, LATENT, TINY, random_ids, tiny_config, tiny_model

SPAN, INITIAL, BLOCK, LOCAL, ROOM = 76, 4, 8, 32, 24
PIECE_BLOCKS, OVERLAP = 7, 9
GREEDY = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def reread(family="llama", **settings):
    return patched("reread", family, **settings)


def window_of(length):
    return INITIAL + (length - LOCAL - INITIAL) // BLOCK * BLOCK


def in_view(selection, end, question=range(0)):
    """The positions before `end` that a selection made there shows. Runs of blocks stand in order of their best."""
    runs = []
    for (start, stop), score in zip(selection.ranges, selection.scores, strict=True):
        if not runs or start - 1 not in runs[-1]:
            runs.append({})
        runs[-1] |= dict.fromkeys(range(start, stop), score)
    kept = [token for token in question if token < window_of(end)]
    passages = [token for run in sorted(runs, key=lambda run: max(run.values())) for token in run if token not in kept]
    assert len(passages + kept) <= ROOM
    return [*range(INITIAL), *passages, *kept, *range(window_of(end), end)]


def generated(model, ids, tokens=6, **options):
    return torch.stack(model.generate(ids, max_new_tokens=tokens, **GREEDY, **options).logits, 1)


@pytest.mark.parametrize("family", [*EVERY_FAMILY, *LATENT])
def test_it_is_the_unpatched_model_inside_the_span_and_on_its_view_past_it(family):
    model, plain, ids = reread(family), tiny_model(family), random_ids(204)
    assert_close(in_calls(model, ids[:, :SPAN], [SPAN - 2, 1, 1]), plain(ids[:, :SPAN]).logits)
    with (cache := MemoryCache(model)).trace() as trace:
        logits = feed(model, cache, ids, score_from=200, logits_to_keep=4 + LOCAL)
    [selection] = trace
    assert_close(logits, plain(ids[:, in_view(selection, 200) + [200, 201, 202, 203]]).logits[:, -4 - LOCAL :])
    assert_close(unpatch_model(model)(ids[:, :100]).logits, plain(ids[:, :100]).logits, 0)


@pytest.mark.parametrize("family", ["llama", "glm", "gemma3_text", "qwen3_5_text", "llama4_text", *LATENT])
def test_blocks_get_the_scores_of_the_naive_formula_on_independent_pieces(family, monkeypatch):
    model, ids = calibrated(reread(family, backend="reference", read_layers=2)), random_ids(230)
    heads = require_patch(model).setup.retriever.heads

    if family in LATENT:  # The package puts the features that rotate first, and the naive model leaves them last.
        heads = [h if h.is_word_head else Head(h.layer, h.number, h.null_queries.roll(-8, -1)) for h in heads]

    def read(tokens):
        (naive := NaiveModel(tiny_model(family), heads=heads, **TINY, type="origin")).call(ids[:, tokens])
        return naive

    edges = range(INITIAL, 230, PIECE_BLOCKS * BLOCK)
    pieces = [
        (read([*range(INITIAL), *range(max(INITIAL, start - OVERLAP), stop)]), stop - start)
        for start, stop in pairwise([*edges, 230])
    ]

    naive, asking, weights = read([*range(INITIAL), *range(224, 230)]), list(range(INITIAL, INITIAL + 6)), torch.ones(6)
    for number in {head.layer for head in heads}:
        own = [piece.host.layers[number].keys[:, -count:] for piece, count in pieces]
        naive.host.layers[number].keys = torch.cat([own[0][:, :INITIAL], *own], 1)
    scores, at_sentences = [], heads_share.at_sentences
    monkeypatch.setattr(heads_share, "at_sentences", lambda *given: scores.append(given[1]) or at_sentences(*given))
    model.generate(ids, max_new_tokens=1, question_tokens=6)
    assert_close(scores[0], naive._score(window_of(230), asking, weights, naive._centres(asking, weights)), 1e-2)


@pytest.mark.parametrize(("prompt", "renew_every"), [(200, 0), (200, 8), (30, 8)])
def test_a_long_answer_is_read_again_and_keeps_its_question_in_view(prompt, renew_every):
    model, plain, ids = reread(renew_every=renew_every), tiny_model(), random_ids(prompt + 130)
    with (cache := MemoryCache(model)).trace() as trace:
        logits = feed(model, cache, ids, score_from=prompt, logits_to_keep=130)
    starts = [max(prompt, selection.position) for selection in trace]
    assert len(trace) > 3
    for selection, (start, stop) in zip(trace, pairwise([*starts, prompt + 130]), strict=True):
        view = [*in_view(selection, start, range(prompt - 8, prompt)), *range(start, stop)]
        assert len(view) <= SPAN and (renew_every or len(view) == SPAN or stop == prompt + 130)
        assert_close(logits[:, start - prompt : stop - prompt], plain(ids[:, view]).logits[:, start - stop :])
    feed(model, cache := MemoryCache(model), ids[:, :prompt], logits_to_keep=1)
    assert_close(in_calls(model, ids[:, prompt:], 1, cache), logits)


@pytest.mark.parametrize("seed", range(6))
def test_calls_chunks_forks_and_crops_leave_no_trace(seed):
    draw, ids, other = random.Random(seed), random_ids(330, seed), random_ids(90, seed + 100)
    family = ["llama", "gemma3_text"][seed % 2]
    expected = feed(plain := reread(family), MemoryCache(plain), ids, score_from=300, logits_to_keep=31)
    model = reread(family, chunk_size=draw.choice([8, 40, 200]))
    cache, cuts = MemoryCache(model), sorted(draw.sample(range(1, 292), 4))
    for start, stop in pairwise([0, *cuts]):
        feed(model, cache, ids[:, start:stop], read_only=True, logits_to_keep=1)
        feed(model, cache.fork(), other, score_from=70, logits_to_keep=1)
        feed(model, cache, other, score_from=70, logits_to_keep=1)
        cache.crop(-90)
    first = feed(model, cache, ids[:, cuts[-1] : 310], score_from=300 - cuts[-1], logits_to_keep=11)
    in_calls(model, other[:, :25], 1, cache)
    cache.crop(-25)
    assert_close(torch.cat([first, in_calls(model, ids[:, 310:], 1, cache)], 1), expected)


def test_padded_rows_and_beams_equal_their_solo_runs():
    model, ids = reread(), random_ids(200, rows=3)
    mask = torch.arange(200) >= torch.tensor([[0], [70], [160]])
    together = generated(model, ids, attention_mask=mask.long())
    for row, own in enumerate(mask):
        assert_close(together[row], generated(model, ids[row, own][None])[0])
    beams = model.generate(ids[:1], max_new_tokens=5, num_beams=3, length_penalty=0, output_scores=True, **GREEDY)
    logits = model(beams.sequences, score_from=200, logits_to_keep=6).logits[0, :5]
    assert_close(-cross_entropy(logits, beams.sequences[0, 200:], reduction="sum"), beams.sequences_scores[0])
    drafted = model.generate(ids[:1], max_new_tokens=40, prompt_lookup_num_tokens=3)
    assert torch.equal(drafted, model.generate(ids[:1], max_new_tokens=40))


def test_only_the_first_layers_read_a_text_and_only_ids_and_an_index_are_kept():
    model, ids = patch_model(tiny_model(num_hidden_layers=4), TINY, type="reread", read_layers=2), random_ids(6000)
    calibrated(model).model.layers[1].mlp.register_forward_hook(lambda *_: pytest.fail("A layer ran in vain."))
    assert feed(model, cache := MemoryCache(model), ids, read_only=True, logits_to_keep=1).shape == (1, 0, 96)
    stats, plan = cache.stats(), plan_memory(model, tokens=6000)
    assert all(int(head[0]) < 2 for head in settings_of(model).retrieval_heads)
    assert stats.device_bytes + stats.host_bytes - stats.index_bytes == plan.host_bytes <= 6 * 6000
    assert stats.index_bytes == plan.index_bytes


def test_the_index_may_lie_on_the_host_or_the_disk(tmp_path):
    ids, expected = random_ids(3000), None
    for settings, place in [
        ({}, "device"),
        ({"faiss": True}, "host"),
        ({"faiss": True, "host_memory": "8KiB"}, "disk"),
    ]:
        model = reread(read_layers=2, spill_dir=str(tmp_path), **settings)
        logits = generated(model, ids, **{CACHE_ARGUMENT: (cache := MemoryCache(model))})
        assert getattr(cache.stats(), f"{place}_bytes") > cache.stats().index_bytes / 2
        assert_close(logits, expected := logits if expected is None else expected, 0)


def test_a_plan_that_the_host_cannot_hold_names_this_type():
    def plan(kind):
        return plan_memory(tiny_config(), TINY, type=kind, tokens="1M", host_memory="200MiB", device_memory="1GiB")

    assert "type: reread" in str(plan("inf-llm-plus")) and not plan("inf-llm-plus").fits
    assert plan("reread").fits


def test_what_was_only_indexed_is_refused_and_the_cache_is_left_as_it_was():
    model, ids = reread(), random_ids(200)
    cache, labels = MemoryCache(model), ids.masked_fill(torch.arange(200) < 190, -100)
    asked = [{}, {"logits_to_keep": 60}, {"logits_to_keep": torch.tensor([3])}, {"labels": ids, "logits_to_keep": 1}]
    asked += [{"logits_to_keep": 1, "output_hidden_states": True}, {"read_only": True, "logits_to_keep": 2}]
    for options in asked:
        with pytest.raises(InputError, match="logits_to_keep.*score_from"):
            model(ids, **{CACHE_ARGUMENT: cache}, **options)
    embeddings = model.get_input_embeddings()(ids)
    with pytest.raises(InputError, match="inputs_embeds"):
        model(inputs_embeds=embeddings, logits_to_keep=1, **{CACHE_ARGUMENT: cache})
    logits = model(inputs_embeds=embeddings[:, :50], **{CACHE_ARGUMENT: cache}).logits
    assert_close(logits, tiny_model()(ids[:, :50]).logits)
    with pytest.raises(InputError, match="inputs_embeds"):
        feed(model, cache, ids, logits_to_keep=1)
    loss = model(ids, labels=labels, score_from=190, logits_to_keep=1).loss
    assert_close(loss, cross_entropy(model(ids, score_from=190, logits_to_keep=11).logits[0, :-1], ids[0, 190:]))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gemma3_text", {"read_layers": 1}, "no layer that can retrieve.*at least 2"),
        ("llama", {"read_layers": 3}, "has 2 layers"),
        ("llama", {"read_layers": 1, "retrieval_heads": ["1.0"]}, "names layer 1"),
        ("llama", {"block_scorer": lambda *_: None}, "cannot honour block_scorer"),
    ],
)
def test_settings_that_it_cannot_honour_are_refused_by_name(family, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        reread(family, **settings)


def test_a_model_may_be_cast_after_it_is_patched():
    before, after = (
        patch_model(documents.plain_model().half(), **documents.SIZES, type="reread"),
        documents.patched_model(type="reread"),
    )
    assert documents.read(after.half()).search("whale") == documents.read(before).search("whale") != []


def test_a_nan_in_a_text_that_is_only_indexed_is_traced():
    model, ids = calibrated(reread(read_layers=2)), random_ids(200)
    ids[0, 50], model.model.embed_tokens.weight[2] = 2, torch.nan
    with pytest.raises(NotFiniteError, match="the embeddings"):
        model(ids, read_only=True, logits_to_keep=1)


def test_passages_are_whole_sentences_where_a_tokenizer_says_where_they_end():
    draw, tokenizer = random.Random(0), documents.TOKENIZER
    text = " ".join("".join(draw.choices("abcdefgh", k=draw.randint(3, 9))) + " 3.5." for _ in range(60))
    model, ids = documents.patched_model(type="reread"), torch.tensor([tokenizer.encode(text)])
    cache = MemoryCache(model)
    require_state(cache).spelling = spelling_of(tokenizer)
    with cache.trace() as trace:
        feed(model, cache, ids, logits_to_keep=1)
    assert 16 < sum(stop - start for start, stop in trace[0].ranges) <= 32
    assert all(text[:edge].endswith("3.5.") for passage in trace[0].ranges for edge in passage)


def test_a_saved_document_loads_without_reading_and_only_under_its_own_heads(tmp_path):
    model = documents.patched_model(type="reread", retrieval_heads=["0.1", "1.2"])
    (document := documents.read(model)).save(tmp_path)
    hook = model.model.layers[0].register_forward_pre_hook(lambda *_: pytest.fail("The text was read again."))
    loaded = Document.load(tmp_path, model, documents.TOKENIZER)
    hook.remove()
    documents.assert_same_answers(document, loaded)
    chat = Chat(model, documents.TOKENIZER, loaded, progress=False)
    assert chat.send("Who?", 6).text == document.ask("Who?", 6).text
    assert any(passage.selected for passage in chat.send("Why?", 6).passages)
    with pytest.raises(CacheError, match=r"heads 0.1, 1.2.*selects with 0.3"):
        Document.load(tmp_path, documents.patched_model(type="reread", retrieval_heads=["0.3"]), documents.TOKENIZER)
    # With nothing read ahead it needs no keys, but a save without them cannot serve the heads.
    Document.load(tmp_path, documents.patched_model(type="reread"), documents.TOKENIZER)
    documents.read(documents.patched_model(type="reread")).save(tmp_path)
    with pytest.raises(CacheError, match="saved with nothing read ahead"):
        Document.load(tmp_path, model, documents.TOKENIZER)
