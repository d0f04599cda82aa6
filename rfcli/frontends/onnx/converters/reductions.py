"""Reductions, running sums and norms."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from rfcli.frontends.onnx.converters.table import Ints, converter, ints, require

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": torch.sum,
    "Mean": lambda x, dims, keep: x.mean(dims, keep) if x.is_floating_point() else x.double().mean(dims, keep),
    "Max": torch.amax,
    "Min": torch.amin,
    "Prod": lambda x, dims, keep: reduce(lambda tensor, dim: tensor.prod(dim, keep), sorted(dims)[::-1], x),
    "L1": lambda x, dims, keep: x.abs().sum(dims, keep),
    "L2": lambda x, dims, keep: x.square().sum(dims, keep).sqrt(),
    "SumSquare": lambda x, dims, keep: x.square().sum(dims, keep),
    "LogSum": lambda x, dims, keep: x.sum(dims, keep).log(),
    "LogSumExp": lambda x, dims, keep: x.double().logsumexp(dims, keep),
}


def _reduced(
    function: Callable[..., Tensor], x: Tensor, axes: Ints = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    require(x.numel() or function is torch.sum, "an empty tensor")
    dims = [dim % x.dim() for dim in ints(axes)] or ([] if noop_with_empty_axes else list(range(x.dim())))
    return (function(x, dims, bool(keepdims)) if dims else function(x.unsqueeze(0), [0], False)).to(x.dtype)


def _arg_extremum(
    function: Callable[..., Tensor], x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
    return function(x, axis, bool(keepdims))


def _softmax(function: Callable[..., Tensor], x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


for name, function in _REDUCTIONS.items():
    converter(f"Reduce{name}")(partial(_reduced, function))
converter("ArgMax")(partial(_arg_extremum, torch.argmax))
converter("ArgMin")(partial(_arg_extremum, torch.argmin))
softmax = converter("Softmax")(partial(_softmax, torch.softmax))
converter("LogSoftmax")(partial(_softmax, torch.log_softmax))
converter("GlobalAveragePool")(lambda x: getattr(F, f"adaptive_avg_pool{x.dim() - 2}d")(x, 1))
converter("GlobalMaxPool")(lambda x: x.amax(list(range(2, x.dim())), keepdim=True))
converter("LpNormalization")(lambda x, axis=-1, p=2: F.normalize(x, p, axis, eps=1e-30))
converter("InstanceNormalization", 1, 2)(
    lambda x, scale, bias, epsilon=1e-5: F.instance_norm(x, None, None, scale, bias, eps=epsilon)
)
converter("LRN")(
    lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: F.local_response_norm(x.float(), size, alpha, beta, bias).to(
        x.dtype
    )
)


@converter("CumSum")
def running_sum(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    dim = int(axis) % x.dim()
    x = x.flip(dim) if reverse else x
    sums = F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (1, -1)) if exclusive else x
    sums = sums.cumsum(dim, dtype=x.dtype)
    return sums.flip(dim) if reverse else sums


@converter("BatchNormalization", 1, 2)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    *,
    outputs: int,
) -> Sequence[Tensor]:
    if not training_mode:
        require(outputs == 1, "training mode before opset 14")
        return [F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)]
    batch_variance, batch_mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
    running = (torch.lerp(new, old, momentum) for new, old in ((batch_mean, mean), (batch_variance, variance)))
    return [F.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon), *running]


@converter("GroupNormalization", 1, 2)
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    scale, bias = (factor.repeat_interleave(x.shape[1] // len(factor)) for factor in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


@converter("LayerNormalization", 1, 2)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    *,
    outputs: int,
) -> Sequence[Tensor]:
    shape, statistics = x.shape[axis:], []
    if outputs > 1:
        variance, mean = torch.var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
        statistics = [mean, (variance + epsilon).rsqrt()]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return [F.layer_norm(x, shape, scale, bias, epsilon), *statistics]
    return [F.layer_norm(x, shape, eps=epsilon) * scale + (0 if bias is None else bias), *statistics]


@converter("RMSNormalization", 1)
def rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale
