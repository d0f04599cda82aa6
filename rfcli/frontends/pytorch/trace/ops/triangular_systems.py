"""Triangular systems, which are recurrences in the form of a matrix."""

from collections.abc import Sequence

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.flow import terms as on_terms
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, combined
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, Unmodelled, rule


def _linked(call: OperatorCall, matrix: torch.Tensor, *, upper: bool) -> DependencyMap:
    """Returns the matrix's dependency map, unless constant zeros cut the chain from row to row, as between blocks."""
    if (zeros := call.constant_where(matrix, torch.logical_not)) is not None and matrix.shape[-1] > 1:
        cut = np.broadcast_to(zeros, matrix.shape).diagonal(1 if upper else -1, -2, -1)
        links = np.asarray(~cut.all(tuple(range(cut.ndim - 1))))
        # Zeros that run on to the end are the padding of a last chunk.
        if not (links[0] and links[: links.sum()].all()):
            raise Unmodelled("fixed zeros cut its system into parts")
    return call.dep_map(matrix)


def _solved(call: OperatorCall, matrix: DependencyMap, known: DependencyMap, *, upper: bool) -> DependencyMap:
    """Follows `matrix @ x = known`. Row i of x reads the rows up to i of both; with `upper`, those from i on."""
    size = matrix.shape[-1]
    used = np.tri(size, k=-int(call["unitriangular"]), dtype=bool)
    rows = matrix.only_where((used.T if upper else used)[(None,) * (matrix.rank - 2)]).reduced([-1])
    shape = (*call.shape[:-2], *known.shape[-2:])

    def turned(dep_map: DependencyMap) -> DependencyMap:
        return dep_map.moved(shape, lambda array: array[..., ::-1, :]) if upper else dep_map

    each = turned(combined([rows, known], shape))
    return turned(each.mapped(shape, lambda term: on_terms.scanned(term, len(shape) - 2)))


@rule("linalg_solve_triangular", type="solve")
def solve(call: OperatorCall) -> DependencyMap:
    matrix, known = _linked(call, call["self"], upper=call["upper"]), call.dep_map(call["B"])
    if call["left"]:
        return call.layer(_solved(call, matrix, known, upper=call["upper"]))
    return call.layer(_solved(call, matrix.transposed(), known.transposed(), upper=not call["upper"]).transposed())


@rule("triangular_solve", type="solve")
def solve_and_copy(call: OperatorCall) -> Sequence[DependencyMap]:
    given, known = _linked(call, call["A"], upper=call["upper"]), call.dep_map(call["self"])
    matrix, upper = (given.transposed(), not call["upper"]) if call["transpose"] else (given, call["upper"])
    return [call.layer(_solved(call, matrix, known, upper=upper)), given.broadcast(call.results[1].shape)]
