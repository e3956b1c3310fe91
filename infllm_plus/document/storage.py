"""A saved document on disk: a JSON manifest, and the safetensors file that it names.

A save writes new files beside the old ones and then renames its manifest into place. That rename is the only step
that changes what a reader sees, so a save that fails anywhere leaves the previous one whole. It then
removes the old files, so savers and loaders take turns under a lock on the folder.
"""

import errno
import json
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from infllm_plus.errors import CacheError, InputError
from infllm_plus.files.escaping import printable_name
from infllm_plus.files.folders import SAVED_FILE, is_saved_document
from infllm_plus.files.folders import SAVED_MANIFEST as MANIFEST
from infllm_plus.formats.documents import FORMAT_VERSION, upgrade_manifest

_BUFFER_BYTES = 1 << 22
_FULL = (errno.ENOSPC, errno.EDQUOT)


class TensorFile:
    """The file behind a loaded document, which is mapped, not copied: whatever is written into it shows there at once.

    It is held open, so it may be deleted, or replaced by a new save.
    """

    def __init__(self, folder: Path, content: dict[str, Any]) -> None:
        self._expected = content["tensors"]
        self.path = folder / Path(self._expected["file"]).name
        try:
            self._file = self.path.open("rb", buffering=0)
        except OSError as error:
            raise _damaged(self.path, f"is missing or cannot be read ({error.strerror})") from None
        weakref.finalize(self, self._file.close)
        self._verified: tuple[int, ...] | None = None
        self._turn = threading.Lock()

    def check(self) -> None:
        """Compare size and checksum with the manifest's, unless size and times are as they were at the last check."""
        try:
            with self._turn:
                status = os.fstat(self._file.fileno())
                if (stamp := (status.st_size, status.st_mtime_ns, status.st_ctime_ns)) == self._verified:
                    return
                if (size := status.st_size) != (expected := self._expected["bytes"]):
                    fault = "is truncated" if size < expected else "was altered"
                    raise _damaged(self.path, f"{fault}: it has {size:,} bytes, not {expected:,}")
                if _file_digest(self._file) != self._expected["xxh3_128"]:
                    raise _damaged(self.path, "was altered: its checksum is wrong")
                self._verified = stamp
        except OSError as error:
            raise _damaged(self.path, f"cannot be read ({error.strerror})") from None

    def map(self) -> dict[str, torch.Tensor]:
        self.check()
        try:
            return load_file(self.path)
        except (OSError, SafetensorError) as error:  # A program that takes no lock got in between.
            raise _damaged(self.path, f"changed while it was loaded ({error})") from None


@contextmanager
def locked(folder: Path, to_write: bool = False) -> Iterator[None]:
    """Wait for any saver, and as a saver for any loader too. The system lifts the lock of a process that is killed.

    The lock is on the folder itself, so it leaves no file and works on a read-only disk.
    """
    with ExitStack() as stack:
        with suppress(ImportError, OSError):  # Windows and some network file systems have no such lock.
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child may hold the descriptor too.
        yield


def check_destination(folder: Path) -> None:
    """Refuse a folder unless it is new, empty, an earlier save, or what a killed save left behind."""
    try:
        are_ours = [bool(SAVED_FILE.fullmatch(entry.name)) for entry in folder.iterdir()]
        # A damaged save has its tensors or its manifest's first key; a stranger's file of that name has neither.
        is_save = is_saved_document(folder) and (any(are_ours) or _starts_as_a_manifest(folder / MANIFEST))
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(
            f"Cannot save in {printable_name(folder)}: {error.strerror}. Name a new or empty folder."
        ) from None
    if not (is_save or all(are_ours)):
        raise InputError(
            f"{printable_name(folder)} holds other files and is not a saved document. Name a new or empty folder."
        )


def check_writable(folder: Path) -> None:
    """Refuse a folder that `save` could not write in, so that a command fails before it reads a long text."""
    check_destination(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Cannot write in {printable_name(nearest)}: {error.strerror}. Save in another folder."
        ) from None


