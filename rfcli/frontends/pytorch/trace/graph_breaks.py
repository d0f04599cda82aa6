"""What becomes of a value that leaves PyTorch: as an output, as a truth value, or as a graph break."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from rfcli.frontends.pytorch.trace.branches.conditions import About
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation
from rfcli.frontends.pytorch.trace.recorder import Recorder
from rfcli.model.operators import Invocation, unwrapped, without_method_hooks
from rfcli.model.places import current_site
from rfcli.model.runner import Returned
from rfcli.network import SAME, Edge, Unknown

_GIVE_TRUTH = ("is_nonzero", "equal", "allclose")
_GIVE_ITEM = ("item", "_local_scalar_dense")
MAY_GIVE_TRUTH = {*_GIVE_TRUTH, *_GIVE_ITEM}
_OUT_OF_SIGHT = "was written out of PyTorch's sight, as by a C extension or another thread, so it may hold anything"
_FAMILIAR_NAMES = {"_local_scalar_dense": "item", "is_nonzero": "bool", "__array__": "numpy"}


def returned(recorder: Recorder, name: str, tensor: torch.Tensor) -> tuple[DependencyMap, Operation]:
    """Returns the dependency map of one of the model's outputs, and an operation to blame if no other is."""
    note_read(recorder, [tensor])
    operation = recorder.operation("output", tensor.shape)
    recorder.returned[name] = recorder.fingerprints.of(tensor)
    with recorder.routing.orders.mixed_up([tensor]):
        dep_map = recorder.dep_map_of(tensor, operation)
    if recorder.lineage:
        recorder.lineage.capture(Returned(name), tensor, dep_map)
    return dep_map, operation


def give_up(recorder: Recorder, name: str, reason: str) -> None:
    """Makes all that the model does from here on unknown, since it may depend on the whole input."""
    recorder.returned[f"escape {len(recorder.returned)}"] = recorder.fingerprints.of(reason)
    _lose_track(recorder, recorder.inputs.dep_maps, recorder.operation(name, ()), reason)


def truth(recorder: Recorder, invoked: Invocation) -> bool | None:
    """Returns the forced answer to a branch condition that is variable; None if the operator has to run as it is."""
    inputs = invoked.inputs
    is_truth = invoked.name in _GIVE_TRUTH or (invoked.name in _GIVE_ITEM and inputs[0].dtype == torch.bool)
    if not is_truth or recorder.settings.literal or all(map(partial(_is_constant, recorder), inputs)):
        return None
    if recorder.open_scripts:
        return None  # All the conditions in compiled code have one site, so forcing it would miss paths.
    if (site := current_site()) in recorder.conditions.distrusted or (inputs[0].numel() != 1 and len(inputs) == 1):
        return None
    about = About.EMPTINESS if recorder.routing.tests_emptiness(inputs, site) else About.ANYTHING
    about = About.INCIDENTAL if recorder.constants.joint_origin(invoked, inputs).is_incidental else about
    has_values = not any(tensor.is_meta for tensor in inputs)
    return recorder.conditions.answer(
        site, about, lambda: invoked.run() if has_values else None, len(recorder.operations)
    )


def stands_in_for(recorder: Recorder, tensor: torch.Tensor) -> bool:
    """Whether the tensor's `.item()` should be a stand-in, since the true number would be a graph break."""
    with without_method_hooks(), recorder.paused():
        tensor = unwrapped(tensor)
        is_number = tensor.numel() == 1 and tensor.dtype != torch.bool and not tensor.is_complex()
        tally = recorder.routing.tallies.of(tensor)
        if recorder.pauses > 1 or recorder.settings.literal or not is_number or (tally and tally.is_pretended):
            return False
        recorder.has_stood_in |= not _is_constant(recorder, tensor)
        return not _is_constant(recorder, tensor)


def graph_break(recorder: Recorder, name: str, tensors: Sequence[torch.Tensor], *, values: bool = True) -> None:
    """Returns up if a tensor that matters leaves torch, since all that follows may depend on it.

    Unless its `values` are handed over, a weight may leave: PyTorch itself asks where weights lie.
    """
    with without_method_hooks():
        tensors = list(map(unwrapped, tensors))
        note_read(recorder, tensors)
        if (
            recorder.pauses
            or all(map(recorder.constants.is_constant, tensors))
            or (values and recorder.routing.are_forced_counts(tensors))
        ):
            return
        name = _FAMILIAR_NAMES.get(name, name).strip("_")
        operation = replace(recorder.operation(name, ()), name=name, type=name)
        with recorder.paused(), recorder.routing.orders.mixed_up(tensors):
            dep_maps = [recorder.dep_map_of(tensor, operation) for tensor in tensors if recorder.dep_maps.has(tensor)]
        if not all(map(partial(_is_constant, recorder), tensors)):
            recorder.returned[f"escape {len(recorder.returned)}"] = recorder.fingerprints.of(tensors)
        way = "an `if` whose two ways do different work" if name == "bool" else f"{name}()"
        if action := recorder.settings.lessons.stopped.get(current_site()):
            way = f"an `if` whose other way was stopped, since it {action}"
        # A stock norm reads its count of batches for its momentum alone.
        forward = getattr(type(recorder.calls[-1].module), "forward", None)  # A scripted module's class has none.
        harmless = not values or forward is nn.BatchNorm1d.forward
        if any(dep_map.terms for dep_map in dep_maps):
            _lose_track(
                recorder, dep_maps, operation, f"a value that depends on the input leaves PyTorch through {way}"
            )
        elif not harmless and not all(map(partial(_is_constant, recorder), tensors)):
            reason = f"a weight, a random draw or another free value leaves PyTorch through {way}"
            _lose_track(
                recorder, recorder.inputs.dep_maps, operation, f"{reason}, so another run may take another path"
            )


def note_read(recorder: Recorder, tensors: Sequence[torch.Tensor], *, values: bool = True) -> None:
    """Makes a graph break if one of these tensors was written where the tracer could not see it."""
    if recorder.pauses or not any(map(recorder.unseen.may_be, tensors)):
        return
    with recorder.paused():
        if recorder.unseen.is_among(tensors, reads_values=values) and recorder.pending.graph_break is None:
            give_up(recorder, "unseen", f"a tensor read here {_OUT_OF_SIGHT}")


def _is_constant(recorder: Recorder, tensor: torch.Tensor) -> bool:
    part = recorder.constants.constant_part(tensor)
    return part is not None and not part.variable.any()


def _lose_track(recorder: Recorder, dep_maps: list[DependencyMap], operation: Operation, reason: str) -> None:
    if recorder.swap_ahead:
        return
    last = recorder.pending.layers[-1].operation
    if recorder.pending.graph_break == len(recorder.pending.layers) - 1 and last and last.place == operation.place:
        return  # float() is seen as a method, and then as an operator.
    layer, earlier = (
        recorder.builder.unknown(dep_maps, (), operation, Unknown(reason)).terms[0].layer,
        recorder.pending.graph_break,
    )
    if earlier is not None:
        recorder.pending.layers[layer].edges += (Edge(earlier, (SAME,) * len(recorder.pending.layers[earlier].size)),)
    recorder.pending.graph_break = layer
