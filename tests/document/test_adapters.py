"""A document knows the adapter under which it was read."""

import json
from contextlib import nullcontext

import pytest

from infllm_plus import CacheError, Document, patch_model
from infllm_plus.document import storage
from tests.support.documents import SIZES, TOKENIZER, assert_same_answers, plain_model, read

peft = pytest.importorskip("peft")


def tuned(active="legal", alpha=32):
    config = peft.LoraConfig(r=4, lora_alpha=alpha, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(plain_model(), config, adapter_name="legal")
    model.add_adapter("medical", config)
    model.set_adapter(active)
    return patch_model(model.eval(), **SIZES)


@pytest.mark.parametrize(
    ("options", "now"),
    [({"active": "medical"}, "'medical' at scale 8.0"), ({"alpha": 4}, "'legal' at scale 1.0"), ({}, "no adapter")],
)
def test_a_save_is_refused_under_another_adapter_or_scale_or_none(tmp_path, options, now):
    (document := read(tuned())).save(tmp_path)
    assert_same_answers(Document.load(tmp_path, tuned(), TOKENIZER), document)
    model = tuned(**options)
    cause = f"read with the adapter 'legal' at scale 8.0.*now runs with .*{now}"
    with nullcontext() if options else model.disable_adapter(), pytest.raises(CacheError, match=cause):
        Document.load(tmp_path, model, TOKENIZER)


def test_a_document_in_memory_notices_a_switch(tmp_path):
    document = read(model := tuned())
    model.set_adapter("medical")
    for use in (lambda: document.ask("Who?"), lambda: document.extend("More."), lambda: document.save(tmp_path)):
        with pytest.raises(CacheError, match="'legal'.*'medical'"):
            use()
    model.set_adapter("legal")
    assert_same_answers(document, read(model))


def test_an_earlier_save_that_names_no_adapter_is_read_again(tmp_path):
    read(tuned()).save(tmp_path)
    content = storage.read_manifest(tmp_path)
    del content["identity"]["adapters"]
    manifest = {"format_version": 2, "xxh3_128": storage.json_digest(content), "content": content}
    (tmp_path / storage.MANIFEST).write_text(json.dumps(manifest))
    model = tuned("medical")
    with pytest.warns(UserWarning, match="which adapter.*read again"):
        assert_same_answers(Document.load(tmp_path, model, TOKENIZER), read(model))
