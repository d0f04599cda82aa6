import os
import random
import re
import warnings

import onnx
import pytest
import torch
from helpers import run
from step_graphs import BLOCKS, WIDTH, Cached, Chain, Stateless, exported, exported_chain, measured
from torch import nn

import rfcli

pytestmark = pytest.mark.usefixtures("project")


def assert_as_measured(chain, chunk, hop=None):
    report = rfcli.check(exported_chain(chain, chunk), layout="NCT", hop=hop)
    truth = measured(chain, chunk, hop)
    found = {key: value[0] if isinstance(value := getattr(report, key), tuple) else value for key in truth}
    assert found == truth
    assert report.passed == (truth["lookahead"] == 0)
    assert not report.passed or report.to_dict()["cross_check"]["obstacle"] is None


@pytest.mark.parametrize("chunk", [1, 6])
@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_gets_the_figures_that_brute_force_gives(name, chunk):
    torch.manual_seed(0)
    block = BLOCKS[name]()
    assert_as_measured(Chain([Cached(), block, Cached(2)]), chunk * block.rate.denominator)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RFCLI_FUZZ", 24))))
def test_random_chains_get_the_figures_that_brute_force_gives(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    blocks = [
        BLOCKS[name]() for name in (rng.choice(list(BLOCKS)[:6]), *rng.choices(list(BLOCKS), k=rng.randint(1, 3)))
    ]
    rng.shuffle(blocks)
    chunk = rng.choice([1, 2, 3]) * 2 ** sum(block.rate < 1 for block in blocks)
    assert_as_measured(Chain(blocks, is_flat=seed % 3 == 0), chunk)


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run, self.parts = run, nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.run(self.parts, *inputs)


def graph(run, inputs, outputs, open_dim=None, **parts):
    tensors = {name: shape if torch.is_tensor(shape) else torch.randn(shape) for name, shape in inputs.items()}
    return exported(Net(run, **parts), tensors, outputs.split(), open_dim)


def test_the_layers_inside_keep_their_rows_windows_and_holes():
    chain = Chain([Cached(2, dilation, skip=True) for dilation in (1, 2, 4, 512)])
    report = rfcli.check(exported_chain(chain, 1), target=600)
    convs = [row for row in report.to_dict()["layers"] if row["type"] == "conv"]
    assert [(row["dilation"], row["rf"], row["holes"]) for row in convs] == [
        ([1], [2], [0]),
        ([2], [4], [0]),
        ([4], [8], [0]),
        ([512], [520], [504]),
    ]
    assert [finding.rule for finding in report.findings if finding.severity == "error"] == ["short-field"]


def test_caches_that_are_stacked_in_one_tensor_keep_their_layers():
    def run(parts, x, caches):
        kept = []
        for conv, cache in zip(parts.values(), caches):
            both = torch.cat([cache, x], 2)
            x = conv(both)
            kept.append(both[..., 1:])
        return x, torch.stack(kept)

    convs = {name: nn.Conv1d(2, 2, 4) for name in "abc"}
    rows = rfcli.analyze(graph(run, {"x": (1, 2, 1), "caches": (3, 1, 2, 3)}, "y new_caches", **convs)).to_dict()[
        "layers"
    ]
    assert [row["rf"] for row in rows if row["type"] == "conv"] == [[4], [7], [10]]


@pytest.mark.parametrize(("chunk", "hop"), [(6, 4), (7, 2), (3, 1)])
def test_chunks_that_overlap(chunk, hop):
    front = Stateless(nn.Conv1d(WIDTH, WIDTH, chunk - hop + 1))
    assert_as_measured(Chain([front, Cached(3, 2)]), chunk, hop)


def test_a_right_context_that_is_attended_to_and_dropped():
    class Emformer(BLOCKS["attention"]):
        def forward(self, x, past):
            y, _ = super().forward(x, past)
            return y[..., :4], torch.cat([past, self.project(x[..., :4].transpose(1, 2))], 1)[:, -self.kept :]

    assert_as_measured(Chain([Emformer(5, in_chunks=True)]), 6, 4)


def test_a_hop_must_fit_into_the_chunk_and_needs_a_stream():
    file = exported_chain(Chain([Cached()]), 4)
    assert "--hop 5 is more than a chunk, which has 4" in run("check", file, "--hop", 5).err
    assert "whole number" in run("check", file, "--hop", 0).err
    assert "--hop is for" in run("check", "torch.nn:ReLU", "--shape", "1,2,8", "--hop", 2).err


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("shape", [None, (1, 1, 4)])
def test_an_open_length_is_judged_in_a_long_chunk(both_ways, shape):
    def step(parts, x, h, c):
        y, state = parts["rnn"](x, (h, c))
        return y, *state

    state = (1 + both_ways, 1, 3)
    rnn = nn.LSTM(4, 3, batch_first=True, bidirectional=both_ways)
    file = graph(step, {"x": (1, 5, 4), "h0": state, "c0": state}, "y hn cn", 1, rnn=rnn)
    assert rfcli.check(file, shape).passed == rfcli.check(file, shape, max_lookahead=10_000).passed != both_ways
    assert rfcli.check(file, (1, 8, 4), chunk=8).passed
    if not both_ways:
        assert rfcli.analyze(file, shape).rf == (1,)


def test_a_norm_before_a_flat_waveform_reads_ahead():
    def step(parts, x, cache):
        return parts["up"](parts["norm"](parts["conv"](torch.cat([cache, x], 2))))[:, 0], x[..., -2:]

    for norm, lookahead in ((nn.Tanh(), 0), (nn.GroupNorm(1, 6), 15)):
        parts = {"conv": nn.Conv1d(4, 6, 3), "norm": norm, "up": nn.ConvTranspose1d(6, 1, 4, 4)}
        report = rfcli.check(graph(step, {"mel": (1, 4, 16), "cache": (1, 4, 2)}, "wave cache_out", **parts))
        assert (report.passed, report.lookahead, report.jump) == (not lookahead, lookahead, (0.25,))


def crossed(parts, x, first, second):
    first = torch.cat([first, x], 2)
    second = torch.cat([second, parts["a"](first).tanh()], 2)
    return parts["b"](second), second[..., 1:], first[..., 1:]


@pytest.mark.parametrize(
    ("states", "outputs"), [("enc_cache dec_cache", "y dec_cache_out enc_cache_out"), ("in1 in2", "out0 out1 out2")]
)
def test_states_are_paired_by_name_or_by_use_and_never_by_order(states, outputs):
    inputs = {"x": (1, 4, 1), **dict.fromkeys(states.split(), (1, 4, 4))}
    report = rfcli.check(graph(crossed, inputs, outputs, a=nn.Conv1d(4, 4, 5), b=nn.Conv1d(4, 4, 5)))
    assert (report.passed, report.rf, report.reach) == (True, (9,), ("local",))


def test_the_states_of_unnamed_cells_are_paired_by_use():
    def step(parts, x, first, second):
        first = parts["a"](x, first)
        second = parts["b"](first, second)
        return parts["out"](second), second, first

    cells = {"a": nn.GRUCell(4, 3), "b": nn.GRUCell(3, 3), "out": nn.Linear(3, 2)}
    report = rfcli.check(graph(step, {"in0": (1, 4), "in1": (1, 3), "in2": (1, 3)}, "out0 out1 out2", **cells))
    assert report.passed and "hands out2 to in1 and out1 to in2" in " ".join(report.to_dict()["notes"])


def test_a_cache_with_the_shape_of_the_chunk_is_a_state():
    def step(parts, x, earlier):
        return parts["conv"](torch.cat([earlier, x], 2)), x.clone()

    file = graph(step, {"x": (1, 2, 16), "earlier": (1, 2, 16)}, "y kept", conv=nn.Conv1d(2, 2, 17))
    assert (rfcli.check(file).passed, rfcli.check(file).rf) == (True, (17,))


@pytest.mark.parametrize(
    ("step", "other", "outputs"),
    [
        (lambda parts, x, who: (y := x + who[..., None], y.mean(2)), {"speaker": (1, 2)}, "y embedding"),
        (lambda parts, x, right: (x.tanh(), right.roll(-1, 2)), {"right_in": (1, 2, 8)}, "left_out right_out"),
    ],
    ids=["speaker", "second signal"],
)
def test_a_doubtful_state_is_asked_about(step, other, outputs):
    file, (name,) = graph(step, {"x": (1, 2, 8), **other}, outputs), other
    ran = run("check", file, "--layout", "NCT")
    assert ran.status == 2 and f"--state {name}=none" in " ".join(ran.err.split())
    layouts = ("--layout", "NCT", "--layout", "NC" if name == "speaker" else "NCT")
    assert run("check", file, *layouts, "--state", f"{name}=none").status == (name == "right_in")


def test_the_latency_of_a_hop_of_audio():
    def step(parts, x, h):
        return parts["out"](h := parts["cell"](parts["into"](x), h)), h

    parts = {"into": nn.Linear(480, 8), "cell": nn.GRUCell(8, 8), "out": nn.Linear(8, 480)}
    file = graph(step, {"audio": (1, 480), "state": (1, 8)}, "out state_out", **parts)
    assert rfcli.check(file, layout="NT", max_latency=480).latency == 480
    assert not rfcli.check(file, layout="NT", max_latency=479).passed
    assert "the 480 values of a call taken for one step" in run("check", file).words
    ran = run("check", file, "--rate", "48kHz", "--max-latency", "1ms")
    assert ran.status == 2 and "--layout" in ran.err


def test_a_cache_that_grows_reads_all_the_past_and_one_that_stops_growing_a_window():
    def step(kept, parts, x, past):
        keys = torch.cat([past, parts["key"](x)], 1)
        return (x @ keys.transpose(1, 2)).softmax(-1) @ keys, keys[:, kept]

    for kept, figures in ((slice(None), ((1,), ("past",))), (slice(-5, None), ((6,), ("local",)))):
        model = Net(lambda *given, kept=kept: step(kept, *given), key=nn.Linear(4, 4))
        names = {"input_names": ["x", "past"], "output_names": ["y", "present"]}
        inputs, axes = (torch.randn(1, 1, 4), torch.randn(1, 3, 4)), {"past": {1: "p"}, "present": {1: "q"}}
        torch.onnx.export(model, inputs, "step.onnx", dynamo=False, dynamic_axes=axes, **names)
        report = rfcli.check("step.onnx", layout="NTC")
        assert report.passed and (report.rf, report.reach) == figures


def test_positions_that_a_counter_looks_up_are_no_signal():
    def step(parts, x, cache, offset):
        both = torch.cat([cache, x + parts["table"].weight[offset : offset + 2].T], 2)
        return parts["conv"](both), both[..., 2:], offset + 2

    inputs = {"x": (1, 2, 2), "cache": (1, 2, 2), "offset": torch.tensor(0)}
    report = rfcli.check(
        graph(step, inputs, "y new_cache new_offset", table=nn.Embedding(99, 2), conv=nn.Conv1d(2, 2, 3))
    )
    assert (report.passed, report.rf, report.reach) == (True, (3,), ("local",))


def test_a_ring_buffer_reaches_no_target():
    def step(parts, x, ring, position):
        ring = torch.where(torch.arange(4) == position % 4, x, ring)
        return parts["conv"](ring), ring, position + 1

    inputs = {"x": (1, 2, 1), "buffer": (1, 2, 4), "position": torch.tensor([0])}
    file = graph(step, inputs, "y new_buffer new_position", conv=nn.Conv1d(2, 2, 4))
    assert rfcli.check(file, layout="NCT").passed and not rfcli.check(file, layout="NCT", target=100).passed


def test_an_unknown_operator_on_the_way_through_a_state_is_unknown():
    file = graph(lambda parts, x, cache: (x + cache, x.tanh()), {"x": (1, 2, 3), "cache": (1, 2, 3)}, "y new_cache")
    model = onnx.load(file)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Hardmax"
    onnx.save(model, file)
    assert [finding.rule for finding in rfcli.check(file, layout="NCT").findings] == ["unknown-op"]


@pytest.mark.parametrize(
    "command", ["verify", "erf", "show", "tile", "stream", "export", "locate --output 9", "check --max-rf 9"]
)
def test_every_command_takes_a_step_graph(command):
    assert run(*command.split(), exported_chain(Chain([Cached(), Cached(3, 3)]), 2)).status == 0


@pytest.mark.parametrize("command", ["check", "analyze"])
def test_from_cannot_start_inside_a_step_graph(command):
    file = exported_chain(Chain([Cached(), Cached(3, 3)]), 2)
    conv = next(row["name"] for row in rfcli.analyze(file).to_dict()["layers"] if row["type"] == "conv")
    ran = run(command, file, "--from", conv)
    assert ran.status == 2 and "--from cannot start inside a step graph" in ran.err


def cached(conv, x, cache):
    both = torch.cat([cache, x], 2)
    return conv(both), both[..., -2:]


def attention(y):
    return (y @ y.transpose(1, 2)).softmax(-1) @ y


def behind_a_cache(tail, chunk=8, open_dim=None, **parts):
    def step(parts, x, cache):
        y, cache = cached(parts["conv"], x, cache)
        return tail(parts, y), cache

    inputs = {"x": (1, 3, chunk), "cache": (1, 3, 2)}
    return graph(step, inputs, "y new_cache", open_dim, conv=nn.Conv1d(3, 3, 3), **parts)


OVER_THE_WHOLE_CHUNK = {
    "dense, time first": lambda parts, y: parts["dense"](y).permute(2, 0, 1),
    "dense, then pooled": lambda parts, y: nn.functional.avg_pool1d(parts["dense"](y), 2),
    "dense, then one score a step": lambda parts, y: parts["dense"](y).transpose(1, 2).sum(2, keepdim=True),
    "attention, every other step": lambda parts, y: attention(y.transpose(1, 2))[:, ::2],
    "attention, stacked frames": lambda parts, y: attention(y.transpose(1, 2)).reshape(1, 4, 6),
    "attention, flat": lambda parts, y: attention(y.transpose(1, 2)).flatten(1),
}


@pytest.mark.parametrize("name", OVER_THE_WHOLE_CHUNK)
def test_steps_that_all_read_the_whole_chunk_read_ahead(name):
    report = rfcli.check(behind_a_cache(OVER_THE_WHOLE_CHUNK[name], dense=nn.Linear(8, 8)))
    assert (report.passed, report.causal) == (False, False)


def test_scores_for_a_whole_chunk_are_one_step():
    report = rfcli.check(behind_a_cache(lambda parts, y: parts["dense"](y.mean(2)), dense=nn.Linear(3, 5)))
    assert (report.passed, report.jump, report.rf) == (True, (8,), (10,))


def test_one_step_is_upsampled():
    file = behind_a_cache(lambda parts, y: parts["up"](y).transpose(1, 2).reshape(1, 1, -1), 1, up=nn.Conv1d(3, 16, 1))
    report = rfcli.check(file)
    assert (report.passed, report.rf, report.jump[0] * 16) == (True, (3,), 1)


def test_a_chunk_that_the_user_states_sets_an_open_length():
    file = behind_a_cache(lambda parts, y: attention(y.transpose(1, 2)).transpose(1, 2), open_dim=2)
    assert not rfcli.check(file).passed
    report = rfcli.check(file, chunk=64)
    assert (report.passed, report.rf, report.latency) == (True, (66,), 64)


def test_a_long_chunk_is_long_behind_a_stride_too():
    file = behind_a_cache(
        lambda parts, y: attention(parts["down"](y).transpose(1, 2)).transpose(1, 2),
        640,
        2,
        down=nn.Conv1d(3, 3, 320, 320),
    )
    assert not rfcli.check(file).passed


def test_attention_behind_a_stride_that_leaves_a_remainder_meets_no_budget():
    file = behind_a_cache(
        lambda parts, y: attention(parts["down"](y).transpose(1, 2)).transpose(1, 2), 8, 2, down=nn.Conv1d(3, 3, 6, 6)
    )
    for budget in ({"max_lookahead": 100_000}, {"max_latency": 100_000}):
        assert not rfcli.check(file, (1, 3, 8), **budget).passed


def test_a_window_that_only_a_long_chunk_shows_in_full_meets_its_budget():
    file = behind_a_cache(lambda parts, y: parts["wide"](y), 2, 2, wide=nn.Conv1d(3, 3, 21, padding=10))
    assert rfcli.check(file, (1, 3, 2), max_lookahead=10).passed


def test_outputs_for_the_overlap_are_refused():
    ran = run("check", behind_a_cache(lambda parts, y: y), "--hop", 4)
    assert ran.status == 2 and "overlap" in ran.err


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [("mel f0 cache", "y smooth new_cache"), ("mel_in pitch_in cache_in", "mel_out pitch_out cache_out")],
)
def test_a_second_signal_with_a_result_of_its_own_is_no_state(inputs, outputs):
    def step(parts, x, second, cache):
        (y, cache), smooth = cached(parts["conv"], x, cache), parts["centered"](second)
        return y + smooth, smooth, cache

    shapes = dict(zip(inputs.split(), [(1, 3, 8), (1, 1, 8), (1, 3, 2)]))
    file = graph(step, shapes, outputs, conv=nn.Conv1d(3, 3, 3), centered=nn.Conv1d(1, 1, 3, padding=1))
    assert run("check", file).status == 2
    assert run("check", file, "--state", f"{inputs.split()[1]}=none").status == 1


