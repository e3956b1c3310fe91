"""Stock generate() past the window."""

import functools

import pytest
import torch
from transformers import GenerationConfig, StoppingCriteria, TextIteratorStreamer, pipeline

from infllm_plus import InputError, MemoryCache, patch_model
from infllm_plus.methods.setup import Setup
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.ops import fused
from infllm_plus.ops.backends import Backend
from tests.support.naive import NaiveModel
from tests.support.runs import assert_close, feed, patched
from tests.support.tiny import TINY, TYPES, random_ids, tiny_model, tiny_tokenizer

RENEWING = {"renew_every": 6, "renew_queries": 3}
PROMPT = random_ids(150)


def greedy(model, ids=PROMPT, tokens=30, **options):
    return model.generate(ids, max_new_tokens=tokens, **options)


@functools.cache
def plain(kind="inf-llm-plus", family="llama", **settings):
    """The prompt and 30 greedy tokens, with which many tests compare another way to generate them."""
    return greedy(patched(kind, family, **settings))


def log_probabilities(model, sequence, prompt=150):
    logits = model(sequence[None], score_from=prompt, logits_to_keep=len(sequence) - prompt + 1).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, sequence[prompt:, None])[:, 0]


@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind != "reread"])  # test_reread.py has its reference.
def test_greedy_decoding_follows_the_naive_implementation(kind):
    naive, tokens = NaiveModel(tiny_model(), type=kind, **TINY, **RENEWING), [PROMPT]
    for _ in range(30):
        tokens.append(naive.call(tokens[-1])[:, -1:].argmax(-1))
    assert torch.equal(plain(kind, "llama", **RENEWING), torch.cat(tokens, 1))


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}], ids=str)
def test_inside_the_window_beams_and_samples_equal_the_unpatched_models(options):
    outputs = []
    for model in (patched(), tiny_model()):
        torch.manual_seed(0)
        outputs.append(greedy(model, random_ids(40, rows=2), 20, **options))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("kind", TYPES)
def test_each_beam_has_the_score_of_its_own_solo_run(kind):
    model = patched(kind, **RENEWING)
    output = greedy(
        model, num_beams=3, num_return_sequences=3, length_penalty=0.0, return_dict_in_generate=True, output_scores=True
    )
    solo = torch.stack([log_probabilities(model, sequence).sum() for sequence in output.sequences])
    assert_close(output.sequences_scores, solo, 1e-3)


def test_samples_read_their_prompt_once_and_share_its_blocks():
    model, seen = patched(), []
    model.model.embed_tokens.register_forward_hook(lambda module, ids, out: seen.append(ids[0].numel()))
    options = {"do_sample": True, "return_dict_in_generate": True, "output_logits": True}
    alone = greedy(model, random_ids(900), 3, **options)[CACHE_ARGUMENT].stats()
    seen.clear()
    output = greedy(model, random_ids(900), 3, num_return_sequences=4, **options)
    assert sum(seen) <= 900 + 8 + 4 * 2
    assert output[CACHE_ARGUMENT].stats().host_bytes < 1.5 * alone.host_bytes
    for row, sequence in enumerate(output.sequences):
        assert_close(output.logits[-1][row], model(sequence[None, :-1], score_from=900).logits[0, -1])


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("drafter", ["lookup", "stock", "patched"])
def test_drafted_decoding_equals_plain_greedy_decoding(kind, family, drafter):
    model = patched(kind, family, **RENEWING)
    options = {"prompt_lookup_num_tokens": 20, "max_matching_ngram_size": 1}
    if drafter != "lookup":
        # A Llama, since in transformers 5.17 an unpatched assistant with sliding layers fails by itself.
        assistant = tiny_model() if drafter == "stock" else patched(kind, family, n_local=30)
        assistant.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=4)
        options = {"assistant_model": assistant}
    assert torch.equal(greedy(model, tokens=20, **options), plain(kind, family, **RENEWING)[:, :170])


@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"prefill_chunk_size": 13}, {"cache_implementation": "dynamic"}], ids=str
)
def test_options_for_speed_do_not_change_the_output(options):
    assert torch.equal(greedy(patched(), **options), plain())


def test_embeddings_generate_as_their_tokens_do_without_the_words_score(monkeypatch):
    monkeypatch.setattr("infllm_plus.search.heads._WORDS_WEIGHT", 0)
    model = patched()
    embedded = model.generate(inputs_embeds=model.get_input_embeddings()(PROMPT), max_new_tokens=30)
    assert torch.equal(embedded, greedy(patched())[:, 150:])


@pytest.mark.parametrize("kind", TYPES)
def test_generation_goes_on_from_a_returned_cache(kind):
    model = patched(kind, **RENEWING)
    first = greedy(model, tokens=13, return_dict_in_generate=True)
    options = {CACHE_ARGUMENT: first[CACHE_ARGUMENT], "attention_mask": torch.ones_like(first.sequences)}
    assert torch.equal(greedy(model, first.sequences, 17, **options), plain(kind, "llama", **RENEWING))


def test_beams_start_from_a_text_that_was_read_before():
    model = patched()
    cache = MemoryCache(model)
    feed(model, cache, PROMPT[:, :134], read_only=True)
    assert torch.equal(greedy(model, num_beams=2, **{CACHE_ARGUMENT: cache}), greedy(model, num_beams=2))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(("length", "question"), [(150, 3), (150, 21), (150, 32), (90, 32), (60, 32)])
