"""The official prompt templates and answer limits: fetched at a fixed commit, and checked."""

import ast
import hashlib
import os
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from benchmark.suites.tasks import Task
from infllm_plus.errors import InputError
from infllm_plus.files.json_files import encode_row, replacing

MIRROR_VARIABLE = "INFLLM_PLUS_GITHUB_RAW"
LARGEST_FILE_BYTES = 1 << 20
_LONGBENCH = "THUDM/LongBench/2e00731f8d0bff23dc4325161044d0ed8af94c1e"
_LONGBENCH_V2 = "THUDM/LongBench/072a5a739b05ab3c98ff1ea922c5293ebe317b75"
_INFINITEBENCH = "OpenBMB/InfiniteBench/88b3daa6989da2fbe0077170d7a3c84c25d5ae58"


@dataclass(frozen=True)
class Pinned:
    """`variables` are the tables to take from a Python file. It is parsed, never run."""

    source: str
    sha256: str
    variables: tuple[str, ...] = ()


# By their place in a data folder.
PINNED = {
    "longbench/dataset2prompt.json": Pinned(
        f"{_LONGBENCH}/LongBench/config/dataset2prompt.json",
        "56d22ad4f382169c2b8a11ff4c982a4a1bea096c8152b0f0b85b64686b157c30",
    ),
    "longbench/dataset2maxlen.json": Pinned(
        f"{_LONGBENCH}/LongBench/config/dataset2maxlen.json",
        "72966b3c0933e214591637fb085798c5e687ebff4ddaab5d99bbc31120532022",
    ),
    "longbench/v2/0shot.txt": Pinned(
        f"{_LONGBENCH_V2}/prompts/0shot.txt",
        "68a162252bc9ff71d5d7abca3d69bb31aac3c35f832d657a2866f2018b8a6950",
    ),
    "infinitebench/prompts.json": Pinned(
        f"{_INFINITEBENCH}/src/prompt.py",
        "d49a6891d6bc61522bb428d66a07b092a6bb6bc195aa0fe103eddd6bb39c7f10",
        ("yarn_mistral_templates", "gpt4_templates"),
    ),
    "infinitebench/max_new_tokens.json": Pinned(
        f"{_INFINITEBENCH}/src/eval_utils.py",
        "871263cc9dc5c5ad271af30a016e1ea35fcb5f54e9bdaf37a759f63abb37c387",
        ("DATA_NAME_TO_MAX_NEW_TOKENS",),
    ),
}


def pinned_files(task: Task) -> list[str]:
    """The task's template file, then its file of limits if it has one."""
    return [name for name in PINNED if Path(name).parent == Path(task.data_file).parent]


def fetch_pinned(name: str, folder: Path) -> None:
    pinned = PINNED[name]
    url = f"{os.environ.get(MIRROR_VARIABLE, 'https://raw.githubusercontent.com').rstrip('/')}/{pinned.source}"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read(LARGEST_FILE_BYTES)
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(
            f"Cannot download {url} ({error}). Check the connection, set {MIRROR_VARIABLE} to a mirror, "
            f"or pass --data_dir with a folder that holds {name}."
        ) from None
    if (found := hashlib.sha256(content).hexdigest()) != pinned.sha256:
        raise InputError(f"{url} has the sha256 {found}, not {pinned.sha256}, and was not saved. Check your proxy.")
    with replacing(folder / name) as file:
        file.write(_tables_as_json(content, pinned.variables) if pinned.variables else content)


def _tables_as_json(source: bytes, variables: tuple[str, ...]) -> bytes:
    assigned = {
        ast.unparse(node.targets[0]): node.value for node in ast.parse(source).body if isinstance(node, ast.Assign)
    }
    tables = {name: ast.literal_eval(assigned[name]) for name in variables}
    return encode_row(tables if len(tables) > 1 else tables[variables[0]], indent=1)
