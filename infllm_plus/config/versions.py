"""What is installed, and on which processor. Nothing here imports torch."""

import json
import platform
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

VERSION = "0.1.0"
PACKAGES = ("torch", "transformers", "accelerate", "tokenizers", "triton", "flash-attn")


def package_versions(names: Iterable[str]) -> dict[str, str]:
    """The versions of Python, of this package and of those `names` that are installed."""
    versions = {"python": platform.python_version(), "infllm-plus": VERSION}
    for name in names:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def source_commit() -> str | None:
    """The commit of the checkout, with "-dirty" after edits, or of the git URL that pip installed. A wheel has none."""
    root = Path(__file__).parents[2]
    with suppress(OSError, subprocess.CalledProcessError):
        if (root / ".git").exists():
            command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    origins = (
        found.read_text("direct_url.json") for found in metadata.distributions(name="infllm-plus", path=[str(root)])
    )
    return json.loads(next(origins, None) or "{}").get("vcs_info", {}).get("commit_id")


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
