import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.run as torchrun
from transformers import AutoModelForCausalLM

from benchmark import eval as evaluation
from benchmark import pred
from benchmark.prediction.answering import Answerer, truncate
from benchmark.prediction.shards import find_shard
from infllm_plus import ConfigError, InputError, __version__
from infllm_plus.config.versions import source_commit
from tests.support.processes import started
from tests.support.tiny import TINY, save_tiny_checkpoint, tiny_tokenizer

ROOT = Path(__file__).parents[2]
ROWS = 6
TASKS = "hotpotqa,longbench_v2"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def rows_of(folder, task="hotpotqa"):
    return [json.loads(line) for line in predictions(folder)[f"{task}.jsonl"].splitlines()]


def predictions(folder):
    """Byte for byte, but for what was measured."""
    costs = re.compile(rb', "(seconds|peak_host_bytes|peak_device_bytes)": [^,}]+')
    return {path.name: costs.sub(b"", path.read_bytes()) for path in folder.glob("*.jsonl")}


def context(index):
    return "".join(random.Random(index).choices("abc {}", k=20 + 30 * index))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    settings = {"path": str(save_tiny_checkpoint(root / "model")), "dtype": "float32", **TINY}
    (root / "tiny.yaml").write_text(json.dumps({"model": settings}))
    folder = root / "longbench"
    (folder / "v2").mkdir(parents=True)
    (folder / "dataset2prompt.json").write_text(json.dumps(dict.fromkeys(["hotpotqa", "samsum"], "{context}|{input}")))
    (folder / "dataset2maxlen.json").write_text(json.dumps({"hotpotqa": 6, "samsum": 6}))
    rows = [{"_id": f"r{i}", "context": context(i), "input": "Who?", "answers": ["abc"]} for i in range(ROWS)]
    write_rows(folder / "hotpotqa.jsonl", rows)
    write_rows(folder / "samsum.jsonl", rows)
    (folder / "v2/0shot.txt").write_text("$DOC$ $Q$ $C_A$")
    row = {"context": context(3), "question": "?", "answer": "A", "length": "short", "difficulty": "easy"}
    (folder / "v2/data.json").write_text(json.dumps([row | {f"choice_{c}": c for c in "ABCD"}] * 3))
    return root


def arguments(inputs, output, *extra, datasets="hotpotqa"):
    paths = ["--config_path", inputs / "tiny.yaml", "--output_dir_path", output, "--data_dir", inputs]
    return [*map(str, paths), "--datasets", datasets, "--max_new_tokens", "24", *extra]


@pytest.fixture(scope="module")
def reference(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    assert pred.main(arguments(inputs, folder, datasets=TASKS)) == 0
    return folder


@pytest.fixture
def asked(monkeypatch):
    """The index of each row that is put to the model."""
    indices, answer = [], Answerer.answer

    def recording(self, task, recipe, example):
        indices.append(example.index)
        return answer(self, task, recipe, example)

    monkeypatch.setattr(Answerer, "answer", recording)
    return indices


def test_a_run_is_whole_untruncated_and_scored(reference):
    assert [(row["id"], row["truncated_tokens"]) for row in rows_of(reference)] == [(f"r{i}", 0) for i in range(ROWS)]
    assert rows_of(reference)[-1]["prompt_tokens"] > 128
    assert evaluation.main(["--dir_path", str(reference)]) == 0
    assert set(json.loads((reference / "result.json").read_text())) == set(TASKS.split(","))
    run = json.loads((reference / "result_details.json").read_text())["run"]
    assert run["settings"]["config"]["n_local"] == TINY["n_local"]
    assert run["launches"][0]["versions"]["torch"] == torch.__version__
    assert run["tasks"]["hotpotqa"]["prompt_set"] == "longbench"


def test_a_run_records_its_code_and_weights_and_resumes_under_no_others(inputs, tmp_path):
    model = shutil.copytree(inputs / "model", tmp_path / "model")
    command = arguments(inputs, tmp_path / "run", f"path={model}", "--limit", "1")
    assert pred.main(command) == 0
    (launch,) = json.loads((tmp_path / "run" / "run.json").read_text())["launches"]
    assert (launch["commit"], launch["versions"]["infllm-plus"]) == (source_commit(), __version__)
    assert launch["model_revision"].startswith("weights:")
    (weights := model / "model.safetensors").write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match=f"started with revision {launch['model_revision']}"):
        pred.main(command)


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="only Linux resets the peak")
def test_each_row_has_its_own_time_and_peak_memory(inputs, tmp_path, monkeypatch):
    def answer(self, task, recipe, example):
        time.sleep(0.05)
        return {"pred": str(len(b"x" * (100 << 20 if example.index == 1 else 0)))}

    monkeypatch.setattr(Answerer, "answer", answer)
    pred.main(arguments(inputs, tmp_path, "--limit", "3"))
    rows = [json.loads(line) for line in (tmp_path / "hotpotqa.jsonl").read_text().splitlines()]
    before, hungry, after = (row["peak_host_bytes"] for row in rows)
    assert hungry > max(before, after) + (80 << 20) and all(row["seconds"] >= 0.05 for row in rows)


