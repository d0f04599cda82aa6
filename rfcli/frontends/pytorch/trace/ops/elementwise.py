"""Operations element by element."""

from collections.abc import Callable
from dataclasses import replace

import torch

from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, combined
from rfcli.frontends.pytorch.trace.flow.layer_plan import Urgency
from rfcli.frontends.pytorch.trace.flow.output_layers import spreads_steps
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, rule
from rfcli.frontends.pytorch.trace.ops.masks import is_structure, layer_under_mask, masked_scores, without
from rfcli.model.operators import SHAPE_ONLY


def _operand(call: OperatorCall, tensor: object) -> DependencyMap:
    dep_map = call.dep_map(tensor)
    if dep_map.rank >= 3 and spreads_steps(dep_map) and isinstance(tensor, torch.Tensor):
        dep_map = call.builder.as_layer(dep_map, dep_map.trail[-1], Urgency.ON_A_GRID) or dep_map
        call.dep_maps.note(tensor, dep_map)
    return dep_map.broadcast(call.shape) if dep_map.terms else dep_map


@rule(
    "hardswish hardsigmoid hardtanh hardshrink softshrink leaky_relu rrelu_with_noise elu celu gelu silu mish "
    "softplus threshold log_sigmoid _prelu_kernel complex polar native_dropout floor_divide bernoulli "
    "poisson binomial _standard_gamma normal fake_quantize_per_tensor_affine max.other min.other isin.Tensor_Scalar"
)
def pointwise(call: OperatorCall) -> DependencyMap:
    tensors = {name: value for name, value in call.leading().items() if isinstance(value, torch.Tensor)}
    operands = [_operand(call, value) for name, value in tensors.items() if name not in call.outs]
    # With one operand, what is constant was cut off already.
    finish = layer_under_mask if len(tensors) > 1 else OperatorCall.layer
    return finish(call, combined(operands, call.shape))


@rule("bucketize", harmless="boundaries out_int32 right")
@rule("fake_quantize_per_channel_affine", harmless="scale zero_point axis quant_min quant_max")
@rule("isin.Tensor_Tensor", harmless="test_elements assume_unique invert")
def against_a_table(call: OperatorCall) -> DependencyMap:
    """Follows an operator that holds each element against a table, which must be constant."""
    return call.layer(call.dep_map(call.first))


@rule("searchsorted", harmless="sorted_sequence out_int32 right side")
def place_in_a_table(call: OperatorCall) -> DependencyMap:
    return call.layer(call.dep_map(call["self"]).broadcast(call.shape))


@rule("exp")
def exponential(call: OperatorCall) -> DependencyMap:
    masked_scores(call, call.first, ())
    return layer_under_mask(call, _operand(call, call.first))


@rule("quantize_per_tensor dequantize.self", harmless="scale zero_point")
@rule("clone contiguous _to_copy detach alias lift_fresh lift_fresh_copy _conj _neg_view resolve_conj resolve_neg")
def unchanged(call: OperatorCall) -> DependencyMap:
    return call.viewed(call.first)


@rule("copy")
def copy(call: OperatorCall) -> DependencyMap:
    call.seen.add(id(call["self"]))
    return call.viewed(call["src"]).broadcast(call.shape)


@rule(" ".join([*SHAPE_ONLY, "zero", "fill"]), harmless="size stride fill_value low high generator")
def fill(call: OperatorCall) -> DependencyMap:
    call.seen.add(id(call.first))
    return call.dep_map(call.get("value")).broadcast(call.shape)


def _chosen(call: OperatorCall, condition: torch.Tensor, if_true: object, if_false: object) -> DependencyMap:
    branches = [_operand(call, if_true), _operand(call, if_false)]
    # With an input-dependent value on both sides, even a mask along one dimension is structure.
    splices = all(branch.terms for branch in branches)

    def where_taken(branch: DependencyMap, is_passed_over: Callable[[torch.Tensor], torch.Tensor]) -> DependencyMap:
        never = call.constant_where(condition, is_passed_over) if branch.terms else None
        return without(branch, never) if splices or is_structure(call, never, branch) else branch

    kept = where_taken(branches[0], torch.logical_not), where_taken(branches[1], torch.Tensor.bool)
    return layer_under_mask(call, combined([*kept, _operand(call, condition)], call.shape))


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(call: OperatorCall) -> DependencyMap:
    return _chosen(call, call["condition"], call["self"], call["other"])


@rule("masked_fill")
def masked_fill(call: OperatorCall) -> DependencyMap:
    return _chosen(call, call["mask"], call["value"], call["self"])


@rule("view_as_real")
def split_complex(call: OperatorCall) -> DependencyMap:
    return call.viewed(call.first).unsqueezed(-1).broadcast(call.shape)


@rule("view_as_complex")
def join_complex(call: OperatorCall) -> DependencyMap:
    dep_map = call.viewed(call.first)
    return call.view(replace(dep_map.reduced([-1]).reshaped(call.shape), held=dep_map.held))
