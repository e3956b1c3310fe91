"""The ZIP archives that office files and e-books are, unpacked within the limit of markup."""

import io
import zipfile
from typing import Any

from infllm_plus.errors import InputError
from infllm_plus.files import limits


class Archive:
    def __init__(self, data: bytes, name: str) -> None:
        self.zip, self.name, self.unpacked = zipfile.ZipFile(io.BytesIO(data)), name, 0

    def read(self, paths: list[str]) -> list[bytes]:
        """No part is unpacked past the size that it states, so an archive cannot lie its way round the limit."""
        parts = list(map(self.zip.getinfo, paths))
        self.unpacked += sum(part.file_size + len(part.filename) for part in parts)
        limits.check_markup(self.unpacked, self.name)
        if any(part.flag_bits & 1 for part in parts):
            raise protected(self.name)
        if any(part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in parts):
            raise ValueError("it is packed in a way that its format does not allow")
        return [self.zip.open(part).read(part.file_size + 1) for part in parts]


def protected(name: str) -> InputError:
    return InputError(f"{name} is protected by a password or by DRM. Save a copy without it, and pass that.")


def parse_xml(data: bytes) -> Any:
    """Entities are not expanded, so a file can neither pull in another nor multiply its own text."""
    from lxml import etree

    root = etree.fromstring(data, etree.XMLParser(resolve_entities=False, no_network=True))
    if next(root.iter(etree.Entity), None) is not None:
        raise ValueError("it uses XML entities, which are not followed")
    return root


def attribute(element: Any, name: str, default: str = "") -> str:
    """By its name in any namespace, since the editions of a format differ in those. `element` may be None."""
    items = () if element is None else element.items()
    return next((value for key, value in items if key.rpartition("}")[2] == name), default)
