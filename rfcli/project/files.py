"""Reads and writes users' files, with clear error messages."""

import hashlib
import os
import shutil
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rfcli.errors import Place, RfcliError, listing, suggest

if TYPE_CHECKING:
    from PIL.Image import Image

SPEC_SUFFIXES = (".yaml", ".yml", ".json")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".gif")
MAX_FILE_BYTES = 128 << 20
PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
_PNG_END = 12
"""The size in bytes of a PNG's IEND chunk, which has to stay last."""


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        neighbours = (str(other) for other in path.parent.glob("*") if other.suffix in (path.suffix, *SPEC_SUFFIXES))
        raise RfcliError(f"no such file.{suggest(str(path), neighbours, most=1)}", Place(str(path))) from None
    except OSError as error:
        raise RfcliError(f"cannot read it: {error.strerror}", Place(str(path))) from None
    if len(content) > MAX_FILE_BYTES:
        raise RfcliError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB", Place(str(path)))
    return content


def read_image(path: Path) -> "Image":
    """Reads an image, applies its EXIF orientation, and scales it to 8 bits per channel."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        problem = getattr(error, "strerror", None) or error
        raise RfcliError(f"cannot read it as an image: {problem}", Place(str(path))) from None
    if image.mode[0] not in "IF":
        return image
    # Converting a deeper image would clip it to black or white.
    import numpy as np

    values = np.asarray(image, np.float64)
    if not np.isfinite(values).all():
        raise RfcliError("it holds NaN or infinity", Place(str(path)))
    low, high = (0, 65535) if image.mode.startswith("I;16") else (min(values.min(), 0), max(values.max(), 1))
    return Image.fromarray(((values - low) / (high - low) * 255).round().astype(np.uint8))


def check_writable(path: Path, *, overwrite: bool, endings: Sequence[str] = (), inputs: Sequence[Path] = ()) -> None:
    """Raises if the path cannot or must not be written. Call this before the work, so that none is wasted."""
    place = Place(str(path))
    if endings and path.suffix.lower() not in endings:
        raise RfcliError(f"the file's name must end in {listing(endings, 'or')}", place)
    if os.path.exists(path) and any(map(Path(os.path.realpath(path)).is_relative_to, map(os.path.realpath, inputs))):
        raise RfcliError("it is one of the inputs, and would be lost", place)
    if os.path.exists(path) and not os.path.isfile(path):
        raise RfcliError("cannot write it: it is not a plain file", place)
    if os.path.exists(path) and not overwrite:
        raise RfcliError("it exists already; --force overwrites it", place)
    if not os.path.isdir(path.parent):
        raise RfcliError(f"cannot write it: there is no folder {path.parent}", place)
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise RfcliError("cannot write it: permission denied", place)


def write_file(path: Path, content: bytes) -> None:
    """Writes atomically: the file holds either all the old content or all the new."""
    real = Path(os.path.realpath(path))
    temporary = real.with_name(f".{os.getpid()}.rfcli")
    try:
        try:
            temporary.write_bytes(content)
            if real.exists():
                shutil.copymode(real, temporary)
            temporary.replace(real)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise RfcliError(f"cannot write it: {error.strerror}", Place(str(path))) from None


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
