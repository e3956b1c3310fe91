"""What each release stored must still open. The releases wrote tests/data/release-*: never write it again.

A save *opens whole* if it keeps its text, sources, settings and tensors, and answers like a fresh read of that text.
It must also give *the same answer as then*, unless it searches for passages, since the search may improve.
"""

import json
import pkgutil
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmark.provenance import describe_config
from benchmark.recall.journal import Journal
from benchmark.run_folder import RunFolder
from infllm_plus import Chat, ConfigError, Document, InputError, MemoryCache, load_config, load_model, settings_of
from infllm_plus.cli import main
from infllm_plus.config import derive_sizes, parse_overrides
from infllm_plus.document import identity, storage
from infllm_plus.files import Source
from infllm_plus.formats.settings import upgrade_settings
from tests.support.documents import assert_same_answers
from tests.support.tiny import tiny_tokenizer

DATA = Path(__file__).parent / "data"
FIRST, SECOND, THIRD = RELEASES = ["release-0.1.0", "release-c46ba69", "release-b9c4e08"]  # Formats 1, 1 and 2.
ANSWERS = {release: json.loads((DATA / release / "answers.json").read_text()) for release in RELEASES}
SETTINGS = json.loads((DATA / THIRD / "settings.json").read_text())
SAVES = [
    pytest.param(release, manifest.parent.relative_to(DATA / release), id=f"{release} {manifest.parent.name}")
    for release in RELEASES
    for manifest in sorted((DATA / release).rglob(storage.MANIFEST))
]
FIXED_TYPES = ["inf-llm", "stream-llm", "infinite-lm", "origin"]
# The other saves here have all of their text in view, so no search decides their answers either.
FIXED_ANSWERS = [
    *((release, name) for release in RELEASES for name in FIXED_TYPES),
    *[(SECOND, "inf-llm-plus"), (SECOND, "int8"), (THIRD, "reread-short")],
]
ALL_BLOCKS = "all-blocks.yaml"
BOOK = " ".join(f"Room {n} holds {n * 7 % 11} lamps." for n in range(8))

# All the blocks exceed the tiny model's window, its template has no options, and `inf-llm` extends by reading again.
pytestmark = pytest.mark.filterwarnings("ignore:These settings span|The chat template in use|The new text changes")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = shutil.copytree(DATA / FIRST / "model", tmp_path_factory.mktemp("release") / "model")
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def release():
    """The release of a test that names none."""
    return SECOND


@pytest.fixture(autouse=True)
def in_a_copy(release, checkpoint, tmp_path, monkeypatch):
    """All releases named their model as the folder `model`, and the third ran benchmarks on the second's inputs."""
    monkeypatch.chdir(shutil.copytree(DATA / release, tmp_path / "release"))
    shutil.copytree(checkpoint, "model", dirs_exist_ok=True)
    if release == THIRD:
        shutil.copytree(DATA / SECOND / "data", "data")
        for name in (ALL_BLOCKS, "haystack.txt"):
            shutil.copy(DATA / SECOND / name, name)


def as_json(value):
    return json.loads(json.dumps(value))


def manifest_of(folder):
    """As it lies on the disk, with no migration."""
    return json.loads((Path(folder) / storage.MANIFEST).read_text())["content"]


def tensors_of(folder):
    return load_file(Path(folder) / manifest_of(folder)["tensors"]["file"])


def model_for(folder, **changes):
    """With the settings that the commands take from a save."""
    return load_model(identity.config_of(storage.read_manifest(Path(folder))["identity"]), **changes)


def without_unset(settings):
    return {key: value for key, value in settings.items() if value not in (None, {})}


@pytest.mark.parametrize(("release", "folder"), SAVES)
def test_a_save_opens_whole(release, folder):
    then = manifest_of(folder)
    model, tokenizer = model_for(folder, question_first=folder.name == "question-first")
    document = Document.load(folder, model, tokenizer)
    document.save("again")
    now = manifest_of("again")

    assert document.text == then["text"]
    assert [Source(**source) for source in now["sources"]] == [Source(**source) for source in then["sources"]]
    prompt = without_unset({key: then.get(key) for key in ("system", "options", "read_at")})
    assert prompt.items() <= now.items()
    settings = without_unset(then["identity"]["settings"] | then["identity"]["remembered"])
    settings.pop("calibrated_layers", None)
    assert settings.items() <= as_json(asdict(settings_of(model))).items()
    kept = tensors_of("again").values()  # Their names may change.
    for name, tensor in tensors_of(folder).items():
        assert ".opening." in name or any(tensor.equal(other) for other in kept), name

    options = {"system": then.get("system"), "chat_template_kwargs": then.get("options"), "progress": False}
    fresh = Document.read(model, tokenizer, then["text"], sources=[Source(**s) for s in then["sources"]], **options)
    assert_same_answers(fresh, document)
    assert Chat(model, tokenizer, document).send("Who?", 6).text == fresh.ask("Who?", 6).text
    assert_same_answers(*(own.extend(" Room 8 is dark.", progress=False) for own in (fresh, document)))


