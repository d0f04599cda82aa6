import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import streamers
import torch
import torch.nn.functional as F
from helpers import run
from onnx import numpy_helper, parser
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from torch import nn
from traced import Apply

import rfcli
from rfcli.frontends.onnx.converters import CONVERTERS, Converter

pytestmark = pytest.mark.usefixtures("project")

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
SHAPE = (1, 4, 48)


def exported(model, *inputs, name="net.onnx", newer=False, is_open=False, **options):
    if is_open:
        options |= {"dynamic_shapes": ({2: "t"},)} if newer else {"dynamic_axes": {"x": {0: "b", 2: "t"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = inputs or (torch.randn(SHAPE),)
        torch.onnx.export(model.eval(), inputs, name, dynamo=newer, verbose=False, **{"input_names": ["x"], **options})
    return name


def written(graph, *functions, opset=18, **tensors):
    """Saves a graph in ONNX's own text form, with these initializers."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "mine": 1]>'
    model = parser.parse_model("\n".join([header, "net " + graph, *functions]))
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(own), name) for name, own in tensors.items())
    onnx.save(model, "net.onnx")
    return "net.onnx"


def facts(report):
    # The newer exporter's linear resize reads one more step at the border, with a weight of 0.
    rules = {own.rule for own in report.findings if own.severity == "error"} - {"edge-leak" * bool(report.lookahead)}
    return report.rf, report.jump, report.holes, report.reach, report.lookahead, report.passed, rules


def left(kernel=3, **options):
    return nn.Sequential(nn.ConstantPad1d((kernel - 1, 0), 0.0), nn.Conv1d(4, 4, kernel, **options))


def attending(diagonal, hide):
    def forward(x, conv):
        x = conv(x).transpose(1, 2)
        allowed = torch.ones(x.shape[1], x.shape[1]).tril(diagonal)
        return (hide(x @ x.transpose(1, 2), allowed).softmax(-1) @ x).transpose(1, 2)

    return Apply(forward, left())


def over_steps(layer):
    return Apply(lambda x, conv, own: own(conv(x).transpose(1, 2))[0].transpose(1, 2), left(), layer)


MODELS = {
    "left": lambda: nn.Sequential(left(), nn.GELU(), nn.BatchNorm1d(4), left(5, stride=2)),
    "centered": lambda: nn.Sequential(left(), nn.Conv1d(4, 4, 3, padding="same", dilation=2)),
    "reflect": lambda: nn.Sequential(nn.ReflectionPad1d((4, 0)), nn.Conv1d(4, 4, 5)),
    "pools": lambda: nn.Sequential(left(), nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2)),
    "transposed": lambda: nn.Sequential(left(4, stride=2), nn.ConvTranspose1d(4, 4, 4, 2, 1)),
    "nearest": lambda: nn.Sequential(left(2, stride=2), nn.Upsample(scale_factor=2)),
    "linear": lambda: nn.Sequential(left(2, stride=2), nn.Upsample(scale_factor=2, mode="linear")),
    "group norm": lambda: nn.Sequential(left(), nn.GroupNorm(2, 4)),
    "running sum": lambda: Apply(lambda x, conv: conv(x).cumsum(-1), left()),
    "lstm": lambda: over_steps(nn.LSTM(4, 4, 2, batch_first=True)),
    "both ways": lambda: over_steps(nn.GRU(4, 4, batch_first=True, bidirectional=True)),
    "filled mask": lambda: attending(0, lambda scores, allowed: scores.masked_fill(allowed == 0, -torch.inf)),
    "added mask": lambda: attending(0, lambda scores, allowed: (scores.tanh() + (1 - allowed) * -1e10) / 2),
    "mask off by one": lambda: attending(1, lambda scores, allowed: scores.masked_fill(allowed == 0, -torch.inf)),
    "mask of zeros": lambda: attending(0, lambda scores, allowed: scores * allowed),
}


@pytest.mark.parametrize(("newer", "is_open"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("name", MODELS)
def test_an_export_gets_the_numbers_and_the_verdict_of_its_module(name, newer, is_open):
    model = MODELS[name]()
    report = rfcli.check(exported(model, newer=newer, is_open=is_open), SHAPE)
    assert facts(report) == facts(rfcli.check(model, SHAPE))
    assert not report.passed or report.to_dict()["cross_check"]["obstacle"] is None


@pytest.mark.parametrize(("name", "rf"), [("resnet50", 427), ("densenet121", 2071)])
@pytest.mark.slow
def test_the_published_fields(name, rf):
    report = rfcli.analyze(LIGHT / f"light_{name}.onnx")
    assert (report.rf, report.jump) == ((rf, rf), (32, 32))


SIGNAL = "(float[1, 4, 48] x) => (float[1, 4, 48] y)"
KERNEL = np.random.default_rng(0).normal(size=(4, 4, 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("body", "tensors"),
    [
        ("c = Conv<pads=[1, 1]>(x, w)\ny = Add(x, c)", {"w": 0 * KERNEL}),
        ("y = Conv<pads=[1, 1]>(x, w)", {"w": np.eye(4, dtype=np.float32)[..., None] * np.float32([0, 1, 0])}),
        ("c = Conv<pads=[1, 1]>(x, w)\nd = Mul(c, g)\ny = Add(x, d)", {"w": KERNEL, "g": np.float32(0)}),
        (
            "c = Conv<pads=[1, 1]>(x, w)\nt = Tanh(g)\nd = Mul(t, c)\ny = Add(x, d)",
            {"w": KERNEL, "g": np.zeros((4, 1), "f")},
        ),
        (
            "c = Conv<pads=[1, 1]>(x, w)\ns = Shape(x)\ne = Expand(g, s)\nd = Mul(c, e)\ny = Add(x, d)",
            {"w": KERNEL, "g": np.float32(0)},
        ),
    ],
    ids=["zeros", "identity", "gate", "squashed gate", "expanded gate"],
)
def test_fresh_weights_hide_no_leak(body, tensors):
    report = rfcli.check(written(f"{SIGNAL} {{ {body} }}", **tensors))
    assert (report.passed, report.lookahead) == (False, 1)


@pytest.mark.parametrize(
    ("body", "tensors"),
    [
        ("k = Mul(w, m)\ny = Conv<pads=[1, 1]>(x, k)", {"w": KERNEL, "m": np.float32([[[1, 1, 0]]])}),
        ("y = Conv<pads=[1, 1]>(x, folded)", {"folded": KERNEL * np.float32([1, 1, 0])}),
        ("y = MatMul(x, m)", {"m": np.triu(np.ones((48, 48), "f"))}),
    ],
    ids=["masked kernel", "folded mask", "triangle"],
)
def test_masks_hold(body, tensors):
    assert rfcli.check(written(f"{SIGNAL} {{ {body} }}", **tensors), layout="NCT").passed


def test_channels_last_is_found_and_a_layout_that_does_not_show_is_asked_for():
    body = "t = Transpose<perm=[0, 2, 1]>(x)\nc = Conv<pads=[2, 0]>(t, w)\ny = Transpose<perm=[0, 2, 1]>(c)"
    report = rfcli.check(written(f"(float[N, 48, 4] x) => (float[N, 48, 4] y) {{ {body} }}", w=KERNEL))
    assert report.passed and report.to_dict()["time_dim"] == 1
    ran = run("check", written(f"{SIGNAL} {{ y = Relu(x) }}"))
    assert ran.status == 2 and "--layout" in ran.err


def test_an_open_length_gets_a_stated_default_and_a_fixed_one_is_kept_to():
    file = exported(left(), is_open=True)
    assert "1,4,128" in run("analyze", file).words and "4×77" in run("analyze", file, "--shape", "1,4,77").out
    assert "does not fit its input x [1, 4, 48]" in run("analyze", exported(left()), "--shape", "1,4,77").err


@pytest.mark.parametrize("node", ["Hardmax(c)", "mine.Secret(c)"])
def test_any_other_operator_is_unknown_by_name(node):
    report = rfcli.check(written(f"{SIGNAL} {{ c = Conv<pads=[2, 0]>(x, w)\ny = {node} }}", w=KERNEL))
    assert [own.rule for own in report.findings] == ["unknown-op"] and node[:-3] in report.findings[0].message


def test_a_row_that_differs_from_onnxruntime_is_unknown(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Tanh", Converter(lambda x: x))
    report = rfcli.check(written(f"{SIGNAL} {{ c = Conv<pads=[2, 0]>(x, w)\ny = Tanh(c) }}", w=KERNEL))
    assert not report.passed and "differs from onnxruntime" in report.findings[0].message


def test_a_recurrence_that_is_written_as_a_loop_with_gates():
    body = """last, y = Scan(h, x) <num_scan_inputs=1, scan_input_axes=[2], scan_output_axes=[2],
        body = b (float[1, 4] s, float[1, 4] a) => (float[1, 4] t, float[1, 4] o) {
            both = Add(s, a)  gate = Sigmoid(both)  kept = Mul(gate, s)  t = Add(kept, gate)  o = Identity(t) }>"""
    report = rfcli.check(written(f"{SIGNAL} {{ {body} }}", h=np.zeros((1, 4), "f")), layout="NCT")
    assert (report.passed, report.reach) == (True, ("past",))


def test_a_local_function():
    function = '<domain: "mine", opset_import: ["": 18]>\nBlock (a, k) => (b) { b = Conv<pads=[1, 1]>(a, k) }'
    assert rfcli.analyze(
        written(f"{SIGNAL} {{ c = mine.Block(x, w)\ny = mine.Block(c, w) }}", function, w=KERNEL)
    ).rf == (5,)


BRANCHES = """y = If(flag) <
    then_branch = a () => (float[1, 4, 48] p) { p = Conv<pads=[2, 0]>(x, w) },
    else_branch = b () => (float[1, 4, 48] q) { q = Conv<pads=[0, 2]>(x, w) }>"""


def test_an_if_follows_a_plain_input_but_not_the_signal():
    graph = f"(float[1, 4, 48] x, int64 sr) => (float[1, 4, 48] y) {{ flag = Equal(sr, wide)\n{BRANCHES} }}"
    file = written(graph, w=KERNEL, wide=np.int64(16000))
    assert [rfcli.check(file, layout="NCT", call_args=own).lookahead for own in ({}, {"sr": 8000})] == [0, 2]
    graph = f"{SIGNAL} {{ m = ReduceMax<keepdims=0>(x)\nflag = Greater(m, low)\n{BRANCHES} }}"
    assert rfcli.check(written(graph, w=KERNEL, low=np.float32(-9)), layout="NCT").reach == ("unknown",)


def test_loop_scan_and_sequences():
    loop = """empty = SequenceEmpty()
        last, all = Loop(turns, , x, empty) <body = b (int64 i, bool c, float[1, 4, 48] h, seq(float[1, 4, 48]) s)
            => (bool d, float[1, 4, 48] g, seq(float[1, 4, 48]) t) {
            d = Identity(c)  g = Conv<pads=[2, 0]>(h, w)  t = SequenceInsert(s, g) }>
        n = SequenceLength(all)  k = Sub(n, turns)  first = SequenceAt(all, k)
        both = ConcatFromSequence<axis=1>(all)  y = Concat<axis=1>(both, first)"""
    report = rfcli.check(
        written(f"(float[1, 4, 48] x) => (float[1, 16, 48] y) {{ {loop} }}", w=KERNEL, turns=np.int64(3)), layout="NCT"
    )
    assert (report.passed, report.rf) == (True, (7,))
    scan = """last, y = Scan(h, x) <num_scan_inputs=1, scan_input_axes=[2], scan_output_axes=[2], {}
        body = b (float[1, 4] s, float[1, 4] a) => (float[1, 4] t, float[1, 4] o) {{ t = Add(s, a)  o = Tanh(t) }}>"""
    for backwards, reach in (("", "past"), ("scan_input_directions=[1], scan_output_directions=[1],", "global")):
        file = written(f"{SIGNAL} {{ {scan.format(backwards)} }}", h=np.zeros((1, 4), "f"))
        assert rfcli.check(file, layout="NCT").reach == (reach,)


@pytest.mark.parametrize(("name", "lookahead"), [("left", 0), ("centered", 2)])
def test_a_quantized_graph(name, lookahead):
    class Reader(CalibrationDataReader):
        batches = iter([{"x": np.random.default_rng(0).normal(size=SHAPE).astype("f")}])

        def get_next(self):
            return next(self.batches, None)

    model = nn.Sequential(left(), nn.ReLU(), left() if name == "left" else nn.Conv1d(4, 4, 5, padding=2))
    quantize_static(exported(model), "small.onnx", Reader())
    report = rfcli.check("small.onnx")
    assert (report.passed, report.lookahead) == (not lookahead, lookahead)


def test_at_a_fixed_length_a_reshape_is_no_transpose_and_a_state_no_signal():
    scrambled = Apply(lambda x, rnn: rnn(x)[0].reshape(1, 4, -1), nn.GRU(4, 4, batch_first=True))
    assert not rfcli.check(exported(scrambled, torch.randn(1, 48, 4))).passed
    assert rfcli.check(exported(nn.LSTM(4, 4, 2, batch_first=True), torch.randn(1, 48, 4))).passed


class Centered(nn.Module):
    def forward(self, x):
        return F.avg_pool1d(x, 3, 1, 1)


@pytest.mark.slow
def test_layers_have_the_graphs_names_and_findings_the_recorded_line():
    file = exported(nn.Sequential(left(), Centered()), newer=True)
    (finding,) = rfcli.check(file).findings
    assert finding.layer in [node.name for node in onnx.load(file).graph.node]
    assert "avg_pool1d" in Path(finding.place.file).read_text().splitlines()[finding.place.line - 1]
    assert rfcli.check(file, layer="0").to_dict()["cross_check"]["runs"] > 0


def step_graph(model, chunk=2, state=streamers.STATE, **options):
    names = [f"s{index}" for index in range(len(state))]
    inputs = (torch.randn(1, 2, chunk), *map(torch.zeros, state))
    return exported(
        model, *inputs, input_names=["x", *names], output_names=["y", *(f"{own}_out" for own in names)], **options
    )


class Delayed(nn.Conv1d):
    def __init__(self):
        super().__init__(2, 2, 3, dilation=10)

    def forward(self, x, past):
        x = torch.cat([past, x], 2)
        return super().forward(x), x[..., -20:]


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_step_graph_is_judged_as_a_whole_stream(chunk):
    report = rfcli.check(step_graph(Delayed(), chunk, [(1, 2, 20)]))
    assert (report.passed, report.rf, report.holes, report.reach) == (True, (21,), (18,), ("local",))


def test_a_recurrent_step_graph_and_pairs_that_the_user_corrects():
    file = step_graph(streamers.Passing())
    report = rfcli.check(file)
    assert (report.passed, report.jump, report.reach) == (True, (2,), ("past",))
    assert "does not fit" in run("check", file, "--state", "s0=s1_out").err
    assert "Did you mean 's0_out'" in run("check", file, "--state", "s0=s0_ou").err


@pytest.mark.parametrize(("bug", "status"), [(None, 0), ("short cache", 1), ("dropped state", 1)])
def test_a_step_graph_against_its_module(bug, status, project):
    torch.manual_seed(5)
    live = streamers.Passing(bug)
    torch.save(live.state_dict(), "w.pt")
    project(
        "model.py",
        "import streamers, torch\ndef net():\n  (m := streamers.Net()).load_state_dict(torch.load('w.pt'))\n  return m",
    )
    assert run("stream", "model.py:net", "--shape", "1,2,64", "--against", step_graph(live)).status == status


def test_a_module_with_random_weights_takes_those_of_the_file(project):
    offline = "class Net(torch.nn.Conv1d):\n    def __init__(self):\n        super().__init__(2, 2, 3, dilation=10)\n"
    forward = "    def forward(self, x):\n        return super().forward(torch.nn.functional.pad(x, (20, 0)))\n"
    project("model.py", f"import torch\n{offline}{forward}def built():\n    return Net()")
    torch.manual_seed(5)
    options = ("--shape", "1,2,64", "--against", step_graph(Delayed(), 4, [(1, 2, 20)]))
    assert [run("stream", f"model.py:{name}", *options).status for name in ("Net", "built")] == [0, 2]


@pytest.mark.slow
def test_every_command_takes_a_file(project):
    file = exported(nn.Sequential(left(), nn.Tanh(), left(3)), is_open=True)
    for command in ("verify", "erf", "show", "tile", "stream", "export", "locate --output 9", "plot -o a.png"):
        assert run(*command.split(), file).status == 0, command
    assert run("compare", file, file, "--fail-on-change").status == 0
    project("pyproject.toml", '[tool.rfcli]\ntargets = ["*.onnx"]')
    assert run("check").out.count("PASS net.onnx") == 1


def test_broken_files_get_one_message(project):
    content = Path(exported(left())).read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    for broken, words in ((content[:200], "cut short"), (b"", "cut short"), (pointer, "git lfs pull")):
        ran = run("check", project("broken.onnx", broken))
        assert ran.status == 2 and words in ran.err and ran.err.count("\n") == 1


def test_external_weights_come_only_from_the_models_folder():
    Path("model").mkdir()
    onnx.save(
        onnx.load(exported(left())), "model/net.onnx", save_as_external_data=True, location="w.bin", size_threshold=0
    )
    assert run("check", "model/net.onnx").status == 0
    shutil.move("model/w.bin", "w.bin")
    assert "w.bin, which is missing" in run("check", "model/net.onnx").err
    model = onnx.load("model/net.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../w.bin"
    Path("model/net.onnx").write_bytes(model.SerializeToString())
    assert "outside its own folder" in run("check", "model/net.onnx").err


def test_without_the_extra_one_line_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    ran = run("check", "net.onnx")
    assert ran.status == 2 and '".[onnx]"' in ran.err and ran.err.count("\n") == 1
