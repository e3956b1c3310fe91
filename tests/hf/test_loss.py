"""A loss without the logits of every position at once."""

import pytest
import torch

from infllm_plus import InputError, MemoryBudgetError, NotFiniteError, patch_model
from infllm_plus.hf import loss
from tests.support.peaks import PeakMemory
from tests.support.runs import assert_close, patched
from tests.support.tiny import TINY, random_ids, tiny_model


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "cohere", "mixtral", "mpt", "gpt_neox"])
@pytest.mark.parametrize("options", [{}, {"score_from": 90}])
def test_it_equals_the_stock_loss_of_all_logits(family, options, monkeypatch):
    monkeypatch.setattr(loss, "POSITIONS_AT_ONCE", 20)
    model, ids = patched(family=family, chunk_size=48), random_ids(130)
    labels = ids.clone()
    labels[:, :50] = -100
    whole, running = (model(ids, labels=labels, logits_to_keep=keep, **options) for keep in (0, 1))
    assert_close(running.loss, whole.loss, 1e-5)
    assert_close(running.logits, whole.logits[:, -1:])
    assert running[0] is running.loss


def test_padded_rows_and_rows_that_differ_only_in_their_labels():
    model, ids = patched(), random_ids(120, rows=2)[[0, 1, 1]]
    mask = torch.ones_like(ids)
    mask[0, 100:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[2, :70] = -100
    running = model(ids, attention_mask=mask, labels=labels, logits_to_keep=1, return_dict=False)[0]
    assert_close(running, model(ids, attention_mask=mask, labels=labels).loss, 1e-5)


def test_it_fits_where_all_logits_would_not():
    model, ids = patch_model(tiny_model(vocab_size=4000), TINY, device_memory="20MiB"), random_ids(1500)
    with pytest.raises(MemoryBudgetError, match="logits_to_keep=1"):
        model(ids, labels=ids)
    with PeakMemory(model) as memory:
        assert model(ids, labels=ids, logits_to_keep=1).loss.isfinite()
    assert memory.peak < 20 * 2**20 < 1500 * 4000 * 4


def test_labels_of_another_shape_are_refused():
    with pytest.raises(InputError, match="labels"):
        patched()(random_ids(50), labels=random_ids(49), logits_to_keep=1)


@pytest.mark.parametrize("labels", [random_ids(50).tolist(), random_ids(50) + 96, -random_ids(50)])
def test_labels_that_are_no_token_ids_are_refused(labels):
    with pytest.raises(InputError, match="labels"):
        patched()(random_ids(50), labels=labels, logits_to_keep=1)


def test_an_overflow_in_the_head_is_named_and_not_averaged():
    model = patched()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * torch.inf if logits.shape[1] > 1 else logits)
    with pytest.raises(NotFiniteError, match="the head"):
        model(random_ids(48), labels=random_ids(48), logits_to_keep=1)
