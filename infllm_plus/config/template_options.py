"""`chat_template_kwargs`: variables for the tokenizer's chat template, such as `enable_thinking`."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


def as_template_options(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = yaml.safe_load(re.sub(r"^\s*(\w+)=", r"\1: ", value))
        except yaml.YAMLError:
            raise ValueError from None
    # In {a:b}, with no space, YAML sees one key.
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key.isidentifier() for key in value):
        raise ValueError
    return json.loads(json.dumps({key: _typed(item) for key, item in value.items()}))


def _typed(value: Any) -> Any:
    """A config file's numbers come as text, and a template would take the text "0" or "false" for true."""
    if not isinstance(value, str):
        return value
    return int(value) if re.fullmatch(r"0|-?[1-9][0-9]*", value) else _BOOLEANS.get(value.lower(), value)
