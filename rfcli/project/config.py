"""Finds `[tool.rfcli]` in pyproject.toml, and returns the jobs that it lists."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from rfcli.errors import Place, RfcliError
from rfcli.model.options import TraceOptions
from rfcli.project.files import read_file
from rfcli.project.jobs import Job
from rfcli.project.targets import file_of, is_spec


@dataclass(frozen=True)
class ProjectConfig:
    file: str | None = None
    jobs: tuple[Job, ...] = ()

    def completed(self, targets: list[str], flags: Job) -> list[Job]:
        """Returns the jobs for these targets: one per matching config entry, or else one from the flags alone."""
        # If specs and models are mixed, --shape and similar options apply only to the models.
        for_specs = flags if all(map(is_spec, targets)) else replace(flags, tracing=TraceOptions())
        entries: dict[str, list[Job]] = {}
        for entry in self.jobs:
            entries.setdefault(_identity(entry.model), []).append(entry)
        jobs = []
        for target in targets:
            given = for_specs if is_spec(target) else flags
            listed = [given.over(entry) for entry in entries.get(_identity(target), ())]
            jobs += [replace(job, model=target) for job in listed or [given]]
        return jobs


def _identity(target: str) -> str:
    file = file_of(target)
    return os.path.realpath(file) + target[len(file) :] if file else target


def find_config(given: Path | None = None) -> ProjectConfig:
    """Reads the nearest pyproject.toml with a `[tool.rfcli]`, from the current folder up."""
    candidates = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    for path in [given] if given else filter(os.path.isfile, candidates):
        content = read_file(path)
        if re.search(rb"tool\W+rfcli|\[tool\]", content) and (config := _read(content, os.path.relpath(path))):
            return config
    if given:
        raise RfcliError("it has no [tool.rfcli]", Place(str(given)))
    return ProjectConfig()


def _read(content: bytes, file: str) -> ProjectConfig | None:
    import tomllib

    try:
        text = content.decode("utf-8-sig")
        tools = tomllib.loads(text).get("tool")
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        line = re.search(r"at line (\d+)", str(error))
        raise RfcliError(f"broken TOML: {error}", Place(file, int(line[1]) if line else None)) from None
    if not isinstance(tools, dict) or "rfcli" not in tools:
        return None
    from rfcli.project.config_targets import config_targets

    return ProjectConfig(file, tuple(config_targets(tools["rfcli"], text, file)))
