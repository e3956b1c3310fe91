"""The README's Python examples, as written and in order, with a tiny model standing in for each that they name."""

import re
import textwrap
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from infllm_plus import load_config
from infllm_plus.config.sources import shipped_configs
from infllm_plus.question_sets.facts import default_haystack
from tests.support.tiny import tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[1]
# As many layers and positions as the shipped configs count on. Half the tokens end an answer, which keeps it short.
SHAPE = {"num_hidden_layers": 32, "max_position_embeddings": 8192, "hidden_size": 16, "intermediate_size": 16}
SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 259, "eos_token_id": [*range(2, 259, 2)]}
BOOK = default_haystack()[:2600]  # A token for each byte: enough for a selection under `smollm2`.


def python_examples(markdown):
    blocks = re.findall(r"^ *```(?:python3?|py)\b[^\n]*\n(.*?)^ *```", markdown, re.MULTILINE | re.DOTALL)
    assert blocks, "There is no Python example."
    return [textwrap.dedent(block) for block in blocks]


def run_examples(markdown, checkpoint):
    """An example may take `model` and `tokenizer` as loaded, and use what an earlier one defined."""
    examples = python_examples(markdown)
    strings = {text for example in examples for _, text in re.findall(r"""(["'])([\w./-]+)\1""", example)}
    Path("configs").symlink_to(ROOT / "configs")
    for name in {text for text in strings if text.endswith((".txt", ".md"))}:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(BOOK, encoding="utf-8")
    # transformers takes a folder with the name of a Hub id in its place.
    hub_ids = {text for text in strings if re.fullmatch(r"\w[^/]*/[^/]+", text)}
    for name in hub_ids | {load_config(config).path for config in shipped_configs()}:
        if name and not Path(name).exists() and not name.startswith("configs/"):
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).symlink_to(checkpoint)

    names = {"model": AutoModelForCausalLM.from_pretrained(checkpoint), "tokenizer": tiny_tokenizer()}
    for number, example in enumerate(examples, start=1):
        exec(compile(example, f"README.md, example {number}", "exec"), names)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(**SHAPE).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def offline_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_every_python_example_runs(checkpoint):
    run_examples((ROOT / "README.md").read_text(encoding="utf-8"), checkpoint)


def test_a_readme_without_an_example_fails():
    with pytest.raises(AssertionError, match="no Python example"):
        python_examples("```bash\nls\n```")


def test_a_broken_later_example_fails(checkpoint):
    first = "```python\nfrom infllm_plus import load_model\nmodel, _ = load_model(path='someone/their-7b')\n```"
    with pytest.raises(AttributeError, match="answer_all"):
        run_examples(f"{first}\n\n- In a list:\n\n  ```py\n  model.answer_all()\n  ```", checkpoint)
