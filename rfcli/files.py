"""Reads and writes users' files, and words what goes wrong."""

import os
import shutil
from pathlib import Path

from rfcli.errors import Place, RfcliError, suggest

SPEC_SUFFIXES = (".yaml", ".yml", ".json")
MAX_FILE_BYTES = 16 << 20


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


def check_writable(path: Path, *, overwrite: bool) -> None:
    """Call it before the work, so that none is lost."""
    place = Place(str(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise RfcliError("cannot write it: it is not a plain file", place)
    if os.path.exists(path) and not overwrite:
        raise RfcliError("it exists already; --force overwrites it", place)
    if not os.path.isdir(path.parent):
        raise RfcliError(f"cannot write it: there is no folder {path.parent}", place)
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise RfcliError("cannot write it: permission denied", place)


def write_file(path: Path, content: bytes) -> None:
    """Atomic: the file holds either all the old content or all the new."""
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{os.getpid()}.rfcli")
    try:
        try:
            draft.write_bytes(content)
            if real.exists():
                shutil.copymode(real, draft)
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise RfcliError(f"cannot write it: {error.strerror}", Place(str(path))) from None
