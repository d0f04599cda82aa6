"""Reductions and norms, by the dimensions that they really span."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rfcli.frontends.pytorch.trace.flow.shadow import Shadow, combined
from rfcli.frontends.pytorch.trace.ops.call import Call, Unmodelled, rule
from rfcli.frontends.pytorch.trace.ops.masks import masked_scores, without
from rfcli.network import Scan


def _dims(call: Call) -> Sequence[int]:
    dim = call.get("dim")
    return [dim] if isinstance(dim, int) else dim or range(call.first.dim())


@rule(
    "sum nansum mean nanmean prod amin aminmax min argmax argmin median nanmedian mode kthvalue "
    "std var std_mean var_mean norm linalg_vector_norm any all _is_all_true _is_any_true count_nonzero",
    harmless="keepdim k unbiased correction p ord",
)
def reduction(call: Call) -> Shadow:
    return call.layer(call.shadow(call.first).reduced(_dims(call)).reshaped(call.shape))


@rule("amax max logsumexp", harmless="keepdim")
def largest(call: Call) -> Shadow:
    """Follows a maximum. A written-out softmax takes it off its scores, so their mask holds here too."""
    scores, dims = call.shadow(call.first), _dims(call)
    hidden = masked_scores(call, call.first, dims) if any(map(scores.varies_along, dims)) else None
    return call.layer(without(scores, hidden).reduced(dims).reshaped(call.shape))


@rule("sort argsort topk", harmless="stable descending k largest sorted")
@rule("_fft_r2c _fft_c2c _fft_c2r", harmless="normalization onesided forward last_dim_size")
def mixing(call: Call) -> Shadow:
    return call.layer(call.shadow(call.first).reduced(_dims(call)).broadcast(call.shape))


@rule("multinomial _sample_dirichlet", harmless="num_samples replacement generator")
def draw_per_row(call: Call) -> Shadow:
    return call.layer(call.shadow(call.first).reduced([-1]).broadcast(call.shape))


@rule("glu")
def glu(call: Call) -> Shadow:
    shadow = call.shadow(call.first)
    if shadow.varies_along(call["dim"]):
        raise Unmodelled("it gates one half of an axis with the other half")
    return mixing(call)


@rule("cumsum cumprod cummax cummin logcumsumexp")
def running(call: Call) -> Shadow:
    return call.along(call.shadow(call.first), {call["dim"]: Scan(learned=False)} if call.shape else {})


def _normalised(call: Call, shadow: Shadow, statistic: Shadow) -> Shadow:
    """Finishes a norm. A scale or a shift that depends on the input is a further operand."""
    others = [call.shadow(call.get(name)) for name in ("weight", "bias")]
    if any(other.terms for other in others) and "normalized_shape" not in call:
        raise Unmodelled("its scale or shift depends on the input")
    return call.layer(combined([shadow, statistic.broadcast(call.shape), *others], call.shape))


def _normalised_over(call: Call, dims: Iterable[int]) -> Shadow:
    shadow = call.shadow(call.first)
    return _normalised(call, shadow, shadow.reduced(dims))


@rule("layer_norm", type="layernorm", harmless="eps cudnn_enable")
@rule("rms_norm", type="rmsnorm", harmless="eps")
def layer_norm(call: Call) -> Shadow:
    return _normalised_over(call, range(-len(call["normalized_shape"]), 0))


@rule("batch_norm", type="batchnorm", harmless="weight bias running_mean running_var momentum eps cudnn_enabled")
def batch_norm(call: Call) -> Shadow:
    if not call["training"]:
        return call.layer(call.shadow(call.first))
    return _normalised_over(call, [0, *range(2, len(call.shape))])


@rule("instance_norm", type="instancenorm", harmless="running_mean running_var momentum eps cudnn_enabled")
def instance_norm(call: Call) -> Shadow:
    return _normalised_over(call, range(2, len(call.shape)) if call["use_input_stats"] else ())


@rule("group_norm", type="groupnorm", harmless="eps cudnn_enabled")
def group_norm(call: Call) -> Shadow:
    shadow = call.shadow(call.first)
    per_channel = shadow.reduced(range(2, shadow.rank))
    return _normalised(call, shadow, per_channel.reduced_in_groups(1, call["num_groups"], shadow.shape[1]))


@rule("native_layer_norm", type="layernorm", harmless="eps")
@rule("native_group_norm", type="groupnorm", harmless="N C HxW eps")
@rule(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training",
    type="batchnorm",
    harmless="weight bias running_mean running_var momentum eps",
)
def norm_with_statistics(call: Call) -> Sequence[Shadow]:
    """Follows the forms of the norms that exported graphs have. They also give the mean and the spread."""
    shadow = call.shadow(call.first)
    if "normalized_shape" in call:
        statistic = each = shadow.reduced(range(-len(call["normalized_shape"]), 0))
    elif "group" in call:
        per_channel = shadow.reduced(range(2, shadow.rank))
        statistic, each = (per_channel.reduced_in_groups(1, call["group"], n) for n in (call["group"], call["C"]))
    elif call.get("training"):
        statistic = each = shadow.reduced([0, *range(2, shadow.rank)])
    else:
        return [call.layer(shadow), *(Shadow(tuple(result.shape)) for result in call.results[1:])]
    return [_normalised(call, shadow, each), *(statistic.reshaped(result.shape) for result in call.results[1:])]


@rule("softmax _softmax _safe_softmax log_softmax _log_softmax", type="softmax", harmless="half_to_float")
def softmax(call: Call) -> Shadow:
    scores, dim = call.shadow(call.first), call["dim"]
    hidden = masked_scores(call, call.first, [dim])
    if not scores.varies_along(dim) and scores.present.shape[dim] == 1:
        return call.layer(scores.reduced([dim]).broadcast(call.shape))
    if hidden is None and scores.is_placed and scores.present.size == 1:
        return _normalised_over(call, [dim])
    weights = without(without(scores, hidden).reduced([dim]).broadcast(call.shape), hidden)
    return call.pending(replace(weights, held=True))
