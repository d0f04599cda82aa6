"""Operations element by element, and the masks that cut some elements off from the input."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from rfcli.trace.flow.finishing import spreads_steps
from rfcli.trace.flow.planning import Urge
from rfcli.trace.flow.shadow import Shadow, combined
from rfcli.trace.flow.terms import Mask, varying
from rfcli.trace.ops.call import Call, Unmodelled, rule

MASKED_SCORE = -1e4
"""At or below this, a score added before a softmax gives a weight of exactly 0."""
SHAPE_ONLY = (
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like "
    "new_empty new_empty_strided new_zeros new_ones new_full"
)
_Test = Callable[[torch.Tensor], torch.Tensor]


def _operand(call: Call, tensor: object) -> Shadow:
    shadow = call.shadow(tensor)
    if shadow.rank >= 3 and spreads_steps(shadow) and isinstance(tensor, torch.Tensor):
        shadow = call.settler.settled(shadow, shadow.trail[-1], Urge.ON_A_GRID) or shadow
        call.shadows.note(tensor, shadow)
    return shadow.broadcast(call.shape) if shadow.terms else shadow


def _operands(call: Call) -> Shadow:
    return combined([_operand(call, value) for name, value in call.args.items() if name != "out"], call.shape)


@rule(
    "hardswish hardsigmoid hardtanh hardshrink softshrink leaky_relu rrelu_with_noise elu celu gelu silu mish "
    "softplus threshold log_sigmoid _prelu_kernel complex polar native_dropout floor_divide bucketize bernoulli "
    "normal fake_quantize_per_tensor_affine fake_quantize_per_channel_affine max.other min.other isin.Tensor_Scalar"
)
def pointwise(call: Call) -> Shadow:
    return call.layer(_operands(call))


@rule("clone contiguous _to_copy detach alias lift_fresh lift_fresh_copy _conj _neg_view resolve_conj resolve_neg")
def unchanged(call: Call) -> Shadow:
    return call.viewed(call.first)


@rule("copy")
def copy(call: Call) -> Shadow:
    call.seen.add(id(call["self"]))
    return call.viewed(call["src"]).broadcast(call.shape)


@rule(f"{SHAPE_ONLY} zero fill")
def fill(call: Call) -> Shadow:
    call.seen.add(id(call.first))
    return call.shadow(call.args.get("value")).broadcast(call.shape)


def _is_mask(mask: Mask | None, shadow: Shadow) -> bool:
    """A mask relates two dimensions. Constants along one, such as a gain per channel, are only values."""
    return mask is not None and len(varying(mask)) >= (2 if shadow.is_placed else 1)


def _without(shadow: Shadow, masks: Iterable[Mask | None]) -> Shadow:
    for mask in masks:
        if mask is not None and _is_mask(mask, shadow):
            shadow = shadow.only_where(~mask[(None,) * (shadow.rank - mask.ndim)])
    return shadow


def _absorbing(call: Call, tests: dict[str, _Test]) -> Shadow:
    """Where a fixed operand passes its test, it alone decides the result."""
    masks = [call.fixed_where(call[name], test) for name, test in tests.items() if _could_mask(call[name])]
    return call.layer(_without(_operands(call), masks))


def _could_mask(operand: object) -> bool:
    return isinstance(operand, torch.Tensor) and operand.numel() > 1


@rule("mul multiply logical_and bitwise_and")
def product(call: Call) -> Shadow:
    return _absorbing(call, {"self": lambda values: values == 0, "other": lambda values: values == 0})


@rule("div true_divide")
def quotient(call: Call) -> Shadow:
    return _absorbing(call, {"self": lambda values: values == 0})


@rule("logical_or bitwise_or")
def either(call: Call) -> Shadow:
    if call.results[0].dtype != torch.bool:
        return pointwise(call)
    return _absorbing(call, {"self": lambda values: values != 0, "other": lambda values: values != 0})


@rule("add sub")
def total(call: Call) -> Shadow:
    shadow = _operands(call)
    if not call.results[0].is_floating_point():
        return call.layer(shadow)
    sign = call["alpha"] * (-1 if call.func.overloadpacket.__name__.startswith("sub") else 1)
    masks = [masked_scores(call, call["self"]), masked_scores(call, call["other"], sign)]
    # On a plain feature map a large constant is an offset, unless it is square like an attention mask.
    return call.layer(_without(shadow, (mask for mask in masks if not shadow.is_placed or _is_square(mask))))


def masked_scores(call: Call, tensor: object, factor: float = 1) -> Mask | None:
    if not isinstance(tensor, torch.Tensor) or not _could_mask(tensor) or tensor.is_meta:
        return None
    # A learned bias may have been added to the mask: no training takes a score this low, or back from it.
    mask = call.fixed_where(tensor, lambda values: values * factor <= MASKED_SCORE, trust_weights=True)
    return None if mask is None or mask.all() else mask


def _is_square(mask: Mask | None) -> bool:
    return mask is not None and mask.ndim >= 2 and mask.shape[-1] == mask.shape[-2] > 1


def _chosen(call: Call, condition: torch.Tensor, if_true: object, if_false: object) -> Shadow:
    true, false = (call.fixed_where(condition, test) for test in (lambda c: c != 0, lambda c: c == 0))
    branches = [_operand(call, if_true), _operand(call, if_false)]
    # With an input-dependent value on both sides, even a mask along one dimension is structure.
    splices = all(branch.terms for branch in branches)
    kept = []
    for branch, never in zip(branches, (false, true)):
        if branch.terms and never is not None and (splices or _is_mask(never, branch)):
            branch = branch.only_where(~never[(None,) * (branch.rank - never.ndim)])
        kept.append(branch)
    return call.layer(combined([*kept, _operand(call, condition)], call.shape))


@rule("where")
def where(call: Call) -> Shadow:
    if "self" not in call.args:
        raise Unmodelled("the size of its result depends on the input's values")
    return _chosen(call, call["condition"], call["self"], call["other"])


@rule("masked_fill")
def masked_fill(call: Call) -> Shadow:
    return _chosen(call, call["mask"], call["value"], call["self"])


@rule("view_as_real")
def split_complex(call: Call) -> Shadow:
    return call.viewed(call.first).unsqueezed(-1).broadcast(call.shape)


@rule("view_as_complex")
def join_complex(call: Call) -> Shadow:
    shadow = call.viewed(call.first)
    return call.view(replace(shadow.reduced([-1]).reshaped(call.shape), held=shadow.held))
