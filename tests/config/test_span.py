"""`span`, from which the other sizes follow, and how a user learns what is in force."""

import random
import re

import pytest
import torch

from infllm_plus import Config, ConfigError, UnsupportedModelError, load_config, patch_model, settings_of
from infllm_plus.config import derive_sizes
from tests.support.documents import patched_model, read
from tests.support.runs import feed
from tests.support.tiny import TINY, TYPES, random_ids, tiny_model


def test_the_sizes_fill_the_span_whatever_the_model_and_keep_what_was_set():
    draw = random.Random(0)
    for _ in range(300):
        span, kind = draw.choice([256, 1000, 8192, 32768, 100_001, 2**20]), draw.choice(TYPES[:-1])
        choices = {"n_init": 8, "block_size": 16, "exc_block_size": 16, **draw.choice([{"topk": 4}, {}])}
        chosen = {key: draw.randint(1, most) for key, most in choices.items() if draw.random() < 0.4}
        config = load_config(span=span, type=kind, **chosen)
        sizes = derive_sizes(config, trained_window=128)
        attended = sizes.n_init + sizes.topk * sizes.block_size + sizes.n_local
        assert 0 <= span - (attended + sizes.block_size + sizes.exc_block_size) < sizes.block_size, config
        assert sizes == derive_sizes(config, trained_window=2**20)
        assert all(getattr(sizes, key) == value for key, value in chosen.items() if key != "topk" or sizes.topk)


def test_a_longer_span_selects_more_blocks_and_not_larger_ones():
    default, same, longer = (derive_sizes(Config(span=span), 262144) for span in (None, "8k", "32k"))
    assert same == default
    assert (longer.block_size, longer.exc_block_size, longer.n_local, longer.topk) == (64, 256, 16384, 249)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"n_local": "8k"}, "span is 4,096 tokens, but with n_local=8192 it would be"),
        ({"topk": 64, "block_size": 64}, "block_size=64, topk=64"),
        ({"type": "stream-llm", "n_local": 512}, "n_local=512"),
        ("smollm2", "smollm2.*n_local=1024.*topk=32.* 2,272"),
    ],
)
def test_a_span_that_contradicts_other_sizes_is_refused_by_their_names(source, message):
    with pytest.raises(ConfigError, match=message):
        load_config(source, span="4k")


@pytest.mark.parametrize("span", [4, 0, -1, "wide"])
def test_a_span_that_cannot_be_is_refused(span):
    with pytest.raises(ConfigError, match="^span "):
        load_config(span=span)


def test_a_span_beyond_the_trained_window_warns():
    with pytest.warns(UserWarning, match="trained to attend to 128.*lower span"):
        patch_model(tiny_model(), span=512)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("settings", [{}, {"span": 101}, TINY], ids=str)
def test_the_settings_in_force_make_the_same_model_of_one_with_another_window(kind, settings):
    model, ids = patch_model(tiny_model(), settings, type=kind), random_ids(160)
    in_force = settings_of(model)
    other = patch_model(tiny_model(max_position_embeddings=4096), in_force)
    assert settings_of(other) == in_force
    # Retrieval heads depend on the trained window, so the other model is compared on a text that it only reads.
    assert torch.equal(feed(other, None, ids, read_only=True), feed(model, None, ids, read_only=True))
    assert torch.equal(feed(patch_model(tiny_model(), in_force), None, ids), feed(model, None, ids))


def test_an_unpatched_model_has_no_settings():
    with pytest.raises(UnsupportedModelError, match="not patched"):
        settings_of(tiny_model())


def notices(caplog):
    return [record.message for record in caplog.records if record.name == "infllm_plus"]


def test_the_span_is_told_once_when_it_is_first_exceeded_and_the_advice_works(caplog):
    model = patch_model(tiny_model(max_position_embeddings=256), span=128)
    model.generate(random_ids(120), max_new_tokens=8)
    assert not notices(caplog)
    model(random_ids(129))
    model(random_ids(140))
    [notice] = notices(caplog)
    assert re.search("span of 128 tokens.* first 2 tokens, 28 selected blocks of 2 and the latest 64.* to 256", notice)
    patch_model(model, span=re.search(r"span=(\w+)", notice)[1])(random_ids(256))
    assert notices(caplog) == [notice]


def test_an_answer_that_outgrows_the_span_is_noticed_too(caplog):
    patch_model(tiny_model(), span=32).generate(random_ids(8), min_new_tokens=80, max_new_tokens=80)
    assert len(notices(caplog)) == 1


@pytest.mark.parametrize(
    ("settings", "advice"),
    [({}, "raise n_local or topk"), ({"type": "stream-llm"}, r"raise n_local\."), ({"n_local": 188}, "the span fills")],
)
def test_the_advice_fits_the_settings(caplog, settings, advice):
    read(patched_model(**settings))
    assert re.search(advice, *notices(caplog))


def test_a_model_whose_layers_all_slide_is_not_told_to_pass_their_window(caplog):
    patch_model(tiny_model("mistral", sliding_window=64))(random_ids(80))
    assert "attend to 64, which the span fills" in notices(caplog)[0]


def test_full_attention_has_no_span(caplog):
    model = patch_model(tiny_model(), type="origin", span=32, n_local=64)
    model(random_ids(200))
    assert not notices(caplog) and settings_of(model).span is None
