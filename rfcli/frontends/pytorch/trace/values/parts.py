"""What is fixed in a tensor that is not fixed throughout, such as masked scores or a masked weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from rfcli.model.operators import map_only

SOFT_MASK = -1e4 * 0.99
HARD_MASK = -1e9 * 0.99
"""Each allows for rounding, and for a small fixed bias beside the mask."""


@dataclass(frozen=True, eq=False)
class FixedPart:
    """Both tensors are on the CPU, and broadcast to the shape."""

    shape: tuple[int, ...]
    value: torch.Tensor
    """A fixed element's value. For a free one, the fixed amount that was added to it."""
    free: torch.Tensor
    is_fresh: bool = False
    """Nothing else holds its tensors, so they can be kept without a copy."""
    masked_along: dict[tuple[int, ...], tuple[torch.Tensor, float]] = field(default_factory=dict)
    """What `masked` has found. A softmax asks twice, and a mask may be large."""

    @classmethod
    def none_of(cls, tensor: torch.Tensor) -> "FixedPart":
        ones = (1,) * tensor.dim()
        return cls(tuple(tensor.shape), torch.zeros(ones, dtype=tensor.dtype), torch.ones(ones, dtype=torch.bool))

    @classmethod
    def all_of(cls, tensor: torch.Tensor) -> "FixedPart":
        unexpanded = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
        return cls(tuple(tensor.shape), unexpanded.cpu(), torch.zeros((1,) * tensor.dim(), dtype=torch.bool))

    def fixed_where(self, test: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        found = test(self.value)
        return (
            found if self.free.numel() == 1 and found.dim() >= self.free.dim() and not self.free else found & ~self.free
        )

    @property
    def tells_something(self) -> bool:
        """Whether an element is fixed, or carries enough to be masked."""
        return not self.free.all() or (self.value.is_floating_point() and bool((self.value.abs() >= -SOFT_MASK).any()))


def masked(scores: FixedPart, dims: Sequence[int]) -> tuple[torch.Tensor, float]:
    """Gives the scores that get no weight beside the others along `dims`, and the highest fill among them.

    A row that is masked throughout by one finite amount is not masked at all.
    """
    if not scores.value.is_floating_point():
        return torch.zeros((1,) * len(scores.shape), dtype=torch.bool), -torch.inf
    if (key := tuple(dims)) not in scores.masked_along:
        scores.masked_along[key] = _masked(scores.value, key)
    return scores.masked_along[key]


def _masked(value: torch.Tensor, dims: tuple[int, ...]) -> tuple[torch.Tensor, float]:
    best = value.amax(dims, keepdim=True) if dims else torch.zeros(())
    level = value if value.element_size() >= 4 else value.float()
    if (is_shifted := best.abs() >= -SOFT_MASK).any():
        level = torch.where(value == -torch.inf, value, value.double() - torch.where(is_shifted, best, 0))
    hidden = level <= SOFT_MASK
    is_finite = (value > torch.finfo(value.dtype).min).logical_and_(hidden)
    return hidden, float(level[is_finite].max()) if is_finite.any() else -torch.inf


def ranked_last(scores: FixedPart | None, operator: str, named: dict[str, Any]) -> torch.Tensor | None:
    """Gives the scores that an operator which picks the best takes only after all others; None if there are none."""
    picks_largest = operator in ("max", "argmax") or named.get("largest") or named.get("descending")
    if scores is None or not picks_largest or not named.get("sorted", True) or not scores.value.is_floating_point():
        return None
    hidden = scores.value.double() <= HARD_MASK
    hidden |= scores.value == torch.finfo(scores.value.dtype).min
    hidden = hidden[(None,) * (len(scores.shape) - hidden.dim())]
    sizes = [size if dim == named["dim"] % len(scores.shape) else -1 for dim, size in enumerate(scores.shape)]
    return hidden.expand(sizes) if hidden.any() else None


def is_soft(fill: float) -> bool:
    return fill > HARD_MASK


Arguments = dict[str, Any]
"""An operator's, by name, with a FixedPart in place of each tensor."""
Run = Callable[[Arguments], Any]
"""Runs the operator, out of place, on plain tensors."""
Derive = Callable[[Run, Arguments], FixedPart | None]
DERIVATIONS: dict[str, Derive] = {}
"""By operator. Of any other operator's result nothing is fixed, unless all its arguments are."""
MAKE_PARTS: set[str] = set()
"""The operators that can leave something fixed of arguments that are each wholly fixed or wholly free."""


def _derives(names: str, *, makes: str = "") -> Callable[[Derive], Derive]:
    def register(derive: Derive) -> Derive:
        DERIVATIONS.update(dict.fromkeys([*names.split(), *makes.split()], derive))
        MAKE_PARTS.update(makes.split())
        return derive

    return register


def _part(operand: Any) -> FixedPart:
    """Gives an operand's fixed part. A plain number is fixed throughout."""
    if isinstance(operand, FixedPart):
        return operand
    return FixedPart.all_of(torch.tensor(operand, dtype=torch.float64 if isinstance(operand, float) else None))


def _elementwise(run: Run, args: Arguments) -> tuple[tuple[int, ...], torch.Tensor, torch.Tensor]:
    """Gives the shape, the operator's result on the fixed values, and where any operand is free."""
    parts = [arg for arg in args.values() if isinstance(arg, FixedPart)]
    shape = tuple(map(max, zip(*((1,) * (max(len(p.shape) for p in parts) - len(p.shape)) + p.shape for p in parts))))
    value = run({name: arg.value if isinstance(arg, FixedPart) else arg for name, arg in args.items()})
    return (
        shape,
        value if isinstance(value, torch.Tensor) else value[0],
        reduce(torch.logical_or, (part.free for part in parts)),
    )


def _zeroed(value: torch.Tensor, where: torch.Tensor) -> torch.Tensor:
    return torch.where(where, value.new_zeros(()), value)


def of_any_pointwise(run: Run, args: Arguments) -> FixedPart:
    shape, value, free = _elementwise(run, args)
    return FixedPart(shape, _zeroed(value, free), free)


@_derives("neg clamp clamp_min clamp_max", makes="add sub rsub maximum minimum")
def _keeping_amounts(run: Run, args: Arguments) -> FixedPart:
    """Carries added amounts over to the result. What was added stays added, and nothing moves an infinity."""
    shape, value, free = _elementwise(run, args)
    if not value.is_floating_point():
        return FixedPart(shape, _zeroed(value, free), free)
    # Only an operand's own infinity counts: two masks at the type's least value also add up to one.
    infinite = (part.fixed_where(torch.isinf) for part in args.values() if isinstance(part, FixedPart))
    return FixedPart(shape, value, free & ~(value.isinf() & reduce(torch.logical_or, infinite)))


@_derives("", makes="mul logical_and bitwise_and and")
def _product(run: Run, args: Arguments) -> FixedPart:
    first, second = _part(args["self"]), _part(args["other"])
    shape, value, free = _elementwise(run, args)
    zero = first.fixed_where(torch.logical_not) | second.fixed_where(torch.logical_not)
    if not value.is_floating_point():
        return FixedPart(shape, _zeroed(value, free), free & ~zero)
    product = FixedPart(shape, _zeroed(value, (first.free & second.free) | (free & value.isnan())), free & ~zero)
    return _with_infinities(_with_infinities(product, first, second), second, first)


@_derives("", makes="addmm baddbmm")
def _added_to_a_product(run: Run, args: Arguments) -> FixedPart:
    added, left, right, *_ = args.values()
    return FixedPart((*left.shape[:-1], right.shape[-1]), added.value * args["beta"], torch.tensor(True))


@_derives("", makes="div")
def _quotient(run: Run, args: Arguments) -> FixedPart:
    if args.get("rounding_mode"):
        return of_any_pointwise(run, args)
    first, second = _part(args["self"]), _part(args["other"])
    shape, value, free = _elementwise(run, args)
    quotient = FixedPart(shape, _zeroed(value, second.free), free & ~first.fixed_where(torch.logical_not))
    return _with_infinities(quotient, first, second)


def _with_infinities(result: FixedPart, scaled: FixedPart, factor: FixedPart) -> FixedPart:
    """Keeps -inf fixed under a learned temperature: with any other sign the softmax gives only NaN."""
    kept = scaled.fixed_where(torch.isneginf) & factor.free if scaled.value.is_floating_point() else None
    if kept is None or not kept.any():
        return result
    return FixedPart(result.shape, torch.where(kept, -torch.inf, result.value), result.free & ~kept)


@_derives("", makes="logical_or bitwise_or or")
def _either(run: Run, args: Arguments) -> FixedPart:
    result = of_any_pointwise(run, args)
    if result.value.dtype != torch.bool:
        return result
    true = _part(args["self"]).fixed_where(torch.Tensor.bool) | _part(args["other"]).fixed_where(torch.Tensor.bool)
    return FixedPart(result.shape, result.value | true, result.free & ~true)


@_derives("", makes="where masked_fill")
def _choice(run: Run, args: Arguments) -> FixedPart | None:
    names = ("mask", "value", "self") if "mask" in args else ("condition", "self", "other")
    if names[1] not in args:
        return None
    condition, first, second = (_part(args[name]) for name in names)
    shape, value, _ = _elementwise(run, args)
    chosen_is_free = _either_flag(condition.value.bool(), first.free, second.free)
    if not condition.free.any():
        return FixedPart(shape, value, chosen_is_free, is_fresh=True)
    one, other = first.value.to(value.dtype), second.value.to(value.dtype)
    either_way = torch.zeros_like(value)
    if value.is_floating_point():
        either_way = _zeroed(torch.where(one.abs() < other.abs(), one, other), one.sign() != other.sign())
    alike = ~first.free & ~second.free & (one == other)
    value = torch.where(condition.free & ~alike, either_way, value)
    return FixedPart(shape, value, torch.where(condition.free, ~alike, chosen_is_free))


def _either_flag(condition: torch.Tensor, if_true: torch.Tensor, if_false: torch.Tensor) -> torch.Tensor:
    """Does `torch.where` on flags, which numpy does many times faster."""
    first, second = if_true.numpy(), if_false.numpy()
    flags = condition.numpy() & (first ^ second)
    flags ^= second  # In place, since a mask may be large.
    return torch.as_tensor(flags)


@_derives("_to_copy clone contiguous")
def _copy(run: Run, args: Arguments) -> FixedPart:
    """Carries the part over to a copy. Its type is set once the operator has run."""
    return _part(args["self"])


@_derives("", makes="copy fill zero")
def _overwritten(run: Run, args: Arguments) -> FixedPart:
    new = _part(args.get("src", args.get("value", 0)))
    return FixedPart(args["self"].shape, new.value, new.free)


@_derives("native_dropout")
def _dropped(run: Run, args: Arguments) -> FixedPart:
    kept = args["input"]
    return FixedPart(kept.shape, torch.zeros_like(kept.value), ~kept.fixed_where(torch.logical_not))


@_derives("exp")
def _exponential(run: Run, args: Arguments) -> FixedPart:
    result, (hidden, _) = of_any_pointwise(run, args), masked(args["self"], ())
    return FixedPart(result.shape, result.value, result.free & ~hidden)


@_derives("softmax _softmax _safe_softmax")
def _weights(run: Run, args: Arguments) -> FixedPart:
    scores = args["self"]
    return FixedPart(scores.shape, scores.value.new_zeros(()), ~masked(scores, [args["dim"]])[0], is_fresh=True)


@_derives("log_softmax _log_softmax")
def _log_weights(run: Run, args: Arguments) -> FixedPart:
    scores = args["self"]
    hidden, _ = masked(scores, [args["dim"]])
    return FixedPart(scores.shape, torch.where(hidden, -torch.inf, scores.value.new_zeros(())), ~hidden)


@_derives("topk sort")
def _best(run: Run, args: Arguments) -> FixedPart | None:
    """Keeps the masked scores masked in the last places, where a row has too few others."""
    scores, dim = args["self"], args["dim"]
    if (hidden := ranked_last(scores, "topk", args)) is None:
        return None
    count, fill = args.get("k", scores.shape[dim]), scores.value.expand(hidden.shape).masked_fill(~hidden, torch.inf)
    value = fill.sort(dim, descending=True).values.narrow(dim, 0, count)
    shape = tuple(count if other == dim % len(scores.shape) else size for other, size in enumerate(scores.shape))
    return FixedPart(shape, _zeroed(value, value == torch.inf), value != -torch.inf)


@_derives("_weight_norm_interface")
def _normed(run: Run, args: Arguments) -> FixedPart:
    direction = args["v"]
    return FixedPart(direction.shape, direction.value.new_zeros(()), ~direction.fixed_where(torch.logical_not))


def _in_full(args: Arguments, pick: Callable[[FixedPart], torch.Tensor]) -> Arguments:
    return map_only(FixedPart, lambda part: pick(part).expand(part.shape), args)  # type: ignore[no-any-return]


@_derives("sum mean cumsum amax logsumexp max")
def _accumulated(run: Run, args: Arguments) -> FixedPart | None:
    if "other" in args:
        return _keeping_amounts(run, args)
    if not args["self"].value.is_floating_point() and "dtype" not in args:
        return None

    def result(pick: Callable[[FixedPart], torch.Tensor]) -> torch.Tensor:
        found = run(_in_full(args, pick))
        return found if isinstance(found, torch.Tensor) else found[0]

    value = result(lambda part: part.value)
    return FixedPart(tuple(value.shape), value, result(lambda part: part.free.float()) > 0)


@_derives(
    "reshape flatten flip roll repeat repeat_interleave index index_select gather im2col",
    makes="cat stack tril triu diag_embed constant_pad_nd pad index_put _index_put_impl index_fill scatter",
)
def _moved(run: Run, args: Arguments) -> FixedPart | None:
    """Moves the values, and the marks of the free ones, with the operator itself."""
    name = next((name for name in ("index", "indices") if name in args), None)
    indices = args[name] if name == "indices" else [args[name]] if name else []
    if args.get("accumulate") or args.get("reduce") or any(one is not None and one.free.any() for one in indices):
        return None
    places = _in_full({name: args[name]}, lambda part: part.value) if name else {}
    value = run(_in_full(args, lambda part: part.value) | places)
    fill = {"value": 0} if isinstance(args.get("value"), int | float) else {}
    free = run(_in_full(args, lambda part: part.free.float()) | places | fill)
    return FixedPart(tuple(value.shape), value, free > 0)
