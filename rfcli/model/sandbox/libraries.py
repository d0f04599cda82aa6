"""Tells a library's own housekeeping, such as imports and caches, from effects that the model asks of it."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from platformdirs import user_cache_path

from rfcli.model.places import call_user, is_installed, is_users_file, package_name
from rfcli.model.sandbox.context import Sandbox

_CACHE_FILLERS = (
    *("torch.utils.cpp_extension.", "torch.hub.load", "huggingface_hub.file_download.", "huggingface_hub._snapshot"),
    *("triton.", "numba.", "cupy.cuda.compiler.", "ctypes.util.", "platform."),
    "multiprocessing.resource_tracker.",  # A lock starts it, such as that of any progress bar on macOS.
)
"""Prefixes of the full names of functions that run a compiler or download a file to fill a cache."""
_SHORTEST_NAME = 4


def _library_frames() -> Iterator[FrameType]:
    """Yields the stack's frames from the innermost outwards, and stops at the first frame of the user's code."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not call_user.__code__ and not is_users_file(frame.f_code.co_filename):
        yield frame
        frame = frame.f_back


def is_setting_itself_up() -> bool:
    """Whether a library is being imported, or is filling a cache in a way that needs a process or the network."""
    for frame in _library_frames():
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("importlib._bootstrap") or f"{module}.{frame.f_code.co_name}".startswith(_CACHE_FILLERS):
            return True
    return False


def is_own_cache(sandbox: Sandbox, path: Path) -> bool:
    """Whether the path lies in a cache folder that is named after a library on the call stack."""
    installed = (frame for frame in _library_frames() if is_installed(frame.f_code.co_filename))
    packages = {package_name(frame.f_globals.get("__name__")) for frame in installed}
    # PyTorch writes wherever the model tells it to, and `_CACHE_FILLERS` covers its own caches.
    libraries = [_normalised(name) for name in packages - sandbox.packages - {"torch"}]
    path = Path(os.path.realpath(path))
    return any(_is_named_after(name, library) for name in _cache_names(path) for library in libraries)


def _cache_names(path: Path) -> Iterator[str]:
    """Yields the name of each cache that the path lies in: that of its folder, or of the variable that sets it."""
    for root in (Path.home() / ".cache", user_cache_path()):
        if (root := root.resolve()) in path.parents:
            yield path.relative_to(root).parts[0]
    for variable, folder in os.environ.items():
        if "CACHE" in variable and os.path.isabs(folder) and path.is_relative_to(os.path.realpath(folder)):
            yield variable


def _is_named_after(name: str, library: str) -> bool:
    shorter, longer = sorted((_normalised(name), library), key=len)
    return shorter == longer or (len(shorter) >= _SHORTEST_NAME and longer.startswith(shorter))


def _normalised(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
