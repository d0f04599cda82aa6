import json
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, errors, run
from step_graphs import exported
from torch import nn

import rfcli
from rfcli.frontends.onnx.loader import onnx_model
from rfcli.model.options import TraceOptions
from rfcli.model.stepwise import Stepwise, TimeDim

pytestmark = pytest.mark.usefixtures("project")
SHAPE = (1, 2, 64)


class Net(nn.Module):
    def __init__(self, run, *parts):
        super().__init__()
        self.run, self.parts = run, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.run(*self.parts, *inputs)


def conv(*args, **options):
    return nn.Conv1d(2, 2, *args, **options)


def padded(mode):
    return Net(lambda layer, x: layer(F.pad(x, (3, 0), mode)), conv(4))


def attended(first):
    def attend(layer, x):
        rows = layer(x).transpose(1, 2)[:, None]
        return F.scaled_dot_product_attention(rows, rows, rows, is_causal=True)[:, 0]

    return Net(attend, first)


def recurrent(first):
    return Net(lambda layer, gru, x: gru(layer(x).transpose(1, 2))[0], first, nn.GRU(2, 3, batch_first=True))


def written(model, shape=SHAPE, layout="NCT", **options):
    rfcli.streaming(model.eval(), shape, layout=layout, **options).export("step.onnx")
    return "step.onnx"


def with_entries(file, **entries):
    """Sets entries of the metadata, to text as it is or to JSON. None removes one."""
    model = onnx.load(file)
    properties = {entry.key: entry.value for entry in model.metadata_props}
    for name, value in entries.items():
        properties[f"rfcli.{name}"] = value if value is None or isinstance(value, str) else json.dumps(value)
    onnx.helper.set_model_props(model, {key: value for key, value in properties.items() if value is not None})
    onnx.save(model, "edited.onnx")
    return "edited.onnx"


def worst_lookahead(report):
    return report.analysis.lookahead_in_eval


def figures(report):
    return report.rf, report.jump, report.holes, report.reach, worst_lookahead(report), report.causal