@pytest.mark.parametrize("shape", [(1, 8), (1, 5, 4), (1, 8, 5)])
def test_an_input_that_may_be_a_signal_needs_a_layout(shape):
    def step(parts, x, second, cache):
        y, cache = cached(parts["conv"], x, cache)
        return y + second.sum(), cache

    file = graph(step, {"x": (1, 3, 8), "second": shape, "cache": (1, 3, 2)}, "y new_cache", conv=nn.Conv1d(3, 3, 3))
    ran = run("check", file)
    assert ran.status == 2 and "may be a signal" in ran.err
    assert run("check", file, "--layout", "second=" + "N".ljust(len(shape), "C")).status == 0


@pytest.mark.parametrize("names", ["audio_buffer speaker cache", "speaker audio cache"])
def test_a_speaker_is_not_taken_for_the_signal(names):
    def step(parts, *given):
        x, speaker = sorted(given[:2], key=torch.Tensor.dim, reverse=True)
        y, cache = cached(parts["conv"], x, given[2])
        return parts["centered"](y) + speaker[..., None], cache

    inputs = {name: {"speaker": (1, 3), "cache": (1, 3, 2)}.get(name, (1, 3, 8)) for name in names.split()}
    file = graph(step, inputs, "y new_cache", conv=nn.Conv1d(3, 3, 3), centered=nn.Conv1d(3, 3, 3, padding=1))
    report = rfcli.check(file)
    assert (report.passed, report.lookahead) == (False, 1)


