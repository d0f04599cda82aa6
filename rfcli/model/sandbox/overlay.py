"""The file system as one run sees it: its own changes, over the real files, which stay as they are."""

import errno
import os
import shutil
import tempfile
from itertools import count
from pathlib import Path


class Overlay:
    """Maps each path that the run has changed to the real path of its contents.

    Written files lie in a scratch folder. A moved or linked file stays where it really is. A deleted file maps to a
    path that does not exist.
    """

    def __init__(self) -> None:
        self._places: dict[Path, Path] = {}
        self._scratch: Path | None = None
        self._numbers = count()

    @property
    def is_empty(self) -> bool:
        return not self._places

    @property
    def is_used(self) -> bool:
        return bool(self._places or self._scratch)

    @property
    def scratch(self) -> Path:
        """The run's temporary folder, which is created on first use."""
        self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="rfcli-")).resolve()
        return self._scratch

    def is_scratch(self, path: Path) -> bool:
        return self._scratch is not None and Path(os.path.realpath(path)).is_relative_to(self._scratch)

    def holds(self, status: os.stat_result) -> bool:
        """Whether this `stat` result is that of a file in the scratch folder."""
        files = self._scratch.rglob("*") if self._scratch else ()
        return any(os.path.samestat(status, file.stat()) for file in files)

    def readable(self, path: Path) -> Path:
        """Returns the real path that holds the contents which the run sees at `path`."""
        changed = next((ancestor for ancestor in (path, *path.parents) if ancestor in self._places), None)
        return path if changed is None else self._places[changed] / path.relative_to(changed)

    def writable(self, path: Path, *, keeps_contents: bool) -> Path:
        """Returns the scratch file to write to instead of `path`. The parent folder is assumed to exist."""
        place = self.readable(path)
        if place.is_dir() or (self.is_scratch(place) and place.parent.is_dir()):
            return place  # Opening a folder to write fails by itself.
        self._places[path] = copy = self._unused_path(path)
        if place.is_file():
            shutil.copyfile(place, copy) if keeps_contents else copy.touch()
        return copy

    def make_folder(self, path: Path) -> None:
        if os.path.lexists(place := self.readable(path)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
        if not (self.is_scratch(place) and place.parent.is_dir()):
            self._places[path] = place = self._unused_path(path)
        place.mkdir()

    def link(self, source: Path, path: Path) -> None:
        """Makes `path` show the contents of `source`, including any changes below it."""
        below = {path / moved.relative_to(source): at for moved, at in self._places.items() if source in moved.parents}
        self._replace(path, self.readable(source))
        self._places |= below

    def remove(self, path: Path) -> None:
        self.readable(path).lstat()
        self._replace(path, self._unused_path(path))

    def names_in(self, folder: Path) -> list[str]:
        names = {*os.listdir(self.readable(folder)), *(known.name for known in self._places if known.parent == folder)}
        return sorted(name for name in names if os.path.lexists(self.readable(folder / name)))

    def touches(self, folder: Path) -> bool:
        """Whether the run has changed the folder itself, or one of its direct entries."""
        return self.readable(folder) != folder or any(known.parent == folder for known in self._places)

    def _replace(self, path: Path, place: Path) -> None:
        self._places = {known: at for known, at in self._places.items() if path not in known.parents} | {path: place}

    def _unused_path(self, path: Path) -> Path:
        """Returns an unused scratch path with the same file name, since the extension may choose a format."""
        (folder := self.scratch / str(next(self._numbers))).mkdir()
        return folder / path.name

    def discard(self) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
