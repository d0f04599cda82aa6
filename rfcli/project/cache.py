"""Caches the results for stock models in the user's cache folder, so that a second command needs no torch.

A user's own model is never cached, since a stale PASS could hide a leak. A failure of the cache only costs time.
"""

import hashlib
import pickle
import sys
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import rfcli
from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.registry import CUSTOM_RULES
from rfcli.project.files import write_file
from rfcli.project.targets import is_stock

_LIBRARIES = ("torch", "torchvision", "timm", "numpy")


class StockCache:
    def __init__(self) -> None:
        self.is_on = False
        """True only while the process has run no user code, which could change a stock model."""

    def keeps(self, target: object) -> bool:
        """Whether this target is cached. Any other model turns the cache off, since its code is about to run."""
        self.is_on &= is_stock(target) and not CUSTOM_RULES
        return self.is_on

    def get(self, key: object) -> Any:
        with suppress(Exception):
            return pickle.loads(zlib.decompress(_path(key).read_bytes()))  # zlib's checksum shows any damage.
        return None

    def put(self, key: object, value: object) -> None:
        with suppress(OSError, RfcliError, RecursionError):
            _path(key).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_file(_path(key), zlib.compress(pickle.dumps(value), 1))


STOCK = StockCache()


def _path(key: object) -> Path:
    from platformdirs import user_cache_path

    return (
        user_cache_path("rfcli", appauthor=False) / hashlib.sha256(repr((key, _versions())).encode()).hexdigest()[:32]
    )


@cache
def _versions() -> object:
    """Identifies the installation. The files' modification times also catch a change that keeps the version."""
    from importlib.util import find_spec

    origins = [
        Path(module_spec.origin) for name in _LIBRARIES if (module_spec := find_spec(name)) and module_spec.origin
    ]
    versions = [file.read_text() for home in origins if (file := home.with_name("version.py")).is_file()]
    files = (*origins, *sorted(Path(rfcli.__file__).parent.rglob("*.py")))
    return rfcli.__version__, sys.version, versions, [(str(path), path.stat().st_mtime_ns) for path in files]