@pytest.mark.parametrize(
    ("task", "frame"), [("hotpotqa", "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"), ("samsum", "{}")]
)
def test_origin_equals_stock_transformers_on_the_middle_truncated_prompt(inputs, tmp_path, task, frame):
    pred.main(arguments(inputs, tmp_path, "type=origin", "--gold_logprob", datasets=task))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(inputs / "model"), tiny_tokenizer()
    gold = tokenizer.encode("abc" if task == "hotpotqa" else " abc")
    stops = {"eos_token_id": tokenizer.encode("<|im_end|>\n"), "min_new_tokens": 1} if task == "samsum" else {}
    for row in rows_of(tmp_path, task):
        whole = tokenizer.encode(frame.format(context(row["index"]) + "|Who?"))
        ids = whole if len(whole) <= 128 - 6 else whole[:61] + whole[-61:]
        reply = model.generate(torch.tensor([ids]), max_new_tokens=6, **stops)[0, len(ids) :]
        loss = model(torch.tensor([ids + gold]), labels=torch.tensor([[-100] * len(ids) + gold])).loss
        assert row["pred"] == tokenizer.decode(reply, skip_special_tokens=True)
        assert row["gold_logprob"] == pytest.approx(-loss.item(), abs=1e-4)
        assert row["truncated_tokens"] == len(whole) - len(ids)
    assert row["truncated_tokens"] > 0


@pytest.mark.parametrize("kind", ["inf-llm-plus", "inf-llm"])
def test_scoring_the_gold_answer_changes_no_prediction(inputs, tmp_path, kind):
    pred.main(arguments(inputs, tmp_path / "plain", f"type={kind}"))
    pred.main(arguments(inputs, tmp_path / "gold", f"type={kind}", "--gold_logprob"))
    rows = rows_of(tmp_path / "gold")
    assert len(rows) == ROWS and all(row.pop("gold_logprob") < 0 for row in rows)
    assert rows == rows_of(tmp_path / "plain")


def test_bm25_keeps_the_passage_that_truncation_cuts(inputs, tmp_path, monkeypatch, capsys):
    data, prompts = shutil.copytree(inputs, tmp_path / "data"), []
    filler, fact = "Rain fell all day. " * 40, "Ada owns a zebra."
    row = {"context": f"{filler}{fact} {filler}", "input": "Whose zebra?", "answers": ["Ada"]}
    rows = [row, row | {"context": fact}, row | {"input": ""}, row | {"context": ". " * 200}, row | {"input": filler}]
    write_rows(data / "longbench/hotpotqa.jsonl", rows)
    monkeypatch.setattr(Answerer, "_generate", lambda _, recipe, ids, cache, reply: prompts.append(ids))
    assert pred.main(arguments(data, tmp_path / "out", "--bm25", "max_len=200")) == pred.ROWS_FAILED

    cut, short = map(tiny_tokenizer().decode, prompts)
    head, tail = "<|im_start|>user\n", "|Whose zebra?<|im_end|>\n<|im_start|>assistant\n"
    assert cut.startswith(head) and fact in cut and cut.endswith(tail) and 150 < len(prompts[0]) <= 200 - 6
    assert short == head + fact + tail
    causes = ("no question", "no words", "no room")
    assert all(cause in row["error"] for cause, row in zip(causes, rows_of(tmp_path / "out")[2:], strict=True))
    evaluation.main(["--dir_path", str(tmp_path / "out")])
    assert "texts cut by BM25" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="bm25 was True"):
        pred.main(arguments(data, tmp_path / "out", "max_len=200"))
    with pytest.raises(ConfigError, match="Add max_len"):
        pred.main(arguments(data, tmp_path / "unset", "--bm25"))


