"""Finds the tensor of the layer that --from names in the running model: its module, its layout and its jumps."""

from dataclasses import dataclass
from fractions import Fraction
from math import lcm

from rfcli.analysis import Analysis
from rfcli.analysis.start import several_calls
from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace import Trace
from rfcli.gate.hook_points import arrangement
from rfcli.model.foreign import Foreign, Labelled
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import ModuleResult, TensorMissing, calls_of, run_untraced
from rfcli.network import TIME, Reach
from rfcli.probe.growth import Growth, shapes_at


@dataclass(frozen=True)
class AxisInTensor:
    dim: int
    jump: Fraction | None
    """None if it is not known, as where the values decide the length."""
    grows: bool


def named_call(loaded_model: LoadedModel, name: str) -> ModuleResult | None:
    """Returns the call that the name stands for, if it is the only name of a module. That needs no trace."""
    path, _, turn = name.rpartition(".call_")
    path, turn = (path, turn) if path and turn.isdecimal() else (name, "")
    modules = dict(loaded_model.model.named_modules(remove_duplicate=False))
    if not path or path not in modules or isinstance(loaded_model.model, Foreign):
        return None
    if sum(module is modules[path] for module in modules.values()) > 1:
        return None
    calls = calls_of(loaded_model.runnable, path)
    if calls == 0:
        raise RfcliError(
            f"{loaded_model.name}: --from {name} names a module that is not called, or only by compiled code"
        )
    if calls > 1 and not turn:
        raise several_calls(loaded_model.name, name, [f"{name}.call_{number + 1}" for number in range(calls)])
    return ModuleResult(path, int(turn or 1)) if 0 < int(turn or 1) <= calls else None


def call_of_layer(trace: Trace, index: int, name: str) -> ModuleResult | None:
    """Returns the call of a module whose result is this layer; None if only a function returns it."""
    network, model = trace.network, trace.loaded_model.model
    nodes = [
        ModuleResult(path)
        for path, node in model.named_modules()
        if isinstance(node, Labelled)
        and name in (node.label.name, *node.label.groups)
        and network.group_outputs.get(node.label.name) == index
    ]
    hook_point, _ = trace.hook_points.get(index, (None, None))
    if nodes:
        return nodes[-1]
    if isinstance(hook_point, ModuleResult):
        return hook_point
    modules = dict(model.named_modules())
    return next(
        (ModuleResult(path) for path, at in network.group_outputs.items() if at == index and path in modules), None
    )


def axes_in_tensor(
    trace: Trace, whole: Analysis, index: int | None, call: ModuleResult
) -> dict[str, AxisInTensor] | None:
    """Finds the dimension of each axis that the tensor still has; None unless each has a dimension to itself."""
    loaded_model, found = trace.loaded_model.runnable, {}
    try:
        shape, other_shape = (
            run_untraced(loaded_model, loaded_model.samples(seed), [call])[0].shape for seed in (0, 1)
        )
    except TensorMissing:
        return None
    for axis, (name, length) in enumerate(loaded_model.inputs[0].axes.items()):
        traced = None if index is None else whole.fields[index][axis].length_fn
        size = None if index is None else trace.network.layers[index].size[axis]
        hop = lcm(*(jump.numerator for fields in whole.fields if (jump := fields[axis].jump)))
        growth = Growth(loaded_model, [call], length, min(hop, length), name)
        if dims := growth.growing_dims(call):
            if dims[1:] or (traced and size not in (None, shape[dims[0]])):
                return None
            measured = growth.length_fn(call, dims[0], 1, traced) if shape == other_shape else None
            found[name] = AxisInTensor(dims[0], measured.jump if measured else None, grows=True)
        elif index is not None and traced and size:  # The model takes one size only, or resizes to one.
            if (dim := _traced_dim(trace, index, axis, call, tuple(shape))) is None:
                return None
            is_stretched = dims is not None and name == TIME  # Its rate then depends on the signal's length.
            found[name] = AxisInTensor(dim, None if is_stretched else traced.jump, grows=dims is None)
        elif dims is None and (index is None or whole.fields[index][axis].reach == Reach.UNKNOWN):
            return None
    return found if len({each.dim for each in found.values()}) == len(found) else None


def _traced_dim(trace: Trace, index: int, axis: int, call: ModuleResult, shape: tuple[int, ...]) -> int | None:
    """Returns the dimension in which the trace has seen an axis, or else the only one of its size."""
    size, loaded_model = trace.network.layers[index].size[axis] or 0, trace.loaded_model.runnable
    hook_point, codes = trace.hook_points.get(index, (call, None))
    if codes and size > 1:
        # The trace may have seen the layer in another module's result, which may be laid out otherwise.
        seen, wanted = run_untraced(loaded_model, loaded_model.samples(), [hook_point, call])
        if hook_point == call or (not seen.is_meta and seen.equal(wanted)):
            dim, *repeats = arrangement(codes[axis], size) or (None,)
            return dim if repeats == [1, 1] else None
    return shape.index(size) if shape.count(size) == 1 else None


def batch_dim(loaded_model: LoadedModel, call: ModuleResult, axis_dims: list[int]) -> int | None:
    """Returns the dimension that holds just the rows of the batch; None if there is none."""
    rows = loaded_model.rows or 1
    (shape,) = shapes_at(loaded_model, [call]) or [()]
    dims = [dim for dim, size in enumerate(shape) if size == rows and dim not in axis_dims]
    for more in shapes_at(loaded_model.resized({"batch": rows + 1}), [call]) or ():
        dims = [dim for dim in dims if len(more) == len(shape) and more[dim] == rows + 1]
    return next(iter(dims), None)
