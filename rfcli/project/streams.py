"""Takes a target through the gate to its generated stream, and writes that as an ONNX file."""

from dataclasses import replace
from math import inf
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from rfcli.analysis import Analysis
from rfcli.errors import CannotStream, RfcliError, listing
from rfcli.expectations import Expectations
from rfcli.frontends.models import require_onnx
from rfcli.frontends.spec.to_module import channels_of, layout_of, module_source
from rfcli.gate.lengths import with_room
from rfcli.gate.runs import LOG
from rfcli.model.loader import building
from rfcli.model.options import TraceOptions
from rfcli.model.places import first_line
from rfcli.network import INPUT, TIME, aligned
from rfcli.project.files import check_writable, write_file
from rfcli.project.jobs import Job, chunk_of, verdict_on
from rfcli.project.lengths import require_time_axis
from rfcli.project.targets import LoadedTarget, is_spec
from rfcli.rules import Verdict
from rfcli.rules.verdict import rule_named
from rfcli.stream.live.build import generated_from
from rfcli.stream.live.generation import FEWEST_PERIODS
from rfcli.stream.live.stream import Stream
from rfcli.stream.plan import Obstacle, least_hop, plan_of
from rfcli.units import parse_lookaheads

_SHORTEST_SPEC_INPUT = 64


def stream_of(job: Job) -> Stream:
    """Raises `CannotStream` unless the model reads a bounded way ahead and its stream equals it."""
    job = replace(job, model=fspath(job.model) if isinstance(job.model, PathLike) else job.model, against=None)
    if job.expected.layer:
        raise RfcliError("a stream gives the model's outputs, so it takes no --layer. --pick chooses among them")
    job = job.without_questions()
    job = _as_a_module(job) if is_spec(job.model) else job
    with job.opened(weightless=False) as loaded:
        require_time_axis(loaded.network, "a stream")
        loaded.network.require_same_axes("a stream")
        assert loaded.baseline is not None
        chunk, expected = chunk_of(loaded), loaded.expected
        period = _least_hop(loaded.analysis(), chunk)
        if (expected.max_length or inf) < (chunk or period):
            raise RfcliError(f"--max-length {expected.max_length} is less than one hop, which is {chunk or period}")
        _require_gate(loaded, min(FEWEST_PERIODS * period, loaded.baseline.given_length))
        try:
            generated = generated_from(loaded.baseline, period, chunk, expected.min_length or 1, expected.max_length)
        except RfcliError:
            raise
        except Exception as error:
            LOG.debug("an error in rfcli", exc_info=True)
            raise CannotStream(f"rfcli itself failed with {first_line(error)}") from error
    # Only now are the model's tensors back in their own memory, which the compiled step is to share.
    return Stream(generated, _export)


def _as_a_module(job: Job) -> Job:
    """Returns the job for a spec's module, with seeded random weights."""
    loaded = job.load()
    spec, network = loaded.spec, loaded.network
    assert spec is not None
    require_time_axis(network, "a stream")
    analysis = loaded.analysis()
    period, sizes = _least_hop(analysis, chunk_of(loaded)), network.layers[INPUT].size
    if missing := [axis for axis, size in zip(network.axes, sizes) if size is None and axis != TIME]:
        raise RfcliError(f"{network.name}: a stream needs the size of {listing(missing)}; give it under `input`")
    shortest = aligned(with_room(analysis, _SHORTEST_SPEC_INPUT), 0, period)
    shape = (1, channels_of(spec), *(shortest if axis == TIME else size for axis, size in zip(network.axes, sizes)))
    names: dict[str, Any] = {}
    with building(network.name):
        exec(module_source(spec), names)
        module = names["Net"]().eval()
    tracing, expected = (
        TraceOptions.of(shape, layout=layout_of(network)),
        replace(loaded.expected.without_questions(), layer=None),
    )
    return Job(module, tracing, network.rate, expected, network.name)


def _least_hop(analysis: Analysis, chunk: int | None) -> int:
    if isinstance(plan := plan_of(analysis, chunk), Obstacle):
        layer = analysis.network.layers[plan.layer]
        why = next((step.unknown_because for edge in layer.edges for step in edge.steps if step.unknown_because), None)
        raise CannotStream(f"{layer.name} {plan.reason}" + (f": {why}" if why else ""), layer.place)
    return least_hop(analysis, list(plan.per_hop), analysis.network.time_axis or 0)


def _require_gate(loaded: LoadedTarget, shortest: int) -> None:
    """Runs the gate, with the model's own lookahead as the budget.

    No shorter input is recorded. On those, the comparison shows that the model does what its stream does.
    """
    given, budget = loaded.expected, max(0, loaded.analysis().lookahead_in_eval or 0)
    shortest = given.min_length or min(shortest, given.max_length or shortest)
    asked = Expectations(ignore=given.ignore, min_length=shortest, max_length=given.max_length)
    while True:
        asked = replace(asked, max_lookahead=parse_lookaheads(budget))
        verdict = verdict_on(replace(loaded, expected=asked), enforced=True, notes_lookahead=False)
        if verdict.passed:
            return
        if (found := verdict.analysis.lookahead_in_eval or 0) <= budget:
            raise _failure(verdict)
        budget = found  # At another length, it reads a little further.


def _failure(verdict: Verdict) -> CannotStream:
    errors = (finding for finding in verdict.findings if finding.severity == "error")
    finding = min(errors, key=lambda error: rule_named(error.rule).is_budget, default=None)
    if finding is None:
        return CannotStream("how far it reads ahead is not known")
    return CannotStream(f"{finding.message} [{finding.rule}]", finding.place)


def _export(stream: Stream, path: "str | PathLike[str]") -> None:
    check_writable(Path(path), overwrite=True)
    require_onnx(str(path))
    from rfcli.stream.live.onnx_file import step_graph

    write_file(Path(path), step_graph(stream))
