"""Holds each row against the node tests that come with onnx."""

import warnings
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from rfcli.frontends.onnx.control import CONTROLS
from rfcli.frontends.onnx.converters import CONVERTERS
from rfcli.frontends.onnx.converters.table import DTYPES
from rfcli.frontends.onnx.file import RANDOM, OnnxFile, all_nodes, as_tensor
from rfcli.frontends.onnx.lowered_model import Opaque
from rfcli.frontends.onnx.model import GraphCall
from rfcli.frontends.onnx.ports import Port
from rfcli.frontends.onnx.runtime import Runtime

WITHOUT_NODE_TESTS = {"ConcatFromSequence", "SequenceAt", "SequenceEmpty", "SequenceLength"}
WITHOUT_NODE_TESTS |= {"SimplifiedLayerNormalization", *RANDOM, *(name for name in CONVERTERS if "." in name)}
"""The other files in this folder hold these against onnxruntime."""
COMPUTABLE = {code for code, dtype in DTYPES.items() if dtype not in (torch.uint16, torch.bfloat16)}


@cache
def cases_by_operator():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    found = {}
    for case in cases:
        graph = case.model.graph
        kinds = {node.op_type for node in all_nodes(graph)}
        types = (own.type.tensor_type.elem_type or onnx.TensorProto.FLOAT for own in (*graph.input, *graph.output))
        if (
            kinds <= {*CONVERTERS, *CONTROLS, "Constant"}
            and COMPUTABLE.issuperset(types)
            and "expanded" not in case.name
        ):
            for kind in kinds:
                found.setdefault(kind, []).append(case)
    return found


def tensors(values):
    def one(value):
        if isinstance(value, list):
            return tensors(value)
        return as_tensor(numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value)

    return list(map(one, values))


def by_the_rows(case):
    """Gives the results; None if a row has refused the case. The inputs are constants, so that any flow is allowed."""
    file = OnnxFile("case.onnx", case.model, next(own.version for own in case.model.opset_import if not own.domain))
    given = dict(zip((own.name for own in case.model.graph.input), tensors(case.data_sets[0][0])))
    lists = {name: given.pop(name) for name, value in list(given.items()) if isinstance(value, list)}
    call = GraphCall(Runtime(file), [Port(name, torch.float32, None) for name in lists], given)
    with torch.no_grad():
        results = call.graph.run(list(lists.values()))
    return None if any(isinstance(own, Opaque) for own in call.modules()) else results


def is_close(ours, theirs):
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_close, ours, theirs))
    bound = 2e-2 if theirs.dtype == torch.float16 else 1e-3
    return ours.shape == theirs.shape and np.allclose(ours.double(), theirs.double(), bound, bound, equal_nan=True)


@pytest.mark.parametrize("operator", sorted({*CONVERTERS, *CONTROLS} - WITHOUT_NODE_TESTS))
@pytest.mark.slow
def test_a_row_gives_what_the_standard_does(operator):
    wrong, held = [], 0
    for case in cases_by_operator().get(operator, ()):
        try:
            results = by_the_rows(case)
        except Exception as error:
            wrong.append(f"{case.name}: {error}"[:150])
            continue
        held += results is not None
        if results is not None and not is_close(results, tensors(case.data_sets[0][1])):
            wrong.append(case.name)
    assert wrong == [] and held
