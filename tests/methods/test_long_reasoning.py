"""Reasoning that outgrows the window of `reread`."""

import pytest

from infllm_plus import patch_model
from infllm_plus.engine.patch import require_patch
from infllm_plus.generation import chat_prompt
from infllm_plus.methods.view import frame_at
from infllm_plus.text.messages import turns
from infllm_plus.text.prompt import PromptFormat
from tests.support.thinking import thinking_tokenizer
from tests.support.tiny import tiny_model, tiny_tokenizer


@pytest.mark.parametrize("thinks", [True, False])
def test_the_first_token_of_a_reply_stays_in_view_if_it_may_begin_reasoning(thinks):
    sizes = {"n_init": 16, "n_local": 64, "block_size": 16, "topk": 8, "exc_block_size": 32}
    patch = require_patch(patch_model(tiny_model(max_position_embeddings=1024), sizes, type="reread"))
    form = PromptFormat(thinking_tokenizer() if thinks else tiny_tokenizer(), None)
    prompt = chat_prompt(form, patch.sizes, turns("The whale swam on. " * 40, "Yes.", "Which whale?"))
    end = len(prompt.ids)
    view = frame_at(patch.setup, end + 300, range(prompt.question_start, end), prompt.marks).filled([], False)
    assert view.window > end and any(end - 1 in part for part in view.lead)
    assert any(end in part for part in view.lead) is thinks
