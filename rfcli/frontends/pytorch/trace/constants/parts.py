"""The constant elements of a partly variable tensor, such as masked scores, and how operators propagate them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from rfcli.model.operators import map_only

WEAK_MASK = -1e3 * 0.99
"""From here down a score counts as masked, unless it lies on a ramp such as ALiBi's, or beside a stronger fill."""
SOFT_MASK = -1e4 * 0.99
HARD_MASK = -1e9 * 0.99
"""Scores at or below these count as masked. The factor allows for rounding, and for a small constant bias."""


@dataclass(frozen=True, eq=False)
class ConstantPart:
    """The constant elements of a tensor, and their values. Both tensors are on the CPU and broadcast to `shape`."""

    shape: tuple[int, ...]
    value: torch.Tensor
    """A constant element's value. For a variable element, the constant offset that was added to it."""
    variable: torch.Tensor
    is_fresh: bool = False
    """Nothing else refers to `value` and `variable`, so they can be stored without a copy."""
    masked_along: dict[tuple[int, ...], tuple[torch.Tensor, float]] = field(default_factory=dict)
    """Caches the results of `masked`, since a softmax calls it twice and a mask may be large."""

    @classmethod
    def none_of(cls, tensor: torch.Tensor) -> "ConstantPart":
        ones = (1,) * tensor.dim()
        return cls(tuple(tensor.shape), torch.zeros(ones, dtype=tensor.dtype), torch.ones(ones, dtype=torch.bool))

    @classmethod
    def all_of(cls, tensor: torch.Tensor) -> "ConstantPart":
        unexpanded = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
        return cls(tuple(tensor.shape), unexpanded.cpu(), torch.zeros((1,) * tensor.dim(), dtype=torch.bool))

    def constant_where(self, test: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Returns the mask of the elements that are constant and whose value passes `test`."""
        passes = test(self.value)
        return (
            passes
            if self.variable.numel() == 1 and passes.dim() >= self.variable.dim() and not self.variable
            else passes & ~self.variable
        )

    @property
    def tells_something(self) -> bool:
        """Whether some element is constant, or has an offset large enough to act as a mask."""
        return not self.variable.all() or (
            self.value.is_floating_point() and bool((self.value.abs() >= -WEAK_MASK).any())
        )


def masked(scores: ConstantPart, dims: Sequence[int]) -> tuple[torch.Tensor, float]:
    """Returns the scores that get no weight in a softmax along `dims`, and the highest fill value among them.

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
    if (is_weak := level <= WEAK_MASK).any() and not hidden.any():
        level = torch.where(is_weak, value.to(level.dtype) - best, level)
        is_weak, is_open = level <= WEAK_MASK, level > WEAK_MASK / 2
        hidden = is_weak if is_open.any() and (is_open | is_weak).all() else hidden
    is_finite = (value > torch.finfo(value.dtype).min).logical_and_(hidden)
    return hidden, float(level[is_finite].max()) if is_finite.any() else -torch.inf


def ranked_last(scores: ConstantPart | None, operator: str, named: dict[str, Any]) -> torch.Tensor | None:
    """Returns the masked scores, which a top-k, a sort or a max ranks after all others; None if there are none."""
    picks_largest = operator in ("max", "argmax") or named.get("largest") or named.get("descending")
    if scores is None or not picks_largest or not named.get("sorted", True) or not scores.value.is_floating_point():
        return None
    hidden = scores.value.double() <= HARD_MASK
    hidden |= scores.value == torch.finfo(scores.value.dtype).min
    hidden = hidden[(None,) * (len(scores.shape) - hidden.dim())]
    sizes = [size if dim == named["dim"] % len(scores.shape) else -1 for dim, size in enumerate(scores.shape)]
    return hidden.expand(sizes) if hidden.any() else None


def is_soft(fill: float) -> bool:
    """Whether a mask's fill value is so close to zero that large scores could overcome it."""
    return fill > HARD_MASK


Arguments = dict[str, Any]
"""An operator's arguments by name, with a `ConstantPart` in place of each tensor."""
Run = Callable[[Arguments], Any]
"""Runs the operator, out of place, on plain tensors."""
Derive = Callable[[Run, Arguments], ConstantPart | None]
DERIVATIONS: dict[str, Derive] = {}
"""The propagation rule for each operator. Pointwise operators that are not listed use `of_any_pointwise`.

Nothing in the result of any other operator is constant, unless all its arguments are.
"""
MAKE_PARTS: set[str] = set()
"""The operators whose result can be partly constant even if each argument is wholly constant or wholly variable."""


def _derives(names: str, *, makes: str = "") -> Callable[[Derive], Derive]:
    """Registers a propagation rule for the operators in `names` and `makes`. The latter also join `MAKE_PARTS`."""

    def register(derive: Derive) -> Derive:
        DERIVATIONS.update(dict.fromkeys([*names.split(), *makes.split()], derive))
        MAKE_PARTS.update(makes.split())
        return derive

    return register


def _part(operand: Any) -> ConstantPart:
    """Returns an operand's constant part. A plain number is wholly constant."""
    if isinstance(operand, ConstantPart):
        return operand
    return ConstantPart.all_of(torch.tensor(operand, dtype=torch.float64 if isinstance(operand, float) else None))


def _elementwise(run: Run, args: Arguments) -> tuple[tuple[int, ...], torch.Tensor, torch.Tensor]:
    """Returns the result's shape, the operator's result on the constant values, and where any operand is variable."""
    parts = [arg for arg in args.values() if isinstance(arg, ConstantPart)]
    shape = tuple(map(max, zip(*((1,) * (max(len(p.shape) for p in parts) - len(p.shape)) + p.shape for p in parts))))
    value = run({name: arg.value if isinstance(arg, ConstantPart) else arg for name, arg in args.items()})
    return (
        shape,
        value if isinstance(value, torch.Tensor) else value[0],
        reduce(torch.logical_or, (part.variable for part in parts)),
    )


def _zeroed(value: torch.Tensor, where: torch.Tensor) -> torch.Tensor:
    return torch.where(where, value.new_zeros(()), value)


def of_any_pointwise(run: Run, args: Arguments) -> ConstantPart:
    """The default rule for a pointwise operator: an element is constant where all its operands are."""
    shape, value, variable = _elementwise(run, args)
    return ConstantPart(shape, _zeroed(value, variable), variable)


@_derives("neg clamp clamp_min clamp_max", makes="add sub rsub maximum minimum")
def _keeping_offsets(run: Run, args: Arguments) -> ConstantPart:
    """Carries the constant offsets over to the result. A constant infinity stays constant, whatever is added to it."""
    shape, value, variable = _elementwise(run, args)
    if not value.is_floating_point():
        return ConstantPart(shape, _zeroed(value, variable), variable)
    # Only an operand's own infinity counts: two masks at the type's least value also add up to one.
    infinite = (part.constant_where(torch.isinf) for part in args.values() if isinstance(part, ConstantPart))
    return ConstantPart(shape, value, variable & ~(value.isinf() & reduce(torch.logical_or, infinite)))


@_derives("", makes="mul logical_and bitwise_and and")
def _product(run: Run, args: Arguments) -> ConstantPart:
    first, second = _part(args["self"]), _part(args["other"])
    shape, value, variable = _elementwise(run, args)
    zero = first.constant_where(torch.logical_not) | second.constant_where(torch.logical_not)
    if not value.is_floating_point():
        return ConstantPart(shape, _zeroed(value, variable), variable & ~zero)
    product = ConstantPart(
        shape, _zeroed(value, (first.variable & second.variable) | (variable & value.isnan())), variable & ~zero
    )
    return _with_infinities(_with_infinities(product, first, second), second, first)


@_derives("", makes="addmm baddbmm")
def _added_to_a_product(run: Run, args: Arguments) -> ConstantPart:
    added, left, right, *_ = args.values()
    return ConstantPart((*left.shape[:-1], right.shape[-1]), added.value * args["beta"], torch.tensor(True))


@_derives("", makes="div")
def _quotient(run: Run, args: Arguments) -> ConstantPart:
    if args.get("rounding_mode"):
        return of_any_pointwise(run, args)
    first, second = _part(args["self"]), _part(args["other"])
    shape, value, variable = _elementwise(run, args)
    quotient = ConstantPart(shape, _zeroed(value, second.variable), variable & ~first.constant_where(torch.logical_not))
    return _with_infinities(quotient, first, second)


def _with_infinities(result: ConstantPart, scaled: ConstantPart, factor: ConstantPart) -> ConstantPart:
    """Keeps -inf constant under a learned temperature. A factor that is not positive would make the softmax NaN."""
    kept = scaled.constant_where(torch.isneginf) & factor.variable if scaled.value.is_floating_point() else None
    if kept is None or not kept.any():
        return result
    return ConstantPart(result.shape, torch.where(kept, -torch.inf, result.value), result.variable & ~kept)


@_derives("", makes="logical_or bitwise_or or")
def _logical_or(run: Run, args: Arguments) -> ConstantPart:
    result = of_any_pointwise(run, args)
    if result.value.dtype != torch.bool:
        return result
    true = _part(args["self"]).constant_where(torch.Tensor.bool) | _part(args["other"]).constant_where(
        torch.Tensor.bool
    )
    return ConstantPart(result.shape, result.value | true, result.variable & ~true)


@_derives("", makes="where masked_fill")
def _choice(run: Run, args: Arguments) -> ConstantPart | None:
    names = ("mask", "value", "self") if "mask" in args else ("condition", "self", "other")
    if names[1] not in args:
        return None
    condition, first, second = (_part(args[name]) for name in names)
    shape, value, _ = _elementwise(run, args)
    chosen_is_variable = _where_on_masks(condition.value.bool(), first.variable, second.variable)
    if not condition.variable.any():
        return ConstantPart(shape, value, chosen_is_variable, is_fresh=True)
    first_value, second_value = first.value.to(value.dtype), second.value.to(value.dtype)
    shared_offset = torch.zeros_like(value)
    if value.is_floating_point():
        shared_offset = _zeroed(
            torch.where(first_value.abs() < second_value.abs(), first_value, second_value),
            first_value.sign() != second_value.sign(),
        )
    alike = ~first.variable & ~second.variable & (first_value == second_value)
    value = torch.where(condition.variable & ~alike, shared_offset, value)
    return ConstantPart(shape, value, torch.where(condition.variable, ~alike, chosen_is_variable))


def _where_on_masks(condition: torch.Tensor, if_true: torch.Tensor, if_false: torch.Tensor) -> torch.Tensor:
    """Computes `torch.where` on boolean tensors with numpy, which is many times faster."""
    first, second = if_true.numpy(), if_false.numpy()
    flags = condition.numpy() & (first ^ second)
    flags ^= second  # In place, since a mask may be large.
    return torch.as_tensor(flags)


@_derives("_to_copy clone contiguous")
def _copy(run: Run, args: Arguments) -> ConstantPart:
    """Carries the constant part over to a copy. Its dtype is converted once the operator has run."""
    return _part(args["self"])


@_derives("", makes="copy fill zero")
def _overwritten(run: Run, args: Arguments) -> ConstantPart:
    new = _part(args.get("src", args.get("value", 0)))
    return ConstantPart(args["self"].shape, new.value, new.variable)


@_derives("native_dropout")
def _dropout(run: Run, args: Arguments) -> ConstantPart:
    kept = args["input"]
    return ConstantPart(kept.shape, torch.zeros_like(kept.value), ~kept.constant_where(torch.logical_not))


@_derives("exp")
def _exponential(run: Run, args: Arguments) -> ConstantPart:
    result, (hidden, _) = of_any_pointwise(run, args), masked(args["self"], ())
    return ConstantPart(result.shape, result.value, result.variable & ~hidden)


@_derives("softmax _softmax _safe_softmax")
def _softmax_weights(run: Run, args: Arguments) -> ConstantPart:
    scores = args["self"]
    return ConstantPart(scores.shape, scores.value.new_zeros(()), ~masked(scores, [args["dim"]])[0], is_fresh=True)


@_derives("log_softmax _log_softmax")
def _log_weights(run: Run, args: Arguments) -> ConstantPart:
    scores = args["self"]
    hidden, _ = masked(scores, [args["dim"]])
    return ConstantPart(scores.shape, torch.where(hidden, -torch.inf, scores.value.new_zeros(())), ~hidden)


@_derives("topk sort")
def _top_values(run: Run, args: Arguments) -> ConstantPart | None:
    """Keeps the last values of a top-k or a sort masked, where a row has too few unmasked scores."""
    scores, dim = args["self"], args["dim"]
    if (hidden := ranked_last(scores, "topk", args)) is None:
        return None
    count, fill = args.get("k", scores.shape[dim]), scores.value.expand(hidden.shape).masked_fill(~hidden, torch.inf)
    value = fill.sort(dim, descending=True).values.narrow(dim, 0, count)
    shape = tuple(count if other == dim % len(scores.shape) else size for other, size in enumerate(scores.shape))
    return ConstantPart(shape, _zeroed(value, value == torch.inf), value != -torch.inf)


@_derives("_weight_norm_interface")
def _normed(run: Run, args: Arguments) -> ConstantPart:
    direction = args["v"]
    return ConstantPart(direction.shape, direction.value.new_zeros(()), ~direction.constant_where(torch.logical_not))


def _expanded(args: Arguments, pick: Callable[[ConstantPart], torch.Tensor]) -> Arguments:
    """Replaces each constant part among the arguments by `pick(part)`, expanded to its full shape."""
    return map_only(ConstantPart, lambda part: pick(part).expand(part.shape), args)  # type: ignore[no-any-return]


@_derives("sum mean cumsum amax logsumexp max")
def _accumulated(run: Run, args: Arguments) -> ConstantPart | None:
    if "other" in args:
        return _keeping_offsets(run, args)
    part, given = args["self"], args.get("dim")
    if not part.value.is_floating_point() and "dtype" not in args:
        return None
    rank, listed = len(part.shape), [given] if isinstance(given, int) else given
    dims = {dim % rank for dim in listed} if listed and rank else set(range(rank))

    def result(values: torch.Tensor) -> torch.Tensor:
        """Runs the operator. Along the other dimensions, such as heads, equal values stay a single one."""
        values = values[(None,) * (rank - values.dim())]
        sizes = [size if dim in dims else -1 for dim, size in enumerate(part.shape)]
        output = run(args | {"self": values.expand(sizes)})
        return output if isinstance(output, torch.Tensor) else output[0]

    value = result(part.value)
    if value.dim() == rank:
        shape = tuple(value.shape[dim] if dim in dims else size for dim, size in enumerate(part.shape))
    else:
        shape = tuple(size for dim, size in enumerate(part.shape) if dim not in dims)
    return ConstantPart(shape, value, result(part.variable.float()) > 0)


@_derives(
    "reshape flatten flip roll repeat repeat_interleave index index_select gather im2col",
    makes="cat stack tril triu diag_embed constant_pad_nd pad index_put _index_put_impl index_fill scatter",
)
def _moved(run: Run, args: Arguments) -> ConstantPart | None:
    """Moves the values and the `variable` mask by running the operator itself on each."""
    name = next((name for name in ("index", "indices") if name in args), None)
    indices = args[name] if name == "indices" else [args[name]] if name else []
    if (
        args.get("accumulate")
        or args.get("reduce")
        or any(index is not None and index.variable.any() for index in indices)
    ):
        return None
    places = _expanded({name: args[name]}, lambda part: part.value) if name else {}
    value = run(_expanded(args, lambda part: part.value) | places)
    fill = {"value": 0} if isinstance(args.get("value"), int | float) else {}
    variable = run(_expanded(args, lambda part: part.variable.float()) | places | fill)
    return ConstantPart(tuple(value.shape), value, variable > 0)
