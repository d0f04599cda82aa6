"""The Python API. Each argument means what the command line's option of that name does.

`from_layer` is --from.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rfcli.analysis import Field
from rfcli.errors import RfcliError
from rfcli.expectations import Expectations, Ignore, OptionError, parsed_questions
from rfcli.model.options import Against, TraceOptions
from rfcli.project.argument_types import with_checked_arguments
from rfcli.project.jobs import Job
from rfcli.report.data import to_dict
from rfcli.report.markdown import to_markdown
from rfcli.report.prose import stream_caveat
from rfcli.report.rows import View
from rfcli.report.terminal import as_text, print_stream_check
from rfcli.rules import Verdict
from rfcli.units import parse_extent, parse_length, parse_rate, parse_spacing

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch import dtype as Dtype
    from torch.export import ExportedProgram

    from rfcli.stream.live.stream import Stream

Model: TypeAlias = "nn.Module | ExportedProgram | str | PathLike[str] | dict[str, Any] | list[Any]"
"""A model is a module, a target as the command line takes it, or a spec as Python data."""
Inputs: TypeAlias = "str | Tensor | Sequence[Any] | Mapping[str, Any]"
"""Inputs are a shape or an example tensor, or one of those for each input, in order or by name."""
Dtypes: TypeAlias = "Dtype | str | Sequence[Dtype | str] | Mapping[str, Dtype | str]"
Span: TypeAlias = int | str
"""A length is a number of positions, or a duration such as "300ms"."""
Spans: TypeAlias = Span | Sequence[Span]
"""One length, or one for each axis. With a spacing, it may be in millimetres, such as "20mm"."""
ByInput: TypeAlias = Span | Sequence[Span] | Mapping[str, Span]
"""A length for all inputs, or lengths by input, such as {"answers": -1} or [0, "calendar=any"]."""
StandIns: TypeAlias = Mapping[str, Callable[..., Any] | str | None] | Sequence[str] | str
"""Stand-ins are functions by the dotted names of kernels, or texts as --stand-in takes them."""
T = TypeVar("T")


class Report(Verdict):
    """The result of `analyze` and `check`. Its figures describe the first reported layer; tuples are per axis."""

    @property
    def _fields(self) -> tuple[Field, ...]:
        return self.analysis.fields[self.analysis.reported[0].layer]

    @property
    def rf(self) -> tuple[int | None, ...]:
        return tuple(field.rf for field in self._fields)

    @property
    def jump(self) -> tuple[Fraction | None, ...]:
        return tuple(field.jump for field in self._fields)

    @property
    def holes(self) -> tuple[int | None, ...]:
        return tuple(field.holes for field in self._fields)

    @property
    def reach(self) -> tuple[str, ...]:
        return tuple(str(field.reach) for field in self._fields)

    @property
    def lookahead(self) -> int | None:
        return self.analysis.lookahead(self.analysis.reported[0].layer)

    @property
    def latency(self) -> int | None:
        latency = self.analysis.latency(self.analysis.reported[0].layer)
        return latency.samples if latency else None

    def to_dict(self) -> dict[str, Any]:
        """Returns what `--format json` prints."""
        return to_dict(self)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_markdown_(self) -> str:
        return to_markdown(self, View())


@with_checked_arguments
def analyze(
    model: Model,
    shape: "Inputs | None" = None,
    *,
    layout: str | Sequence[str] | Mapping[str, str] | None = None,
    dtype: "Dtypes | None" = None,
    args: Mapping[str, object] | None = None,
    call_args: Mapping[str, object] | None = None,
    pick: str | int | None = None,
    method: str | None = None,
    stand_ins: StandIns | None = None,
    state: Mapping[str, str] | None = None,
    hop: int | None = None,
    layer: str | None = None,
    from_layer: str | None = None,
    rate: float | str | None = None,
    spacing: float | str | Sequence[float | str] | None = None,
    target: Spans | None = None,
    object_size: Spans | None = None,
    max_lookahead: ByInput | None = None,
    lookahead: ByInput | None = None,
    horizon: ByInput | None = None,
    order: str | None = None,
    blind_spot: bool | None = None,
    padded: str | None = None,
) -> Report:
    """Reports each layer's receptive field, jump, holes and lookahead. Findings are at most warnings."""
    expected = Expectations(layer=layer, from_layer=from_layer, target=_parsed("target", target, parse_extent))
    expected = _with_questions(
        expected,
        max_lookahead=max_lookahead,
        lookahead=lookahead,
        horizon=horizon,
        order=order,
        blind_spot=blind_spot,
        padded=padded,
    )
    tracing = TraceOptions.of(
        shape,
        layout=layout,
        dtype=dtype,
        args=args,
        call_args=call_args,
        pick=pick,
        method=method,
        stand_ins=stand_ins,
        state=state,
        hop=hop,
    )
    job = Job(
        model, tracing, _parsed("rate", rate, parse_rate), expected, spacing=_parsed("spacing", spacing, parse_spacing)
    )
    return Report(**vars(job.verdict(enforced=False, object_size=_parsed("object_size", object_size, parse_extent))))


