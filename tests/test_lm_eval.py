"""lm-evaluation-harness on tasks made here: against its own model for short inputs, and the naive one for long."""

import json
import random
import sys
from dataclasses import replace
from functools import partial
from math import log
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy

from infllm_plus import ConfigError, InputError, load_model, patch_model
from infllm_plus.cli import main
from infllm_plus.engine.patch import require_patch
from tests.support.naive import NaiveModel
from tests.support.thinking import thinking_tokenizer
from tests.support.tiny import TINY, save_tiny_checkpoint, tiny_model, tiny_tokenizer

lm_eval = pytest.importorskip("lm_eval", reason="needs the lm-eval extra")

from datasets import Dataset  # noqa: E402
from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402
from lm_eval.tasks.ruler import vt_utils  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402

from infllm_plus import lm_eval as module  # noqa: E402
from infllm_plus.lm_eval import PatchedLM  # noqa: E402

SETTINGS = {**TINY, "dtype": "float32", "renew_every": 16}
KINDS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0, "metric_list": [{"metric": "acc"}]},
    "loglikelihood_rolling": {"doc_to_target": "text", "metric_list": [{"metric": "bits_per_byte"}]},
    "generate_until": {"doc_to_target": "text", "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 5}},
}
KINDS["generate_until"]["metric_list"] = [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]


def text(length, seed=0):
    return "".join(random.Random(seed).choices("abcdefgh", k=length))


def rows(*lengths, **_metadata):
    choices = ["a", "bc", text(9)]
    return {"test": Dataset.from_list([{"text": text(n, n), "choices": choices} for n in lengths or [150]])}


def task(kind):
    return {"task": kind, "output_type": kind, "test_split": "test", "doc_to_text": "text", **KINDS[kind]}


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, number) for number, each in enumerate(arguments)]


def responses(model, kind, lengths):
    tasks = TaskManager(include_defaults=False).load([task(kind) | {"custom_dataset": partial(rows, *lengths)}])
    samples = lm_eval.evaluate(model, tasks, bootstrap_iters=0)["samples"][kind]
    flat = [response for sample in samples for response in sample["filtered_resps"]]
    return [part for response in flat for part in (response if isinstance(response, tuple) else [response])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_tiny_checkpoint(tmp_path_factory.mktemp("model")))


def naive_score(folder, ids, first, prompt, **settings):
    """The log-probability of `ids[first:]`, with all after `prompt` tokens decoded one by one."""
    naive = NaiveModel(AutoModelForCausalLM.from_pretrained(folder), **SETTINGS, **settings)
    ids = torch.tensor([ids])
    logits = naive.call(ids[:, :-1], score_from=prompt)[0, first - 1 :]
    return -float(cross_entropy(logits, ids[0, first:], reduction="sum")), naive


@pytest.mark.parametrize("kind", KINDS)
def test_short_tasks_equal_the_harness_s_own_unpatched_model(folder, kind):
    ours = PatchedLM(*load_model(SETTINGS, path=folder), batch_size=2)
    stock = HFLM(AutoModelForCausalLM.from_pretrained(folder), tokenizer=ours.tokenizer)
    expected = responses(stock, kind, (1, 2, 17, 30))
    assert len(set(expected)) >= 4
    assert responses(ours, kind, (1, 2, 17, 30)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm"])
def test_long_likelihoods_are_whole_and_causal(folder, kind, monkeypatch):
    monkeypatch.setattr(module, "POSITIONS_AT_ONCE", 7)
    lm = PatchedLM(folder, config=SETTINGS, type=kind)
    patch = require_patch(lm.model)
    patch.setup = replace(patch.setup, spelling=None)  # The naive model scores token ids, and knows no words.
    pairs = [(text(300), text(20, 1)), (text(200, 2), "a"), (text(300), text(8, 3))]  # It was trained on 128.
    for (context, answer), (got, _) in zip(pairs, lm.loglikelihood(requests(*pairs)), strict=True):
        expected, _ = naive_score(folder, lm.tok_encode(context + answer), len(context), len(context), type=kind)
        assert got == pytest.approx(expected, abs=1e-3)


def test_a_rolling_likelihood_is_one_causal_pass_that_retrieves(folder):
    lm = PatchedLM(folder, config=SETTINGS)
    expected, naive = naive_score(folder, [lm.prefix_token_id, *lm.tok_encode(text(270))], 1, 2)
    assert len(naive.selections) > 10
    assert lm.loglikelihood_rolling(requests((text(270),))) == pytest.approx([expected], abs=1e-2)


def test_generation_reads_the_whole_prompt_and_counts_as_greedy(folder):
    lm = PatchedLM(folder, config=SETTINGS)
    ids = lm.tokenizer(text(300), return_tensors="pt").input_ids
    expected = lm.model.generate(ids, max_new_tokens=6)[0, 300:].tolist()
    assert lm.generate_until(requests((text(300), {"max_gen_toks": 6}))) == [lm.tok_decode(expected)]
    tails = (expected, [*expected[:-1], expected[-1] ^ 1])
    scores = lm._loglikelihood_tokens([(None, ids[0].tolist(), tail) for tail in tails])
    assert [is_greedy for _, is_greedy in scores] == [True, False]


def test_what_would_cut_a_prompt_or_be_ignored_is_refused(folder):
    for options in ({"max_length": 64}, {"batch_size": "auto"}, {"top_k": 3}, {"device": "nowhere"}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            PatchedLM(folder, **options)
    lm = PatchedLM(folder, config=SETTINGS, max_len=100)
    with pytest.raises(InputError, match="101 tokens, and max_len is 100"):
        lm.loglikelihood(requests((text(100), "a")))
    with pytest.raises(InputError, match="106 tokens, and max_len is 100"):
        lm.generate_until(requests((text(100), {"max_gen_toks": 6})))
    with pytest.raises(InputError, match="continuation has no token"):
        lm.loglikelihood(requests(("a", "")))
    with pytest.raises(ConfigError, match="patch_model"):
        PatchedLM(lm.model, lm.tokenizer, topk=2)
    with pytest.raises(InputError, match="not patched"):
        PatchedLM(AutoModelForCausalLM.from_pretrained(folder), lm.tokenizer)


def test_the_command_runs_a_local_task_and_records_the_settings(folder, tmp_path, monkeypatch, capsys):
    # Indexing the harness's own tasks, and listing the installed packages, would take most of a minute.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    lines = [f"{key}: {json.dumps(value)}" for key, value in task("loglikelihood_rolling").items()]
    (tmp_path / "mine.yaml").write_text("\n".join([*lines, f"custom_dataset: !function {__name__}.rows"]))
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS))
    command = ["lm-eval", "--tasks", str(tmp_path / "mine.yaml"), "--output_path", str(tmp_path / "out")]
    model_args = f"config={tmp_path / 'config.json'},pretrained={folder},topk=2"

    assert main([*command, "--model_args", model_args]) == 0
    results = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())
    assert results["config"]["infllm_plus"]["sizes"]["topk"] == 2
    [expected] = PatchedLM(folder, config=SETTINGS, topk=2).loglikelihood_rolling(requests((text(150, 150),)))
    assert results["results"]["loglikelihood_rolling"]["bits_per_byte,none"] == pytest.approx(-expected / 150 / log(2))

    assert main([*command, "--model_args", f"{model_args},n_locl=3"]) == 1
    assert "Did you mean 'n_local'" in capsys.readouterr().err