def characters(passages):
    """Where passages are cut is free; what they show is not."""
    return {(place, *source) for start, end, *source in passages for place in range(start, end)}


@pytest.mark.parametrize(("release", "name"), FIXED_ANSWERS)
def test_a_save_that_does_not_search_gives_the_same_answer_as_then(capsys, release, name):
    folder, expected = (name, ANSWERS[FIRST]) if release == FIRST else (f"saves/{name}", ANSWERS[release]["saves"])
    assert main(["ask", folder, "-q", "Who?", "--max-new-tokens", "12", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record.keys() >= {"version", "question", "answer", "is_cut", "passages"}
    assert record["passages"][0].keys() >= {"start", "end", "text", "score", "selected", "source", "page", "peak"}
    assert record["answer"] == expected[name]["answer"]
    fields = ["start", "end"] if release == FIRST else ["start", "end", "source"]
    shown = [[passage[field] for field in fields] for passage in record["passages"]]
    assert characters(shown) == characters(expected[name]["passages"])


@pytest.mark.parametrize(("release", "layers"), [(SECOND, (0,)), (THIRD, (-1,))])
def test_a_stored_calibrated_layers_becomes_retrieval_layers(release, layers):
    assert settings_of(model_for("saves/calibrated")[0]).retrieval_layers == layers


@pytest.mark.parametrize("overruling", [{"retrieval_heads": ["0.1"]}, {"retrieval_layers": [0]}, {"read_layers": 1}])
def test_calibrated_layers_that_had_no_effect_get_none(overruling):
    stored = {"calibrated_layers": [["someone/Mine", [1]]]}
    assert upgrade_settings(stored, "/models/mine/") == {"retrieval_layers": [1]}
    assert upgrade_settings(stored, "someone/other") == {}
    assert upgrade_settings(stored | overruling, "mine") == overruling


def test_the_rotated_queries_of_format_1_become_those_of_a_fresh_read():
    model, tokenizer = model_for("saves/question-first", question_first=True, retrieval_layers=[1])
    Document.load("saves/question-first", model, tokenizer).save("again")
    Document.read(model, tokenizer, BOOK, progress=False).save("fresh")
    name = "cache.1.initial_queries.0"
    torch.testing.assert_close(tensors_of("again")[name], tensors_of("fresh")[name])


def test_a_stored_conversation_goes_on_as_it_did():
    model, tokenizer = load_model(ALL_BLOCKS)
    chat = Chat(model, tokenizer, Document.load("saves/inf-llm-plus", model, tokenizer), progress=False)
    chat.messages = ANSWERS[SECOND]["chat"][:2]
    chat.send("And where?", 6)
    assert chat.messages == ANSWERS[SECOND]["chat"]


def test_released_configs_load_by_name():
    assert all(load_config(name).path for name in SETTINGS["configs"].split())


def test_released_spellings_keep_their_meaning():
    for written, meant in SETTINGS["values"].items():
        assert as_json(parse_overrides([written])) == meant, written


def test_derived_sizes_stay_since_saved_documents_depend_on_them():
    for case, sizes in SETTINGS["sizes"].items():
        window, *settings = case.split()
        assert sizes.items() <= asdict(derive_sizes(load_config(parse_overrides(settings)), int(window))).items(), case


def test_a_block_scorer_gets_what_it_got_and_is_obeyed():
    calls, expected = [], ANSWERS[SECOND]["block_scorer"]

    def sixth_block(queries, keys, layer):
        calls.append((queries, torch.cat(list(keys)), layer))
        return -(torch.arange(len(calls[-1][1])) - 5.0).abs()

    model, tokenizer = load_model(ALL_BLOCKS, topk=3, block_scorer=sixth_block)
    with (cache := MemoryCache(model)).trace() as trace:
        model.generate(tokenizer(BOOK, return_tensors="pt").input_ids, cache=cache, max_new_tokens=1)
    [(queries, keys, layer)] = calls
    assert (layer, [list(queries.shape), list(keys.shape)]) == (expected["layer"], expected["shapes"])
    assert queries[0, 0, -1].tolist() == pytest.approx(expected["last query"], abs=1e-4)
    assert keys[0, 0, 0].tolist() == pytest.approx(expected["first key"], abs=1e-4)
    assert [token for start, end in trace[0].ranges for token in range(start, end)] == [*range(4 + 4 * 8, 4 + 7 * 8)]


def test_the_harness_scores_as_it_did():
    instance = pytest.importorskip("lm_eval.api.instance", reason="needs the lm-eval extra")
    model = pkgutil.resolve_name("infllm_plus.lm_eval:PatchedLM")(*load_model(ALL_BLOCKS))
    [(score, _)] = model.loglikelihood([instance.Instance("loglikelihood", {}, (BOOK, " Room 8"), 0)])
    assert score == pytest.approx(ANSWERS[SECOND]["loglikelihood"], abs=1e-3)
    assert model.get_model_info()["infllm_plus"].keys() >= {"version", "config", "sizes"}


def test_a_plan_keeps_its_fields(capsys):
    fields = "version config tokens hardware fits items device_bytes index_bytes host_bytes disk_bytes staging_bytes"
    fields += " device_budget host_budget longest_context changes problems remedies"
    assert main(["plan", "model", "--tokens", "1k", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).keys() >= set(fields.split())


@pytest.mark.filterwarnings("ignore:.*will be mixed")
@pytest.mark.parametrize(("release", "name"), [(r, name) for r in (SECOND, THIRD) for name in ANSWERS[r]["runs"]])
def test_a_half_done_benchmark_resumes_and_keeps_its_answers(monkeypatch, release, name):
    """Each was killed while it wrote one of four answers. Only those under `reread` depend on a search."""
    benchmark, whole = name.partition("-")[0], ANSWERS[release]["runs"][name]
    key, [results] = "pred" if benchmark == "pred" else "reply", Path(name).glob("*.jsonl")
    done = results.read_bytes().rpartition(b"\n")[0].count(f'"{key}": "'.encode())
    # Marked, so that an answer which was computed again would show.
    results.write_bytes(results.read_bytes().replace(f'"{key}": "'.encode(), f'"{key}": "kept '.encode()))
    monkeypatch.setattr("benchmark.long_text.source_code", lambda *_: Path("haystack.txt").read_text())
    module = benchmark if benchmark in ("pred", "long_text") else f"{benchmark}.__main__"
    command = whole["command"].replace("calibrated_layers={model:[1]}", "retrieval_layers=[1]")  # The upgrade step.

    assert not pkgutil.resolve_name(f"benchmark.{module}:main")(command.split())
    answers = [row[key] for row in map(json.loads, results.read_bytes().splitlines()) if key in row]
    assert 0 < done < len(answers) == len(whole["answers"])
    assert answers[:done] == [f"kept {answer}" for answer in whole["answers"][:done]]
    assert "reread" in command or answers[done:] == whole["answers"][done:]


@pytest.mark.parametrize("kind", ["pred", "recall"])
def test_results_resume_under_a_newer_selection_but_not_under_other_settings(kind):
    record = json.loads(Path("pred-smollm2/run.json").read_text())["settings"]

    def resume(**changes):
        config = upgrade_settings(record["config"], "model") | {"retrieval_heads": None, "best_last": False} | changes
        if kind == "pred":
            RunFolder(Path("pred-smollm2"), record | {"config": config}, {})
        else:
            Journal(Path("recall-smollm2")).check({}, {"inf-llm-plus": config})

    with pytest.warns(UserWarning, match="without retrieval_heads, so old and new results will be mixed"):
        resume()
        for change in ({"topk": 8}, {"span": 4096}):  # The results were made before there was a `span`.
            with pytest.raises((ConfigError, InputError), match=next(iter(change))):
                resume(**change)


def test_an_older_folder_of_a_type_that_does_not_select_resumes_quietly(tmp_path, recwarn):
    config = as_json(describe_config(load_config("smollm2", type="origin")))
    older = {key: value for key, value in config.items() if key not in ("retrieval_heads", "span")}
    RunFolder(tmp_path / "run", {"config": older}, {}).register({}, {})
    RunFolder(tmp_path / "run", {"config": config}, {})
    assert not recwarn.list
