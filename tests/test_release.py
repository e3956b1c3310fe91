"""What each release offered and stored must keep working. The releases wrote the data: never write it again.

The built-in selection may improve, so no expectation here depends on the blocks that it picks.
"""

import inspect
import json
import pkgutil
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from benchmark.provenance import describe_config
from benchmark.recall.journal import Journal
from benchmark.run_folder import RunFolder
from infllm_plus import Chat, ConfigError, Document, InputError, MemoryCache, load_config, load_model
from infllm_plus.cli import main
from infllm_plus.config import derive_sizes, parse_overrides
from infllm_plus.document import identity, storage
from tests.support.documents import assert_same_answers
from tests.support.tiny import TINY, TYPES, tiny_tokenizer

RELEASE = Path(__file__).parent / "data" / "release-0.1.0"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
ANSWERS = json.loads((RELEASE / "answers.json").read_text())
SECOND = RELEASE.with_name("release-c46ba69")
SECOND_INTERFACE = json.loads((SECOND / "interface.json").read_text())
SECOND_ANSWERS = json.loads((SECOND / "answers.json").read_text())
ALL_BLOCKS = "all-blocks.yaml"
BOOK = " ".join(f"Room {n} holds {n * 7 % 11} lamps." for n in range(8))
SAVES = {kind: {"type": kind} for kind in TYPES} | {"int8": {"kv_dtype": "int8"}}
COMMON_FLAGS = "--config_path --variant --lengths --haystack --output_dir_path --threads --seed"
BENCHMARK_FLAGS = {  # benchmark.pred never took abbreviations.
    "download": "--datasets --data_dir --output_dir",
    "eval": "--dir_path --infinitebench_scorer --math_calc_skip_first --e",
    "recall.__main__": f"{COMMON_FLAGS} --tasks --methods --via --questions --questions_per_text --shared_text "
    "--batch_size --fork_steps --ceiling_filler --score_last --continuation --report_only",
    "speed.__main__": f"{COMMON_FLAGS} --contenders --shape --new_tokens --turn_tokens --repeats --dtypes "
    "--side_by_side",
}
SECOND_FLAGS = SECOND_INTERFACE["flags"] | SECOND_INTERFACE["benchmark_flags"]
FLAGS = [
    pytest.param(command, flags, id=f"{release.name} {command}")
    for release, commands in ((RELEASE, INTERFACE["flags"] | BENCHMARK_FLAGS), (SECOND, SECOND_FLAGS))
    for command, flags in commands.items()
]

