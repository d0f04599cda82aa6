"""Files as they ship: what onnxruntime's optimiser and quantisers make of causal models, and of their leaking twins."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import run
from onnx import numpy_helper, parser
from onnxruntime import GraphOptimizationLevel, quantization
from onnxruntime.quantization import QuantFormat, QuantType
from torch import nn
from traced import Apply

import rfcli
from rfcli.frontends.onnx.converters import CONVERTERS
from rfcli.frontends.onnx.file import full_name

pytestmark = pytest.mark.usefixtures("project")


def exported(model, example, axes=None, name="net.onnx"):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": axes or {}}, "opset_version": 17}
        torch.onnx.export(model.eval(), (example,), name, **options)
    return name


def written(graph, opset=21, **tensors):
    """Saves a graph in ONNX's own text form, with these initializers."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> net {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(own), name) for name, own in tensors.items())
    onnx.save(model, "net.onnx")
    return "net.onnx"


def operators(file):
    return {full_name(node) for node in onnx.load(file).graph.node}


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def convolutions(ahead):
    def forward(x, first, second):
        y = first(F.pad(x, (2 - ahead, ahead))).relu()
        y = F.leaky_relu(second(F.pad(y, (4, 0)))) + y
        return torch.cat([F.avg_pool1d(F.pad(y, (1, 0)), 2, 1), y * y.sigmoid()], 1)

    return Apply(forward, nn.Conv1d(4, 8, 3), nn.Conv1d(8, 8, 3, dilation=2)), torch.randn(1, 4, 48), "NCT"


def spectrograms(ahead):
    def forward(x, first, depthwise, last):
        y = first(F.pad(x, (2 - ahead, ahead, 1, 1))).relu()
        y = F.max_pool2d(depthwise(F.pad(y, (2, 0))).tanh(), (2, 1))
        return F.interpolate(F.avg_pool2d(last(y) + y, (2, 1)), scale_factor=(2, 1))

    layers = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, (1, 3), groups=32), nn.Conv2d(32, 32, 1)
    return Apply(forward, *layers), torch.randn(1, 3, 8, 32), "NCFT"


def recurrence(ahead):
    def forward(x, rnn, dense):
        y = rnn(x)[0]
        return dense(y.flatten(0, 1)).tanh().unflatten(0, y.shape[:2])

    rnn = nn.LSTM(16, 16, batch_first=True, bidirectional=bool(ahead))
    return Apply(forward, rnn, nn.Linear(16 + 16 * ahead, 4)), torch.randn(1, 24, 16), "NTC"


def transformer(ahead):
    def forward(x, projection, norm, up, down):
        q, k, v = projection(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        hidden = torch.ones(24, 24).triu(1 + ahead) > 0
        weights = (q @ k.transpose(-1, -2) / 4).masked_fill(hidden, -torch.inf).softmax(-1)
        y = norm(x + (weights @ v).transpose(1, 2).flatten(2))
        return down(F.gelu(up(y)))

    layers = nn.Linear(32, 96), nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 4)
    return Apply(forward, *layers), torch.randn(1, 24, 32), "NTC"