def time_first(run, inputs, outputs, open_dims, **parts):
    """Exports a graph with these dimensions open. `inputs` maps names to shapes."""
    tensors, names = tuple(map(torch.randn, inputs.values())), {"input_names": list(inputs), "output_names": outputs}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Net(run, **parts).eval(), tensors, "step.onnx", dynamo=False, dynamic_axes=open_dims, **names)
    return "step.onnx"


def recurrent(parts, x, state):
    return parts["gru"](x, state)


def plus_the_last_step(parts, x, state):
    y, state = recurrent(parts, x, state)
    return y + y[-1:], state


def with_the_mean_and_a_sum(parts, x, state):
    return x + x.mean(0) + state, state + x.sum(0, keepdim=True)


def with_the_mean_and_a_cache(parts, x, state):
    return x + x.mean(0) + state, x[-1:]


@pytest.mark.parametrize(
    ("forward", "layers"),
    [
        (recurrent, 1),
        (recurrent, 2),
        (plus_the_last_step, 1),
        (with_the_mean_and_a_sum, 0),
        (with_the_mean_and_a_cache, 0),
    ],
)
def test_a_graph_that_reads_all_of_any_chunk_has_no_holes(forward, layers):
    inputs = {"x": (7, 1, 4), "state": (2 * layers or 1, 1, 4)}
    gru = nn.GRU(4, 4, layers or 1, bidirectional=True)
    file = time_first(forward, inputs, ["y", "new_state"], {"x": {0: "T"}}, gru=gru)
    report = rfcli.check(file, layout="TNC")
    rules = [finding.rule for finding in report.findings]
    assert not report.passed and set(rules) == {"global-mixing"}
    assert forward is not recurrent or rules == ["global-mixing"] * layers


