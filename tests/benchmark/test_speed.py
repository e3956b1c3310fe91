"""The speed benchmark's bookkeeping, and the command on tiny models. Nothing here asserts how long anything takes."""

import json
import os
import re
import signal
import time
from dataclasses import replace

import pytest
import torch

from benchmark.setups import Setup
from benchmark.speed import attention, children, targets
from benchmark.speed import race as racing
from benchmark.speed.__main__ import _contenders, _with_and_without_cudnn, main, parse_options
from benchmark.speed.contenders import Contender, Measurement, Timing, Workload
from benchmark.speed.dtypes import at_best_dtypes
from benchmark.speed.report import outcome, tables
from benchmark.speed.runner import Runner
from benchmark.speed.shapes import SHAPES
from infllm_plus import InfLLMError, InputError, load_config
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from tests.support.tiny import save_tiny_checkpoint

WORKLOAD = Workload(length=300, new_tokens=2, repeats=1, haystack="", shape="tiny", threads=None, seed=0)


def measured(label, read, token):
    dtype = "bfloat16" if "bfloat16" in label else "float32"
    details = {"dtype": dtype, "peak_host_bytes": 2**30, "peak_device_bytes": None}
    turns = [read / 2] * 2 if read else []
    return Measurement(label, "", 1000, [Timing(turns, turns)], [Timing([token] * 10, [token] * 10)], details)


def contender(method, decode_only=False, **settings):
    return Contender(Setup(method, method, load_config(**settings)), decode_only)


def test_turns_alternate_and_a_single_turn_falls_in_the_middle():
    assert racing.interleave([4, 4, 1, 0]) == [0, 1, 0, 1, 2, 0, 1, 0, 1]


def test_the_floor_has_the_span_of_the_config():
    config = load_config("smollm2")
    floor = Setup("floor", "stream-llm", config).patch_config(8192)
    assert (floor.type, floor.n_init + floor.n_local) == ("stream-llm", 64 + 1024 + 1024)
    assert Setup("floor", "stream-llm", floor).patch_config(8192) == floor


def test_ratios_use_the_best_dtype_of_each_phase():
    results = [measured("ours", 2, 0.1), measured("floor", 1, 0.1), measured("unpatched float32", 8, 0.5)]
    lines = tables([*results, measured("unpatched bfloat16", 0, 0.3)]).splitlines()
    row = [cell.strip() for cell in lines[-4].split("|")[2:-1]]
    assert row == ["ours", "float32", "4.00", "3.00", "4.33", "2.00", "1.00", "1.50"]


@pytest.mark.parametrize(("token", "extra"), [(0.05, [("bfloat16", True)]), (0.5, [])])
def test_a_dtype_that_only_decodes_well_is_timed_for_decoding_only(token, extra):
    trial = {"bfloat16": measured("", 9, token), "float32": measured("", 2, 0.1)}
    chosen = at_best_dtypes(contender("unpatched"), trial)
    assert [(one.setup.config.dtype, one.decode_only) for one in chosen] == [("float32", False), *extra]


@pytest.mark.parametrize("method", ["inf-llm-plus", "inf-llm", "origin", "unpatched", "noise"])
def test_every_contender_decodes_from_the_whole_length(method):
    is_noise = method == "noise"
    runner = Runner(contender("unpatched" if is_noise else method, is_noise, chunk_size=64), WORKLOAD)
    for _ in range(runner.begin()):
        runner.read()
    runner.decode()
    assert runner.cached[CACHE_ARGUMENT].get_seq_length() == 301


def test_the_8b_shape_has_the_published_number_of_weights():
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        assert round(LlamaForCausalLM(LlamaConfig(**SHAPES["llama-3-8b"])).num_parameters() / 1e9, 2) == 8.03


def test_the_command_times_every_contender(tmp_path, capsys):
    assert (
        main(["--shape=tiny", "--lengths=600", "--new_tokens=3", "--threads=1", f"--output_dir_path={tmp_path}"]) == 0
    )
    stored = json.loads((tmp_path / "speed.json").read_text())
    results = {(result["label"], result["length"]): result for result in stored["results"]}
    assert {label.split()[0] for label, _ in results} >= {"inf-llm-plus", "floor", "unpatched", "no-context"}
    assert all(len(result["decoding"][0]["cpu_seconds"]) == 3 for result in results.values())
    ours, floor = (results[label, 600]["details"] for label in ("inf-llm-plus", "floor"))
    assert floor["sizes"]["n_local"] == ours["sizes"]["n_local"] + ours["sizes"]["topk"] * ours["sizes"]["block_size"]
    assert ours["cache"]["tokens"] == 603 and ours["hardware"]["threads"] == 1
    assert stored["format_version"] == 1 and (tmp_path / "speed.png").stat().st_size
    assert "read: time / floor" in capsys.readouterr().out


