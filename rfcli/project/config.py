"""Finds `[tool.rfcli]` in pyproject.toml, and returns the jobs that it lists."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from rfcli.errors import Place, RfcliError, suggest
from rfcli.model.options import TraceOptions
from rfcli.project.cache import STOCK
from rfcli.project.files import read_file
from rfcli.project.jobs import Job
from rfcli.project.targets import file_of, is_spec, is_stock


@dataclass(frozen=True)
class ProjectConfig:
    file: str | None = None
    jobs: tuple[Job, ...] = ()

    def completed(self, targets: list[str], flags: Job) -> list[Job]:
        """Returns the jobs for these targets: one per matching config entry, or else one from the flags alone."""
        by_model: dict[str, list[Job | None]] = {}
        for entry in self.jobs:
            by_model.setdefault(_identity(entry.model), []).append(entry)
        found: list[tuple[str, Job | None]] = []
        for target in targets:
            if named := self._named(target):
                found += [(entry.model, entry) for entry in named]
            else:
                found += [(target, entry) for entry in by_model.get(_identity(target), [None])]
        # If specs and models are mixed, --shape and similar options apply only to the models.
        for_specs = flags if all(is_spec(model) for model, _ in found) else replace(flags, tracing=TraceOptions())
        jobs = []
        for model, listed in found:
            given = for_specs if is_spec(model) else flags
            jobs.append(replace(given.over(listed) if listed else given, model=model))
        return jobs

    def _named(self, target: str) -> list[Job]:
        """Returns the entries that the target names by their `name` alone. Raises if it means something else too."""
        named = [entry for entry in self.jobs if entry.name == target]
        others = [entry for entry in named if _identity(entry.model) != _identity(target)]
        if others and (meaning := _meaning_without_a_config(target)):
            advice = f"Rename the entry, or name its model, {others[0].model}"
            raise RfcliError(f"{target!r} is both the name of this target and {meaning}. {advice}", others[0].entry_at)
        hint = "" if named else suggest(target, (entry.name for entry in self.jobs if entry.name))
        if hint and is_stock(target) and not _meaning_without_a_config(target):
            raise RfcliError(f"no target has the name {target!r}.{hint}", Place(str(self.file)))
        return named if others else []


def _meaning_without_a_config(target: str) -> str | None:
    if os.path.isfile(target):
        return "a file"
    if target == "-" or re.fullmatch(r"\S+:\S+", target):
        return "a way to name a model"
    return "a torchvision model" if target in _torchvision_names() else None


def _torchvision_names() -> list[str]:
    """The names are cached, since importing torchvision takes seconds and a spec needs none of it."""
    names: list[str] | None = STOCK.get("torchvision names")
    if names is None:
        from rfcli.model.zoo import model_names

        STOCK.put("torchvision names", names := model_names())
    return names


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