def test_the_whole_question_selects(family, length, question):
    model, naive = patched(family=family), NaiveModel(tiny_model(family), type="inf-llm-plus", **TINY)
    ids = PROMPT[:, :length]
    output = greedy(model, ids, 2, question_tokens=question, return_dict_in_generate=True, output_logits=True)
    assert_close(output.logits[0], naive.call(ids, question_tokens=question)[:, -1])
    assert_close(output.logits[1], naive.call(output.sequences[:, -2:-1])[:, -1])


def test_a_long_question_stays_within_the_span(monkeypatch):
    model, attended, unmasked = patched(), [], fused.attend
    backend = Backend(attend=lambda q, k, *rest: attended.append(k.shape[1]) or unmasked(q, k, *rest))
    monkeypatch.setattr(Setup, "backend", lambda *_: backend)
    greedy(model, tokens=1, question_tokens=32)
    assert 60 < max(attended) <= 4 + 3 * 8 + 32 + 8 + 8


def test_a_lone_new_token_after_reading_still_selects():
    model = patched(**RENEWING)
    cache = MemoryCache(model)
    feed(model, cache, PROMPT[:, :-1], read_only=True)
    with cache.trace() as trace:
        greedy(model, tokens=8, **{CACHE_ARGUMENT: cache})
    assert [entry.position for entry in trace] == [149, 152, 154]


@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_drafted_decoding_from_a_text_that_was_read_before(drafter):
    model = patched(**RENEWING)
    cache = MemoryCache(model)
    feed(model, cache, PROMPT[:, :134], read_only=True)
    options = {"prompt_lookup_num_tokens": 5} if drafter == "lookup" else {"assistant_model": tiny_model()}
    assert torch.equal(greedy(model, tokens=12, **options, **{CACHE_ARGUMENT: cache}), greedy(model, tokens=12))
    assert cache.get_seq_length() == 161


@pytest.mark.parametrize("kind", ["static", "offloaded", "quantized", "paged"])
def test_a_checkpoints_choice_of_cache_gives_way_to_the_patch(kind):
    model = patched()
    model.generation_config.cache_implementation = kind
    assert torch.equal(greedy(model), plain())
    with pytest.raises(InputError, match=kind):
        greedy(model, cache_implementation=kind)


def test_an_option_that_the_checkpoint_sets_is_refused_with_its_place():
    model = patched()
    model.generation_config.token_healing = True
    with pytest.raises(InputError, match="token_healing.*generation_config.json"):
        greedy(model)
    assert torch.equal(greedy(model, token_healing=False), plain())


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("beams", [1, 2])
def test_a_padded_batch_of_very_different_lengths(kind, beams):
    model, lengths = patched(kind, **RENEWING), torch.tensor([300, 1, 70])
    mask = torch.arange(300) >= 300 - lengths[:, None]
    ids = random_ids(300, rows=3) * mask
    batch = greedy(model, ids, 12, attention_mask=mask.long(), num_beams=beams)
    for row, length in enumerate(lengths):
        assert torch.equal(batch[row, -12:], greedy(model, ids[None, row, -length:], 12, num_beams=beams)[0, -12:])


def test_only_the_last_positions_logits_are_computed():
    model, widths = patched(), []
    model.lm_head.register_forward_hook(lambda module, states, out: widths.append(out.shape[1]))
    model.model.register_forward_hook(lambda module, states, out: widths.append(out[0].shape[1]))
    greedy(model, tokens=2)
    assert widths == [1] * 4


def test_pipeline_streamer_and_stopping_criteria(caplog):
    class AfterFive(StoppingCriteria):
        def __call__(self, ids, scores, **kwargs):
            return torch.tensor([ids.shape[1] >= 305])

    tokenizer, text = tiny_tokenizer(), "a long prompt. " * 20
    model = patch_model(tiny_model(vocab_size=len(tokenizer)), TINY)
    expected = greedy(model, tokenizer(text, return_tensors="pt").input_ids, 5)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    options = {"max_new_tokens": 50, "do_sample": False, "stopping_criteria": [AfterFive()], "streamer": streamer}
    assert generator(text, return_tensors=True, **options)[0]["generated_token_ids"] == expected[0].tolist()
    assert "".join(streamer) == tokenizer.decode(expected[0, 300:])
    assert "predefined maximum length" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_implementation": "static"}, "static"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"generation_config": GenerationConfig(cache_implementation="offloaded")}, "offloaded"),
        ({"token_healing": True}, "token_healing"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"question_tokens": 33}, "n_local"),
        ({"attention_mask": torch.ones(1, 1, 150, 150)}, "4D"),
        ({"attention_mask": torch.zeros(1, 150, dtype=torch.long)}, "empty"),
        ({"ids": random_ids(0)}, "empty"),
        ({"attention_mask": (torch.arange(150) < 80).long()[None]}, "padding_side"),
        ({"position_ids": 3 * torch.arange(150)[None]}, "position_ids"),
        ({"ids": random_ids(5), "question_tokens": 6}, "1 to 5"),
    ],
)
def test_an_option_that_cannot_be_honoured_raises(options, message):
    with pytest.raises(InputError, match=message):
        greedy(patched(), **options)


def test_a_prompt_with_nothing_new_is_refused():
    model = patched()
    cache = MemoryCache(model)
    feed(model, cache, PROMPT)
    with pytest.raises(InputError, match="already holds 150"):
        greedy(model, **{CACHE_ARGUMENT: cache})