def test_ruler_runs_with_no_download(tmp_path, monkeypatch, capsys):
    # The harness retries for ever if its worked example passes 500 tokens, as it does with a token for each byte.
    example, _ = vt_utils.generate_input_output(num_noises=20, num_chains=1, num_hops=4)
    tokenizer = tiny_tokenizer().train_new_from_iterator([example], vocab_size=600)
    folder = save_tiny_checkpoint(tmp_path / "model", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    # The harness would index all of its tasks, twice, and list the installed packages.
    only_ruler = partial(TaskManager, include_path=Path(vt_utils.__file__).parent, include_defaults=False)
    monkeypatch.setattr("lm_eval.tasks.TaskManager", lambda include_path, **more: only_ruler(**more))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr("nltk.download", lambda name: False)  # As it answers offline.
    words = SimpleNamespace(_categories={"nouns": ["cat"], "adjectives": ["red"], "verbs": []})
    monkeypatch.setattr("wonderwords.RandomWord", lambda: words)  # The harness sorts six million pairs of words.
    tasks = ["--tasks", "ruler_vt,niah_single_1", "--metadata", '{"max_seq_lengths": [1024]}', "--limit", "1"]
    command = ["lm-eval", *tasks, "--gen_kwargs", "max_gen_toks=2", "--output_path", str(tmp_path), "--model_args"]
    assert main([*command, f"pretrained={folder}"]) == 0
    results = json.loads(next(tmp_path.rglob("results*.json")).read_text())
    assert {name: own["effective"] for name, own in results["n-samples"].items()} == {"ruler_vt": 1, "niah_single_1": 1}
    assert results["config"]["model_revision"].startswith("weights:")
    assert main([*command, f"path={folder}"]) == 1
    assert "Add pretrained=NAME" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--model_args", "pretrained=any"], "No tasks specified"),
        (["--tasks", "absent"], "Tasks not found: absent"),
        (["--config", "absent.yaml"], "Config file not found"),
        (["--tasks", "any", "--log_samples"], "--output_path"),
    ],
)
def test_options_that_the_harness_refuses_end_without_a_traceback(monkeypatch, capsys, options, cause):
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    assert main(["lm-eval", *options]) == 1
    assert cause in capsys.readouterr().err


def test_a_fault_in_the_harness_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("lm_eval.__main__.cli_evaluate", lambda: int("fault"))
    with pytest.raises(ValueError, match="fault"):
        main(["lm-eval", "--tasks", "any"])


def test_a_missing_harness_names_its_extra(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "infllm_plus.lm_eval")
    monkeypatch.setitem(sys.modules, "lm_eval.api.registry", None)
    assert main(["lm-eval", "--tasks", "any"]) == 1
    assert "pip install 'lm-eval>=0.4.13,<0.5'" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}, {"think_end_token": "</think>"}])
def test_reasoning_that_the_harness_would_score_is_warned_of(options, recwarn):
    model = PatchedLM(patch_model(tiny_model(), TINY), thinking_tokenizer(), **options)
    model.apply_chat_template([{"role": "user", "content": "Who?"}])
    assert any("think_end_token" in str(warning.message) for warning in recwarn) == (not options)