def test_peak_memory_is_each_contenders_own():
    dense, window = racing.race([contender("unpatched"), contender("no-context")], replace(WORKLOAD, length=8192))
    hidden_states_bytes = 8192 * SHAPES["tiny"]["intermediate_size"] * 2
    assert dense.details["peak_host_bytes"] > window.details["peak_host_bytes"] + hidden_states_bytes


def test_a_contender_that_dies_is_reported_and_the_rest_go_on(monkeypatch):
    call = racing.Worker.call
    victims = []

    def kill_the_first_to_decode(worker, name):
        if name == "decode" and not victims:
            victims.append(worker)
            worker.process.kill()
        return call(worker, name)

    monkeypatch.setattr(racing.Worker, "call", kill_the_first_to_decode)
    results = racing.race([contender("unpatched"), contender("origin")], WORKLOAD)
    assert len(results[1].decoding[0].wall_seconds) == 2
    assert "unpatched failed at 300 tokens: its process ended" in tables(results)


def test_a_checkpoint_is_timed_and_a_missing_one_is_named(tmp_path):
    save_tiny_checkpoint(tmp_path / "model")
    (tmp_path / "text.txt").write_text("A short text. ")
    arguments = [
        "--contenders=config",
        "--lengths=50",
        "--new_tokens=3",
        "--turn_tokens=2",
        f"--output_dir_path={tmp_path}",
    ]
    arguments.append(f"--haystack={tmp_path / 'text.txt'}")
    assert main([*arguments, f"path={tmp_path / 'model'}"]) == 0
    assert json.loads((tmp_path / "speed.json").read_text())["results"][0]["details"]["cache"]["tokens"] == 53
    with pytest.raises(InfLLMError, match="absent"):
        main([*arguments, f"path={tmp_path / 'absent'}"])


def test_all_miss_never_hits_and_a_short_floor_is_timed_only_decoding(tmp_path):
    options = ["--shape=tiny", "--lengths=900", "--new_tokens=40", "--turn_tokens=40", "--short_floor", "--no_plot"]
    assert main([*options, "--contenders=config,all-miss,floor", f"--output_dir_path={tmp_path}"]) == 0
    usual, missing, floor = json.loads((tmp_path / "speed.json").read_text())["results"]
    assert usual["details"]["cache"]["hits"] > missing["details"]["cache"]["hits"] == 0
    assert floor["reading"][0]["wall_seconds"] == [] and 256 < floor["details"]["cache"]["tokens"] < 900


@pytest.mark.skipif(torch.cuda.is_available(), reason="checks the message on a machine without CUDA")
def test_the_offloaded_cache_is_refused_without_cuda():
    with pytest.raises(InputError, match="needs CUDA"):
        main(["--contenders=offloaded"])


@pytest.mark.parametrize("method", ["inf-llm-plus", "no-context"])
def test_our_types_read_in_one_call_only_when_alone(method):
    one = contender(method, chunk_size=64)
    (alone,), (beside, _) = racing.race([one], WORKLOAD), racing.race([one, one], WORKLOAD)
    calls = [len(result.reading[0].wall_seconds) for result in (alone, beside)]
    assert calls == [5 if method == "no-context" else 1, 5]
    assert alone.details.get("cache") == beside.details.get("cache")


def test_a_contender_that_is_refused_fails_alone_and_each_is_printed_once(tmp_path, capsys):
    options = ["--shape=tiny", "--lengths=900", "--new_tokens=2", "--no_plot", f"--output_dir_path={tmp_path}"]
    assert main([*options, "--contenders=no-graphs", "--variant=host_memory=1KiB", "cuda_graphs=true"]) == 1
    fine, refused = json.loads((tmp_path / "speed.json").read_text())["results"]
    assert "host_memory" in refused["error"] and "MemoryBudgetError" in refused["stack"]
    assert fine["details"]["config"]["cuda_graphs"] is False and fine["reading"][0]["wall_seconds"] == []
    first, second = re.findall("^- (?:passed|FAILED).*", capsys.readouterr().out, re.MULTILINE)
    assert first.startswith("- FAILED in") and second.startswith("- passed in") and "its cache ended at only" in second


@pytest.mark.parametrize(("fault", "cause"), [("raise", "AttributeError"), ("freeze", "it timed out")])
def test_an_error_or_a_hang_fails_only_its_contender_and_keeps_its_reading(monkeypatch, fault, cause):
    call, victims, ended = racing.Worker.call, [], []

    def spoil_the_first_to_decode(worker, name):
        if name != "decode" or victims:
            return call(worker, name)
        victims.append(worker)
        if fault == "freeze":
            os.kill(worker.process.pid, signal.SIGSTOP)
            worker.seconds = 599.5
        return call(worker, "no_such_method")

    monkeypatch.setattr(racing.Worker, "call", spoil_the_first_to_decode)
    monkeypatch.setattr(children, "GRACE_SECONDS", 0)
    results = racing.race([contender("unpatched"), contender("origin")], replace(WORKLOAD, timeout=600), ended.append)
    assert ended == results and not results[1].error and not victims[0].process.is_alive()
    assert all(part in outcome(results[0]) for part in ("FAILED", "read in", cause, "(while decoding)"))


