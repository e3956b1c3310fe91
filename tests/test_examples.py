"""The scripts and the notebook in examples/, each under its own config with a tiny model and tiny sizes."""

import io
import json
import multiprocessing
import os
import re
import runpy
import socket
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
from safetensors.torch import load_file, save_file

from infllm_plus import Chat, Document, load_config, load_model
from infllm_plus.config.scorers import VARIABLE
from infllm_plus.question_sets.facts import default_haystack
from tests.support.tiny import TINY, save_tiny_checkpoint, tiny_model, tiny_tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"
BOOK = default_haystack()[:400]  # A token for each byte, and the models were trained on 128.


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(BOOK, encoding="utf-8")
    Path("short.txt").write_text("Why?", encoding="utf-8")
    folder, tokenizer = tmp_path / "model", tiny_tokenizer()
    tokenizer.save_pretrained(folder)
    # An even vocabulary, since transformers 5.17 cannot split an odd one in two. Many end tokens keep answers short.
    tiny_model(vocab_size=260, eos_token_id=[2, *range(140, 150)]).save_pretrained(folder)
    return folder


def shrink(script, folder, **settings):
    """Write the script's default config with the tiny model and sizes in it."""
    name = re.search(r'^CONFIG = "(.*)"', (EXAMPLES / script).read_text(encoding="utf-8"), re.MULTILINE)[1]
    config = load_config(name, **TINY | {"path": folder, "dtype": "float32", "n_local": 64} | settings)
    Path("tiny.yaml").write_text(json.dumps(asdict(config)))
    return config


def run(script, *arguments, typed=""):
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as output:
        patch.setattr(sys, "argv", [script, *arguments, "--config", "tiny.yaml"])
        patch.setattr(sys, "stdin", io.StringIO(typed))
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    return output.getvalue()


def test_every_example_is_listed_and_has_a_test_here():
    names = {path.name for path in EXAMPLES.iterdir() if path.suffix in (".py", ".ipynb")}
    for path in (EXAMPLES / "README.md", Path(__file__)):
        assert {name for name in names if name not in path.read_text(encoding="utf-8")} == set()


def test_million_tokens(folder):
    config = shrink("million_tokens.py", folder)
    answer = Document.read(*load_model(config), BOOK).ask("Who?").text
    output = run("million_tokens.py", "book.txt", "Who?")
    assert output.startswith("1,048,576 tokens")
    assert answer and output.endswith(f"\n{answer}\n")


def run_rank(rank, port, directory):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in place.items()}, CUDA_VISIBLE_DEVICES="")
    os.chdir(directory)
    torch.set_num_threads(1)
    Path(f"rank{rank}").write_bytes(run("several_devices.py", "book.txt", "short.txt").encode())


def test_several_devices_answer_each_prompt_as_one_process_does_alone(folder, monkeypatch):
    shrink("several_devices.py", folder, tensor_parallel=1, device_map="cpu")
    alone = run("several_devices.py", "book.txt") + run("several_devices.py", "short.txt")
    assert re.fullmatch(r"(?s)book.txt: .+\nshort.txt: .+\n", alone)

    shrink("several_devices.py", folder, tensor_parallel=2)
    monkeypatch.chdir(EXAMPLES.parent)  # The server finds this module from the working folder.
    multiprocessing.set_forkserver_preload([__name__])  # The ranks then share one import of torch.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torch.multiprocessing.start_processes(run_rank, (port, folder.parent), nprocs=2, start_method="forkserver")
    assert [(folder.parent / f"rank{rank}").read_bytes().decode() for rank in (0, 1)] == [alone, ""]


def test_streamed_chat(folder):
    chat = Chat(*load_model(shrink("streamed_chat.py", folder)))
    turns = [" ".join(BOOK.split()), "Why?"]
    expected = "".join(f"{chat.send(turn).text}\n" for turn in turns)
    assert expected.strip() and run("streamed_chat.py", typed="\n\n".join(turns)) == expected
    with pytest.raises(SystemExit, match="weights alone"):
        run("streamed_chat.py", "--device-memory", "100KB")


@pytest.mark.filterwarnings("ignore:The tokenizer of")
def test_float16_sampling(folder):
    tiny_model("mpt", vocab_size=len(tiny_tokenizer())).save_pretrained(folder)
    shrink("float16_sampling.py", folder)
    _, first, second = run("float16_sampling.py", BOOK, BOOK).split(BOOK)
    assert first.strip() and second.strip() and first != second

    weights = load_file(folder / "model.safetensors")
    weights["transformer.blocks.0.ffn.down_proj.weight"].fill_(6e4)
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(SystemExit, match="first in layer 0. float16 ends"):
        run("float16_sampling.py", "Hello")


def test_block_scorer_runs_as_a_script_and_by_name(folder, monkeypatch):
    config = shrink("block_scorer.py", folder)
    built_in, own = run("block_scorer.py", "book.txt", "Who?").splitlines()
    monkeypatch.setenv(VARIABLE, str(EXAMPLES / "block_scorer.py"))
    answer = Document.read(*load_model(config, block_scorer="mean_key"), BOOK).ask("Who?")
    assert own == f"mean_key: {answer.text!r}, best passage at {answer.passages[0].place}"
    assert built_in.removeprefix("built in") != own.removeprefix("mean_key")


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_the_notebook_runs_and_holds_no_outputs(tmp_path):
    """Its cells are plain Python, so they need no kernel."""
    plt.switch_backend("agg")
    folder = save_tiny_checkpoint(tmp_path, max_position_embeddings=256)
    cells, names = json.loads((EXAMPLES / "tour.ipynb").read_text(encoding="utf-8"))["cells"], {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        assert cell["outputs"] == [] and cell["execution_count"] is None
        exec(compile("".join(cell["source"]), f"tour.ipynb, {cell['id']}", "exec"), names)
        if "parameters" in cell["metadata"].get("tags", ()):
            load_config(names["CONFIG"])
            names |= {"MODEL": folder, "CONFIG": TINY | {"n_local": 96}, "CHARACTERS": 1500}
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")

    assert any(passage.selected for passage in names["answer"].passages)
    assert len(names["looked"].patches) == len(names["answer"].passages)
    device, host, full = (line.get_ydata() for line in names["memory"].lines)
    assert 0 < device[-1] - device[3] < (host[-1] - host[3]) / 4
    assert device[-1] < full[-1] / 2
