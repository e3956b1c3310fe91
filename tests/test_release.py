"""What release 0.1.0 offered and saved must keep working. That release wrote the data: never write it again."""

import inspect
import json
import pkgutil
import re
import shutil
from pathlib import Path

import pytest

from benchmark.provenance import describe_config
from benchmark.recall.journal import Journal
from benchmark.run_folder import RunFolder
from infllm_plus import Chat, ConfigError, Document, InputError, load_config, load_model
from infllm_plus.cli import main
from tests.documents import assert_same_answers
from tests.tiny import TINY, TYPES, tiny_tokenizer

RELEASE = Path(__file__).parent / "data" / "release-0.1.0"
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
ANSWERS = json.loads((RELEASE / "answers.json").read_text())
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


@pytest.fixture
def in_a_copy(tmp_path, monkeypatch):
    """The saves name their model as the folder `model`."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))
    tiny_tokenizer().save_pretrained("model")


def spelt(parameter):
    stars = {parameter.VAR_KEYWORD: "**", parameter.KEYWORD_ONLY: "*"}.get(parameter.kind, "")
    return stars + parameter.name + ("" if parameter.default is parameter.empty else f"={parameter.default!r}")


def test_released_calls_keep_their_arguments_order_and_defaults():
    """`Config` is among them, and its arguments are the config keys."""
    for name, released in INTERFACE["calls"].items():
        target = pkgutil.resolve_name(name)
        if released is not None:
            then, now = released.split(), list(map(spelt, inspect.signature(target).parameters.values()))
            positional = [word for word in then if not word.startswith("*")]
            assert now[: len(positional)] == positional and set(then) <= set(now), name
            assert all("=" in word or word.startswith("**") for word in set(now) - set(then)), name


@pytest.mark.parametrize(("command", "flags"), INTERFACE["flags"].items(), ids=INTERFACE["flags"])
def test_released_flags_remain(capsys, command, flags):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(flags.split()) <= set(re.findall(r"-[-\w]+", capsys.readouterr().out))


@pytest.mark.parametrize("command", [*INTERFACE["flags"], *BENCHMARK_FLAGS])
def test_released_abbreviations_keep_their_meaning(capsys, command):
    flags = {"--help", *(INTERFACE["flags"] | BENCHMARK_FLAGS)[command].split()}
    run, words = (
        (main, [command]) if command in INTERFACE["flags"] else (pkgutil.resolve_name(f"benchmark.{command}:main"), [])
    )
    for start in {flag[:end] for flag in flags for end in range(3, len(flag) + 1)}:
        meant = [start] if start in flags else [flag for flag in flags if flag.startswith(start)]
        if len(meant) == 1 and meant != ["--help"]:
            with pytest.raises(SystemExit, match="2"):  # A value too many, or one too few. The error names the option.
                run([*words, f"{start}=1", start])
            assert re.search(rf"error: argument (-\w/)?{meant[0]}[:/]", capsys.readouterr().err), start


def test_released_configs_load_by_name():
    assert all(load_config(name).path for name in INTERFACE["configs"].split())


@pytest.mark.parametrize("name", SAVES)
def test_a_released_save_answers_like_a_fresh_read(in_a_copy, name):
    model, tokenizer = load_model(path="model", dtype="float32", **TINY | {"n_local": 48} | SAVES[name])
    saved = Document.load(name, model, tokenizer)
    fresh = Document.read(model, tokenizer, saved.text, progress=False)
    assert_same_answers(fresh, saved)
    assert Chat(model, tokenizer, saved).send("Who?", 6).text == fresh.ask("Who?", 6).text


@pytest.mark.parametrize("name", [kind for kind in TYPES if kind != "inf-llm-plus"])  # Our own vote may improve.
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


def test_an_older_folder_of_a_type_that_does_not_vote_resumes_quietly(tmp_path, recwarn):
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