def save(folder: Path, tensors: dict[str, torch.Tensor], content: dict[str, Any]) -> None:
    """Write `content` as the manifest, and `tensors` beside it. They must be contiguous and on the CPU."""
    with suppress(OSError):  # The steps below meet the same fault, and name it.
        folder.mkdir(parents=True)
    with locked(folder, to_write=True):
        check_destination(folder)
        _replace(folder, tensors, content)


def _replace(folder: Path, tensors: dict[str, torch.Tensor], content: dict[str, Any]) -> None:
    stem = f"infllm-{uuid.uuid4().hex}"
    data, drafts = folder / f"{stem}.safetensors", folder / f"{stem}.tmp"
    try:
        drafts.mkdir(parents=True)
        earlier = [entry for entry in folder.iterdir() if SAVED_FILE.fullmatch(entry.name) and entry != drafts]
        _write_both(drafts / data.name, tensors, content)
        os.replace(drafts / data.name, data)
        os.replace(drafts / MANIFEST, folder / MANIFEST)
    except (OSError, SafetensorError) as error:
        is_full = any(os.strerror(code) in str(error) for code in _FULL)
        remedy = "Free some space, or name another folder." if is_full else "Name another folder."
        raise CacheError(
            f"Could not save in {printable_name(folder)} ({error}). Any earlier save there is intact. {remedy}"
        ) from error
    finally:
        # While the new manifest is still a draft, nothing refers to the new tensors.
        _remove([drafts, data] if os.path.exists(drafts / MANIFEST) else [drafts])
    # The rename must be durable before the old files go. Windows and some network file systems cannot flush a folder.
    with suppress(OSError):
        _flush(folder, os.O_RDONLY)
    _remove(earlier)


def read_manifest(folder: Path) -> dict[str, Any]:
    """The content given to `save`, checked against its checksum. An older format's comes in today's form."""
    if not is_saved_document(folder):
        raise InputError(
            f"{printable_name(folder)} is not a saved document: it has no {MANIFEST}. Name a folder written by save."
        )
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise CacheError(
                f"{printable_name(folder)} has the newer format version {manifest['format_version']}; this release "
                f"reads up to version {FORMAT_VERSION}. Upgrade infllm-plus, or read the document again."
            )
        if manifest["format_version"] < 1 or manifest["xxh3_128"] != json_digest(manifest["content"]):
            raise _damaged(folder / MANIFEST, "was altered: its checksum or version is wrong")
    except CacheError:
        raise
    except OSError as error:
        raise _damaged(folder / MANIFEST, f"cannot be read ({error.strerror})") from None
    except (ValueError, KeyError, TypeError):
        raise _damaged(folder / MANIFEST, "is truncated or altered") from None
    return upgrade_manifest(manifest["content"])


def json_digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _starts_as_a_manifest(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"format_version"' in file.read(64)


def _write_both(data: Path, tensors: dict[str, torch.Tensor], content: dict[str, Any]) -> None:
    """Write the tensors to `data` and their manifest beside it, through to the disk."""
    save_file(tensors, data)
    with data.open("rb") as file:
        entry = {"file": data.name, "bytes": data.stat().st_size, "xxh3_128": _file_digest(file)}
    content = {"tensors": entry, **content}
    manifest = {"format_version": FORMAT_VERSION, "xxh3_128": json_digest(content), "content": content}
    (data.parent / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="ascii")
    with suppress(OSError):  # safetensors makes its file private, whatever the umask
        shutil.copymode(data.parent / MANIFEST, data)
    for path in (data, data.parent / MANIFEST):
        _flush(path, os.O_RDWR)


def _file_digest(file: BinaryIO) -> str:
    digest = xxhash.xxh3_128()
    file.seek(0)
    while piece := file.read(_BUFFER_BYTES):
        digest.update(piece)
    return digest.hexdigest()


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # Windows keeps a file that is still mapped; the next save removes it
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _damaged(path: Path, fault: str) -> CacheError:
    return CacheError(
        f"The saved document's file {printable_name(path)} {fault}. Restore it from a copy, or read the document again."
    )
