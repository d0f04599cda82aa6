"""Traces a model across the rows of its batch, and tells whether they stay apart."""

from collections.abc import Mapping
from dataclasses import dataclass

from rfcli.frontends.pytorch.trace.exploring import record
from rfcli.frontends.pytorch.trace.flow.drafts import Drafts
from rfcli.frontends.pytorch.trace.flow.rows import keeps_rows, where_rows_meet
from rfcli.frontends.pytorch.trace.naming import layer_for
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.model.runner import ModuleResult, Outlet, Returned
from rfcli.model.subject import Subject
from rfcli.network import INPUT, Layer


@dataclass(frozen=True)
class RowTrace:
    mixed_at: Layer | None = None
    unknown: tuple[Layer, str] | None = None
    """A layer that cannot be modelled, and why."""


def trace_rows(subject: Subject, settings: Settings, row_dims: Mapping[Outlet, int]) -> RowTrace:
    """Traces whether rows read each other. `row_dims` holds the tensors to judge, each with its batch dimension."""
    recording = record(subject, settings, follows_rows=True)
    recorder, unknown = recording.recorder, recording.recorder.drafts.escape
    for outlet, dim in row_dims.items():
        shadow, fallback = None, None
        if isinstance(outlet, Returned) and outlet.name in recording.results:
            shadow, fallback = recording.results[outlet.name]
        elif isinstance(outlet, ModuleResult):
            shadow = recorder.module_shadows.get(outlet.path)
        if shadow is None or dim >= shadow.rank or shadow.shape[dim] % (subject.rows or 1):
            continue  # Training mode may return other things.
        if lost := [term.layer for term in shadow.terms if term.layer != INPUT]:
            unknown = unknown or min(lost)
        elif not keeps_rows(shadow, dim, subject.rows or 1):
            return RowTrace(mixed_at=layer_for(where_rows_meet(shadow) or fallback or recorder.operations[-1]))
    return RowTrace(unknown=None if unknown is None else _first_unknown(recorder.drafts, unknown))


def _first_unknown(drafts: Drafts, index: int) -> tuple[Layer, str]:
    while earlier := [edge.source for edge in drafts.layers[index].edges if drafts.layers[edge.source].unknown]:
        index = min(earlier)
    draft = drafts.layers[index]
    assert draft.operation is not None
    return layer_for(draft.operation), next(
        step.unknown_because for edge in draft.edges for step in edge.steps if step.unknown_because
    )
