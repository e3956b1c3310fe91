import errno
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from transformers import AutoModelForCausalLM

from infllm_plus import CacheError, Chat, Document, InputError, UnsupportedModelError, patch_model
from infllm_plus.document import identity, storage
from tests.support.documents import SIZES, TEXT, TOKENIZER, assert_same_answers, patched_model, plain_model, read
from tests.support.tiny import TYPES, tiny_tokenizer


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("document") / "saved"
    read(patched_model()).save(folder)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("kind", "text"), [*((kind, TEXT) for kind in TYPES), ("inf-llm-plus", "x")], ids=range(7))
def test_a_loaded_document_answers_like_the_original(tmp_path, kind, text):
    document = read(patched_model(type=kind), text)
    document.save(tmp_path)
    assert_same_answers(document, Document.load(tmp_path, patched_model(type=kind), TOKENIZER))


def test_a_save_remembers_how_it_selected(tmp_path):
    selecting = {"best_last": True, "renew_early": True, "renew_every": 9, "renew_queries": 3}
    read(patched_model(**selecting)).save(tmp_path)
    assert selecting.items() <= identity.config_of(storage.read_manifest(tmp_path)["identity"]).items()


def test_the_index_and_device_cache_may_be_retuned(saved):
    model = patched_model(retrieval_layers=[0], max_cached_block=4, cache_strategy="fifo", backend="reference")
    assert_same_answers(read(model), Document.load(saved, model, TOKENIZER))


def test_a_loaded_document_can_replace_its_own_files(saved):
    model = patched_model()
    document = Document.load(saved, model, TOKENIZER)
    document.save(saved)
    assert sorted(path.suffix for path in saved.iterdir()) == [".json", ".safetensors"]
    assert_same_answers(document, Document.load(saved, model, TOKENIZER))


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux's list of mappings")
def test_loading_maps_the_file(saved):
    document = Document.load(saved, patched_model(), TOKENIZER)
    with open("/proc/self/maps") as mappings:
        assert str(next(saved.glob("*.safetensors"))) in mappings.read()
    assert document.text == TEXT


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
@pytest.mark.parametrize("fault", ["truncated", "altered"])
def test_damage_is_refused_by_name(saved, pattern, fault):
    path = next(saved.glob(pattern))
    data = bytearray(path.read_bytes())
    data[data.index(b"whale") if path.suffix == ".json" else -100] ^= 1
    path.write_bytes(data if fault == "altered" else path.read_bytes()[:-50])
    with pytest.raises(CacheError, match=f"{path.name}.*{fault}"):
        Document.load(saved, patched_model(), TOKENIZER)


@pytest.mark.parametrize("fault", ["truncated", "altered"])
def test_a_file_changed_in_place_is_noticed_before_it_is_used(saved, tmp_path, fault):
    model, path = patched_model(), next(saved.glob("*.safetensors"))
    document, whole, times = Document.load(saved, model, TOKENIZER), path.read_bytes(), path.stat()
    chat, before = Chat(model, TOKENIZER, document), document.ask("Who?", 3).text
    path.write_bytes(whole[:100] if fault == "truncated" else whole[:-100] + bytes(range(100)))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # As `cp -p` does.
    for use in (lambda: document.ask("Who?"), lambda: chat.send("Who?"), lambda: document.save(tmp_path / "copy")):
        with pytest.raises(CacheError, match=f"{path.name}.*{fault}"):
            use()
    path.write_bytes(whole)
    assert document.ask("Who?", 3).text == before


