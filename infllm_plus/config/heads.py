"""The names of attention heads, as `retrieval_heads` lists them: "13.18" is query head 18 of layer 13."""

import re
from collections.abc import Sequence
from typing import Any

from infllm_plus.errors import ConfigError


def head_names(value: Any) -> tuple[str, ...]:
    """Names without repeats, from a list or from a command line's text: "[13.18, 08.11]" gives ("13.18", "8.11")."""
    items = re.findall(r"""[^][(),\s"']+""", value) if isinstance(value, str) else value
    items = items if isinstance(items, Sequence) else [items]
    for item in items:
        # As a number, 13.10 would be 13.1, which is another head.
        if not (isinstance(item, str) and re.fullmatch(r"[0-9]{1,9}\.[0-9]{1,9}", item.strip())):
            raise ConfigError(f'retrieval_heads has {item!r:.40}. Write each head as text in quotes, such as "13.18".')
    if not items:
        raise ConfigError("retrieval_heads is empty. Name at least one head, or leave it out to have them found.")
    return tuple(dict.fromkeys("{}.{}".format(*layer_and_head(item)) for item in items))


def layer_and_head(name: str) -> tuple[int, int]:
    layer, head = name.split(".")
    return int(layer), int(head)
