import html
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmark.eval import main
from infllm_plus import InputError

ROOT = Path(__file__).parents[2]


def folder_with(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def row(hit, number=0, **extra):
    return {"pred": f"w{number}" if hit else "no", "answers": [f"w{number}"], "length": number, **extra}


def evaluate(*arguments):
    return main(["--dir_path", *map(str, arguments)])


def stored(folder, name="result"):
    return json.loads((folder / f"{name}.json").read_text())


def cells(output, name):
    """The last printed line of that name."""
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    return [line[1:] for line in lines if line[:1] == [name]][-1]


def test_files_of_the_official_programs_and_infllm(tmp_path):
    v2 = {"_id": "a", "answer": "B", "pred": None, "length": "long"}
    folder_with(
        tmp_path,
        hotpotqa=[row(True), row(False), row(False)],
        preds_passkey=[{"id": 0, "prediction": " 12.", "ground_truth": "12"}],
        preds_code_run=[{"id": 0, "pred": "3", "label": 4}],
        code_debug=[{"pred": "B.", "answers": ["f", "B"], "all_classes": None, "length": 9, "token_length": 20}],
        my_model=[
            v2 | {"response": "The correct answer is (B)", "difficulty": "easy"},
            v2 | {"response": "?", "difficulty": "hard"},
        ],
    )
    assert evaluate(tmp_path) == 0
    assert stored(tmp_path) == {"hotpotqa": 33.33, "passkey": 100, "code_run": 0, "code_debug": 100, "longbench_v2": 50}
    parts = stored(tmp_path, "result_details")["tasks"]["longbench_v2"]["parts"]
    assert {name: part["score"] for name, part in parts.items()} == {"easy": 100, "hard": 0, "long": 50}


def test_the_scorer_is_selectable_and_recorded(tmp_path):
    folder_with(
        tmp_path, code_debug=[{"pred": "I pick B", "label": ["f", "B"]}], math_calc=[{"pred": "9 1", "label": [1]}]
    )
    evaluate(tmp_path)
    assert stored(tmp_path) == {"code_debug": 100, "math_calc": 0}
    evaluate(tmp_path, "--infinitebench_scorer", "2024_06", "--math_calc_skip_first")
    assert stored(tmp_path) == {"code_debug": 0, "math_calc": 100}
    assert "88b3daa" in stored(tmp_path, "result_details")["tasks"]["code_debug"]["scorer"]


def test_e_sets_are_reported_by_length(tmp_path, capsys):
    evaluate(folder_with(tmp_path, qasper=[row(True, 3999), row(False, 4000), row(True, 7999)]), "--e")
    output = capsys.readouterr().out
    assert [cells(output, f"qasper_e: {bucket}")[0] for bucket in ("0-4k", "4-8k")] == ["100.00", "50.00"]
    assert "8k+" not in output


def test_categories_are_averaged_before_the_suite(tmp_path):
    evaluate(folder_with(tmp_path, hotpotqa=[row(True)] * 3, musique=[row(False)], qasper=[row(True)]))
    means = stored(tmp_path, "result_details")["categories"]
    assert (means["longbench en: Multi-doc QA"], means["longbench en: average"]) == (50, 75)


def test_a_category_has_an_interval_and_so_has_its_difference(tmp_path, capsys):
    half, right = [row(n % 2, n) for n in range(400)], [row(True, n) for n in range(400)]
    first = folder_with(tmp_path / "a", hotpotqa=half, musique=half)
    evaluate(first)
    # By the normal approximation: 1.96 * sqrt(0.25 / 800) = 3.5 points.
    interval = stored(first, "result_details")["category_intervals"]["longbench en: Multi-doc QA"]
    assert interval == pytest.approx([46.5, 53.5], abs=0.1)
    assert cells(capsys.readouterr().out, "longbench en: average")[:2] == ["50.00", "46.5 to 53.5"]
    evaluate(first, folder_with(tmp_path / "b", hotpotqa=half, musique=right))
    *_, gain = cells(capsys.readouterr().out, "longbench en: average")
    # Only one task differs: 1.96 * sqrt(0.25 / 400) / 2 = 2.5 points.
    assert [float(number) for number in re.findall(r"\+[\d.]+", gain)] == pytest.approx([25, 22.5, 27.5], abs=0.3)


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names")
def test_a_folders_name_stays_text_in_a_table_and_a_terminal(tmp_path, capsys):
    name = "a|b <i>*c* [d](e) _f_ &lt; `g` h_i\x1b[2J\n\\"
    evaluate(*(folder_with(tmp_path / own, qasper=[row(True)]) for own in ("plain", name)))
    output = capsys.readouterr().out
    page = pytest.importorskip("markdown_it").MarkdownIt().enable("table").render(output)
    shown = html.escape(name.replace("\x1b", "\\x1b").replace("\n", "\\x0a"))
    assert f"<th>{shown}</th>" in page and "<i>" not in page and "\x1b" not in output


def test_failed_rows_count_as_zero_and_set_the_exit_code(tmp_path, capsys):
    failed = row(True, error="OutOfMemoryError: 2 GiB")
    folder_with(tmp_path, hotpotqa=[row(True, truncated_tokens=5), failed], qasper=[failed])
    assert evaluate(tmp_path) == 1
    output = capsys.readouterr()
    assert stored(tmp_path) == {"hotpotqa": 50}
    assert cells(output.out, "hotpotqa")[:5] == ["50.00", "1.3 to 98.7", "1", "1", "1"]
    assert "2 GiB" in output.err


def test_folders_are_paired_by_row_not_by_line(tmp_path, capsys):
    first = folder_with(tmp_path / "a", qasper=[row(False, n, gold_logprob=-n - 1) for n in range(13)])
    second = folder_with(tmp_path / "b", qasper=[row(True, n, gold_logprob=-n) for n in range(12, 0, -1)])
    evaluate(first, second)
    scores, logprobs = capsys.readouterr().out.split("Mean log-probability")
    assert cells(scores, "qasper")[:3] == ["12", "0.00", "100.00"]
    assert "within noise" not in scores
    assert cells(logprobs, "qasper") == ["12", "-7.500", "-6.500", "+1.000 (+1.000 to +1.000)"]
    assert f"1 row(s) of {first}" in logprobs


def test_a_small_difference_is_called_noise(tmp_path, capsys):
    folders = [folder_with(tmp_path / str(hits), qasper=[row(n < hits, n) for n in range(8)]) for hits in (3, 5)]
    evaluate(*folders)
    difference = cells(capsys.readouterr().out, "qasper")[3]
    assert difference.startswith("+25.00") and difference.endswith("within noise")
    with pytest.raises(InputError, match="no row in common"):
        evaluate(folders[0], folder_with(tmp_path / "other", qasper=[row(True, 99)]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_resaved_files_read_like_clean_ones(tmp_path, encoding):
    lines = [json.dumps(row(hit) | {"note": "a\u2028b"}, ensure_ascii=False) for hit in (True, False)]
    (tmp_path / "qasper.jsonl").write_bytes("\r\n \r\n".join(lines).encode(encoding))
    evaluate(tmp_path)
    assert stored(tmp_path) == {"qasper": 50}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no predictions"),
        ({"qasper": []}, "holds no predictions"),
        ({"qasper": [row(False, error="MemoryError: no room")]}, "Every row failed.*no room"),
        ({"hotpot": [row(True)]}, "narrativeqa, qasper"),
        ({"qasper": [row(True), {"answers": ["x"]}]}, r"qasper\.jsonl, line 2.*pred"),
        ({"qasper": [row(True, answers=[])]}, "line 1"),
        ({"trec": [row(True)]}, "all_classes"),
        ({"code_run": [row(True, answers=["4"])]}, "without quotes"),
        ({"passkey": [row(True)], "preds_passkey": [row(True)]}, "both hold passkey"),
    ],
)
def test_unusable_folders_are_refused_without_a_result(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        evaluate(folder_with(tmp_path, **files))
    assert not (tmp_path / "result.json").exists()


def test_a_missing_folder_fails_without_a_traceback(tmp_path):
    command = [sys.executable, "-m", "benchmark.eval", "--dir_path", str(tmp_path / "absent")]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (1, "")
    assert process.stderr.startswith("error: ") and process.stderr.count("\n") == 1


@pytest.mark.skipif(os.name != "posix", reason="the scripts need bash")
@pytest.mark.parametrize(
    ("script", "arguments", "statuses", "expected", "last_call"),
    [
        ("download", ["--datasets", "a b"], {"download": 4}, 4, "benchmark.download --datasets a b"),
        ("longbench", [], {}, 0, f"benchmark.eval --dir_path {ROOT}/results/longbench/trial"),
        ("longbench", ["--config_path=x/q.yaml"], {"eval": 1}, 1, f"--dir_path {ROOT}/results/longbench/q"),
        ("infinitebench", ["--output_dir_path", "a b"], {"pred": 3, "eval": 1}, 3, "benchmark.eval --dir_path a b"),
        ("infinitebench", ["topk=x"], {"pred": 2}, 2, "--datasets infinitebench topk=x"),
    ],
)
def test_scripts_pass_on_arguments_and_status(tmp_path, script, arguments, statuses, expected, last_call):
    cases = "".join(f"benchmark.{command}) exit {status};; " for command, status in statuses.items())
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho "$*" >>calls\ncase "$2" in {cases}esac\n')
    python.chmod(0o755)
    environment = {"PATH": os.environ["PATH"], "INFLLM_PLUS_PYTHON": str(python), "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run([ROOT / f"scripts/{script}.sh", *arguments], cwd=tmp_path, env=environment)
    assert process.returncode == expected
    assert (tmp_path / "calls").read_text().endswith(f"{last_call}\n")


@pytest.mark.skipif(os.name != "posix" or sys.version_info < (3, 11), reason="needs bash and PYTHONSAFEPATH")
def test_a_script_runs_from_a_folder_with_a_benchmark_of_its_own(tmp_path):
    (tmp_path / "benchmark.py").write_text("raise SystemExit(9)")
    (tmp_path / "checkout").symlink_to(ROOT)
    environment = os.environ | {"INFLLM_PLUS_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "CDPATH": "."}
    command = ["checkout/scripts/download.sh", "--data_dir", "absent"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 1 and process.stderr.startswith("error: The data folder absent does not exist")