def test_a_contender_past_the_deadline_is_listed():
    (late,) = racing.race([contender("origin")], replace(WORKLOAD, deadline=time.monotonic()))
    assert "origin failed at 300 tokens: it was not run" in tables([late])


def test_slow_decoding_is_cut_short_and_still_charged_for_every_token():
    (result,) = racing.race([contender("unpatched")], replace(WORKLOAD, new_tokens=50, decode_seconds=1e-9))
    assert not result.error and "stopped after 1 of 50 new tokens" in tables([result])
    lines = tables([measured("floor", 1, 0.1), replace(measured("ours", 1, 0.1), new_tokens=30)]).splitlines()
    assert lines[-3].split("|")[-2].strip() == "2.00"


def test_a_trial_in_which_dtypes_fail_does_not_end_the_run():
    failed, stock = replace(measured("", 1, 0.1), error="out of memory"), contender("unpatched")
    for other, expected in ((measured("", 9, 0.5), "bfloat16"), (failed, "float32")):
        (chosen,) = at_best_dtypes(stock, {"float32": failed, "bfloat16": other})
        assert chosen.setup.config.dtype == expected


def test_on_cuda_the_unpatched_model_also_decodes_without_cudnn(monkeypatch):
    ours, stock = _contenders(parse_options(["--shape=tiny", "--contenders=config,unpatched"]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert _with_and_without_cudnn(ours) == [ours]
    variants = _with_and_without_cudnn(replace(stock, setup=replace(stock.setup, label="unpatched float32")))
    assert [(one.cudnn, one.decode_only) for one in variants] == [(True, False), (False, True)]
    results = [measured(variants[0].setup.label, 8, 0.5), measured(variants[1].setup.label, 0, 0.2)]
    row = tables([*results, measured("ours", 2, 0.1)]).splitlines()[-1]
    assert [cell.strip() for cell in row.split("|")[4:-1]] == ["4.00", "2.00", "3.33"]


@pytest.mark.parametrize("is_cudnn_faster", [True, False])
def test_the_full_length_is_tried_off_the_clock_and_read_with_the_faster_kernel(monkeypatch, is_cudnn_faster):
    real, calls = torch.nn.functional.scaled_dot_product_attention, []
    cudnn = int(torch.nn.attention.SDPBackend.CUDNN_ATTENTION)

    def has_cudnn_first():
        return torch.backends.cuda.cudnn_sdp_enabled() and torch._C._get_sdp_priority_order()[0] == cudnn

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is real:
                calls.append(([(x.shape, x.stride()) for x in args[:3]], has_cudnn_first()))
            return function(*args, **kwargs or {})

    monkeypatch.setattr(attention, "timed", lambda work: (1 if has_cudnn_first() == is_cudnn_faster else 2, work()))
    with Calls():
        runner = Runner(replace(contender("unpatched"), cudnn=True), replace(WORKLOAD, length=700))
        tried, calls[:] = calls[-4:], []
        runner.begin(), runner.read(), runner.decode()
    assert [first for _, first in calls] == [is_cudnn_faster] * 2 + [True] * 2
    assert tried == [(calls[0][0], first) for first in (True, True, False, False)]
    assert runner.cached[CACHE_ARGUMENT].get_seq_length() == 701
    assert list(runner.details()["attention"]) == ["reading", "decoding"]


def test_without_cudnn_it_is_off_and_the_kernel_in_use_is_named():
    with attention.attention_kernels(False):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    runner = Runner(replace(contender("unpatched", decode_only=True, dtype="bfloat16"), cudnn=False), WORKLOAD)
    assert runner.details()["attention"] == {"decoding": "flash attention"}


@pytest.mark.parametrize(
    ("card", "expected"),
    [("NVIDIA H100", ["2.75, met", "12.0, MISSED", "19.0, met"]), ("T4", ["2.75", "12.0", "19.0"])],
)
def test_targets_are_judged_only_on_their_card(card, expected):
    def on_the_card(label, read, token):
        result = replace(measured(label, read, token), method=label.split()[0], length=2**17)
        result.details |= {"peak_device_bytes": 19 * 2**30, "hardware": {"gpus": [{"name": card}]}}
        return result

    runs = [("ours", 4, 0.012), ("unpatched a", 11, 0.2), ("unpatched b", 0, 0.03)]
    results = [*(on_the_card(*run) for run in runs), Measurement("other", "", 2**17, error="it timed out")]
    text = targets.against_targets(results, "llama-3-8b")
    ours, other = ([cell.strip() for cell in line.split("|")[3:-1]] for line in text.splitlines()[-2:])
    assert (ours, other) == (expected, ["failed"] * 3)
    assert "tokens in 11.0 s, and took 30.0 ms" in text


def test_targets_refuse_another_file(tmp_path):
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(InputError, match="holds no timings"):
        targets.main([str(tmp_path / "other.json")])
