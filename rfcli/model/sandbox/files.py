"""Stand-ins that redirect a model's file operations to its overlay."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rfcli.model.operators import ARCHIVE_WRITERS
from rfcli.model.sandbox.context import Sandbox, inside
from rfcli.model.sandbox.libraries import is_own_cache
from rfcli.model.sandbox.stand_ins import Handler, stands_in_for

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def _path(value: object) -> Path | None:
    """Returns the canonical path, without following a link at its end; None for a descriptor or a buffer."""
    if not isinstance(value, str | bytes | os.PathLike) or not os.fspath(value):
        return None
    folder, name = os.path.split(os.path.abspath(os.fsdecode(value)))
    return Path(os.path.realpath(folder), name)


def _paths_to_redirect(sandbox: Sandbox, *values: object, **options: Any) -> list[Path]:
    """Returns the paths that a call would change; empty if the real call may go ahead, as in a library's own cache."""
    if any(name.endswith("dir_fd") and value is not None for name, value in options.items()):
        sandbox.stop("changes a file by a folder's descriptor")
    paths = [path for path in map(_path, values) if path]
    outside_scratch = [path for path in paths if not sandbox.overlay.is_scratch(path)]
    return [] if outside_scratch and all(is_own_cache(sandbox, path) for path in outside_scratch) else paths


def _to_read(sandbox: Sandbox, value: Any) -> Any:
    """Returns the path at which the run finds this file's contents."""
    path = None if sandbox.overlay.is_empty else _path(value)
    return value if path is None or (place := sandbox.overlay.readable(path)) == path else str(place)


def _to_open(sandbox: Sandbox, value: Any, mode: str) -> Any:
    """Returns the path to open instead of this one, for this mode of `open`."""
    if not set(mode) & set("wax+"):
        return _to_read(sandbox, value)
    paths = _paths_to_redirect(sandbox, value)
    return str(sandbox.overlay.writable(paths[0], keeps_contents=not set(mode) & set("wx"))) if paths else value


