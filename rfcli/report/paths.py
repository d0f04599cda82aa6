"""Places as GitHub reads them: files of the repository, named from its root."""

import os
from pathlib import Path

from rfcli.errors import Place


def in_repository(*places: Place | None) -> Place | None:
    """Gives the first of these that is a file of the repository; or else one that stands for the project."""
    here = Path.cwd().resolve()
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), None)
    root = root or Path(os.environ.get("GITHUB_WORKSPACE") or here).resolve()
    # Such as owner/name/.github/workflows/check.yml@refs/heads/main.
    workflow = os.environ.get("GITHUB_WORKFLOW_REF", "").partition("@")[0].split("/", 2)[-1]
    for place in (*filter(None, places), Place(str(root / workflow)), Place(str(root / "pyproject.toml"))):
        path = Path(os.path.realpath(place.file))
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        if os.path.isfile(path) and path.is_relative_to(root) and not is_installed:
            return Place(path.relative_to(root).as_posix(), place.line)
    return None
