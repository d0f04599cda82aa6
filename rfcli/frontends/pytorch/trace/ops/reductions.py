"""Reductions, norms and losses, by the dimensions that they really span."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, combined
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, Unmodelled, rule
from rfcli.frontends.pytorch.trace.ops.masks import masked_scores, without
from rfcli.network import Scan


def _dims(call: OperatorCall) -> Sequence[int]:
    dim = call.get("dim")
    return [dim] if isinstance(dim, int) else dim or range(call.first.dim())


@rule(
    "sum nansum mean nanmean prod amin aminmax min argmax argmin median nanmedian mode kthvalue "
    "std var std_mean var_mean norm linalg_vector_norm any all _is_all_true _is_any_true count_nonzero",
    harmless="keepdim k unbiased correction p ord",
)
def reduction(call: OperatorCall) -> DependencyMap:
    return call.layer(call.dep_map(call.first).reduced(_dims(call)).reshaped(call.shape))


@rule("amax max logsumexp", harmless="keepdim")
def largest(call: OperatorCall) -> DependencyMap:
    """Follows a maximum. A written-out softmax takes it off its scores, so their mask holds here too."""
    scores, dims = call.dep_map(call.first), _dims(call)
    hidden = masked_scores(call, call.first, dims) if any(map(scores.varies_along, dims)) else None
    return call.layer(without(scores, hidden).reduced(dims).reshaped(call.shape))


@rule("sort argsort topk", harmless="stable descending k largest sorted")
@rule("_fft_r2c _fft_c2c _fft_c2r", harmless="normalization onesided forward last_dim_size")
def mixing(call: OperatorCall) -> DependencyMap:
    return call.layer(call.dep_map(call.first).reduced(_dims(call)).broadcast(call.shape))


@rule("multinomial _sample_dirichlet", harmless="num_samples replacement generator")
def draw_per_row(call: OperatorCall) -> DependencyMap:
    return call.layer(call.dep_map(call.first).reduced([-1]).broadcast(call.shape))


@rule("glu")
def glu(call: OperatorCall) -> DependencyMap:
    dep_map = call.dep_map(call.first)
    if dep_map.varies_along(call["dim"]):
        raise Unmodelled("it gates one half of an axis with the other half")
    return mixing(call)


@rule("cumsum cumprod cummax cummin logcumsumexp")
def running(call: OperatorCall) -> DependencyMap:
    return call.along(call.dep_map(call.first), {call["dim"]: Scan(learned=False)} if call.shape else {})


def _normalised(call: OperatorCall, dep_map: DependencyMap, statistic: DependencyMap) -> DependencyMap:
    """Makes a norm's layer. A scale or a shift that depends on the input is a further operand."""
    others = [call.dep_map(call.get(name)) for name in ("weight", "bias")]
    if any(other.terms for other in others) and "normalized_shape" not in call:
        raise Unmodelled("its scale or shift depends on the input")
    return call.layer(combined([dep_map, statistic.broadcast(call.shape), *others], call.shape))


def _normalised_over(call: OperatorCall, dims: Iterable[int]) -> DependencyMap:
    dep_map = call.dep_map(call.first)
    return _normalised(call, dep_map, dep_map.reduced(dims))


@rule("layer_norm", type="layernorm", harmless="eps cudnn_enable")
@rule("rms_norm", type="rmsnorm", harmless="eps")
def layer_norm(call: OperatorCall) -> DependencyMap:
    return _normalised_over(call, range(-len(call["normalized_shape"]), 0))


@rule("batch_norm", type="batchnorm", harmless="weight bias running_mean running_var momentum eps cudnn_enabled")
def batch_norm(call: OperatorCall) -> DependencyMap:
    if not call["training"]:
        return call.layer(call.dep_map(call.first))
    return _normalised_over(call, [0, *range(2, len(call.shape))])


@rule("instance_norm", type="instancenorm", harmless="running_mean running_var momentum eps cudnn_enabled")
def instance_norm(call: OperatorCall) -> DependencyMap:
    return _normalised_over(call, range(2, len(call.shape)) if call["use_input_stats"] else ())


@rule("group_norm", type="groupnorm", harmless="eps cudnn_enabled")
def group_norm(call: OperatorCall) -> DependencyMap:
    dep_map = call.dep_map(call.first)
    per_channel = dep_map.reduced(range(2, dep_map.rank))
    return _normalised(call, dep_map, per_channel.reduced_in_groups(1, call["num_groups"], dep_map.shape[1]))


@rule("native_layer_norm", type="layernorm", harmless="eps")
@rule("native_group_norm", type="groupnorm", harmless="N C HxW eps")
@rule(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training",
    type="batchnorm",
    harmless="weight bias running_mean running_var momentum eps",
)
def norm_with_statistics(call: OperatorCall) -> Sequence[DependencyMap]:
    """Follows the forms of the norms that exported graphs have. They also give the mean and the spread."""
    dep_map = call.dep_map(call.first)
    if "normalized_shape" in call:
        statistic = each = dep_map.reduced(range(-len(call["normalized_shape"]), 0))
    elif "group" in call:
        per_channel = dep_map.reduced(range(2, dep_map.rank))
        statistic, each = (per_channel.reduced_in_groups(1, call["group"], n) for n in (call["group"], call["C"]))
    elif call.get("training"):
        statistic = each = dep_map.reduced([0, *range(2, dep_map.rank)])
    else:
        return [call.layer(dep_map), *(DependencyMap(tuple(result.shape)) for result in call.results[1:])]
    return [_normalised(call, dep_map, each), *(statistic.reshaped(result.shape) for result in call.results[1:])]


@rule("softmax _softmax _safe_softmax log_softmax _log_softmax", type="softmax", harmless="half_to_float")
def softmax(call: OperatorCall) -> DependencyMap:
    scores, dim = call.dep_map(call.first), call["dim"]
    hidden = masked_scores(call, call.first, [dim])
    if not scores.varies_along(dim) and scores.present.shape[dim] == 1:
        return call.layer(scores.reduced([dim]).broadcast(call.shape))
    if hidden is None and scores.is_layer_output and scores.present.size == 1:
        return _normalised_over(call, [dim])
    weights = without(without(scores, hidden).reduced([dim]).broadcast(call.shape), hidden)
    return call.pending(replace(weights, held=True))


def _finished(call: OperatorCall, each: DependencyMap) -> DependencyMap:
    """Returns the loss of each element, or else their mean or sum."""
    return call.layer(each.reduced(range(each.rank)).reshaped(()) if call["reduction"] else each)


@rule("mse_loss smooth_l1_loss huber_loss soft_margin_loss", harmless="beta delta")
@rule("binary_cross_entropy binary_cross_entropy_with_logits")
def by_element(call: OperatorCall) -> DependencyMap:
    operands = [call.dep_map(call.get(name)) for name in ("self", "target", "weight", "pos_weight")]
    return _finished(call, combined(operands, max((operand.shape for operand in operands[:2]), key=len)))


@rule("nll_loss_forward nll_loss2d_forward", harmless="weight ignore_index")
def by_class(call: OperatorCall) -> list[DependencyMap]:
    scores, target = call.dep_map(call["self"]), call.dep_map(call["target"])
    per_target = scores.reduced([min(1, scores.rank - 1)]).reshaped(target.shape)
    total_weight = target.reduced(range(target.rank)).reshaped(())
    return [_finished(call, combined([per_target, target], target.shape)), total_weight]