def test_truncation_modes():
    ids = list(range(300))
    assert truncate(ids, None, 10, "middle") == truncate(ids, 310, 10, None) == ids
    assert truncate(ids, 15, 10, None) == [0, 1, 297, 298, 299]
    assert truncate(ids, 140, 10, "suffix") == [*range(128), 298, 299]
    with pytest.raises(InputError, match="Raise max_len"):
        truncate(ids, 10, 10, "middle")


def test_sampling_is_seeded_by_row(inputs, reference, tmp_path):
    replies = [row["pred"] for row in rows_of(reference, "longbench_v2")]
    assert len(set(replies)) > 1  # The three rows have one prompt.
    pred.main(arguments(inputs, tmp_path, "--seed", "1", datasets="longbench_v2"))
    assert [row["pred"] for row in rows_of(tmp_path, "longbench_v2")] != replies


def hang_at_the_third_row(command):
    """So that the kill cannot come too late."""
    answer = Answerer.answer
    Answerer.answer = lambda *given: time.sleep(600) if given[3].index == 2 else answer(*given)
    pred.main(command)


def test_kill_and_resume(inputs, reference, tmp_path, asked):
    command, path = arguments(inputs, tmp_path, datasets=TASKS), tmp_path / "hotpotqa.jsonl"
    with started(hang_at_the_third_row, command) as process:
        while process.is_alive() and not (path.exists() and path.read_bytes().count(b"\n") == 2):
            time.sleep(0.05)
    with path.open("ab") as file:
        file.write('{"index": 2, "pred": "é'.encode()[:-1])
    assert evaluation.main(["--dir_path", str(tmp_path)]) == 1
    assert json.loads((tmp_path / "result_details.json").read_text())["tasks"]["hotpotqa"]["missing"] == 4
    assert pred.main(command) == 0
    assert asked == [2, 3, 4, 5, 0, 1, 2]
    assert predictions(tmp_path) == predictions(reference)


def test_two_processes_under_torchrun_equal_one(inputs, reference, tmp_path):
    (script := tmp_path / "rank.py").write_text("from benchmark import pred\nassert pred.main() == 0\n")
    # The ranks are forked, so that neither they nor torchrun import torch again.
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2", "--start-method=fork", "--run-path"]
    with started(torchrun.main, [*options, str(script), *arguments(inputs, tmp_path, datasets=TASKS)]) as process:
        process.join(600)
        assert process.exitcode == 0
    assert predictions(tmp_path) == predictions(reference)
    assert json.loads((tmp_path / "run.json").read_text())["launches"][0]["shards"] == 2


def test_the_module_runs_as_a_command(inputs, tmp_path):
    command = [sys.executable, "-m", "benchmark.pred", *arguments(inputs, tmp_path, datasets="hotpot")]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 1 and process.stderr.startswith("error: Unknown")


def test_separate_launches_equal_one(inputs, reference, tmp_path, asked):
    for rank in "10":
        pred.main(arguments(inputs, tmp_path, "--rank", rank, "--world_size", "2", datasets=TASKS))
    assert asked == [1, 3, 5, 1, 0, 2, 4, 0, 2]
    assert predictions(tmp_path) == predictions(reference)


def test_tensor_parallel_groups_share_rows_and_one_rank_writes(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "0")
    dealt = []
    for rank in "0123":
        monkeypatch.setenv("RANK", rank)
        shard = find_shard(None, None, tensor_parallel=2)
        dealt.append((shard.own([0, 1, 2]), shard.writes))
    assert dealt == [([0, 2], True), ([0, 2], False), ([1], True), ([1], False)]


@pytest.mark.parametrize("shard", [(2, 2, 1), (-1, 2, 1), (0, None, 1), (None, None, 2)])
def test_impossible_shards_are_refused(shard):
    with pytest.raises(ConfigError):
        find_shard(*shard)


