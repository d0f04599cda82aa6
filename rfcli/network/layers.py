"""Layers, and the network that lists them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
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
"""Parts of a window, each with one step per axis."""


class Role(Enum):
    """What a layer is for, where advice or a report depends on that. The values are the layer types that have it."""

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
    """If a mask leaves out some combinations of the steps' taps, those that it keeps. None if that is not known."""

    def with_step(self, axis: int, step: Step) -> "Edge":
        steps = (*self.steps[:axis], step, *self.steps[axis + 1 :])
        return Edge(self.source, steps, self.boxes if step.reach == self.steps[axis].reach else ())


@dataclass(frozen=True)
class Layer:
    """A layer with several edges is a merge: each output reads the union of what its edges read."""

    name: str
    type: str
    """As reports show it. Code asks for the `role`."""
    edges: tuple[Edge, ...]
    size: tuple[int | None, ...]
    """Outputs along each axis; None where that is not known or the axis is gone."""
    shape: tuple[int | None, ...] | None = None
    """As the user would print it, without the batch."""
    params: int | None = 0
    macs: int | None = 0
    groups: tuple[str, ...] = ()
    """The full names of the modules or blocks around it, outermost first."""
    place: Place | None = None
    adaptive: bool = False
    """Pools to a fixed size, so it belongs to a head that it feeds."""
    sized: bool = False
    """It was given its output's size, which may or may not follow the input's."""
    fixed_axes: tuple[int, ...] = ()
    """Along these its window grows with the input, as that of a resize to a fixed size does."""
    is_body: bool = False
    """It slides, scans or attends along something that is no axis, so no head has it."""
    is_fitted: bool = False
    """Its steps are a pattern that was found in what it reads, not what an operator states."""
    measured_length_fns: Mapping[int, "LengthFunction"] = field(default_factory=dict, hash=False)
    """By axis, how its length really grows, where its steps say otherwise."""
    elements: int | None = None
    """Of its output, for one row of the batch. Where time has no size, for one step."""
    held: int | None = None
    """Counted alike: a recurrence's state, attention's keys and values, or the operand that a window slides over."""
    part_of: str | None = None
    """The layer whose work it repeats for some of the channels."""
    masks_by_channel: bool = False
    """Its kernel's mask differs between channels. Its steps have the taps of them all."""
    dims: tuple[int | None, ...] = ()
    """By axis, its dimension in the layer's tensor, counted from the end; where that is known."""

    @property
    def known_as(self) -> str:
        return self.part_of or self.name

    @property
    def role(self) -> Role:
        return Role.of(self.type)

    def along(self, axis: int) -> list[Step]:
        """Gives the step of each edge on this axis."""
        return [edge.steps[axis] for edge in self.edges]


@dataclass(frozen=True)
class Output:
    name: str
    layer: int
    grows: bool | None = None
    """Whether it gets longer as the input does in time; None if that was not measured."""


@dataclass(frozen=True)
class Network:
    """Layers in running order. Edges point backwards, and layer 0 is the input."""

    name: str
    axes: tuple[str, ...]
    layers: tuple[Layer, ...]
    outputs: tuple[Output, ...]
    params: int | None
    """Of the whole network: a shared parameter counts once, and an unused one counts too."""
    syntax: Literal["yaml", "python"]
    """The language in which to write a fix."""
    group_outputs: Mapping[str, int] = field(default_factory=dict)
    module_calls: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    """For a module that is called several times, the layer that each call gives.

    That is 0 for a call on a constant, and None for one whose result is no layer.
    """
    rate: Fraction | None = None
    notes: tuple[str, ...] = ()
    """What the front end assumed, for the user to read."""
    time_dim: int | None = None
    """For a model, the dimension of its input that is taken for time."""
    element_bytes: int = 4
    is_exported: bool = False
    """It comes from a file that only runs inference, and that is mended where it was exported."""
    given_cost: tuple[tuple[int | None, ...], int | None] | None = None
    """The input's shape as the user gave it, and the multiply-adds at that, if the figures needed another."""
    call_length: int | None = None
    """For a step graph, the samples of the chunk that each call is given."""
    least_latency: int = 0
    """For a step graph, the samples that it must be given before it gives anything."""

    @property
    def time_axis(self) -> int | None:
        return self.axes.index(TIME) if TIME in self.axes else None

    @property
    def macs(self) -> int | None:
        return total(*(layer.macs for layer in self.layers))

    def find(self, name: str) -> int:
        """Gives the layer of this name, or the one that gives the output of the module of this name."""
        known = {layer.name: index for index, layer in enumerate(self.layers)} | dict(self.group_outputs)
        if name not in known:
            hint = suggest(name, known) or " `rfcli analyze --all` lists them."
            raise RfcliError(f"{self.name} has no layer {name!r}.{hint}")
        return known[name]

    def find_each(self, name: str) -> dict[int, str]:
        """Gives what `find` does, with that name; or for a module that is called several times, each call's."""
        module, _, turn = name.rpartition(".call_")
        calls = {str(number): layer for number, layer in enumerate(self.module_calls.get(module, ()), 1)}
        if layer := calls.get(turn):
            return {layer: name}
        if name not in self.module_calls:
            return {self.find(name): name}
        each = dict(enumerate(self.module_calls[name], 1))
        found = {layer: f"{name}.call_{number}" for number, layer in reversed(each.items()) if layer}
        if lost := [number for number, layer in each.items() if layer is None]:
            problem = f"{name} is called {len(each)} times, and call {lost[0]} gives no layer"
            one_call = f", or one call, as in {found[min(found)]}" if found else ""
            raise RfcliError(f"{self.name}: {problem}. Name a later module{one_call}")
        return dict(sorted(found.items()))

    def has(self, name: str) -> bool:
        names = (*self.group_outputs, *self.module_calls, *(layer.name for layer in self.layers))
        return name in names or name.rpartition(".call_")[0] in self.module_calls

    def title_of(self, index: int) -> str:
        """Gives a layer as a reader knows it: a mere call goes by the outermost module whose output it is."""
        name = self.layers[index].name
        modules = [module for module, layer in self.group_outputs.items() if layer == index]
        is_a_call = self.syntax == "python" and not self.is_exported and name not in modules
        return min(modules, key=len) if modules and is_a_call else name

    def feeding(self, ends: Iterable[int]) -> list[int]:
        """Gives these layers and all that they read, directly or not, in running order."""
        found = set(ends)
        for index in range(max(found, default=INPUT), INPUT, -1):
            if index in found:
                found.update(edge.source for edge in self.layers[index].edges)
        return sorted(found)
