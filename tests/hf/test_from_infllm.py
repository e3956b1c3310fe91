"""The way in docs/from-infllm.md to feed a prompt as the InfLLM authors do."""

import torch
from omegaconf import OmegaConf

from infllm_plus import MemoryCache, patch_model
from tests.support.naive import NaiveModel
from tests.support.runs import assert_close, feed
from tests.support.tiny import TINY, random_ids, tiny_model


def test_a_prompt_s_last_token_selects_alone_after_the_rest_is_read_into_a_cache():
    ids, naive = random_ids(110), NaiveModel(tiny_model(), type="inf-llm", **TINY)
    naive.call(ids[:, :-1])
    model = patch_model(tiny_model(), OmegaConf.create({"model": {"type": "inf-llm", **TINY}, "chunk_size": 32}))

    def first_logits(cache):
        return model.generate(
            ids, cache=cache, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
        ).logits[0]

    expected = naive.call(ids[:, -1:])[:, 0]
    feed(model, cache := MemoryCache(model), ids[:, :-1])
    assert_close(first_logits(cache), expected)
    assert not torch.allclose(first_logits(None), expected, atol=1e-3)
