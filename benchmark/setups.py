"""What the recall, questions and speed benchmarks compare, and the command-line options that name it."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infllm_plus.config import Config, derive_sizes, load_config, parse_overrides, types
from infllm_plus.config.counts import at_least
from infllm_plus.config.sources import DEFAULT_CONFIG
from infllm_plus.errors import ConfigError
from infllm_plus.files import read_text
from infllm_plus.question_sets.facts import default_haystack

TYPES = tuple(types.TYPES)
WINDOW_TYPES = ("stream-llm", "infinite-lm")
MODEL_SETTINGS = ("path", "revision", "tokenizer_path", "dtype", "quantization", "conv_type", "chat_template_kwargs")


@dataclass(frozen=True)
class Setup:
    """`method` is an attention type or a baseline's name; `config` may still name another type."""

    label: str
    method: str
    config: Config
    via_ask: bool = False  # It goes through a `Document`, and not through `generate()`.
    only_searches: bool = False

    @property
    def has_likelihood(self) -> bool:
        return self.method in (*TYPES, "unpatched") and not self.via_ask

    def patch_config(self, trained_window: int) -> Config:
        """A window-only type made from a retrieving config gets the retrieved tokens as more window: an equal span."""
        if self.method not in WINDOW_TYPES or not types.TYPES[self.config.type].selects_blocks:
            return load_config(self.config, type=self.method)
        sizes = derive_sizes(self.config, trained_window)
        n_local = sizes.n_local + sizes.topk * sizes.block_size
        equal = {"span": None, "n_init": sizes.n_init, "n_local": n_local, "exc_block_size": sizes.exc_block_size}
        return load_config(self.config, type=self.method, **equal)


def add_common_options(parser: argparse.ArgumentParser, output: str, lengths: str) -> None:
    """For a benchmark that makes its own texts."""
    add_setup_options(parser, output)
    add = parser.add_argument
    add("--lengths", type=token_counts, default=lengths, help=f"tokens; k is 1,024 (default: {lengths})")
    add("--haystack", help="a text file (default: Python's language reference)")


def add_setup_options(parser: argparse.ArgumentParser, output: str) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="settings that override every config")
    add("--config_path", action="append", help=f"a YAML file or shipped name; repeatable (default: {DEFAULT_CONFIG})")
    add("--variant", action="append", default=[], help="also run the first config with 'key=value ...'; repeatable")
    add("--output_dir_path", type=Path, default=Path(output), help=f"(default: {output})")
    add("--threads", type=at_least(1), help="torch's CPU threads")
    add("--seed", type=at_least(0), default=0)


def build_setups(
    options: argparse.Namespace, methods: Sequence[str], once: Sequence[str], default_config: str | None
) -> list[Setup]:
    """Each config with each method (`config` is its own type), then the variants. Those in `once` ignore sizes."""
    overrides = parse_overrides(options.overrides)
    paths = options.config_path or [default_config]
    configs = [load_config(path, **overrides) for path in paths]
    setups = []
    for method in methods:
        if method in once:
            setups.append(Setup(method, method, configs[0]))
            continue
        for path, config in zip(paths, configs, strict=True):
            name = config.type if method == "config" else method
            setups.append(Setup(f"{name} ({Path(str(path)).stem})" if len(paths) > 1 else name, name, config))
    for variant in options.variant:
        changes = parse_overrides(variant.split())
        name = changes.pop("type", configs[0].type)
        setups.append(Setup(f"{name} ({variant})", name, load_config(configs[0], **changes)))
    setups = list(dict.fromkeys(setups))
    if len({setup.label for setup in setups}) < len(setups):
        raise ConfigError("Two different configs have the same file name, which labels their results. Rename one.")
    return setups


def model_settings(setups: Sequence[Setup]) -> dict[str, Any]:
    """What says which model runs. One results folder holds one model."""
    for key in MODEL_SETTINGS:
        if any(getattr(setup.config, key) != getattr(setups[0].config, key) for setup in setups):
            raise ConfigError(f"The configs differ in {key}. Run each model into its own --output_dir_path.")
    return {key: getattr(setups[0].config, key) for key in MODEL_SETTINGS}


def read_haystack(path: str | None) -> str:
    return default_haystack() if path is None else read_text(path)


def names_from(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(name.strip() for name in text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"unknown name {unknown[0]!r}. Choose from: {', '.join(known)}.")
        return names

    return parse


def token_counts(text: str) -> list[int]:
    return sorted(set(map(at_least(4), text.split(","))))