@pytest.mark.parametrize("layout", ["TNC", "TC"])
@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize("is_causal", [True, False])
def test_a_guessed_length_goes_to_the_time_of_the_layout(layout, has_state, is_causal):
    def forward(parts, x, far, *state):
        y, new_state = parts["gru"](x + far, *state)
        return (y, new_state) if state else y

    rows, directions = (1,) * ("N" in layout), 2 - is_causal
    inputs = {"x": (7, *rows, 4), "far": (7, *rows, 4)} | ({"h0": (directions, *rows, 6)} if has_state else {})
    open_dims = {name: dict(enumerate(layout[:-1])) for name in ("x", "far")} | ({"h0": {1: "N"}} if rows else {})
    file = time_first(
        forward, inputs, ["y", "hn"][: 1 + has_state], open_dims, gru=nn.GRU(4, 6, bidirectional=not is_causal)
    )
    ran = run("check", file, "--layout", layout, "--layout", f"far={layout}")
    length, *others = re.search(r"is given the shape ([\d,]+);", ran.words)[1].split(",")
    assert int(length) > 1 and others == [*map(str, rows), "4"]
    assert ran.status == (0 if is_causal else 1)


def test_a_time_first_chunk_takes_the_stated_length_and_batch():
    open_dims = {"x": {0: "T", 1: "N"}, "h0": {1: "N"}}
    file = time_first(recurrent, {"x": (7, 1, 4), "h0": (1, 1, 6)}, ["y", "hn"], open_dims, gru=nn.GRU(4, 6))
    ran = run("check", file, "--layout", "TNC", "--chunk", 12)
    assert ran.status == 0 and "the shape 12,1,4;" in ran.words
    assert run("check", file, "--layout", "TNC", "--shape", "5,3,4").status == 0