def test_a_row_out_of_memory_is_recorded_and_can_be_retried(inputs, reference, tmp_path, monkeypatch):
    answer = Answerer.answer

    def second_fails(self, task, recipe, example):
        if example.index == 1:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")
        return answer(self, task, recipe, example)

    with monkeypatch.context() as patch:
        patch.setattr(Answerer, "answer", second_fails)
        assert pred.main(arguments(inputs, tmp_path)) == pred.ROWS_FAILED
    errors = [row.get("error") for row in rows_of(tmp_path)]
    assert errors == [None, "OutOfMemoryError: Tried to allocate 2 GiB", None, None, None, None]
    assert pred.main(arguments(inputs, tmp_path)) == pred.ROWS_FAILED
    assert pred.main(arguments(inputs, tmp_path, "--retry_failed")) == 0
    assert rows_of(tmp_path) == rows_of(reference)


def test_a_selection_is_recorded_shown_and_extendable(inputs, tmp_path, asked, capsys):
    for limit in ("2", "5"):
        pred.main(arguments(inputs, tmp_path, "--max_prompt_tokens", "110", "--limit", limit))
    assert asked == json.loads((tmp_path / "run.json").read_text())["selected"]["hotpotqa"] == [0, 1, 2]
    assert evaluation.main(["--dir_path", str(tmp_path)]) == 0
    assert "3 of 6 rows; only prompts of at most 110 tokens" in capsys.readouterr().out
    with pytest.raises(InputError, match="No prompt is within"):
        pred.main(arguments(inputs, tmp_path / "none", "--max_prompt_tokens", "1"))


@pytest.mark.parametrize(
    ("extra", "message"),
    [(["model.topk=2"], "topk was 3, and is now 2"), (["--seed", "1"], "seed"), (["--protocol", "infllm"], "protocol")],
)
def test_resuming_under_another_config_is_refused(inputs, reference, extra, message):
    with pytest.raises(ConfigError, match=message):
        pred.main(arguments(inputs, reference, *extra))


@pytest.fixture
def data_copy(inputs, tmp_path):
    shutil.copytree(inputs / "longbench", tmp_path / "data/longbench")
    return tmp_path / "data/longbench/hotpotqa.jsonl", ["--data_dir", str(tmp_path / "data")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_resaved_data_is_the_same_data_but_edited_data_is_not(inputs, reference, data_copy, asked, encoding):
    path, option = data_copy
    text = path.read_text()
    path.write_bytes(text.replace("\n", "\r\n\r\n").encode(encoding))
    assert (pred.main(arguments(inputs, reference, *option)), asked) == (0, [])
    path.write_text(text.replace("Who", "Why", 1))
    with pytest.raises(ConfigError, match="hotpotqa's data_sha256"):
        pred.main(arguments(inputs, reference, *option))


@pytest.mark.parametrize(
    "line", [b"{oops", b"[]", b'{"context": 1}', b'{"context": "", "input": ""}', b'{"a": "\xe9"}']
)
def test_a_malformed_row_is_named_before_anything_runs(inputs, tmp_path, data_copy, line):
    path, option = data_copy
    path.write_bytes(path.read_bytes() + b"\n" + line)
    with pytest.raises(InputError, match=r"hotpotqa\.jsonl, line 8"):
        pred.main(arguments(inputs, tmp_path / "out", *option))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("datasets", "message"), [("hotpot", "narrativeqa, qasper"), (",", "Unknown"), ("lcc", "lcc.jsonl")]
)
def test_unknown_and_absent_tasks(inputs, tmp_path, datasets, message):
    with pytest.raises(InputError, match=message):
        pred.main(arguments(inputs, tmp_path, datasets=datasets))


def test_a_second_config_is_refused_and_does_not_replace_the_first(inputs, tmp_path):
    with pytest.raises(ConfigError, match="once for each --config_path"):
        pred.main(arguments(inputs, tmp_path, "--config_path", "smollm2"))


def test_predictions_of_another_program_are_left_alone(inputs, tmp_path):
    write_rows(tmp_path / "hotpotqa.jsonl", [{"pred": "x", "answers": ["x"]}])
    with pytest.raises(InputError, match="no run.json"):
        pred.main(arguments(inputs, tmp_path))