pytestmark = pytest.mark.filterwarnings("ignore:These settings span")  # All the blocks exceed the tiny model's window.


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    """The saves name their model as the folder `model`."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))
    tiny_tokenizer().save_pretrained("model")


@pytest.fixture
def in_the_second(tmp_path, monkeypatch):
    """Both releases used the same model."""
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "release"))
    tiny_tokenizer().save_pretrained(shutil.copytree(RELEASE / "model", "model"))


def run(command, *arguments):
    if command in SECOND_INTERFACE["flags"]:
        return main([command, *arguments])
    return pkgutil.resolve_name(f"benchmark.{command}:main")(list(arguments))


def as_json(value):
    return json.loads(json.dumps(value))


def without_selection_defaults(words):
    """They may change with the selection."""
    return [re.sub(r"^(best_last|renew_early)=.*", r"\1=", word) for word in words]


def spelt(parameter):
    stars = {parameter.VAR_KEYWORD: "**", parameter.KEYWORD_ONLY: "*"}.get(parameter.kind, "")
    return stars + parameter.name + ("" if parameter.default is parameter.empty else f"={parameter.default!r}")


@pytest.mark.parametrize("interface", [INTERFACE, SECOND_INTERFACE], ids=[RELEASE.name, SECOND.name])
def test_released_calls_keep_their_arguments_order_and_defaults(interface):
    """`Config` is among them, and its arguments are the config keys."""
    for name, released in interface["calls"].items():
        if name.startswith("infllm_plus.lm_eval"):
            pytest.importorskip("lm_eval", reason="needs the lm-eval extra")
        target = pkgutil.resolve_name(name)
        if released is not None:
            then = without_selection_defaults(released.split())
            now = without_selection_defaults(map(spelt, inspect.signature(target).parameters.values()))
            positional = [word for word in then if not word.startswith("*")]
            assert now[: len(positional)] == positional and set(then) <= set(now), name
            assert all("=" in word or word.startswith("**") for word in set(now) - set(then)), name


@pytest.mark.parametrize(("command", "flags"), FLAGS)
def test_released_flags_remain(capsys, command, flags):
    with pytest.raises(SystemExit, match="0"):
        run(command, "--help")
    assert set(flags.split()) <= set(re.findall(r"-[-\w]+", capsys.readouterr().out))


@pytest.mark.parametrize(("command", "flags"), [case for case in FLAGS if case.values[0] != "pred"])
def test_released_abbreviations_keep_their_meaning(capsys, command, flags):
    flags = {"--help", *flags.split()}
    for start in {flag[:end] for flag in flags for end in range(3, len(flag) + 1)}:
        meant = [start] if start in flags else [flag for flag in flags if flag.startswith(start)]
        if len(meant) == 1 and meant != ["--help"]:
            with pytest.raises(SystemExit, match="2"):  # A value too many, or one too few. The error names the option.
                run(command, f"{start}=1", start)
            assert re.search(rf"error: argument (-\w/)?{meant[0]}[:/]", capsys.readouterr().err), start


def test_released_configs_load_by_name():
    assert all(load_config(name).path for name in f"{INTERFACE['configs']} {SECOND_INTERFACE['configs']}".split())


def test_released_spellings_keep_their_meaning():
    for written, meant in SECOND_INTERFACE["values"].items():
        assert as_json(parse_overrides([written])) == meant, written


def test_derived_sizes_stay_since_saved_documents_depend_on_them():
    for case, sizes in SECOND_INTERFACE["sizes"].items():
        window, *settings = case.split()
        assert sizes.items() <= asdict(derive_sizes(load_config(parse_overrides(settings)), int(window))).items(), case


@pytest.mark.parametrize("name", SAVES)
def test_a_released_save_answers_like_a_fresh_read(in_a_copy, name):
    model, tokenizer = load_model(path="model", dtype="float32", **TINY | {"n_local": 48} | SAVES[name])
    saved = Document.load(name, model, tokenizer)
    fresh = Document.read(model, tokenizer, saved.text, progress=False)
    assert_same_answers(fresh, saved)
    assert Chat(model, tokenizer, saved).send("Who?", 6).text == fresh.ask("Who?", 6).text


@pytest.mark.parametrize("name", [kind for kind in TYPES if kind != "inf-llm-plus"])  # Ours may select better.
def test_a_released_save_brings_its_settings_and_answers_as_it_did(in_a_copy, capsys, name):
    assert main(["ask", name, "-q", "Who?", "--max-new-tokens", "12", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["answer"] == ANSWERS[name]["answer"]
    assert [[passage["start"], passage["end"]] for passage in record["passages"]] == ANSWERS[name]["passages"]


def with_released_keys(config):
    keys = [word.partition("=")[0] for word in INTERFACE["calls"]["infllm_plus:Config"].split()]
    return {key: config[key] for key in keys}


def test_a_recall_folder_with_only_the_released_keys_resumes(tmp_path):
    config = describe_config(load_config("smollm2"))
    Journal(tmp_path).begin({}, {"ours": with_released_keys(config)})
    with pytest.warns(UserWarning, match="without calibrated_layers and best_last and renew_early"):
        Journal(tmp_path).check({}, {"ours": config})
    with pytest.raises(InputError, match="block_scorer=None"):
        Journal(tmp_path).check({}, {"ours": config | {"block_scorer": "mean_key"}})


def test_an_older_folder_of_a_type_that_does_not_select_resumes_quietly(tmp_path, recwarn):
    config = json.loads(json.dumps(describe_config(load_config("smollm2", type="origin"))))
    RunFolder(tmp_path, {"config": with_released_keys(config)}, {}).register({}, {})
    RunFolder(tmp_path, {"config": config}, {})
    assert not recwarn.list


def test_a_benchmark_folder_with_only_the_released_keys_resumes(tmp_path):
    config = json.loads(json.dumps(describe_config(load_config("smollm2"))))
    RunFolder(tmp_path, {"config": with_released_keys(config)}, {}).register({}, {})
    with pytest.warns(UserWarning, match="will be mixed"):
        RunFolder(tmp_path, {"config": config}, {})
    with pytest.raises(ConfigError, match="block_scorer was None"):
        RunFolder(tmp_path, {"config": config | {"block_scorer": "mean_key"}}, {})


def has_fields(record, name):
    return set(SECOND_INTERFACE["fields"][name].split()) <= set(record)


def characters(passages):
    """Where passages are cut is free; what they show is not."""
    return {(place, source) for start, end, source in passages for place in range(start, end)}


@pytest.mark.parametrize("name", SECOND_ANSWERS["saves"])
def test_a_save_with_sources_and_a_system_prompt_answers_as_it_did(in_the_second, capsys, name):
    assert main(["ask", f"saves/{name}", "-q", "Who?", "--max-new-tokens", "12", "--json"]) == 0
    record, expected = json.loads(capsys.readouterr().out), SECOND_ANSWERS["saves"][name]
    assert has_fields(record, "answer") and has_fields(record["passages"][0], "passage")
    assert record["answer"] == expected["answer"]
    shown = [(passage["start"], passage["end"], passage["source"]) for passage in record["passages"]]
    assert characters(shown) == characters(expected["passages"])


def test_a_save_that_selects_brings_its_settings_and_answers_like_a_fresh_read(in_the_second):
    model, tokenizer = load_model(identity.config_of(storage.read_manifest(Path("saves/calibrated"))["identity"]))
    fresh = Document.read(model, tokenizer, BOOK, progress=False)
    assert_same_answers(fresh, Document.load("saves/calibrated", model, tokenizer))


def test_a_stored_conversation_goes_on_as_it_did(in_the_second):
    model, tokenizer = load_model(ALL_BLOCKS)
    chat = Chat(model, tokenizer, Document.load("saves/inf-llm-plus", model, tokenizer), progress=False)
    chat.messages = SECOND_ANSWERS["chat"][:2]
    chat.send("And where?", 6)
    assert chat.messages == SECOND_ANSWERS["chat"] and has_fields(dir(chat.stats()), "stats")


def test_a_block_scorer_gets_what_it_got_and_is_obeyed(in_the_second):
    calls, expected = [], SECOND_ANSWERS["block_scorer"]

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


def test_the_harness_scores_as_it_did(in_the_second):
    instance = pytest.importorskip("lm_eval.api.instance", reason="needs the lm-eval extra")
    model = pkgutil.resolve_name("infllm_plus.lm_eval:PatchedLM")(*load_model(ALL_BLOCKS))
    [(score, _)] = model.loglikelihood([instance.Instance("loglikelihood", {}, (BOOK, " Room 8"), 0)])
    assert score == pytest.approx(SECOND_ANSWERS["loglikelihood"], abs=1e-3)
    assert has_fields(model.get_model_info()["infllm_plus"], "lm_eval")


def test_a_plan_keeps_its_fields(in_the_second, capsys):
    assert main(["plan", "model", "--tokens", "1k", "--json"]) == 0
    assert has_fields(json.loads(capsys.readouterr().out), "plan")


@pytest.mark.filterwarnings("ignore:.*will be mixed")
@pytest.mark.parametrize("name", SECOND_ANSWERS["runs"])
def test_a_half_done_benchmark_resumes_to_the_answers_of_a_whole_one(in_the_second, name):
    """Each was killed while it wrote the third of four answers."""
    command, key = ("pred", "pred") if name.startswith("pred") else ("recall.__main__", "reply")
    [results], whole = Path(name).glob("*.jsonl"), SECOND_ANSWERS["runs"][name]
    # Marked, so that an answer which was computed again would show.
    results.write_bytes(results.read_bytes().replace(f'"{key}": "'.encode(), f'"{key}": "kept '.encode()))
    assert not run(command, *whole["command"].split())
    answers = [row[key] for row in map(json.loads, results.read_bytes().splitlines()) if key in row]
    assert answers == [f"kept {answer}" for answer in whole["answers"][:2]] + whole["answers"][2:]


@pytest.mark.parametrize("kind", ["pred", "recall"])
def test_released_results_resume_under_a_newer_selection_but_not_under_other_sizes(in_the_second, kind):
    record = json.loads(Path("pred-smollm2/run.json").read_text())["settings"]

    def resume(**changes):
        config = record["config"] | {"retrieval_heads": None, "calibrated_layers": None, "best_last": False} | changes
        if kind == "pred":
            RunFolder(Path("pred-smollm2"), record | {"config": config}, {})
        else:
            Journal(Path("recall-smollm2")).check({}, {"inf-llm-plus": config})

    with pytest.warns(UserWarning, match="without retrieval_heads, so old and new results will be mixed"):
        resume()
        with pytest.raises((ConfigError, InputError), match="topk"):
            resume(topk=8)
