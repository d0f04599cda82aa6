"""Layers, and the network that lists them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from fractions import Fraction
from typing import TYPE_CHECKING, Literal

from rfcli.errors import Place, RfcliError, suggest
from rfcli.network.counts import total
from rfcli.network.steps import Step

if TYPE_CHECKING:
    from rfcli.network.length_function import LengthFunction

INPUT = 0
"""The index of the layer that stands for the network's input."""
TIME = "time"
Boxes = tuple[tuple[Step, ...], ...]
"""A window that is no full grid, as a union of boxes. Each box has one step per axis."""


class Role(Enum):
    """The category of a layer, for advice and reports. Each member's value lists the layer types in it."""

    CONVOLUTION = ("conv",)
    POOL = ("pool",)
    PADDING = ("pad",)
    BATCH_NORM = ("batchnorm",)
    NORM = ("layernorm", "rmsnorm", "groupnorm", "instancenorm")
    ATTENTION = ("attention", "softmax")
    PRODUCT = ("matmul",)
    DENSE = ("linear",)
    RECURRENCE = ("rnn", "gru", "lstm")
    STATISTIC = (
        *("mean", "sum", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm", "logsumexp"),
        *("max", "min", "amax", "amin", "median", "prod", "global_pool"),
    )
    SPECTRAL = ("fft_fft", "fft_ifft", "fft_rfft", "fft_irfft", "fft_fftn", "fft_ifftn", "fft_rfftn", "fft_irfftn")
    ROUTING = ("topk", "sort", "argsort", "nonzero", "index", "gather", "index_add", "index_put", "scatter")
    ALIGNMENT = ("align",)
    """Undoes the delay that a step graph states for an output."""
    OTHER = ()

    @classmethod
    def of(cls, type: str) -> "Role":
        return _ROLES.get(type, cls.OTHER)


_ROLES = {type: role for role in Role for type in role.value}


@dataclass(frozen=True)
class Edge:
    """How a layer reads one earlier layer: one step per axis."""

    source: int
    steps: tuple[Step, ...]
    boxes: Boxes | None = ()
    """The taps that are kept, if a mask drops some combinations of the steps' taps. None if they are not known."""

    def with_step(self, axis: int, step: Step) -> "Edge":
        steps = (*self.steps[:axis], step, *self.steps[axis + 1 :])
        return Edge(self.source, steps, self.boxes if step.reach == self.steps[axis].reach else ())


@dataclass(frozen=True)
class Layer:
    """One node of the network. With several edges it is a merge: each output reads the union of what they read."""

    name: str
    type: str
    """The type name that reports show. Code should test `role` instead."""
    edges: tuple[Edge, ...]
    size: tuple[int | None, ...]
    """The number of outputs along each axis; None if it is unknown or the axis has been removed."""
    shape: tuple[int | None, ...] | None = None
    """The shape of the output tensor, without the batch dimension."""
    params: int | None = 0
    macs: int | None = 0
    groups: tuple[str, ...] = ()
    """The full names of the enclosing modules or blocks, outermost first."""
    place: Place | None = None
    adaptive: bool = False
    """Whether the layer is an adaptive pool, which counts as part of any head that it feeds."""
    sized: bool = False
    """Whether the layer was given an explicit output size, which may or may not depend on the input's size."""
    fixed_axes: tuple[int, ...] = ()
    """The axes along which the window grows with the input, as it does in a resize to a fixed size."""
    is_body: bool = False
    """Whether the layer slides, scans or attends along a dimension that is not an axis. A head has no such layer."""
    is_fitted: bool = False
    """Whether the steps were fitted to a dependency map, rather than taken from an operator's arguments."""
    measured_length_fns: Mapping[int, "LengthFunction"] = field(default_factory=dict, hash=False)
    """The measured length function for each axis on which it differs from what the steps imply."""
    elements: int | None = None
    """The number of output elements per row of the batch; per time step if the length of time is unknown."""
    held: int | None = None
    """The size of a recurrent state, of attention's keys and values, or of a window's operand, as for `elements`."""
    part_of: str | None = None
    """For a helper layer, the name of the layer whose operation it repeats for some of the channels."""
    masks_by_channel: bool = False
    """Whether the kernel's mask differs between channels. The steps then have the union of all channels' taps."""
    dims: tuple[int | None, ...] = ()
    """For each axis, its dimension in the layer's tensor, counted from the end; None if that is unknown."""
    aliases: tuple[str, ...] = ()
    """For a layer of a shared module, its name and its groups by the path that first registers the module."""

    @property
    def known_as(self) -> str:
        """The name that findings use: a helper layer goes by the name of the layer that it is part of."""
        return self.part_of or self.name

    @property
    def role(self) -> Role:
        return Role.of(self.type)

    def along(self, axis: int) -> list[Step]:
        """Returns the step of each edge on this axis."""
        return [edge.steps[axis] for edge in self.edges]


@dataclass(frozen=True)
class Output:
    name: str
    layer: int
    grows: bool | None = None
    """Whether the output gets longer with the input's length in time; None if that was not measured."""


@dataclass(frozen=True)
class NetworkInput:
    """One of a model's inputs. The layer list follows the first, and those that are not separate from it."""

    title: str
    """How messages name it."""
    axes: tuple[tuple[str, int], ...]
    """The name and the size of each axis."""
    is_signal: bool = True
    is_separate: bool = False
    rate: Fraction = Fraction(1)
    """Its steps in time for each step of the first input."""
    option_name: str | None = None
    """The name by which an option gives it a rule of its own."""
    is_free: bool = False
    """Whether that rule is `any`."""


@dataclass(frozen=True)
class Bypass:
    """A path to the output that does not pass the start."""

    source: Layer
    """The last layer on it that does not come after the start, or one of the model's inputs."""
    reader: str | None = None
    """The layer at which it joins the other paths; None if only the running model shows it."""
    when: str = ""
    """A phrase for the scenario that has it, unless that is the given one."""
    doubt: str | None = None
    """Why it is unknown whether there is such a path."""


@dataclass(frozen=True)
class Start:
    """The layer that --from names. It stands for the input of a network that has only the layers after it."""

    name: str
    input_axes: tuple[str, ...]
    """The axes of the model's own input."""
    jumps: tuple[Fraction | None, ...]
    """The layer's jump on each of those; None if it is unknown, or the layer lacks that axis."""
    bypasses: tuple[Bypass, ...] = ()
    left_out: tuple[str, ...] = ()
    """Phrases for the verdict that say what else it does not cover."""
    obstacle: str | None = None
    """Why a model cannot be run from this layer on."""

    def jump_on(self, axis: str) -> Fraction | None:
        return self.jumps[self.input_axes.index(axis)]

    def bypassed_by(self, bypass: Bypass) -> "Start":
        return self if bypass in self.bypasses else replace(self, bypasses=(*self.bypasses, bypass))

    def leaving_out(self, phrase: str) -> "Start":
        return replace(self, left_out=tuple(dict.fromkeys((*self.left_out, phrase))))


@dataclass(frozen=True)
class Network:
    """The layers in execution order. Edges point to earlier layers, and layer 0 is the input."""

    name: str
    axes: tuple[str, ...]
    layers: tuple[Layer, ...]
    outputs: tuple[Output, ...]
    params: int | None
    """The network's parameter count. A shared parameter counts once, and an unused one counts too."""
    syntax: Literal["yaml", "python"]
    """The language in which to write a fix."""
    group_outputs: Mapping[str, int] = field(default_factory=dict)
    module_calls: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    """For each module that is called several times, the output layer of each call.

    The layer is 0 for a call on a constant, and None for a call whose result is not a layer.
    """
    rate: Fraction | None = None
    notes: tuple[str, ...] = ()
    """What the front end assumed, for the user to read."""
    time_dim: int | None = None
    """For a model, the dimension of its input that is taken for time."""
    element_bytes: int = 4
    is_exported: bool = False
    """Whether the network comes from an inference-only file, so that fixes belong in the model that was exported."""
    given_cost: tuple[tuple[int | None, ...], int | None] | None = None
    """The input shape that the user gave and the multiply-adds at that shape, if the analysis needed another shape."""
    call_length: int | None = None
    """For a step graph, the number of samples in the chunk that each call takes."""
    reads_further_in_longer_chunks: bool = False
    """Whether it is a step graph with an open length, whose lookahead has grown with each chunk that was tried."""
    least_latency: int = 0
    """For a step graph, the number of samples that it must receive before its first output."""
    inputs: tuple[NetworkInput, ...] = ()
    """A model's inputs, in order."""
    spacing: tuple[Fraction | None, ...] | None = None
    """For each axis, the millimetres from one input position to the next. Time has none."""
    start: Start | None = None
    """The layer of the whole network that layer 0 stands for, if that is not its input."""

    def spacing_on(self, axis: int) -> Fraction | None:
        return self.spacing[axis] if self.spacing else None

    @property
    def signals(self) -> dict[int, NetworkInput]:
        """The inputs that a rule can be about, by index."""
        return {index: given for index, given in enumerate(self.inputs) if given.is_signal}

    @property
    def has_separate_signal(self) -> bool:
        """Whether the layer list leaves some signal out."""
        return any(given.is_separate for given in self.signals.values())

    def is_separate(self, index: int) -> bool:
        """Whether the layer list leaves the input with this index out."""
        return bool(self.inputs) and self.inputs[index].is_separate

    def require_same_axes(self, what: str) -> None:
        """Raises if the layer list leaves a signal out, so that `what` would be wrong."""
        if separate := [given.title for given in self.signals.values() if given.axes != self.inputs[0].axes]:
            problem = f"{what} takes only signals with the same axes, and {separate[0]} has axes of its own"
            raise RfcliError(f"{self.name}: {problem}. `rfcli check` and `rfcli analyze` judge each signal")

    @property
    def time_axis(self) -> int | None:
        return self.axes.index(TIME) if TIME in self.axes else None

    @property
    def macs(self) -> int | None:
        """The multiply-adds; None if some are not known, as those spent on a signal that the layer list leaves out."""
        return None if self.has_separate_signal else total(*(layer.macs for layer in self.layers))

    def find(self, name: str) -> int:
        """Returns the index of the layer with this name, or of the output layer of the module with this name."""
        known = {layer.name: index for index, layer in enumerate(self.layers)} | dict(self.group_outputs)
        if name not in known:
            hint = suggest(name, known) or " `rfcli analyze --all` lists them."
            raise RfcliError(f"{self.name} has no layer {name!r}.{hint}")
        return known[name]

    def find_each(self, name: str) -> dict[int, str]:
        """Returns `{find(name): name}`, or one such entry per call for a module that is called several times."""
        module, _, call_number = name.rpartition(".call_")
        calls = {str(number): layer for number, layer in enumerate(self.module_calls.get(module, ()), 1)}
        if layer := calls.get(call_number):
            return {layer: name}
        if name not in self.module_calls:
            return {self.find(name): name}
        layer_by_call = dict(enumerate(self.module_calls[name], 1))
        names_by_layer = {layer: f"{name}.call_{number}" for number, layer in reversed(layer_by_call.items()) if layer}
        if calls_without_layer := [number for number, layer in layer_by_call.items() if layer is None]:
            problem = f"{name} is called {len(layer_by_call)} times, and call {calls_without_layer[0]} gives no layer"
            one_call = f", or one call, as in {names_by_layer[min(names_by_layer)]}" if names_by_layer else ""
            raise RfcliError(f"{self.name}: {problem}. Name a later module{one_call}")
        return dict(sorted(names_by_layer.items()))

    def has(self, name: str) -> bool:
        names = (*self.group_outputs, *self.module_calls, *(layer.name for layer in self.layers))
        return name in names or name.rpartition(".call_")[0] in self.module_calls

    def title_of(self, index: int) -> str:
        """Returns a layer's display name. A functional call is named after the outermost module whose output it is."""
        name = self.layers[index].name
        modules = [module for module, layer in self.group_outputs.items() if layer == index]
        is_a_call = self.syntax == "python" and not self.is_exported and name not in modules
        return min(modules, key=len) if modules and is_a_call else name

    def feeding(self, ends: Iterable[int]) -> list[int]:
        """Returns these layers and all their ancestors, in execution order."""
        ancestors = set(ends)
        for index in range(max(ancestors, default=INPUT), INPUT, -1):
            if index in ancestors:
                ancestors.update(edge.source for edge in self.layers[index].edges)
        return sorted(ancestors)
