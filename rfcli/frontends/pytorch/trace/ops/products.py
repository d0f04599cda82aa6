"""Matrix products and attention."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.flow import terms as on_terms
from rfcli.frontends.pytorch.trace.flow.arrays import Mask, compact
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, combined
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, Unmodelled, rule
from rfcli.frontends.pytorch.trace.ops.masks import masked_scores, without
from rfcli.model.operators import Invocation

_FEWEST_ZEROS_IN_A_MASK = 0.2
"""A constant matrix with fewer zeros, such as a Fourier basis, has them by accident."""


def _contracted(call: OperatorCall, left: torch.Tensor, right: torch.Tensor) -> DependencyMap:
    """Follows `left @ right`."""
    rank = max(left.dim(), right.dim(), 2) + 1  # The dimensions are [..., row, inner, column].
    rows = range(rank - 1 - left.dim(), rank - 1)
    columns = [*range(rank - 1 - right.dim(), rank - 3), rank - 2, rank - 1][: right.dim()]
    return _summed_product(call, (left, right), (rows, columns), [rank - 2])


def _summed_product(
    call: OperatorCall, factors: Sequence[torch.Tensor], places: Sequence[Sequence[int]], summed: Sequence[int]
) -> DependencyMap:
    """Follows a sum of products of two factors. A constant zero in one hides the element that it meets in the other.

    `places` puts each factor's dimensions among those of the product, of which `summed` then go.
    """
    dep_maps, rank = list(map(call.dep_map, factors)), max(max(dims) for dims in (*places, summed)) + 1

    def arranged(shape: Sequence[int], dims: Sequence[int]) -> tuple[list[int], list[int]]:
        sizes = dict(zip(dims, shape))
        return sorted(range(len(dims)), key=dims.__getitem__), [sizes.get(dim, 1) for dim in range(rank)]

    layouts = [arranged(factor.shape, dims) for factor, dims in zip(factors, places)]
    shape = np.broadcast_shapes(*(sizes for _, sizes in layouts))
    sides = []
    for dep_map, (order, sizes), other, dims in zip(dep_maps, layouts, factors[::-1], places[::-1]):
        side = dep_map.permuted(order).reshaped(sizes).broadcast(shape)
        zeros = call.constant_where(other, lambda values: values == 0) if any(map(side.differs_along, summed)) else None
        if zeros is not None and (call.constants.has_part(other) or _FEWEST_ZEROS_IN_A_MASK <= zeros.mean() < 1):
            zeros = zeros[(None,) * (other.dim() - zeros.ndim)]
            its_order, its_sizes = arranged(zeros.shape, dims)
            side = without(side, zeros.transpose(its_order).reshape(its_sizes))
        sides.append(side.reduced(summed))
    return combined(sides, [1 if dim in summed else size for dim, size in enumerate(shape)]).reshaped(call.shape)


def _is_one_product(invoked: Invocation) -> bool:
    """Whether an einsum is just a product of two batches of matrices, in whatever order of dimensions."""
    found = re.fullmatch(r"([a-z]+),([a-z]+)->([a-z]+)", invoked.named["equation"].replace(" ", ""), re.IGNORECASE)
    if found is None or len(invoked.inputs) != 2:
        return False
    left, right, result = found.groups()
    sizes = {pair for letters, tensor in zip((left, right), invoked.inputs) for pair in zip(letters, tensor.shape)}
    is_plain = all(len(set(letters)) == len(letters) for letters in found.groups()) and len(sizes) == len(
        {*left, *right}
    )
    sums = any(size > 1 for letter, size in sizes if letter not in result)
    return is_plain and sums and set(left) ^ set(right) <= set(result)


@rule("einsum", type="matmul", harmless="path", only_if=_is_one_product)
def product_by_letters(call: OperatorCall) -> DependencyMap:
    *given, result = re.split(",|->", call["equation"].replace(" ", ""))
    letters = list(dict.fromkeys("".join([result, *given])))
    places = [list(map(letters.index, subscripts)) for subscripts in given]
    return call.layer(_summed_product(call, call["tensors"], places, range(len(result), len(letters))))


@rule("matmul mm bmm mv dot vdot", type="matmul")
def matmul(call: OperatorCall) -> DependencyMap:
    left, right = call.leading(2).values()
    return call.layer(_contracted(call, left, right))


@rule("addmm baddbmm addmv", type="matmul", harmless="alpha beta")
def matmul_and_add(call: OperatorCall) -> DependencyMap:
    added, left, right = call.leading(3).values()
    return call.layer(combined([_contracted(call, left, right), call.dep_map(added)], call.shape))


@rule("linear")
def linear(call: OperatorCall) -> DependencyMap:
    weight = call["weight"]
    call.seen.add(id(weight))
    rows = call.dep_map(call["input"])
    if weight.dim() == 2 and not (call.is_traced(weight) or rows.varies_along(-1)):  # The usual case, made short.
        mixed = rows.reduced([-1])
    else:
        mixed = _contracted(call, call["input"], weight.t())
    return call.layer(combined([mixed, call.dep_map(call["bias"])], call.shape))


@rule("bilinear", harmless="weight bias")
def bilinear(call: OperatorCall) -> DependencyMap:
    return call.layer(combined((call.dep_map(call[name]).reduced([-1]) for name in ("input1", "input2")), call.shape))


@rule("_grouped_mm", type="grouped_matmul", harmless="bias")
def grouped(call: OperatorCall) -> DependencyMap:
    """Follows rows that each meet the matrix of their group. Where the groups end decides which that is."""
    rows, ends = call.dep_map(call["self"]), call.dep_map(call["offs"])
    if (rows.rank, call["mat2"].dim()) != (2, 3):
        raise Unmodelled("its rule covers only a list of rows with one matrix for each group")
    return call.layer(combined([rows.reduced([-1]), ends.reduced([0]).reshaped(())], call.shape))


@rule("cdist _cdist_forward", harmless="p compute_mode")
def distances(call: OperatorCall) -> DependencyMap:
    rows, columns = (call.dep_map(call[name]).reduced([-1]) for name in ("x1", "x2"))
    return call.layer(combined([rows, columns.transposed()], call.shape))


@rule("scaled_dot_product_attention", type="attention", harmless="dropout_p scale enable_gqa")
def attention(call: OperatorCall) -> DependencyMap:
    query, key, value = (call[name] for name in ("query", "key", "value"))
    queries, keys = query.shape[-2], key.shape[-2]
    pairs = (*call.shape[:-1], keys)

    def per_key(tensor: torch.Tensor) -> DependencyMap:
        shared_heads = [-3] if tensor.dim() > 2 and tensor.shape[-3] != query.shape[-3] else []
        return call.dep_map(tensor).reduced([-1, *shared_heads]).transposed().broadcast(pairs)

    read = combined([per_key(key), per_key(value), call.dep_map(call["attn_mask"])], pairs)
    if call["is_causal"] and call["attn_mask"] is None and queries == keys and not read.varies_along(-2):
        # The same as a triangular mask, without its square array.
        last = read.rank - 1
        read = read.mapped((*pairs[:-2], 1, keys), lambda term: on_terms.scanned(term, last)).transposed()
    else:
        read = read.only_where(_allowed(call, queries, keys, len(pairs))).reduced([-1])
    return call.layer(replace(combined([call.dep_map(query).reduced([-1]), read], call.shape), held=False))


def _allowed(call: OperatorCall, queries: int, keys: int, rank: int) -> Mask:
    allowed = np.tri(queries, keys, dtype=bool) if call["is_causal"] else np.ones((1, 1), bool)
    mask = call["attn_mask"]
    if mask is not None and mask.dtype == torch.bool:
        hidden = call.constant_where(mask, torch.logical_not)
    else:
        hidden = masked_scores(call, mask, [-1], lambda: _scores(call))
    allowed = allowed if hidden is None else allowed & ~hidden
    return compact(allowed[(None,) * (rank - allowed.ndim)])


def _scores(call: OperatorCall) -> torch.Tensor:
    query, key = call["query"], call["key"]
    if call["enable_gqa"]:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    return torch.zeros(1) if query.is_meta else query @ key.mT * (call["scale"] or query.shape[-1] ** -0.5)
