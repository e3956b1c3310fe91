"""A text of several files, brought into step with newer versions of some of them."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from infllm_plus.errors import InputError
from infllm_plus.files import folders
from infllm_plus.files.source import STREAM_NAMES, Source, heading, location

_BLANK = b" \t\r\n\xef\xbb\xbf"  # With UTF-8's byte order mark.


@dataclass(frozen=True)
class _File:
    """One file's stretch of a text, without its heading. The sources count from the start of `body`."""

    body: str
    sources: tuple[Source, ...]
    is_headed: bool
    tail: str  # What `Document.extend` added after the file, with no source of its own.

    @property
    def name(self) -> str:
        return self.sources[0].name

    @property
    def path(self) -> str:
        return self.sources[0].path or location(self.name)


@dataclass(frozen=True)
class Update:
    text: str
    sources: tuple[Source, ...]
    changes: dict[str, list[str]]  # The names of the files that were "edited", "added" and "removed".


def merge(
    old_text: str, old_sources: Sequence[Source], text: str, sources: Sequence[Source], remove: Collection[str] = ()
) -> Update:
    """The old text with each file replaced by the new one of the same name or path, and without those in `remove`.

    If the new files are all of a folder's, the result is what `read_files` gives for that folder.
    """
    (opening, old), (unnamed, new) = _split(old_text, old_sources), _split(text, sources)
    if unnamed:
        raise InputError("Each new text needs a source, as read_files gives them. To add text without one, use extend.")
    if unknown := set(remove) - {file.name for file in old}:
        raise InputError(f"The document has no source named {min(unknown)!r}. Take the names from doc.sources.")
    # A pipe is never the same file as the pipe before it.
    numbers = {
        key: at
        for at, file in enumerate(new)
        if not file.name.startswith(STREAM_NAMES)
        for key in (file.name, file.path)
    }
    changes: dict[str, list[str]] = {"edited": [], "added": [], "removed": []}
    order: list[int | _File] = []  # A new file's number, or an old file that stays.
    earlier: dict[int, _File] = {}
    for file in old:
        if (number := numbers.get(file.name, numbers.get(file.path))) is not None:
            order += [number] * (number not in earlier)
            earlier[number] = file  # An earlier release could hold a file twice.
        elif file.name in remove:
            changes["removed"].append(file.name)
        else:
            order.append(file)
    order = _with_added(order, new, sorted(earlier))
    files, is_alone = [], len(order) == 1 and not opening
    for entry in order:
        if isinstance(entry, int):
            file, before = new[entry], earlier.get(entry)
            if before is None or before.body != file.body:
                changes["added" if before is None else "edited"].append(file.name)
            is_headed = file.is_headed or (not is_alone and (before is None or before.is_headed))
            entry = replace(file, is_headed=is_headed, tail=before.tail if before else "")
        files.append(entry)
    return Update(*_join(opening, files), changes)


def removed_files(
    sources: Iterable[Source], now: Iterable[Source], tops: Iterable[str], exclude: Sequence[str], ignore: bool
) -> list[str]:
    """The `sources` in the folders `tops` that are deleted, emptied, excluded or ignored, and so not among those `now`.

    A file that is only unreadable, or in a subfolder that is, is not removed.
    """
    present = {key for source in now for key in (source.name, source.path)}
    absent = {own.name: own.path or location(own.name) for own in sources if not {own.name, own.path or ""} & present}
    removed: dict[str, None] = {}  # In order, and each name once.
    for top in map(Path, filter(os.path.isdir, tops)):
        left_out = {path for path, why in folders.walk(top, (), exclude, ignore) if why in folders.UNWANTED}
        real_top = top.resolve()
        for name, place in absent.items():
            # By its name, a file is still found after the folder and the save have moved together.
            path = top / Path(place).relative_to(real_top) if real_top in Path(place).parents else Path(name)
            is_moved = top in path.parents and ".." not in path.relative_to(top).parts and not os.path.lexists(place)
            is_inside = not name.startswith(STREAM_NAMES) and (real_top in Path(place).parents or is_moved)
            if is_inside and (left_out & {path, *path.parents} or _is_gone(path)):
                removed[name] = None
    return list(removed)


def _is_gone(path: Path) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    try:
        return path.is_dir() or (path.is_file() and path.stat().st_size < 4096 and not path.read_bytes().strip(_BLANK))
    except OSError:
        return False


def _with_added(order: list[int | _File], new: Sequence[_File], known: list[int]) -> list[int | _File]:
    """An added file goes before the next known one. The last ones end their folder's files, or else the text."""
    runs = {number: range(before + 1, number + 1) for before, number in zip([-1, *known], known, strict=False)}
    last = known[-1] if known else -1
    if known:
        folder = os.path.commonprefix([os.path.dirname(new[number].path) + os.sep for number in known])
        while last + 1 < len(new) and new[last + 1].path.startswith(folder[: folder.rfind(os.sep) + 1]):
            last += 1
        runs[known[-1]] = range(runs[known[-1]].start, last + 1)
    placed = [one for entry in order for one in (runs[entry] if isinstance(entry, int) else [entry])]
    return [*placed, *range(last + 1, len(new))]


def _split(text: str, sources: Sequence[Source]) -> tuple[str, list[_File]]:
    """What comes before the first source, and the files. The pages, slides or rows of one file follow each other."""
    groups: list[list[Source]] = []
    for source in sources:
        if groups and source.name == groups[-1][0].name and source.body_start(text) == source.start:
            groups[-1].append(source)
        else:
            groups.append([source])
    files = []
    for group, end in zip(groups, [*(group[0].start for group in groups[1:]), len(text)], strict=False):
        first = group[0].body_start(text)
        last = end if group[0].characters is None else min(end, first + group[0].characters)
        moved = tuple(replace(source, start=max(source.start - first, 0)) for source in group)
        files.append(_File(text[first:last], moved, first > group[0].start, text[last:end]))
    return text[: sources[0].start] if sources else text, files


def _join(opening: str, files: Iterable[_File]) -> tuple[str, tuple[Source, ...]]:
    texts, sources, length = [opening], [], len(opening)
    for file in files:
        title = heading(file.name, not length) if file.is_headed else ""
        sources += [replace(own, start=length + (at and len(title) + own.start)) for at, own in enumerate(file.sources)]
        texts.append(title + file.body + file.tail)
        length += len(texts[-1])
    return "".join(texts), tuple(sources)
