"""YAML files as people save them, the shipped configs, and the page that documents the settings."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from omegaconf import OmegaConf

from infllm_plus.config import Config, derive_sizes, load_config
from infllm_plus.errors import ConfigError

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
EXPERIMENT = """\
# Modèle: the InfLLM authors' layout
model:
  type: stream-lm
  path: models/模型
  n_local: 4k
  topk: 16
  max_cached_block: ${model.topk}
  fattn: yes
  perhead: True
  base: 1e6
  distance_scale: 1.0

max_len: 2147483647
truncation: suffix
chunk_size: 8_192
conv_type: qwen"""
TRAINED_WINDOWS = {"mpt-7b": 2048, "baichuan-7b": 4096, "internlm2.5-7b-1m": 262144}  # The rest: 8,192 or more.
ALIAS_CHAIN = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
REFERENCE_CHAIN = "chat_template_kwargs:\n  a0: x\n" + "".join(f"  a{n + 1}: ${{.a{n}}}${{.a{n}}}\n" for n in range(40))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("", "utf-16-le"), *(("\ufeff", f"utf-{form}") for form in ["8", "16-le", "16-be", "32-le"])],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, mark, encoding, newline):
    path = tmp_path / "experiment.yaml"
    path.write_bytes((mark + EXPERIMENT.replace("\n", newline)).encode(encoding))
    assert load_config(path) == Config(
        type="stream-llm",
        path="models/模型",
        n_local=4096,
        topk=16,
        max_cached_block=16,
        fattn=True,
        perhead=True,
        base=1000000,
        max_len=2**31 - 1,
        truncation="suffix",
        chunk_size=8192,
        conv_type="qwen",
    )


def test_no_break_spaces_from_a_web_page_are_spaces(tmp_path):
    path = tmp_path / "pasted.yaml"
    path.write_text("model:\n\xa0\xa0topk:\xa08\n  path: a\xa0b\n", encoding="utf-8")
    assert load_config(path) == Config(topk=8, path="a\xa0b")


def test_values_mean_what_they_do_on_a_command_line(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(
        "n_init: 064\npath: 2024-01-01\ntokenizer_path: ${.path}\nspill_dir: 'null'\nbase: ~\ntopk:\n"
        "max_len: 9223372036854775807\nchunk_size: &size 0x100\nn_local: *size\ndevice_memory: .5\n"
    )
    names = {"path": "2024-01-01", "tokenizer_path": "2024-01-01", "spill_dir": "null"}
    numbers = {"n_init": 64, "max_len": 2**63 - 1, "chunk_size": 256, "n_local": 256, "device_memory": 0.5}
    assert load_config(path) == Config(**names, **numbers)


def test_a_head_keeps_its_last_zero_and_a_revision_its_digits(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("\ufeffpath: 模型🐋\nretrieval_heads: [13.10, 2.0]\nrevision: 0012e45\n", encoding="utf-8")
    assert load_config(path) == Config(path="模型🐋", retrieval_heads=["13.10", "2.0"], revision="0012e45")


def test_overrides_are_merged_before_references_are_resolved(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(
        "model:\n  path: ???\n  topk: 4\n  max_cached_block: ${model.topk}\n  retrieval_layers: [1]\n"
        "spill_dir: spill/${model.path}\nchat_template_kwargs: {effort: 2}\n"
    )
    given = {"topk": 9, "retrieval_layers": range(2), "chat_template_kwargs": {"a": "${topk}"}, "block_scorer": print}
    for name in ["mine", "${oc.env:HOME}", "a\\${b"]:  # What the caller passes stays as it is.
        assert load_config(path, path=name, **given) == Config(
            path=name, max_cached_block=9, spill_dir=f"spill/{name}", **given
        )
    for topk in (None, 0):
        assert load_config(path, path="mine", topk=topk, retrieval_layers=None).max_cached_block == topk


def test_an_omegaconf_node_and_its_file_give_the_same_settings(tmp_path):
    (path := tmp_path / "experiment.yaml").write_text(EXPERIMENT, encoding="utf-8")
    assert load_config(path) == load_config(OmegaConf.load(path))


BAD_FILES = [
    (b"model:\n\ttopk: 8\n", r"tabs.*line 2, column 1"),
    (b"model:\n  topk: 8\n  topk: 9\n", "duplicate key topk.*line 3"),
    (b"topk: [8\nn_init: 4\n", "not valid YAML.*line 2"),
    (b"topk: 8\n---\ntopk: 9\n", "single document"),
    (b"topk:8\n", "a space after each colon"),
    (b"- topk\n", "key: value"),
    (b"? [a]\n: 1\n", "unhashable key"),
    (b"# nothing\n", "holds no settings"),
    (b"n_init: 1:30\n", "n_init must be a whole number"),
    (b"topk: !!int many\n", "not valid YAML.*many"),
    (b"topk: !!python/object/apply:int [1]\n", "could not determine a constructor"),
    (b"topk: \x07\n", "unacceptable character"),
    (b"path: ???\n", "path has no value"),
    (b"topk: ${n_init}\nn_init: ${topk}\n", "topk has no value.*Recursive"),
    (b"path: ${oc.env:HOME}\n", "never reads the environment"),
    (b'path: "\\x24{oc.env:HOME}"\n', "never reads the environment"),
    (b"path: a/${${spill_dir}:HOME}\nspill_dir: oc.env\n", "never reads the environment"),
    (b"chat_template_kwargs: {a: ['${oc.env:HOME}']}\n", "never reads the environment"),
    (b"path: ${HOME}\n", "path has no value"),
    (b"topk: ${topk}\n", "topk has no value"),
    (b"topk: 8\n# caf\xe9\n", "line 2 is in an unknown encoding"),
    (b"topk: 8\n\0\0\0", "unacceptable character #x0000"),
    (b"#" * 70_000, "limit of 64 KiB"),
    (b"topk: " + b"[" * 30_000, "nested too deeply"),
    (b"topk:\n" + b"- " * 9000, "nested too deeply"),
    (b"topk: &loop [*loop]\n", "recursive"),
    (b"path: &a " + b"1," * 9000 + b"\nretrieval_layers: [" + b"*a," * 9 + b"]", "expands to over"),
    (b"path: " + b"a" * 9000 + b"\nspill_dir: " + b"${path}" * 9, "expands to over"),
    (ALIAS_CHAIN.encode(), "over 12 aliases and references"),
    (REFERENCE_CHAIN.encode(), "over 12 aliases and references"),
]


@pytest.mark.parametrize(("content", "message"), BAD_FILES, ids=[message for _, message in BAD_FILES])
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, content, message):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content)
    with pytest.raises(ConfigError, match=f"(?s)mine.yaml.*{message}"):
        load_config(path)


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("configs/*.yaml"))])
def test_a_shipped_config_loads_by_name_fits_and_is_documented(name):
    config = load_config(name)
    assert config == load_config(ROOT / f"configs/{name}.yaml")
    window = TRAINED_WINDOWS.get(name, 8192)
    sizes = derive_sizes(config, window)
    assert config.path and sizes.span <= window
    split = f"{sizes.n_init} + {sizes.topk * sizes.block_size:,} + {sizes.n_local:,}"
    row = next((line for line in MANUAL.splitlines() if line.startswith(f"| `{name}` |")), "not in the manual")
    assert row.endswith(f"| {config.type} | {'all' if config.type == 'origin' else split} |")


@pytest.mark.parametrize("name", ["smollm2", "smollm2-inf-llm", "smollm2-stream-llm", "smollm2-infinite-lm"])
def test_the_cpu_configs_attend_to_the_same_number_of_tokens(name):
    sizes = derive_sizes(load_config(name), trained_window=8192)
    assert sizes.n_init + sizes.topk * sizes.block_size + sizes.n_local == 64 + 2048


def choices_in(kind):
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in choices_in(part)]


def test_the_manual_gives_every_key_with_its_default_and_choices():
    tables = MANUAL.partition("\n## Settings\n")[2].partition("\n## ")[0]
    rows = {key: cells for key, *cells in re.findall(r"^\| `(\w+)` \|(.*?)\|(.*?)\|(.*)\|$", tables, re.MULTILINE)}
    assert set(rows) == {field.name for field in dataclasses.fields(Config)}
    for field in dataclasses.fields(Config):
        _, default, meaning = rows[field.name]
        assert field.default is None or default.strip() == f"`{field.default}`".lower(), field.name
        assert all(f"`{choice}`" in meaning for choice in choices_in(field.type)), field.name
    assert choices_in(Config.__annotations__["truncation"]) == ["suffix", "middle"]


def test_settings_load_without_torch_and_only_a_file_needs_omegaconf():
    use = (
        "import sys; from infllm_plus import load_config; load_config({'topk': 4}, n_init=8); "
        "print('omegaconf' in sys.modules, load_config('smollm2').n_local, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", use], cwd=ROOT, text=True) == "False 1024 False\n"
