"""The speed benchmark's bookkeeping, and the command on tiny models. Nothing here asserts how long anything takes."""

import json
from dataclasses import replace

import pytest
import torch

from benchmark.setups import Setup
from benchmark.speed import race as racing
from benchmark.speed.__main__ import main
from benchmark.speed.contenders import Contender, Measurement, Timing, Workload
from benchmark.speed.dtypes import at_best_dtypes
from benchmark.speed.report import tables
from benchmark.speed.runner import Runner
from benchmark.speed.shapes import SHAPES
from infllm_plus import InfLLMError, InputError, load_config
from infllm_plus.hf.cache import CACHE_ARGUMENT
from tests.tiny import save_tiny_checkpoint

WORKLOAD = Workload(length=300, new_tokens=2, repeats=1, haystack="", shape="tiny", threads=None, seed=0)


def measured(label, read, token):
    details = {"dtype": "float32", "peak_host_bytes": 2**30, "peak_device_bytes": None}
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
