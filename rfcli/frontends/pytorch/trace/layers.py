"""Traces a model along its axes, and gives its layer list."""

from dataclasses import dataclass, replace

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.harness.inputs import other_layout
from rfcli.frontends.pytorch.harness.runner import Returned
from rfcli.frontends.pytorch.harness.subject import Subject
from rfcli.frontends.pytorch.trace.covering_windows import with_covering_windows_unknown
from rfcli.frontends.pytorch.trace.flow.drafts import Operation
from rfcli.frontends.pytorch.trace.flow.finishing import output_layer
from rfcli.frontends.pytorch.trace.flow.positions import Codes
from rfcli.frontends.pytorch.trace.naming import layer_for, named_layers
from rfcli.frontends.pytorch.trace.outlets import Placed
from rfcli.frontends.pytorch.trace.running import Recording, record
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.network import INPUT, TIME, Layer, Network, Output, Reach, Role


@dataclass(frozen=True)
class Trace:
    subject: Subject
    """With the inputs that worked."""
    settings: Settings
    network: Network
    returned: tuple[Placed, ...]
    """By output of the network."""
    outlets: dict[int, Placed]
    """By layer."""
    soft_masks: dict[int, tuple[float, float]]
    """By layer: a fill that masks only while the scores are small, and the largest score."""
    training_statistics: tuple[Layer, ...]
    relied_on: frozenset[str]
    """The buffers that were taken as fixed."""
    draws_in_python: bool
    calls: int
    """Of operators on tensors that depend on the input."""


def trace_layers(subject: Subject, settings: Settings) -> Trace:
    recording = record(subject, settings)
    subject, recorder, main = recording.subject, recording.recorder, recording.subject.inputs[0]
    ends, drafts = _ends(recording, settings), recorder.drafts.layers
    shape = tuple(size for size, letter in zip(main.shape, main.layout) if letter != "N")
    kept = [*(draft for draft, _ in ends.values()), *recorder.module_outputs.values()]
    layers = named_layers(drafts, kept, shape, main.batch)
    position = {draft: index for index, draft in enumerate(layers)}
    network = Network(
        name=subject.name,
        axes=tuple(main.axes),
        layers=tuple(layers.values()),
        outputs=tuple(
            Output(name if len(ends) > 1 else layers[draft].name, position[draft]) for name, (draft, _) in ends.items()
        ),
        params=sum(parameter.numel() for parameter in subject.model.parameters()),
        syntax="python",
        group_outputs={path: position[draft] for path, draft in recorder.module_outputs.items()},
        notes=subject.notes,
        time_dim=main.layout.index("T") if TIME in main.axes else None,
    )
    if subject.layout_is_guessed and _mixes_time_at_once(network) and (hint := other_layout(main)):
        network = replace(network, notes=(*network.notes, f"{network.layers[1].name} mixes the time axis away. {hint}"))
    outlets: dict[int, Placed] = {position[at]: own for at, own in recorder.outlets.by_layer.items() if at in position}
    outlets |= {position[draft]: (Returned(name), codes) for name, (draft, codes) in ends.items()}

    def layer_of(operation: Operation) -> int:
        """Gives the layer that has its work, or the next that was kept."""
        draft = operation.draft or 0
        while draft not in position and (successor := drafts[draft].successor):
            draft = successor
        return position.get(draft, INPUT)

    soft = (operation for operation in recorder.operations if operation.soft_mask)
    return Trace(
        subject,
        settings,
        with_covering_windows_unknown(network),
        tuple((Returned(name), codes) for name, (_, codes) in ends.items()),
        outlets,
        {layer_of(one): one.soft_mask for one in sorted(soft, key=_closeness) if one.soft_mask},
        tuple(map(layer_for, recorder.statistics.found)),
        frozenset(recorder.ledger.relied_on),
        recording.draws_in_python,
        len(recorder.operations),
    )


def _closeness(operation: Operation) -> float:
    fill, score = operation.soft_mask or (1, 0)
    return abs(score / fill)


def _ends(recording: Recording, settings: Settings) -> dict[str, tuple[int, tuple[Codes, ...] | None]]:
    """Gives the draft behind each output that depends on the input."""
    recorder, axes = recording.recorder, list(recording.subject.inputs[0].axes)
    ends: dict[str, tuple[int, tuple[Codes, ...] | None]] = {}
    for name, (shadow, operation) in recording.results.items():
        if shadow.terms:
            time = (axes.index(TIME), settings.time_dims[name]) if name in settings.time_dims else None
            ends[name] = output_layer(recorder.maker, shadow, operation, time)
        elif recorder.drafts.escape is not None:
            ends[name] = recorder.drafts.escape, None
    if not ends and recorder.drafts.escape is not None:
        ends["output"] = recorder.drafts.escape, None
    if not ends:
        raise RfcliError(f"{recording.subject.name} returns no tensor that depends on its input")
    return ends


def _mixes_time_at_once(network: Network) -> bool:
    if network.time_axis is None or len(network.layers) == 1:
        return False
    first = network.layers[INPUT + 1]
    mixes = any(edge.steps[network.time_axis].reach >= Reach.GLOBAL for edge in first.edges)
    return mixes and first.role in (Role.DENSE, Role.PRODUCT, Role.CONVOLUTION, Role.NORM, Role.RECURRENCE)
