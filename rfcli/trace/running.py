"""Runs a model once under the recorder, and gives its layer list."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from rfcli.errors import RfcliError
from rfcli.harness.inputs import other_layout
from rfcli.harness.outputs import Outlet, named_tensors
from rfcli.harness.places import BUILT_AT, call_user, place_of
from rfcli.harness.state import borrowed
from rfcli.harness.subject import Subject
from rfcli.network import INPUT, Global, Network, Output, Unknown
from rfcli.trace.flow.drafts import Operation
from rfcli.trace.intercept import intercepted
from rfcli.trace.naming import named_layers
from rfcli.trace.recorder import Recorder, RuleCrashed, WantsTokens
from rfcli.trace.strays import Strays, changed


class ModelRaised(RfcliError):
    pass


@dataclass(frozen=True)
class Trace:
    subject: Subject
    """With the input types that worked."""
    network: Network
    operations: tuple[Operation | None, ...]
    """By layer."""
    outlets: dict[int, Outlet]
    stray_checksums: list[int]


def trace_once(subject: Subject) -> Trace:
    try:
        first_run = _trace(subject)
        if not first_run.stray_checksums:
            return first_run
        suspects = changed(first_run.stray_checksums, _trace(subject, seed=1).stray_checksums)
        return _trace(subject, suspects=suspects) if suspects else first_run
    except WantsTokens:
        first, *others = subject.inputs
        if first.dtype is not None:
            raise RfcliError(f"{subject.name} looks an input up in an embedding; give that one --dtype int64") from None
        return trace_once(replace(subject, inputs=(replace(first, dtype=torch.int64), *others)))
    except RuleCrashed as crash:
        raise RuntimeError(f"while tracing {subject.name}") from crash.__cause__


def _trace(subject: Subject, seed: int = 0, suspects: Collection[int] = ()) -> Trace:
    model, main = subject.model, subject.inputs[0]
    with borrowed(model) as protect:
        strays = Strays(model, suspects)
        recorder = Recorder(model, tuple(main.axes.values()), protect, strays)
        generator = torch.Generator().manual_seed(seed)
        try:
            with torch.inference_mode():
                tensors = [given.sample(model, generator) for given in subject.inputs]
        except (RuntimeError, MemoryError):
            raise RfcliError(f"{subject.name}: an input of shape {main} does not fit in memory") from None
        strays.made(tensors, "the caller")
        for given, tensor in zip(subject.inputs, tensors):
            if given.axes:
                dims = dict(zip(given.axes, given.axis_dims))
                recorder.feed(tensor, [dims[axis] for axis in main.axes])
            else:
                recorder.constants.mark_arbitrary(tensor)
        try:
            with intercepted(recorder):
                result = call_user(model, *tensors)
        except (WantsTokens, RfcliError):
            raise
        except (Exception, SystemExit) as error:
            raise _model_error(subject, recorder, error) from None
        with torch.inference_mode():
            ends = {name: recorder.output(name, tensor) for name, tensor in named_tensors(result)}
    outputs = {name: layer for name, layer in ends.items() if layer is not None}
    if not outputs and recorder.drafts.escape is not None:
        outputs = {"output": recorder.drafts.escape}
    if not outputs:
        raise RfcliError(f"{subject.name} returns no tensor that depends on its input")
    return _finished(subject, recorder, outputs, strays)


def _finished(subject: Subject, recorder: Recorder, outputs: dict[str, int], strays: Strays) -> Trace:
    main, drafts = subject.inputs[0], recorder.drafts.layers
    shape = tuple(size for size, letter in zip(main.shape, main.layout) if letter != "N")
    layers = named_layers(drafts, [*outputs.values(), *recorder.module_outputs.values()], shape, main.batch)
    position = {draft: index for index, draft in enumerate(layers)}
    network = Network(
        name=subject.name,
        axes=tuple(main.axes),
        layers=tuple(layers.values()),
        outputs=tuple(
            Output(name if len(outputs) > 1 else layers[draft].name, position[draft]) for name, draft in outputs.items()
        ),
        params=sum(parameter.numel() for parameter in subject.model.parameters()),
        syntax="python",
        group_outputs={path: position[draft] for path, draft in recorder.module_outputs.items()},
        notes=subject.notes,
    )
    if _mixes_time_at_once(network) and (hint := other_layout(main)):
        network = replace(network, notes=(*network.notes, f"{network.layers[1].name} mixes the time axis away. {hint}"))
    outlets = {position[draft]: outlet for draft, outlet in recorder.outlets.items()}
    return Trace(subject, network, tuple(drafts[draft].operation for draft in layers), outlets, strays.checksums)


def _mixes_time_at_once(network: Network) -> bool:
    if network.time_axis is None or len(network.layers) == 1:
        return False
    first = network.layers[INPUT + 1]
    mixes = any(isinstance(edge.steps[network.time_axis], Global | Unknown) for edge in first.edges)
    return mixes and first.type in ("linear", "matmul", "conv", "layernorm", "lstm", "gru", "rnn")


def _model_error(subject: Subject, recorder: Recorder, error: BaseException) -> RfcliError:
    call = recorder.failed_in
    where = f"module {call.path} ({type(call.module).__name__})" if call and call.path else subject.name
    shapes = " and ".join(map(str, subject.inputs))
    what = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}" if str(error).strip() else repr(error)
    message = f"{where} raised {what}\nThe input's shape was {shapes}."
    if subject.guessed_from:
        message += f" That was a guess from {subject.guessed_from}; give the real one with --shape."
    elif len(recorder.drafts.layers) == 1 and isinstance(error, RuntimeError | AssertionError):
        message += f" {other_layout(subject.inputs[0])}".rstrip()
    return ModelRaised(message, place_of(error) or (BUILT_AT.get(call.module) if call else None))
