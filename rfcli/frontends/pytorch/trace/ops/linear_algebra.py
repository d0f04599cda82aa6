"""Inverses, decompositions and systems of equations. Each works on the matrices of a batch one by one."""

from collections.abc import Sequence

import numpy as np
import torch

from rfcli.frontends.pytorch.trace.flow import terms as on_terms
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, combined
from rfcli.frontends.pytorch.trace.ops.call import OperatorCall, Unmodelled, rule


def _dense(call: OperatorCall, matrix: torch.Tensor, *others: DependencyMap) -> DependencyMap:
    """Returns the matrix's map, unless constant zeros may keep apart elements that read different positions."""
    dep_map = call.dep_map(matrix)
    differ = any(operand.differs_along(dim) for operand in (dep_map, *others) for dim in (-2, -1))
    if differ and call.constant_where(matrix, torch.logical_not) is not None:
        raise Unmodelled("its matrix has fixed zeros, which may cut it into parts")
    return dep_map


def _for_each_result(call: OperatorCall, whole: DependencyMap) -> list[DependencyMap]:
    """Gives every element of every result what its matrix reads. `whole` has one element for each matrix."""
    batch = whole.shape[:-2]

    def spread(result: torch.Tensor) -> DependencyMap:
        if not result.numel():
            return DependencyMap(tuple(result.shape))
        return whole.reshaped((*batch, *(1,) * (result.dim() - len(batch)))).broadcast(result.shape)

    return list(map(spread, call.results))


@rule(
    "linalg_inv linalg_inv_ex linalg_pinv cholesky_inverse linalg_det linalg_slogdet logdet linalg_matrix_exp "
    "linalg_eig linalg_eigvals linalg_eigh linalg_eigvalsh linalg_svd linalg_svdvals",
    harmless="check_errors atol rtol rcond hermitian upper UPLO full_matrices driver",
)
def of_a_matrix(call: OperatorCall) -> Sequence[DependencyMap]:
    return _for_each_result(call, call.layer(_dense(call, call.first).reduced([-2, -1])))


@rule("linalg_cholesky linalg_cholesky_ex", type="cholesky", harmless="check_errors")
def cholesky(call: OperatorCall) -> Sequence[DependencyMap]:
    """Row i of the lower factor reads the rows up to i of the matrix's lower triangle."""
    given, upper = _dense(call, call.first), call["upper"]
    lower = given.transposed() if upper else given
    if lower.differs_along(-2) or lower.differs_along(-1):
        triangle = np.tri(lower.shape[-1], dtype=bool)[(None,) * (lower.rank - 2)]
        rows = lower.only_where(triangle).reduced([-1])
        lower = rows.mapped(rows.shape, lambda term: on_terms.scanned(term, rows.rank - 2)).broadcast(lower.shape)
    factor = call.layer(lower.transposed() if upper else lower)
    return [factor, *_for_each_result(call, factor.reduced([-2, -1]))[1:]]


@rule("linalg_solve linalg_solve_ex", type="solve", harmless="check_errors")
def solve(call: OperatorCall) -> Sequence[DependencyMap]:
    matrix, known = call["A"], call.dep_map(call["B"])
    are_vectors = known.rank == 1 or known.shape == tuple(matrix.shape[:-1])
    known = known.unsqueezed(-1) if are_vectors else known
    whole = _dense(call, matrix, known).reduced([-2, -1])
    shape = (*call.shape, 1) if are_vectors else call.shape
    solved = combined([whole, known.reduced([-2 if call["left"] else -1])], shape).reshaped(call.shape)
    return [call.layer(solved), *(whole.reshaped(info.shape) for info in call.results[1:])]


@rule("cholesky_solve", type="solve", harmless="upper")
def solve_by_factor(call: OperatorCall) -> DependencyMap:
    known = call.dep_map(call["self"])
    whole = _dense(call, call["input2"], known).reduced([-2, -1])
    return call.layer(combined([whole, known.reduced([-2])], call.shape))