def test_an_unchanged_file_is_not_read_again_and_may_be_deleted(saved, monkeypatch):
    document = Document.load(saved, patched_model(), TOKENIZER)
    with monkeypatch.context() as patched:
        patched.delattr(storage, "_file_digest")
        before = document.ask("Who?", 3).text
    shutil.rmtree(saved)
    assert document.ask("Who?", 3).text == before


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot lock a folder")
@pytest.mark.parametrize(("first", "step"), [("load", "load_file"), ("save", "save_file")])
def test_a_save_waits_for_whoever_uses_the_folder(saved, monkeypatch, first, step):
    model, entered, released, real = patched_model(), threading.Event(), threading.Event(), getattr(storage, step)
    one, other = read(model, "One text."), read(model, "Another text.")

    def pause_once(*arguments):
        if not entered.is_set():
            entered.set()
            released.wait()
        return real(*arguments)

    monkeypatch.setattr(storage, step, pause_once)
    with ThreadPoolExecutor() as pool:
        early = pool.submit(Document.load, saved, model, TOKENIZER) if first == "load" else pool.submit(one.save, saved)
        entered.wait(60)
        late = pool.submit(other.save, saved)
        wait([late], timeout=0.5)  # Without a lock, it removes the files of the first meanwhile.
        released.set()
    assert late.result() is None and getattr(early.result(), "text", TEXT) == TEXT
    assert Document.load(saved, model, TOKENIZER).text == "Another text." and len(contents(saved)) == 2


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_only_a_full_disk_is_told_to_free_space(saved, monkeypatch, code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", fail)
    with pytest.raises(CacheError) as raised:
        read(patched_model(), "A text.").save(saved)
    assert ("Free some space" in str(raised.value)) == (code == errno.ENOSPC)


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names")
def test_a_folders_name_cannot_forge_a_line_of_a_message(saved):
    folder = saved.rename(saved.with_name("a\nb"))
    with pytest.raises(CacheError, match=r"a\\x0ab was read with other settings"):
        Document.load(folder, patched_model(n_init=8), TOKENIZER)
    with pytest.raises(InputError, match=r"a\\x0ab.c is not a saved document"):
        Document.load(folder / "c", patched_model(), TOKENIZER)


def test_missing_files_are_refused(saved):
    next(saved.glob("*.safetensors")).unlink()
    with pytest.raises(CacheError, match="missing"):
        Document.load(saved, patched_model(), TOKENIZER)
    with pytest.raises(InputError, match="not a saved document"):
        Document.load(saved / "absent", patched_model(), TOKENIZER)


def test_a_newer_format_is_refused(saved):
    (saved / storage.MANIFEST).write_text(json.dumps({"format_version": storage.FORMAT_VERSION + 1}))
    with pytest.raises(CacheError, match="newer format"):
        Document.load(saved, patched_model(), TOKENIZER)


def test_another_model_or_tokenizer_is_refused(saved):
    with pytest.raises(CacheError, match="another model.*weights"):
        Document.load(saved, patch_model(plain_model(seed=1), **SIZES), TOKENIZER)
    with pytest.raises(CacheError, match="another model.*config"):
        Document.load(saved, patch_model(plain_model(rms_norm_eps=0.1), **SIZES), TOKENIZER)
    with pytest.raises(CacheError, match="dtype=float32"):
        Document.load(saved, patch_model(plain_model().bfloat16(), **SIZES), TOKENIZER)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "Hello. " + tokenizer.chat_template
    with pytest.raises(CacheError, match="another tokenizer"):
        Document.load(saved, patched_model(), tokenizer)


def test_weights_on_disk_are_recognised_like_those_in_memory(tmp_path):
    plain_model().save_pretrained(tmp_path / "model")
    places = {f"model.{part}": "cpu" for part in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    places |= {"lm_head": "cpu", "model.layers.1": "disk"}
    spread = patch_model(AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map=places), **SIZES)
    document = read(patched_model())
    document.save(tmp_path / "saved")
    assert_same_answers(document, Document.load(tmp_path / "saved", spread, TOKENIZER))
    assert spread.model.layers[1].mlp.up_proj.weight.is_meta


def test_one_ranks_heads_are_not_saved_as_the_whole(tmp_path):
    document = read(model := patched_model(), "A text.")
    model._tp_size = 2
    with pytest.raises(UnsupportedModelError, match="tensor parallelism"):
        document.save(tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"type": "inf-llm"}, {"n_init": 2}, {"n_local": 40}, {"block_size": 4}, {"topk": 2}, {"exc_block_size": 8}]
    + [{"base": 500.0}, {"distance_scale": 0.5}, {"conv_type": "vicuna"}],
    ids=str,
)
def test_settings_that_change_what_is_stored_are_refused(saved, change):
    with pytest.raises(CacheError, match=f"other settings: {next(iter(change))}="):
        Document.load(saved, patched_model(**change), TOKENIZER)


@pytest.mark.parametrize(("step", "successes"), [("fsync", 0), ("replace", 0), ("replace", 1)])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_leaves_the_previous_one(saved, monkeypatch, step, successes, failure):
    remaining = [getattr(os, step)] * successes

    def fail(*arguments):
        if not remaining:
            raise failure
        remaining.pop()(*arguments)

    before = contents(saved)
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(CacheError if isinstance(failure, OSError) else KeyboardInterrupt):
        read(patched_model(), "Another text.").save(saved)
    assert contents(saved) == before


def test_saving_touches_only_its_own_files(saved, tmp_path):
    document, foreign = read(patched_model(), "A text."), tmp_path / "checkpoint"
    foreign.mkdir()
    for folder in (foreign, saved):
        (folder / "model.safetensors").write_bytes(b"mine")
    for destination in (foreign, foreign / "model.safetensors"):
        with pytest.raises(InputError, match="new or empty folder"):
            document.save(destination)
    document.save(saved)
    assert contents(foreign) == {"model.safetensors": b"mine"}
    assert contents(saved)["model.safetensors"] == b"mine"


def test_a_strangers_file_named_like_a_manifest_is_kept(tmp_path):
    (tmp_path / "infllm-document.json").write_text('{"my": "notes"}')
    with pytest.raises(InputError, match="new or empty folder"):
        read(patched_model(), "A text.").save(tmp_path)
    assert contents(tmp_path) == {"infllm-document.json": b'{"my": "notes"}'}


@pytest.mark.parametrize(("pattern", "damage"), [("*.safetensors", os.remove), ("*.json", lambda p: p.write_text(""))])
def test_a_damaged_save_can_be_replaced(saved, pattern, damage):
    damage(next(saved.glob(pattern)))
    read(patched_model(), "A text.").save(saved)
    assert Document.load(saved, patched_model(), TOKENIZER).text == "A text."


def test_the_remains_of_a_killed_save_are_cleared(tmp_path):
    (drafts := tmp_path / f"infllm-{'0' * 32}.tmp").mkdir()
    (drafts / "half-written").touch()
    read(patched_model(), "A text.").save(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]