# Each model has its lookahead, its hop and its delay in samples, worked out by hand.
MODELS = {
    "causal": (lambda: padded("constant"), 0, 1, 0),
    "unpadded": (lambda: conv(3, dilation=2), 0, 1, 4),
    "centred": (lambda: conv(5, padding=2), 2, 1, 2),
    "unpadded stride": (lambda: conv(7, 4), 0, 4, 4),
    "centred stride": (lambda: conv(7, 4, 3), 3, 4, 0),
    "longer output": (lambda: conv(3, padding=4), 4, 1, 0),
    "overlap-add": (lambda: nn.Sequential(conv(8, 4), nn.ConvTranspose1d(2, 2, 8, 4)), 7, 4, 4),
    "replicated": (lambda: padded("replicate"), 0, 1, 0),
    "reflection before a recurrence": (lambda: recurrent(padded("reflect")), 3, 1, 3),
    "reflection before attention": (lambda: attended(padded("reflect")), 3, 1, 3),
    "centred before attention": (lambda: attended(conv(5, padding=2)), 2, 1, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("hops", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_a_file_has_the_figures_of_its_model(name, hops):
    make, lookahead, hop, delay = MODELS[name]
    model = make().eval()
    file = written(model, chunk=hops * hop)
    report = rfcli.check(file)
    assert figures(report) == figures(rfcli.check(model, SHAPE, layout="NCT"))
    assert (worst_lookahead(report), report.passed) == (lookahead, not lookahead)
    assert report.latency == hops * hop + delay
    within = rfcli.check(file, max_latency=report.latency)
    assert within.passed and within.to_dict()["cross_check"]["obstacle"] is None


def test_one_note_gives_the_hop_the_delay_and_the_warm_up():
    (note,) = rfcli.check(written(conv(7, 4))).network.notes
    assert "a hop of 4, a delay of 1 and a warm-up of 0" in note


def test_a_reflection_that_the_file_replaces_with_zeros_is_no_leak():
    report = rfcli.check(written(padded("reflect")))
    assert (report.passed, report.rf, report.latency) == (True, (4,), 1)


@pytest.mark.slow
def test_a_reflection_that_the_file_waits_for_is_a_leak_at_the_border():
    report = rfcli.check(written(attended(padded("reflect")), chunk=8))
    assert errors(report.to_dict()) == [("edge-leak", "output.aligned")] and worst_lookahead(report) == 3


@pytest.mark.slow
def test_a_start_up_that_is_too_long_to_trace_is_unknown(monkeypatch):
    monkeypatch.setattr("rfcli.frontends.pytorch.trace.stateful.start_up._MOST_NODE_RUNS", 10)
    assert rfcli.check(written(attended(padded("reflect")))).causal is None


def test_the_running_graph_is_cropped_to_the_offline_result():
    model, x = conv(5, padding=2), torch.randn(1, 2, 10)
    stream = onnx_model(written(model, chunk=4), TraceOptions())[0].model
    result = Stepwise(stream.step, stream.chunking, {"output": TimeDim(2)})(chunk=x)["output"]
    torch.testing.assert_close(result, model(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["centred", "centred stride", "overlap-add", "reflection before attention"])
def test_the_running_graph_bears_the_figures_out(name):
    assert "AGREES" in run("verify", written(MODELS[name][0]())).words


@pytest.mark.slow
def test_two_outputs_and_two_rows():
    def both(first, second, x):
        return first(x), second(x).transpose(1, 2)

    file = written(Net(both, conv(5, padding=2), conv(4, 2)), (2, 2, 64))
    outputs = rfcli.check(file).to_dict()["outputs"]
    assert [(each["rf"], each["jump"], each["lookahead"]) for each in outputs] == [([5], [1], 2), ([4], [2], 0)]


@pytest.mark.slow
def test_a_further_input_is_a_signal_only_if_the_metadata_says_so():
    class Styled(nn.Conv1d):
        def forward(self, x, style, state):
            return super().forward(x) * style.mean(-1, keepdim=True) + state[..., 2:]

    report = rfcli.check(written(Styled(2, 2, 2, dilation=2), [SHAPE, (1, 2, 1), SHAPE], ["NCT", "NCC", "NCT"]))
    assert (report.passed, report.rf, report.latency, len(report.network.notes)) == (True, (3,), 3, 1)


def test_tokens():
    model = Net(lambda table, layer, x: layer(table(x).transpose(1, 2)), nn.Embedding(50, 2), conv(3, padding=1))
    report = rfcli.check(written(model, (1, 32), "NT", dtype="int64"))
    assert (report.rf, report.lookahead, report.latency) == ((3,), 1, 2)


@pytest.mark.slow
def test_against_takes_the_states_from_the_metadata():
    source = "import torch\n\ndef net():\n    torch.manual_seed(0)\n    return torch.nn.Conv1d(2, 2, 5, padding=2)\n"
    Path("model.py").write_text(source)
    torch.manual_seed(0)
    ran = run("stream", "model.py:net", "--shape", "1,2,64", "--against", written(conv(5, padding=2)))
    assert ran.status == 0 and "2 outputs late" in ran.words


def test_options_win():
    file = written(conv(5, padding=2), chunk=2)
    assert rfcli.check(file, layout="NCT").lookahead == 2
    assert "no delay of its outputs is undone" in rfcli.check(file, layout="NTC").network.notes[0]
    as_a_plain_input = rfcli.analyze(file, state={"state_0": "none"}, layout={"state_0": "NCC"}, pick="output")
    assert as_a_plain_input.rf == (2,)


def lengths(shortest=(0,), advance=1, extra=(0, 1)):
    return {"output": {"shortest": shortest, "advance": advance, "extra": extra}}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"format": 2, "hop": "changed"}, "has format 2, and the newest that this rfcli reads is 1"),
        ({"format": None}, "damaged: rfcli.format"),
        ({"hop": "{"}, "damaged: rfcli.hop"),
        ({"hop": 0}, "damaged: rfcli.hop"),
        ({"states": None}, "damaged: rfcli.states"),
        ({"delay": {}}, "damaged: rfcli.delay"),
        ({"layouts": {"chunk": "NCC"}}, "damaged: rfcli.layouts"),
        ({"lengths": lengths(shortest=())}, "damaged: rfcli.lengths"),
        ({"layouts": {"audio": "NCT"}}, "the graph has no input 'audio'"),
        ({"layouts": {"chunk": "NT"}}, "cannot have the layout NT"),
        ({"states": {"state_0": "next_state_0"}}, "leaves out the input 'counter'"),
        ({"states": {"state_0": "gone", "counter": "next_counter"}}, "the graph has no output 'gone'"),
        ({"states": {"state_0": "next_counter", "counter": "next_state_0"}}, "cannot be the next value"),
        ({"hop": 3}, "does not take a hop of 3"),
        ({"time_dims": {"output": 3}}, "has no dimension 3"),
        ({"time_dims": {"output": 1}}, "has 2 steps in a call, and not 1"),
        ({"delay": {"output": 10**12}}, "cannot have that length"),
        ({"lengths": lengths(shortest=(9,))}, "cannot have that length"),
    ],
)
def test_metadata_that_is_damaged_or_does_not_fit_is_an_error(entries, message):
    ran = run("check", with_entries(ROOT / "tests/stored/step_graph_format_1.onnx", **entries))
    assert ran.status == 2 and message in ran.err


def test_a_file_of_format_1_still_opens():
    """It holds the step of `Conv1d(2, 2, 5, padding=2)`."""
    report = rfcli.check(str(ROOT / "tests/stored/step_graph_format_1.onnx"))
    assert (report.rf, report.lookahead, report.latency) == ((5,), 2, 3)


def leaky_step(**entries):
    """Writes a centred convolution within chunks of 4, with metadata."""
    stated = {"format": 1, "hop": 4, "layouts": {"x": "NCT"}, "states": {}, "time_dims": {"output": 2}}
    stated |= {"delay": {"output": 0}, "warm_up": {"output": 0}, "lengths": lengths()}
    return with_entries(exported(conv(3, padding=1), {"x": torch.randn(1, 2, 4)}, ["output"]), **stated | entries)


@pytest.mark.parametrize(("delay", "shortest", "extra"), [(0, 0, 0), (3, 0, 0), (3, 3, 3), (8, 8, 8)])
def test_no_delay_and_no_length_hides_a_leak_within_the_chunk(delay, shortest, extra):
    report = rfcli.check(leaky_step(delay={"output": delay}, lengths=lengths((shortest,), extra=(extra, 1))))
    assert not report.passed and report.lookahead == 1 + delay - extra and report.latency >= 4 + delay


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"lengths": lengths((1,), extra=(1, 1))}, "cannot have that length with a delay of 0"),
        ({"lengths": lengths(advance=4), "time_dims": {"output": 0}}, "read ahead along dimension 2"),
    ],
)
def test_metadata_that_would_hide_a_leak_is_an_error(entries, message):
    with pytest.raises(rfcli.RfcliError, match=message):
        rfcli.check(leaky_step(**entries))
