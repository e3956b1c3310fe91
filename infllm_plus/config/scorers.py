"""Finding a block scorer by its name.

A config is data, and may come from anyone, so it never says where code is. It only picks among the functions of one
file, which the user names in the environment.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from infllm_plus.errors import ConfigError

VARIABLE = "INFLLM_PLUS_SCORERS"
_TABLE = "BLOCK_SCORERS"


class ScorerFile(NamedTuple):
    scorers: Mapping[str, Callable[..., Any]]
    sha256: str


def find_scorer(scorer: str | Callable[..., Any]) -> Callable[..., Any]:
    return scorer_file(scorer).scorers[scorer] if isinstance(scorer, str) else scorer


def scorer_file(name: str) -> ScorerFile:
    """The scorers in the file that INFLLM_PLUS_SCORERS names. One of them must be called `name`."""
    if not (path := os.environ.get(VARIABLE)):
        raise ConfigError(
            f"block_scorer is {name[:80]!r}, but a config cannot load code by itself. Set the environment variable "
            f"{VARIABLE} to a Python file whose {_TABLE} holds that name, or pass the function from Python."
        )
    file = _run(path)
    if name not in file.scorers:
        raise ConfigError(
            f"block_scorer is {name[:80]!r}, and {path} has no such scorer. "
            f"Add it to {_TABLE} there, or choose from: {', '.join(file.scorers)}."
        )
    return file


@cache  # An edit while a benchmark runs must not change the scorer halfway.
def _run(path: str) -> ScorerFile:
    try:
        source = Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise ConfigError(f"{VARIABLE} names {path}: {error.strerror}. Give the path of a Python file.") from None
    digest = hashlib.sha256(source).hexdigest()
    module = ModuleType(f"block_scorers_{digest[:8]}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise ConfigError(f"{path} failed with {error!r}. Run it with Python to see where.") from error
    table = getattr(module, _TABLE, None)
    if not (isinstance(table, Mapping) and table and all(isinstance(k, str) and callable(f) for k, f in table.items())):
        raise ConfigError(f'{path} offers no scorers. List them there: {_TABLE} = {{"my_scorer": my_scorer}}')
    return ScorerFile(table, digest)
