"""Makes a graph draw the same random numbers in every run, so that a change in its output is due to its input.

onnxruntime seeds a random node only once per session. So each becomes a lookup in a stored pool of random numbers.
"""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from rfcli.frontends.onnx.file import RANDOM, full_name, subgraphs

OLDEST_OPSET_WITH_FIXED_DRAWS = 11
"""The first opset with all the operators that the lookup needs."""
_OLDEST_OPSET_WITH_CAST_LIKE = 15
"""Before it, a draw that is like its input is taken to be of float32."""
_POOL_SIZE = 16_381
"""A prime, so that the rows of a tensor do not repeat each other."""


def fix_draws(graph: GraphProto, opset: int) -> None:
    """Replaces the random nodes of a graph and of its subgraphs."""
    for node in graph.node:
        for inner in subgraphs(node).values():
            fix_draws(inner, opset)
    for index in reversed([index for index, node in enumerate(graph.node) if full_name(node) in RANDOM]):
        replacement = _Lookup(graph.node[index], opset).nodes
        del graph.node[index]
        for node in reversed(replacement):
            graph.node.insert(index, node)


class _Lookup:
    """Builds the `nodes` that stand in for one random node."""

    def __init__(self, random: NodeProto, opset: int) -> None:
        self.nodes: list[NodeProto] = []
        self._name = random.output[0]
        self._generator = np.random.default_rng(crc32(self._name.encode()))
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in random.attribute}
        given, dtype = next(iter(random.input), ""), attributes.get("dtype")
        if random.op_type == "Multinomial":
            result, dtype = self._classes(given, attributes.get("sample_size", 1)), dtype or TensorProto.INT32
        else:
            result = self._elements(random.op_type, given, attributes)
        if dtype or not given or opset < _OLDEST_OPSET_WITH_CAST_LIKE:
            self._add("Cast", result, to=dtype or TensorProto.FLOAT)
        else:
            self._add("CastLike", result, given)
        self.nodes[-1].output[0] = self._name

    def _elements(self, operator: str, given: str, attributes: dict[str, Any]) -> str:
        shape = self._add("Shape", given) if given else self._integers(attributes["shape"])
        if operator.startswith("RandomNormal"):
            pool = self._generator.normal(attributes.get("mean", 0), attributes.get("scale", 1), _POOL_SIZE)
        else:
            pool = self._generator.uniform(attributes.get("low", 0), attributes.get("high", 1), _POOL_SIZE)
        drawn = self._drawn(pool, shape)
        return self._add("Less", drawn, self._as_float(given)) if operator == "Bernoulli" else drawn

    def _classes(self, logits: str, count: int) -> str:
        """Draws `count` classes for each row, as the highest of the logits plus Gumbel noise."""
        shape = self._add("Concat", self._integers([count]), self._add("Shape", logits), axis=0)
        noisy = self._add("Add", self._as_float(logits), self._drawn(self._generator.gumbel(size=_POOL_SIZE), shape))
        return self._add("Transpose", self._add("ArgMax", noisy, axis=2, keepdims=0))

    def _drawn(self, pool: np.typing.NDArray[Any], shape: str) -> str:
        count = self._add("ReduceProd", shape, keepdims=0)
        places = self._add("Range", self._integers(0), count, self._integers(1))
        stored = self._add("Constant", value=numpy_helper.from_array(pool.astype(np.float32)))
        drawn = self._add("Gather", stored, self._add("Mod", places, self._integers(len(pool))))
        return self._add("Reshape", drawn, shape)

    def _as_float(self, name: str) -> str:
        return self._add("Cast", name, to=TensorProto.FLOAT)

    def _integers(self, values: int | Sequence[int]) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._name} (draw {len(self.nodes)})"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name
