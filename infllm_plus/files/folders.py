"""Which files of a folder are read, and why the others are not."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from infllm_plus.errors import InputError
from infllm_plus.files.escaping import printable_name

SAVED_MANIFEST = "infllm-document.json"
SAVED_FILE = re.compile(r"infllm-[0-9a-f]{32}\.(safetensors|tmp)")
UNWANTED = _IGNORED, _EXCLUDED = "is ignored by git. Pass --no-ignore to have it read", "matches --exclude"
_NEVER_MISSED = (".git", ".gitignore", ".DS_Store", "__pycache__")
# To pathspec, `!build/` takes back all that is in the folder; to git, only the folder. A mark at the end of both
# pattern and path makes a pattern match only the entry itself.
_END = "\0"

# The patterns of each .gitignore in force, outermost first, with the folder that they start from.
_Rules = list[tuple[Path, Any]]


def is_saved_document(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(Path(path, SAVED_MANIFEST))


def walk(top: Path, include: Sequence[str], exclude: Sequence[str], ignore: bool) -> Iterator[tuple[Path, str | None]]:
    """Each file in order of name, with None; and each file or folder left out, with the reason, as in "is hidden"."""
    wanted, unwanted, real_top = _patterns(include, top), _patterns(exclude, top), top.resolve()

    def reason(path: Path, rules: _Rules) -> str | None:
        relative, is_folder = path.relative_to(top), os.path.isdir(path)
        if path.name.startswith("."):
            return "is hidden. Name it too, to have it read"
        if _is_ignored(real_top / relative, is_folder, rules):
            return _IGNORED
        if unwanted.match_file(relative.as_posix() + "/" * is_folder):
            return _EXCLUDED
        if is_folder and os.path.islink(path):
            return "is a link to a folder. Name it too, to have it read"
        if is_folder:  # A save holds a second copy of some text.
            return "is a saved document" if is_saved_document(path) else None
        if include and not wanted.match_file(relative.as_posix()):
            return "matches no --include"
        return None if os.path.isfile(path) else "is a broken link, or no readable file"

    if is_saved_document(top):
        yield top, "is a saved document"
        return
    pending = [(top, _rules_above(real_top) if ignore else [])]
    while pending:
        folder, rules = pending.pop()
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            yield folder, f"cannot be listed ({error.strerror}). Check its permissions"
            continue
        if folder == top and names and all(map(SAVED_FILE.fullmatch, names)):
            raise InputError(
                f"{printable_name(top)} is an incomplete saved document: it has no {SAVED_MANIFEST}. "
                "Restore that from a copy, or read the document again."
            )
        if ignore:
            rules = rules + _rules_of(real_top / folder.relative_to(top))
        subfolders = []
        for path in (folder / name for name in names if name not in _NEVER_MISSED):
            if (why_not := reason(path, rules)) or not os.path.isdir(path):
                yield path, why_not
            else:
                subfolders.append((path, rules))
        pending += reversed(subfolders)


def _compile(lines: Iterable[str]) -> Any:
    from pathspec import GitIgnoreSpec  # Only folders need it.

    return GitIgnoreSpec.from_lines(lines)


def _patterns(lines: Sequence[str], top: Path) -> Any:
    """A pattern may also start with the path of `top`, as a shell completes it."""
    start = re.compile(rf"^(\./)?{re.escape(top.as_posix())}/|^\./")
    try:
        return _compile(form for line in lines for form in (line, start.sub("/", line)))
    except (ValueError, re.error) as error:
        raise InputError(f"A pattern is wrong ({error}). Write it as in .gitignore, such as '*.py'.") from None


def _rules_above(folder: Path) -> _Rules:
    """Those of the repository that `folder` lies in. If they ignore the folder itself, naming it overrides them."""
    rules: _Rules = []
    if not os.path.exists(folder / ".git"):
        for parent in folder.parents:
            rules = _rules_of(parent) + rules
            if os.path.exists(parent / ".git"):
                way = [step for step in (folder, *folder.parents) if parent in step.parents]
                return [] if any(_is_ignored(step, True, rules) for step in way) else rules
    return []


def _rules_of(folder: Path) -> _Rules:
    lines: list[str] = []
    for file in filter(os.path.isfile, (folder / ".git" / "info" / "exclude", folder / ".gitignore")):
        with suppress(OSError):
            lines += _marked(Path(file).read_text(encoding="utf-8-sig", errors="replace").split("\n"))
    return [(folder, _compile(lines))] if lines else []


def _marked(lines: Iterable[str]) -> Iterator[str]:
    """Each pattern with `_END` after its last name. Git passes over a malformed line, where pathspec raises."""
    for line in lines:
        with suppress(ValueError, re.error):
            _compile([line])
            yield re.sub(r"(/?) *$", _END + r"\1", re.sub(r"/\*\*(?=/? *$)", "/**/*", line), count=1)


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    """The nearest file that has a pattern for `path` decides."""
    ending, above = _END + "/" * is_folder, [rule for rule in reversed(rules) if rule[0] in path.parents]
    verdicts = (spec.check_file(path.relative_to(at).as_posix() + ending).include for at, spec in above)
    return next((verdict for verdict in verdicts if verdict is not None), False)
