"""Distinguishes a picture that rfcli drew, and may overwrite, from any other file."""

import hashlib
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

from rfcli.project.files import check_writable, read_file

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
_PNG_END = 12
"""The size in bytes of a PNG's IEND chunk, which has to stay last."""


def stamped(picture: bytes, suffix: str) -> bytes:
    """Adds a comment with the picture's checksum, so that a picture edited later no longer counts as rfcli's."""
    comment = b"rfcli " + hashlib.sha256(picture).hexdigest()[:16].encode()
    if suffix == ".png":
        chunk = b"tEXtComment\0" + comment
        framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        return picture[:-_PNG_END] + framed + picture[-_PNG_END:]
    return picture + (b"<!-- %b -->\n" if suffix == ".svg" else b"%% %b\n") % comment


def _is_stamped(content: bytes, suffix: str) -> bool:
    end = len(content) - (_PNG_END if suffix == ".png" else 0)
    picture = content[: end - len(stamped(b"", suffix))] + content[end:]
    return stamped(picture, suffix) == content


def check_drawable(path: Path, *, force: bool, other_endings: Sequence[str] = (), inputs: Sequence[Path] = ()) -> None:
    """Refuses a path as `check_writable` does, but lets an earlier picture be replaced."""
    suffix = path.suffix.lower()
    force = force or (suffix in PICTURE_SUFFIXES and path.is_file() and _is_stamped(read_file(path), suffix))
    check_writable(path, overwrite=force, endings=(*PICTURE_SUFFIXES, *other_endings), inputs=inputs)