@with_checked_arguments
def check(
    model: Model,
    shape: "Inputs | None" = None,
    *,
    layout: str | Sequence[str] | Mapping[str, str] | None = None,
    dtype: "Dtypes | None" = None,
    args: Mapping[str, object] | None = None,
    call_args: Mapping[str, object] | None = None,
    pick: str | int | None = None,
    method: str | None = None,
    stand_ins: StandIns | None = None,
    state: Mapping[str, str] | None = None,
    hop: int | None = None,
    layer: str | None = None,
    from_layer: str | None = None,
    rate: float | str | None = None,
    spacing: float | str | Sequence[float | str] | None = None,
    causal: bool | None = None,
    max_lookahead: ByInput | None = None,
    lookahead: ByInput | None = None,
    horizon: ByInput | None = None,
    order: str | None = None,
    blind_spot: bool | None = None,
    padded: str | None = None,
    max_latency: Span | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    chunk: Span | None = None,
    target: Spans | None = None,
    max_rf: Spans | None = None,
    no_holes: bool | None = None,
    segments: Sequence[int] | None = None,
    ignore: Mapping[str, str | Sequence[str]] | None = None,
) -> Report:
    """Runs the gate. The report is true if it passed. `ignore` maps a rule to layer names."""
    expected = Expectations(
        layer=layer,
        from_layer=from_layer,
        causal=causal,
        chunk=_parsed("chunk", chunk, parse_length),
        target=_parsed("target", target, parse_extent),
        max_rf=_parsed("max_rf", max_rf, parse_extent),
        no_holes=no_holes,
        ignore=_ignores(ignore),
        segments=None if segments is None else tuple(segments),
        max_latency=_parsed("max_latency", max_latency, parse_length),
        min_length=min_length,
        max_length=max_length,
    )
    expected = _with_questions(
        expected,
        max_lookahead=max_lookahead,
        lookahead=lookahead,
        horizon=horizon,
        order=order,
        blind_spot=blind_spot,
        padded=padded,
    )
    tracing = TraceOptions.of(
        shape,
        layout=layout,
        dtype=dtype,
        args=args,
        call_args=call_args,
        pick=pick,
        method=method,
        stand_ins=stand_ins,
        state=state,
        hop=hop,
    )
    job = Job(
        model, tracing, _parsed("rate", rate, parse_rate), expected, spacing=_parsed("spacing", spacing, parse_spacing)
    )
    return Report(**vars(job.verdict(enforced=True)))


def assert_causal(model: Model, shape: "Inputs | None" = None, **options: Any) -> None:
    """Raises AssertionError, with the findings as its message, unless `check` with these options passes."""
    __tracebackhide__ = True  # pytest then shows the caller's line.
    if "causal" in options:
        raise RfcliError("assert_causal takes no `causal`; call `check` to set that")
    has_its_own_order = any(options.get(key) for key in ("horizon", "order", "blind_spot"))
    report = check(model, shape, causal=None if has_its_own_order else True, **options)
    if not report.passed:
        raise AssertionError(f"\n{report}")