def optimised(file, level=GraphOptimizationLevel.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.optimized_model_filepath = f"fast_{file}"
    onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return f"fast_{file}"


def for_this_cpu(file):
    return optimised(file, GraphOptimizationLevel.ORT_ENABLE_ALL)


def statically(file, example, form=QuantFormat.QOperator, **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": example.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(file, "small.onnx", Reader(), form, activation_type=QuantType.QUInt8, **options)
    return "small.onnx"


def dynamically(file):
    quantization.quantize_dynamic(file, "small.onnx", weight_type=QuantType.QUInt8)
    return "small.onnx"


def in_four_bits(file):
    nbits = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    quantizer = nbits.MatMulNBitsQuantizer(onnx.load(file), block_size=16, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, "small.onnx")
    return "small.onnx"


WITHOUT_SOFTMAX = {"op_types_to_quantize": ["MatMul", "Gemm"], "extra_options": {"MatMulConstBOnly": True}}
TOOLS = {
    "optimised": lambda file, example: optimised(file),
    "for this CPU": lambda file, example: for_this_cpu(file),
    "QOperator": lambda file, example: statically(file, example, per_channel=True),
    "QOperator for this CPU": lambda file, example: for_this_cpu(statically(file, example)),
    "QDQ optimised": lambda file, example: optimised(statically(file, example, QuantFormat.QDQ)),
    "products": lambda file, example: statically(file, example, **WITHOUT_SOFTMAX),
    "four bits": lambda file, example: optimised(in_four_bits(file)),
}
SHIPPED = [
    *((convolutions, tool) for tool in ("optimised", "QOperator", "QOperator for this CPU", "QDQ optimised")),
    *((spectrograms, tool) for tool in ("for this CPU", "QOperator for this CPU")),
    *((recurrence, tool) for tool in ("optimised", "QOperator")),
    *((transformer, tool) for tool in ("optimised", "products", "four bits")),
]


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize(("build", "tool"), SHIPPED)
def test_a_shipped_file_gets_the_numbers_and_the_verdict_of_its_module(build, tool, ahead):
    model, example, layout = build(ahead)
    file = TOOLS[tool](exported(model, example), example)
    assert operators(file) - operators("net.onnx")
    ours, theirs = (rfcli.check(target, tuple(example.shape), layout=layout) for target in (file, model))
    assert (ours.passed, ours.rf, ours.reach, ours.lookahead) == (not ahead, theirs.rf, theirs.reach, theirs.lookahead)
    assert {finding.rule for finding in errors(ours)} == {finding.rule for finding in errors(theirs)}


@pytest.mark.parametrize("build", [convolutions, recurrence])
def test_the_layout_shows_in_quantized_operators(build):
    model, example, layout = build(0)
    file = for_this_cpu(statically(exported(model, example), example))
    assert f"time is dimension {layout.index('T')}" in run("check", file).words


def test_the_blocked_operators_that_the_optimiser_writes():
    def forward(x, first, second):
        y = first(x.permute(0, 3, 1, 2))
        y = F.interpolate(F.avg_pool2d(F.max_pool2d(y, 2), 2), scale_factor=2, mode="bilinear")
        y = second(y).relu()
        return y.permute(0, 2, 3, 1), F.adaptive_avg_pool2d(y, 1)

    model, shape = Apply(forward, nn.Conv2d(20, 32, 3), nn.Conv2d(32, 20, (3, 1))), (1, 34, 34, 20)
    file = for_this_cpu(exported(model, torch.randn(shape)))
    if not any("nchwc" in name for name in operators(file)):
        pytest.skip("onnxruntime has no blocked operators for this CPU")
    assert operators(file) <= CONVERTERS.keys()
    assert rfcli.analyze(file, shape, layout="NHWC").rf == rfcli.analyze("net.onnx", shape, layout="NHWC").rf


@pytest.mark.parametrize("optimise", [False, True])
@pytest.mark.parametrize("build", [convolutions, recurrence, transformer])
def test_dynamic_quantization_fails_a_causal_model_with_one_finding(build, optimise):
    model, example, layout = build(0)
    file = dynamically(exported(model, example))
    file = optimised(file) if optimise else file
    session, louder = onnxruntime.InferenceSession(file), example.clone()
    louder.movedim(layout.index("T"), 0)[-1] *= 10
    before, after = (session.run(None, {"x": x.numpy()})[0].take(0, layout.index("T")) for x in (example, louder))
    assert (before != after).any()

    report = rfcli.check(file, layout=layout)
    (finding,) = errors(report)
    places = [node for node in onnx.load(file).graph.node if node.op_type.startswith("DynamicQuantize")]
    assert not report.passed and "dynamic quantization" in finding.message and "quantize_static" in finding.help
    assert f"{len(places) - 1} more layer" in finding.message


def test_the_one_finding_hides_no_other():
    model, example, _ = convolutions(1)
    file = dynamically(exported(model, example))
    first = next(finding for finding in errors(rfcli.check(file, layout="NCT")) if finding.rule == "global-mixing")
    assert (
        "dynamic quantization"
        in run("check", file, "--layout", "NCT", "--ignore", f"global-mixing:{first.layer}").words
    )
    assert "future-padding" in run("check", file, "--layout", "NCT").words


def test_dynamic_quantization_of_one_step_at_a_time_is_causal():
    graph = """(float[1, {0}, 4] x, float[1, 1, 4] state) => (float[1, {0}, 4] y, float[1, 1, 4] new_state) {{
        mixed = Add(x, state)
        y = com.microsoft.DynamicQuantizeMatMul(mixed, w, scale)
        new_state = ReduceMean<axes = [1]>(y)
    }}"""
    weights = {"w": np.arange(16, dtype=np.int8).reshape(4, 4), "scale": np.float32(0.01)}
    verdicts = [rfcli.check(written(graph.format(steps), 17, **weights), layout="NTC").passed for steps in (1, 8)]
    assert verdicts == [True, False]


@pytest.mark.parametrize("quantize", [lambda file, example: in_four_bits(file), TOOLS["products"]])
def test_a_quantized_weight_of_zeros_hides_no_leak(quantize):
    model, example = Apply(lambda x, dense: x + dense(x.flip(1)), nn.Linear(16, 16, bias=False)), torch.randn(1, 24, 16)
    nn.init.zeros_(next(model.parameters()))
    assert not rfcli.check(quantize(exported(model, example), example), layout="NTC").passed


SEQUENCE = "(float[1, T, 32] x) => (float[1, T, 32] y)"
WITH_PAST = """(float[B, T, 32] x, int64[B, total] attention_mask,
    float[B, 2, P, 16] past_key, float[B, 2, P, 16] past_value)
    => (float[B, T, 32] y, float[B, 2, total, 16] present_key, float[B, 2, total, 16] present_value) {{
    count = ReduceSum(attention_mask, one)
    last = Sub(count, one)
    last_keys = Cast<to = 6>(last)
    shape = Shape<start = 1>(attention_mask)
    length = Cast<to = 6>(shape)
    y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2, {}>(
        x, x, x, past_key, past_value, last_keys, length)
}}"""
STEP = """(float[1, T, 32] x, float[1, 2, P, 16] past_key, float[1, 2, P, 16] past_value)
    => (float[1, T, 32] y, float[1, 2, total, 16] present_key, float[1, 2, total, 16] present_value) {{
    before = Shape<start = 2, end = 3>(past_key)
    steps = Shape<start = 1, end = 2>(x)
    both = Add(before, steps)
    length = Cast<to = 6>(both)
    last = Sub(both, one)
    last_keys = Cast<to = 6>(last)
    y, present_key, present_value = com.microsoft.{}
}}"""
GROUPED = "GroupQueryAttention<num_heads = 2, kv_num_heads = 2, {}>(x, x, x, past_key, past_value, last_keys, length)"
HEADS = "MultiHeadAttention<num_heads = 2, unidirectional = {}>(x, x, x, , , , past_key, past_value)"
STANDARD = SEQUENCE + "{{ y = Attention<q_num_heads = 2, kv_num_heads = 2, {}>(x, x, x) }}"
FUSED = SEQUENCE + "{{ y = com.microsoft.Attention<num_heads = 2, unidirectional = {}>(x, w, b) }}"


@pytest.mark.parametrize(
    ("graph", "passed", "rf"),
    [
        (STANDARD.format("is_causal = 1, left_window_size = 3, softcap = 5.0"), True, 4),
        (STANDARD.format("left_window_size = 3, right_window_size = 0"), True, 4),
        (STANDARD.format("left_window_size = 3, right_window_size = 1"), False, 5),
        (STANDARD.format("is_causal = 1, softcap = 5.0"), True, None),
        (STANDARD.format("softcap = 5.0"), False, None),
        (FUSED.format(1), True, None),
        (FUSED.format(0), False, None),
        (WITH_PAST.format("local_window_size = 5, softcap = 5.0, smooth_softmax = 1"), True, 5),
        (WITH_PAST.format("causal = 1"), True, None),
        (WITH_PAST.format("causal = 0"), False, None),
        (STEP.format(GROUPED.format("local_window_size = 5")), True, 5),
        (STEP.format(GROUPED.format("causal = 0")), False, None),
        (STEP.format(HEADS.format(1)), True, None),
        (STEP.format(HEADS.format(0)), False, None),
    ],
    ids=range(14),
)
def test_attention(graph, passed, rf):
    weights = {"w": torch.randn(32, 96).numpy() / 6, "b": torch.randn(96).numpy(), "one": np.array([1])}
    report = rfcli.check(written(graph, 25 if " Attention" in graph else 21, **weights))
    assert report.passed == passed and (rf is None or report.rf == (rf,))
    assert {finding.rule for finding in errors(report)} <= {"future-padding", "global-mixing"}


def test_a_length_that_the_signal_decides_reads_ahead():
    graph = WITH_PAST.format("causal = 1").replace(
        "count = ReduceSum(attention_mask, one)",
        """loudest = ReduceMax<keepdims = 0>(x, two) is_loud = Greater(loudest, level) flags = Cast<to = 7>(is_loud)
        real = Mul(flags, attention_mask) count = ReduceSum(real, one)""",
    )
    assert not rfcli.check(written(graph, one=[1], two=[2], level=np.float32(-9))).passed


DRAWS = [
    "noise = RandomNormalLike<scale = 2.0>(x)",
    "noise = RandomUniformLike(x)",
    "noise = RandomNormal<shape = [1, 4, 48]>()",
    "noise = RandomUniform<shape = [4, 1], low = 1.0, high = 2.0>()",
    "chances = Sigmoid(x) noise = Bernoulli(chances)",
    """rows = Squeeze(x, zero) logits = Transpose(rows) classes = Multinomial(logits) row = Transpose(classes)
    noise = Cast<to = 1>(row)""",
]
NOISY = "(float[1, 4, 48] x) => (float[1, 4, 48] y) {{ {} noisy = Mul(x, noise) y = Conv<pads = {}>(noisy, w) }}"


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("draw", DRAWS, ids=range(len(DRAWS)))
def test_a_random_draw_is_neither_a_leak_nor_a_cover_for_one(draw, ahead):
    file = written(NOISY.format(draw, [2 - ahead, ahead]), w=torch.randn(4, 4, 3).numpy(), zero=np.array([0]))
    report = rfcli.check(file, layout="NCT")
    assert (report.passed, report.rf, report.lookahead) == (not ahead, (3,), ahead)
    assert ahead or report.to_dict()["cross_check"]["obstacle"] is None


def test_a_draw_that_is_almost_always_zero_is_no_mask():
    graph = """(float[1, 4, 48] x) => (float[1, 4, 48] y) {
        gate = Bernoulli(rare) later = Conv<pads = [0, 2]>(x, w) gated = Mul(later, gate) y = Add(x, gated)
    }"""
    assert not rfcli.check(written(graph, w=torch.randn(4, 4, 3).numpy(), rare=np.float32([1e-6]))).passed


@pytest.mark.parametrize(("direction", "passed"), [("forward", True), ("reverse", False)])
def test_an_lstm_with_the_lengths_of_its_rows(direction, passed):
    graph = f"""(float[T, batch, 4] x, int32[batch] lengths) => (float[T, 1, batch, 3] y) {{
        y = LSTM<hidden_size = 3, direction = "{direction}">(x, w, r, , lengths)
    }}"""
    report = rfcli.check(written(graph, w=torch.randn(1, 12, 4).numpy(), r=torch.randn(1, 12, 3).numpy()))
    assert [finding.rule for finding in errors(report)] == ["global-mixing"] * (not passed)


@pytest.mark.parametrize(("pads", "passed"), [([0, 2], True), ([2, 0], False)])
def test_a_convolution_between_two_reversals(pads, passed):
    graph = f"""(float[1, 48, 4] x) => (float[1, 48, 4] y) {{
        a = ReverseSequence<batch_axis = 0, time_axis = 1>(x, lengths)
        b = Transpose<perm = [0, 2, 1]>(a) c = Conv<pads = {pads}>(b, w) d = Transpose<perm = [0, 2, 1]>(c)
        y = ReverseSequence<batch_axis = 0, time_axis = 1>(d, lengths)
    }}"""
    report = rfcli.check(written(graph, w=torch.randn(4, 4, 3).numpy(), lengths=np.array([48])), layout="NTC")
    assert report.passed == passed


@pytest.mark.parametrize(("start", "first", "lookahead"), [(2, 0, 0), (0, 2, 2)])
def test_steps_that_are_written_into_a_buffer(start, first, lookahead):
    graph = """(float[1, 48, 4] x) => (float[1, 48, 4] y) {
        part = Slice(x, first, last, axis) y = TensorScatter(blank, part, start)
    }"""
    numbers = {"start": [start], "first": [first], "last": [first + 46], "axis": [1]}
    report = rfcli.check(written(graph, 24, blank=np.zeros((1, 48, 4), "f"), **numbers), layout="NTC")
    assert (report.passed, max(report.lookahead, 0)) == (not lookahead, lookahead)


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("axes", [{0: "time"}, {0: "steps", 1: "batch"}, {1: "batch"}])
@pytest.mark.parametrize("tokens", [False, True])
def test_an_rnn_has_time_first_by_default(axes, both_ways, tokens):
    first, example = (nn.Embedding(9, 4), torch.ones(20, 3).long()) if tokens else (nn.Tanh(), torch.randn(20, 3, 4))
    model = Apply(lambda x, first, rnn: rnn(first(x))[0], first, nn.GRU(4, 4, bidirectional=both_ways))
    ran = run("check", exported(model, example, axes))
    assert ran.status == both_ways and "time is dimension 0" in ran.words


@pytest.mark.parametrize("axes", [{0: "batch", 1: "time"}, {1: "time"}, {0: "num_utts", 1: "frames"}, {}])
def test_an_rnn_that_runs_along_the_batch_does_not_pass(axes):
    model = Apply(lambda x, rnn: rnn(x)[0], nn.GRU(4, 4))
    assert run("check", exported(model, torch.randn(4, 20, 4), axes)).status != 0


def in_a_cache(location="w.bin"):
    """Lays a model with external weights out as Hugging Face's cache does."""
    model = onnx.load(exported(*convolutions(0)[:2]))
    for folder in ("blobs", "snapshot/onnx"):
        Path(folder).mkdir(parents=True)
    onnx.save(model, "net.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    model = onnx.load("net.onnx", load_external_data=False)
    for stored in model.graph.initializer:
        stored.external_data[0].value = location
    Path("blobs/1a").write_bytes(model.SerializeToString())
    Path("w.bin").rename("blobs/2b")
    Path("snapshot/onnx/net.onnx").symlink_to("../../blobs/1a")
    Path("snapshot/onnx/w.bin").symlink_to("../../blobs/2b")
    return "snapshot/onnx/net.onnx"


def test_external_weights_open_in_hugging_faces_cache():
    ran = run("check", in_a_cache())
    assert ran.status == 0 and "cross-checked" in ran.words


def test_a_model_cannot_name_a_file_by_its_path_in_the_cache():
    assert "outside its own folder" in run("check", in_a_cache("../../blobs/2b")).err


@pytest.mark.parametrize("model_is_a_link", [False, True])
def test_a_link_to_any_other_folder_is_not_followed(model_is_a_link):
    file, weights = Path(in_a_cache()), Path("snapshot/onnx/w.bin")
    weights.unlink()
    weights.symlink_to(Path("blobs/2b").rename("elsewhere.bin").resolve())
    if not model_is_a_link:
        Path("blobs/1a").replace(file)
    assert "outside its own folder" in run("check", file).err


@pytest.mark.parametrize(
    ("graph", "options", "named"),
    [
        ("(float[1, 4, 100000000000] x) => (float y) { y = Relu(x) }", (), "input x"),
        ("(float[1, 4000000000000, 4000000000000, T] x) => (float y) { y = Relu(x) }", (), "input x"),
        ("(float[1, 100000000, T] x) => (float y) { y = Relu(x) }", (), "input x"),
        ("(float[1, 4, 8] x, float[1, 4, 5000000000] cache) => (float y) { y = Add(x, cache) }", (), "input cache"),
        ("(float[1, 4, T] x) => (float y) { y = Relu(x) }", ("--shape", "1,4,90000000"), "input x"),
        ("(float[1, 4, T] x) => (float y) { y = Pad(x, pads) }", (), "value y"),
        ("(float[1, 4, 1] x) => (float y) { zeros = ConstantOfShape(sizes) y = Add(x, zeros) }", (), "value zeros"),
        ("(float[1, 1, T] x) => (float y) { y = Tile(x, sizes) }", (), "value y"),
    ],
    ids=range(8),
)
def test_huge_dimensions_get_one_message(graph, options, named):
    ran = run("check", written(graph, pads=[0, 0, 10**10, 0, 0, 0], sizes=[1, 4, 10**10]), *options)
    assert ran.status == 2 and f"{named} has the shape" in " ".join(ran.err.split()) and not ran.out
