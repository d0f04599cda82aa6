"""Finds `[tool.rfcli]` in pyproject.toml, and gives the jobs that it lists."""

import glob
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rfcli.errors import Place, RfcliError
from rfcli.files import read_file
from rfcli.jobs import Job
from rfcli.targets import file_of, is_spec
from rfcli.tracing_options import TraceOptions


@dataclass(frozen=True)
class Config:
    file: str | None = None
    jobs: tuple[Job, ...] = ()

    def completed(self, targets: list[str], flags: Job) -> list[Job]:
        """A job for each target, with what the config says of it: one for each entry that names it."""
        # Among targets of both kinds, --shape and its like are for the models.
        for_specs = flags if all(map(is_spec, targets)) else replace(flags, tracing=TraceOptions())
        entries: dict[str, list[Job]] = {}
        for entry in self.jobs:
            entries.setdefault(_identity(entry.model), []).append(entry)
        jobs = []
        for target in targets:
            own = for_specs if is_spec(target) else flags
            listed = [own.over(entry) for entry in entries.get(_identity(target), ())]
            jobs += [replace(job, model=target) for job in listed or [own]]
        return jobs


def _identity(target: str) -> str:
    file = file_of(target)
    return os.path.realpath(file) + target[len(file) :] if file else target


def find_config(given: Path | None = None) -> Config:
    """The nearest pyproject.toml with a `[tool.rfcli]`, from the current folder up."""
    candidates = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    for path in [given] if given else filter(os.path.isfile, candidates):
        content = read_file(path)
        if re.search(rb"tool\W+rfcli|\[tool\]", content) and (config := _read(content, os.path.relpath(path))):
            return config
    if given:
        raise RfcliError("it has no [tool.rfcli]", Place(str(given)))
    return Config()


def _read(content: bytes, file: str) -> Config | None:
    import tomllib

    try:
        text = content.decode("utf-8-sig")
        tools = tomllib.loads(text).get("tool")
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        line = re.search(r"at line (\d+)", str(error))
        raise RfcliError(f"broken TOML: {error}", Place(file, int(line[1]) if line else None)) from None
    if not isinstance(tools, dict) or "rfcli" not in tools:
        return None
    from rfcli.spec.listed import listed_targets

    folder, jobs = os.path.dirname(file), []
    for listed in listed_targets(tools["rfcli"], text, file):
        for model in _models(listed.keys.model, folder):
            tracing = replace(_tracing(listed.raw, listed.place), project=Path(folder).resolve())
            jobs.append(Job(model, tracing, listed.keys.rate, listed.expected, listed.keys.name, listed.place))
    return Config(file, tuple(jobs))


def _tracing(raw: dict[str, Any], place: Place) -> TraceOptions:
    try:
        return TraceOptions.of(raw.get("shape"), raw.get("layout"), raw.get("dtype"), raw.get("args"))
    except RfcliError as error:
        raise RfcliError(error.message, place) from None


def _models(target: str, folder: str) -> list[str]:
    """Paths are relative to the config file. A pattern that matches nothing is as wrong as a missing file."""
    if not file_of(target):
        return [target]
    if "*" not in target:
        return [os.path.normpath(os.path.join(folder, target))]
    found = sorted(glob.glob(os.path.join(glob.escape(folder), target), recursive=True))
    return found or [os.path.join(folder, target)]