@with_checked_arguments
def assert_streams(
    offline: Model,
    streaming: "nn.Module | tuple[Any, ...] | str | PathLike[str]",
    shape: "Inputs | None" = None,
    *,
    chunk: Span | None = None,
    prompt: int | None = None,
    state: "Sequence[Any] | Tensor | Mapping[str, str] | None" = None,
    hop: int | None = None,
    layout: str | Sequence[str] | Mapping[str, str] | None = None,
    dtype: "Dtypes | None" = None,
    args: Mapping[str, object] | None = None,
    call_args: Mapping[str, object] | None = None,
    pick: str | int | None = None,
    method: str | None = None,
    stand_ins: StandIns | None = None,
    rate: float | str | None = None,
    against_args: Mapping[str, object] | None = None,
    against_call_args: Mapping[str, object] | None = None,
) -> None:
    """Raises AssertionError, describing the first difference, unless both models compute the same outputs."""
    __tracebackhide__ = True
    streaming = fspath(streaming) if isinstance(streaming, PathLike) else streaming
    against = Against.of(streaming, against_args, against_call_args, prompt)
    tracing = TraceOptions.of(
        shape,
        layout=layout,
        dtype=dtype,
        args=args,
        call_args=call_args,
        pick=pick,
        method=method,
        stand_ins=stand_ins,
        state=state,
        hop=hop,
    )
    expected = Expectations(chunk=_parsed("chunk", chunk, parse_length))
    verdict = Job(offline, tracing, _parsed("rate", rate, parse_rate), expected, against=against).stream_verdict()
    if not verdict.passed:
        raise AssertionError(f"\n{as_text(verdict, print_stream_check)}")
    if caveat := stream_caveat(verdict):
        warnings.warn(caveat, stacklevel=2)


@with_checked_arguments
def streaming(
    model: Model,
    shape: "Inputs | None" = None,
    *,
    layout: str | Sequence[str] | Mapping[str, str] | None = None,
    dtype: "Dtypes | None" = None,
    args: Mapping[str, object] | None = None,
    call_args: Mapping[str, object] | None = None,
    pick: str | int | None = None,
    method: str | None = None,
    stand_ins: StandIns | None = None,
    rate: float | str | None = None,
    chunk: Span | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    ignore: Mapping[str, str | Sequence[str]] | None = None,
) -> "Stream":
    """Returns the streaming version of a model. Raises RfcliError, with the layer and the reason, if it has none."""
    from rfcli.project.streams import stream_of

    expected = Expectations(
        chunk=_parsed("chunk", chunk, parse_length),
        ignore=_ignores(ignore),
        min_length=min_length,
        max_length=max_length,
    )
    tracing = TraceOptions.of(
        shape, layout=layout, dtype=dtype, args=args, call_args=call_args, pick=pick, method=method, stand_ins=stand_ins
    )
    return stream_of(Job(model, tracing, _parsed("rate", rate, parse_rate), expected))


def _with_questions(expected: Expectations, **options: object) -> Expectations:
    try:
        return replace(expected, **parsed_questions(options))
    except OptionError as error:
        raise RfcliError(str(error)) from None


def _ignores(ignore: Mapping[str, str | Sequence[str]] | None) -> tuple[Ignore, ...]:
    by_rule = {rule: [layers] if isinstance(layers, str) else layers for rule, layers in (ignore or {}).items()}
    return tuple(Ignore(rule, name) for rule, names in by_rule.items() for name in names)


def _parsed(name: str, value: object, parse: Callable[[str], T]) -> T | None:
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    try:
        return None if value is None else parse(text)
    except ValueError as error:
        raise RfcliError(f"{name}: {error}") from None