def _redirecting(position: int, keyword: str, mode: str, mode_at: int | None = None) -> Handler:
    """Makes a handler for a function that opens the path in the argument with this position or keyword.

    `mode` is the function's mode, as for `open`. `mode_at` is the position of an argument that can override it.
    """

    def handler(sandbox: Sandbox, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = mode if mode_at is None else kwargs.get("mode", next(iter(args[mode_at:]), None)) or mode
        if len(args) > position:
            args = (*args[:position], _to_open(sandbox, args[position], str(given)), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = _to_open(sandbox, kwargs[keyword], str(given))
        return real(*args, **kwargs)

    return handler


_open_directly = _redirecting(0, "file", "r", mode_at=1)
stands_in_for("os", "truncate")(_redirecting(0, "path", "r+"))
stands_in_for("numpy.lib._datasource", "open")(_redirecting(0, "path", "r", mode_at=1))
stands_in_for("_winapi", "CopyFile2")(_redirecting(1, "", "w"))

# Compiled code that opens a file by itself.
stands_in_for(*ARCHIVE_WRITERS)(_redirecting(1, "filename", "w"))
for _module in ("safetensors", "safetensors.torch", "safetensors.numpy"):
    stands_in_for(_module, "serialize_file")(_redirecting(1, "filename", "w"))
    stands_in_for(_module, "safe_open")(_redirecting(0, "filename", "r"))
stands_in_for("torch.autograd.profiler", "profile.export_chrome_trace")(_redirecting(1, "path", "w"))
stands_in_for("torchaudio", "save")(_redirecting(0, "uri", "w"))
stands_in_for("torchvision.io.image", "write_file")(_redirecting(0, "filename", "w"))
stands_in_for("torchvision.io", "write_file")(_redirecting(0, "filename", "w"))
stands_in_for("h5py", "File.__init__")(_redirecting(1, "name", "r", mode_at=2))
stands_in_for("cv2", "imwrite", "imwritemulti")(_redirecting(0, "filename", "w"))
stands_in_for("pandas", "DataFrame.to_parquet", "DataFrame.to_feather")(_redirecting(1, "path", "w"))
stands_in_for("pyarrow", "OSFile")(_redirecting(0, "path", "r", mode_at=1))
stands_in_for("pyarrow.parquet", "ParquetWriter.__init__")(_redirecting(1, "where", "w"))


@stands_in_for("torch", "from_file")
def _map_file(sandbox: Sandbox, real: Any, /, filename: Any, shared: bool = False, *args: Any, **kwargs: Any) -> Any:
    return real(_to_open(sandbox, filename, "a" if shared else "r"), shared, *args, **kwargs)


@stands_in_for("soundfile", "SoundFile.__init__")
def _open_sound(sandbox: Sandbox, real: Any, /, sound: object, *args: Any, **kwargs: Any) -> None:
    sandbox.writers.append(sound)
    _redirecting(1, "file", "r", mode_at=2)(sandbox, real, sound, *args, **kwargs)


@stands_in_for("soundfile", "SoundFile.write", "SoundFile.buffer_write", "SoundFile.truncate")
def _write_sound(sandbox: Sandbox, real: Any, /, sound: object, *args: Any, **kwargs: Any) -> None:
    if any(sound is made for made in sandbox.writers):
        real(sound, *args, **kwargs)


@stands_in_for("csv", "writer")
def _make_writer(sandbox: Sandbox, real: Any, /, file: Any, *args: Any, **kwargs: Any) -> Any:
    sandbox.writers.append(writer := real(file, *args, **kwargs))
    return writer


@stands_in_for("sqlite3", "connect")
def _connect(sandbox: Sandbox, real: Any, /, database: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("uri") and "mode=ro" not in str(database):
        sandbox.stop("opens a database")
    if not (kwargs.get("uri") or database == ":memory:"):
        database = _to_open(sandbox, database, "a")
    sandbox.writers.append(connection := real(database, *args, **kwargs))
    return connection


@stands_in_for("builtins", "open")
@stands_in_for("io", "open", "FileIO")
@stands_in_for("tarfile", "bltn_open")
@stands_in_for("bz2", "_builtin_open")
def _open(sandbox: Sandbox, real: Any, /, *args: Any, opener: Any = None, **kwargs: Any) -> Any:
    if opener is None:
        return _open_directly(sandbox, real, *args, **kwargs)

    def contained_opener(path: Any, flags: int) -> Any:
        with inside(sandbox):
            return opener(path, flags)

    return real(*args, opener=contained_opener, **kwargs)


@stands_in_for("os", "open")
def _open_descriptor(sandbox: Sandbox, real: Any, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    if not flags & WRITING_FLAGS:
        return real(path if kwargs.get("dir_fd") is not None else _to_read(sandbox, path), flags, *args, **kwargs)
    is_real = not _paths_to_redirect(sandbox, path, **kwargs)
    descriptor = real(_to_open(sandbox, path, "w" if flags & os.O_TRUNC else "a"), flags, *args, **kwargs)
    if is_real:
        sandbox.cache_files.append(os.fstat(descriptor))
    return descriptor


@stands_in_for("os", "write", "pwrite", "ftruncate")
def _write(sandbox: Sandbox, real: Any, /, descriptor: int, data: Any, *args: Any) -> Any:
    status, size = os.fstat(descriptor), None if isinstance(data, int) else memoryview(data).nbytes
    if descriptor in (1, 2):
        return size and sys.stderr.buffer.write(data)
    if not stat.S_ISREG(status.st_mode):
        sandbox.stop("writes to a pipe or a device")
    is_cache = any(os.path.samestat(status, cached) for cached in sandbox.cache_files)
    return real(descriptor, data, *args) if is_cache or not status.st_nlink or sandbox.overlay.holds(status) else size


@stands_in_for("os", "mkdir")
def _make_folder(sandbox: Sandbox, real: Any, /, path: Any, *args: Any, **kwargs: Any) -> Any:
    paths = _paths_to_redirect(sandbox, path, **kwargs)
    return sandbox.overlay.make_folder(paths[0]) if paths else real(path, *args, **kwargs)


@stands_in_for("os", "remove", "unlink", "rmdir")
def _remove(sandbox: Sandbox, real: Any, /, path: Any, **kwargs: Any) -> Any:
    paths = _paths_to_redirect(sandbox, path, **kwargs)
    if paths and real.__name__ == "rmdir" and sandbox.overlay.names_in(paths[0]):
        raise OSError(f"Directory not empty: {path!r}")  # os.removedirs climbs up until this happens.
    return sandbox.overlay.remove(paths[0]) if paths else real(path, **kwargs)


@stands_in_for("shutil", "rmtree")
def _remove_tree(sandbox: Sandbox, real: Any, /, path: Any, *args: Any, **kwargs: Any) -> None:
    paths = _paths_to_redirect(sandbox, path, **kwargs)
    if paths and os.path.lexists(sandbox.overlay.readable(paths[0])):
        sandbox.overlay.remove(paths[0])
    elif not paths:
        real(path, *args, **kwargs)


@stands_in_for("os", "rename", "replace", "link")
def _move(sandbox: Sandbox, real: Any, /, src: Any, dst: Any, **kwargs: Any) -> None:
    paths = _paths_to_redirect(sandbox, src, dst, **kwargs)
    if not paths:
        real(_to_read(sandbox, src), dst, **kwargs)
        return
    source, target = paths
    sandbox.overlay.readable(source).lstat()
    if source != target:
        sandbox.overlay.link(source, target)
        if real.__name__ != "link":
            sandbox.overlay.remove(source)


@stands_in_for("os", "symlink")
def _link(sandbox: Sandbox, real: Any, /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    if paths := _paths_to_redirect(sandbox, dst, **kwargs):
        sandbox.overlay.link(_path(paths[0].parent / os.fsdecode(src)) or paths[0], paths[0])
    else:
        real(src, dst, *args, **kwargs)


@stands_in_for("os", "chmod", "lchmod", "chown", "lchown", "utime", "chflags", "setxattr", "removexattr")
def _set_metadata(sandbox: Sandbox, real: Any, /, path: Any, *args: Any, **kwargs: Any) -> None:
    if paths := _paths_to_redirect(sandbox, path, **kwargs):
        sandbox.overlay.readable(paths[0]).lstat()  # Path.touch makes the file if this fails.
    elif not isinstance(path, int):
        real(path, *args, **kwargs)


@stands_in_for("os", "stat", "lstat", "access", "readlink", "statvfs", "listxattr", "getxattr")
@stands_in_for(os.path.__name__, "exists", "lexists", "isfile", "isdir")
def _read_metadata(sandbox: Sandbox, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and kwargs.get("dir_fd") is None:
        args = (_to_read(sandbox, args[0]), *args[1:])
    return real(*args, **kwargs)


@stands_in_for("os", "listdir", "scandir")
def _list_folder(sandbox: Sandbox, real: Any, /, path: Any = None) -> Any:
    folder = None if sandbox.overlay.is_empty else _path("." if path is None else path)
    if folder is None or not sandbox.overlay.touches(folder):
        return real(path)
    names = sandbox.overlay.names_in(folder)
    if real.__name__ == "listdir":
        return names
    start = os.fsdecode("." if path is None else path)
    return _Entries(_Entry(os.path.join(start, name), sandbox.overlay.readable(folder / name)) for name in names)


class _Entry:
    """A replacement for `os.DirEntry`, which Python code cannot instantiate."""

    def __init__(self, path: str, place: Path) -> None:
        self.path, self.name = path, os.path.basename(path)
        self.is_symlink, self.stat = place.is_symlink, place.stat
        self.is_junction: Callable[[], bool] = lambda: False
        self._place = place

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._place.is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._place.is_file() and (follow_symlinks or not self.is_symlink())

    def __fspath__(self) -> str:
        return self.path


class _Entries:
    """A replacement for the iterator that `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = iter(list(entries))

    def __iter__(self) -> Iterator[_Entry]:
        return self._entries

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __exit__ = close


@stands_in_for("os", "chdir")
def _change_folder(sandbox: Sandbox, real: Any, /, path: Any) -> None:
    sandbox.at_end(real, os.getcwd())
    real(_to_read(sandbox, path))


@stands_in_for("tempfile", "NamedTemporaryFile")
def _temporary_file(sandbox: Sandbox, real: Any, /, *args: Any, dir: Any = None, **kwargs: Any) -> Any:
    """Creates the file in the scratch folder. It must be real, since it deletes itself past the stand-ins."""
    with inside(sandbox):
        return real(*args, **kwargs)


@stands_in_for("tempfile", "gettempdir")
def _temporary_folder(sandbox: Sandbox, real: Any, /) -> Any:
    """Puts temporary files in the scratch folder. They are real files, so that any library can open them."""
    is_for_a_new_file = sys._getframe(2).f_globals.get("__name__") == "tempfile"
    return str(sandbox.overlay.scratch) if is_for_a_new_file else real()
