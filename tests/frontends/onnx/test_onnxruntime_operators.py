"""Holds the converter of each operator that has no node test in onnx against onnxruntime, on single nodes."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from rfcli.frontends.onnx.audit import agree
from rfcli.frontends.onnx.converters import CONVERTERS
from rfcli.frontends.onnx.file import OnnxFile, as_tensor, full_name
from rfcli.frontends.onnx.lowered_model import Opaque
from rfcli.frontends.onnx.model import GraphCall
from rfcli.frontends.onnx.ports import Port
from rfcli.frontends.onnx.runtime import Runtime

RANDOM = np.random.default_rng(0)


def f(*shape):
    return RANDOM.normal(size=shape).astype("f")


def u(*shape):
    return RANDOM.integers(0, 256, shape).astype(np.uint8)


def s(*shape):
    return RANDOM.integers(-63, 64, shape).astype(np.int8)


def i(values):
    return np.array(values, np.int32)


def scales(*shape):
    return RANDOM.uniform(0.005, 0.01, shape).astype("f")


def node(operator, *inputs, outputs="y", **attributes):
    """A node with its inputs. `outputs` has a letter for each output, or a dash for one that is left out."""
    domain = "" if operator in CONVERTERS and not attributes.pop("own", False) else "com.microsoft"
    names = ["" if value is None else f"input{index}" for index, value in enumerate(inputs)]
    proto = helper.make_node(operator, names, [name.strip("-") for name in outputs], domain=domain, **attributes)
    return proto, {name: np.asarray(value) for name, value in zip(names, inputs) if name}


def both_ways(proto, values):
    """Returns the converter's results, or None if it refuses the node, and a function that gives onnxruntime's."""
    outputs = [name for name in proto.output if name]
    first, *others = values
    signal = as_tensor(values[first])
    declared = helper.make_tensor_value_info(first, helper.np_dtype_to_tensor_dtype(values[first].dtype), None)
    stored = [numpy_helper.from_array(values[name], name) for name in others]
    graph = helper.make_graph([proto], "one", [declared], [onnx.ValueInfoProto(name=name) for name in outputs], stored)
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    file = OnnxFile("one.onnx", helper.make_model(graph, opset_imports=imports, ir_version=10), 21)
    call = GraphCall(Runtime(file), [Port(first, signal.dtype, None)], {})
    with torch.no_grad():
        ours = call.lowered([signal])
    is_refused = any(isinstance(module, Opaque) for module in call.modules())
    return None if is_refused else ours, lambda: call.native([signal], outputs)


X, Q, W = f(2, 6, 16), (np.float32(0.02), np.uint8(120)), (np.float32(0.01), np.int8(0))
OUT, WIDE = (np.float32(0.03), np.uint8(110)), (np.float32(0.1), np.uint8(128))
QKV, PAST = (f(2, 6, 16), f(2, 6, 16), f(2, 6, 16)), (f(2, 2, 3, 8), f(2, 2, 3, 8))
FLAGS = i([[1, 1, 1, 1, 0, 0], [1, 0, 1, 1, 1, 1]])
TOKENS, TABLES = i([[1, 4, 2, 0, 3, 3], [2, 2, 0, 1, 4, 0]]), (f(20, 8), f(20, 8))
POSITIONS = np.array([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])
HEADS, GROUPS = {"num_heads": 2}, {"num_heads": 4, "kv_num_heads": 2}
GROUPED = f(2, 6, 64), f(2, 6, 32), f(2, 6, 32)
PROMPT = (*GROUPED, None, None, i([5, 5]), i(6))
ONE_ROW = (*(part[:1] for part in GROUPED), f(1, 2, 3, 16), f(1, 2, 3, 16), i([8]), i(9))
LSTM = f(6, 2, 4), f(2, 12, 4), f(2, 12, 3), f(2, 24)


def grouped(*inputs, **attributes):
    return node("GroupQueryAttention", *inputs, outputs="ykv", **GROUPS, **attributes)


NODES = [
    node("FusedConv", f(1, 4, 9), f(3, 4, 3), f(3), activation="Relu", pads=[2, 0]),
    node("FusedConv", f(1, 4, 9), f(3, 4, 1), f(3), f(1, 3, 9), activation="Clip", activation_params=[0.0, 1.0]),
    node("FusedConv", f(1, 4, 9, 9), f(4, 2, 3, 3), activation="HardSigmoid", activation_params=[0.1, 0.4], group=2),
    node("FusedGemm", f(3, 4), f(5, 4), f(5), transB=1, activation="LeakyRelu", activation_alpha=0.3),
    node("FusedGemm", f(3, 4), f(4, 5), f(5), alpha=0.5, activation="Tanh"),
    node("FusedMatMul", X, X, transB=1, alpha=0.25),
    node("FusedMatMul", f(6, 2, 3, 4), f(5, 2, 3, 6), transA=1, transB=1, transBatchA=1, transBatchB=1),
    node("TransposeMatMul", X, X, transA=1),
    node("Gelu", X, own=True),
    node("BiasGelu", X, f(16)),
    node("FastGelu", X, f(16)),
    node("QuickGelu", X, alpha=1.0),
    node("SimplifiedLayerNormalization", X, f(16), axis=-1, epsilon=0.1),
    node("SkipLayerNormalization", X, f(1, 6, 16), f(16), f(16), f(16), outputs="y--s", epsilon=0.1),
    node("SkipSimplifiedLayerNormalization", X, f(2, 6, 16), f(16), f(16), outputs="y--s"),
    node("EmbedLayerNormalization", TOKENS, FLAGS, f(5, 8), f(9, 8), f(2, 8), f(8), f(8), FLAGS, outputs="yms"),
    node("EmbedLayerNormalization", TOKENS, None, f(5, 8), f(9, 8), None, f(8), f(8), None, TOKENS[:1], outputs="ym"),
    node(
        "QEmbedLayerNormalization",
        *(TOKENS, FLAGS, u(5, 8), u(9, 8), u(2, 8), u(8), u(8), FLAGS, *scales(5), *u(5)),
        outputs="ym",
    ),
    node("RotaryEmbedding", f(2, 6, 32), POSITIONS, *TABLES, own=True),
    node("RotaryEmbedding", f(2, 2, 6, 16), np.array([3]), *TABLES, interleaved=1, own=True),
    node("RotaryEmbedding", f(2, 6, 64), POSITIONS, *TABLES, rotary_embedding_dim=16, own=True, **HEADS),
    node("MultiHeadAttention", *QKV, f(48), FLAGS, f(1, 2, 6, 6), scale=0.5, **HEADS),
    node("MultiHeadAttention", *QKV, None, i([4, 6]), unidirectional=1, **HEADS),
    node("MultiHeadAttention", *QKV, None, None, None, *PAST, outputs="ykv", unidirectional=1, **HEADS),
    node("MultiHeadAttention", X, *PAST, f(48), **HEADS),
    # Scores of this size would overcome a finite fill, and so show whether the causal mask has one.
    node("MultiHeadAttention", 300 * X, 300 * QKV[1], X, unidirectional=1, **HEADS),
    node("MultiHeadAttention", 300 * X, 300 * QKV[1], X, None, FLAGS, unidirectional=1, **HEADS),
    node("MultiHeadAttention", *QKV, None, FLAGS[:, ::-1], unidirectional=1, **HEADS),
    node("Attention", 300 * X, f(16, 48), f(48), unidirectional=1, own=True, **HEADS),
    node("Attention", X, f(16, 48), f(48), i([5, 6, 1, 0]), None, f(2, 1, 6, 6), own=True, **HEADS),
    node(
        "Attention",
        X,
        f(16, 40),
        f(40),
        np.tri(6, dtype="i")[None].repeat(2, 0),
        qkv_hidden_sizes=[16, 16, 8],
        own=True,
        **HEADS,
    ),
    node("Attention", X, f(16, 48), f(48), None, np.stack(PAST), outputs="yp", unidirectional=1, own=True, **HEADS),
    node(
        "QAttention", u(2, 6, 16), s(16, 48), f(48), Q[0], scales(48), FLAGS, Q[1], s(48) * 0, unidirectional=1, **HEADS
    ),
    grouped(*PROMPT),
    grouped(*PROMPT, local_window_size=3, softcap=2.0, scale=0.5),
    grouped(*PROMPT, causal=0),
    grouped(*PROMPT, smooth_softmax=1),
    grouped(*PROMPT, None, None, None, f(1, 4, 6, 6), f(4)),
    grouped(*PROMPT, *TABLES, do_rotary=1),
    grouped(*PROMPT, *TABLES, POSITIONS, do_rotary=1),
    grouped(*GROUPED, None, None, i([3, 5]), i(6)),
    grouped(*GROUPED, None, None, i([1, 5]), i(6), local_window_size=2),
    grouped(f(2, 6, 128), None, None, *PROMPT[3:]),
    grouped(*ONE_ROW, *TABLES, do_rotary=1, rotary_interleaved=1, local_window_size=4),
    grouped(*ONE_ROW, *TABLES, POSITIONS[:1], do_rotary=1),
    node("QuantizeLinear", X, *Q, own=True),
    node("DequantizeLinear", u(2, 3), *Q, own=True),
    node("MatMulIntegerToFloat", u(2, 6, 16), s(16, 5), Q[0], scales(5), Q[1], s(5), f(5)),
    node("DynamicQuantizeMatMul", X, s(16, 5), scales(5), s(5), f(5)),
    node("QGemm", u(3, 8), *Q, s(5, 8), scales(5), s(5) * 0, i([900, 0, -900, 5, 70]), *OUT, transB=1, alpha=0.5),
    node("QGemm", u(8, 3), *Q, s(8, 5), *W, transA=1),
    node("QLinearConv", u(1, 4, 9), *Q, s(3, 4, 3), scales(3), s(3) * 0, *OUT, i([900, 0, -900]), pads=[2, 0]),
    node("QLinearConv", u(1, 9, 9, 4), *Q, s(3, 4, 3, 3), *W, *OUT, channels_last=1, strides=[2, 1], own=True),
    node("QLinearAdd", u(2, 6), *Q, u(6), *OUT, *WIDE),
    node("QLinearMul", s(2, 6), *W, s(6), *W, *W),
    node("QLinearSigmoid", u(2, 6), *Q, W[0], np.uint8(0)),
    node("QLinearLeakyRelu", u(2, 6), *Q, *OUT, alpha=0.2),
    node("QLinearSoftmax", u(2, 3, 6), *Q, np.float32(1 / 256), np.uint8(0), axis=1, opset=13),
    node("QLinearSoftmax", u(2, 3, 6), *Q, np.float32(1 / 256), np.uint8(0), axis=1, opset=11),
    node("QLinearAveragePool", u(1, 4, 9), *Q, *OUT, kernel_shape=[3], pads=[1, 1], strides=[2]),
    node("QLinearAveragePool", u(1, 9, 9, 4), *Q, *OUT, kernel_shape=[3, 2], channels_last=1),
    node("QLinearGlobalAveragePool", u(1, 5, 5, 4), *Q, *OUT, channels_last=1),
    node("QLinearConcat", *OUT, u(2, 3), *Q, u(2, 4), *WIDE, axis=1),
    node("QLinearWhere", FLAGS > 0, u(2, 6), *Q, u(2, 6), *WIDE, *OUT),
    node("NhwcMaxPool", u(1, 9, 9, 4), kernel_shape=[3, 2], pads=[2, 0, 0, 0]),
    node(
        "DynamicQuantizeLSTM",
        *(
            f(6, 2, 4),
            s(2, 4, 12),
            s(2, 3, 12),
            f(2, 24),
            *[None] * 4,
            scales(2),
            s(2) * 0,
            scales(2, 12),
            s(2, 12) * 0,
        ),
        outputs="yhc",
        hidden_size=3,
        direction="bidirectional",
    ),
    node("MatMulNBits", f(2, 6, 40), u(5, 3, 8), scales(15), K=40, N=5, bits=4, block_size=16),
    node("MatMulNBits", f(6, 48), u(5, 3, 8), scales(5, 3), u(5, 2), None, f(5), K=48, N=5, bits=4, block_size=16),
    node("MatMulNBits", f(6, 32), u(5, 2, 8), scales(5, 2), f(5, 2), K=32, N=5, bits=4, block_size=16),
    node("MatMulNBits", f(6, 64), u(8, 2, 32), scales(8, 2), K=64, N=8, bits=8, block_size=32, accuracy_level=4),
    node("MatMulNBits", f(6, 64), u(8, 2, 8), scales(8, 2), K=64, N=8, bits=2, block_size=32),
    node("GatherBlockQuantized", u(5, 16), TOKENS, scales(5, 2), bits=4, block_size=16),
    node("GatherBlockQuantized", u(5, 32), TOKENS, scales(5, 2), u(5, 2), bits=8, block_size=16),
    node("LSTM", *LSTM, i([4, 6]), f(2, 2, 3), f(2, 2, 3), outputs="yhc", hidden_size=3, direction="bidirectional"),
    node("GRU", f(6, 2, 4), f(1, 9, 4), f(1, 9, 3), None, i([6, 2]), outputs="yh", hidden_size=3, direction="reverse"),
]
UNMODELLED = [
    node("FusedConv", f(1, 4, 9), f(3, 4, 3), activation="Relu", shift=1),
    node("FusedGemm", f(3, 4), f(4, 5), activation="Softmax"),
    node("MultiHeadAttention", X, f(2, 9, 16), f(2, 9, 16), unidirectional=1, **HEADS),
    node("MultiHeadAttention", *QKV, None, None, None, *PAST, i([3]), outputs="ykv", **HEADS),
    node("MultiHeadAttention", *QKV, outputs="ykvs", **HEADS),
    node("Attention", X, f(16, 48), f(48), do_rotary=1, own=True, **HEADS),
    grouped(*GROUPED, f(2, 2, 9, 16), f(2, 2, 9, 16), i([5, 5]), i(6)),
    grouped(*ONE_ROW[:5], i([7]), i(9)),
    grouped(*PROMPT, *[None] * 9, i([6, 6])),
    grouped(*PROMPT, sliding_window_cache=1),
    node("MatMulNBits", f(6, 32), u(5, 2, 8), scales(10), None, i([0, 1] * 16), K=32, N=5, bits=4, block_size=16),
]


def named(case):
    return case[0].op_type


@pytest.mark.parametrize("case", NODES, ids=named)
def test_a_converter_gives_what_onnxruntime_does(case):
    ours, native = both_ways(*case)
    assert agree(ours, native(), roughly=CONVERTERS[full_name(case[0])].is_approximate)


@pytest.mark.parametrize("case", UNMODELLED, ids=named)
def test_what_a_converter_does_not_model_is_unknown(case):
    assert both_ways(*case)[0] is None


def test_each_of_onnxruntimes_operators_has_a_node_here():
    """The NCHWc forms depend on the CPU, so test_shipped.py has the optimiser write them."""
    own = {name for name in CONVERTERS if name.rpartition(".")[0] == "com.microsoft"}
    assert own - {full_name(proto) for proto, _ in NODES} == set()
