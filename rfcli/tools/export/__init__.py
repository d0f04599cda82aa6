"""Writes a traced model as a spec, or a spec as a PyTorch module.

Takes a layer list or a spec, and returns the text of a file.
"""

from pathlib import Path

from rfcli.analysis import analyse
from rfcli.errors import RfcliError
from rfcli.frontends.spec.to_module import module_source
from rfcli.project.jobs import Job
from rfcli.tools.export.to_spec import exported_spec


def exported(job: Job, output: Path | None) -> str:
    """Returns the target as a spec or as a module, by the suffix of `output`; without one, as the other form."""
    ending = output.suffix.lower() if output else None
    loaded = job.without_questions().load()
    loaded.network.require_same_axes("a spec")
    if ending == ".py" or (ending is None and loaded.spec):
        if loaded.spec is None:
            raise RfcliError(f"{job.model} is a PyTorch model already; only a spec is written as one")
        return module_source(loaded.spec)
    comment = "\n".join([f"Written by `rfcli export` from {job.model}.", *loaded.network.notes])
    return exported_spec(analyse(loaded.network), comment)
