"""What a generated stream promises its caller: its figures, its inputs and outputs, its errors and its limits."""

import copy
import gc
import tracemalloc

import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import CONFIGS, run
from streamed import assert_close, assert_equals_offline, onnx_step
from torch import nn
from traced import Apply, C, Left, over_steps

import rfcli

SHAPE = (1, C, 64)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def stack():
    return nn.Sequential(Left(3), nn.Tanh(), Left(4, stride=2), nn.Tanh(), Left(3, dilation=5)).eval()


def all_the_past():
    return over_steps(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True))


@pytest.fixture(scope="module")
def model():
    return stack()


@pytest.fixture
def live(model):
    return rfcli.streaming(model, SHAPE)


def test_the_caches_are_those_of_the_plan():
    live = rfcli.streaming(CONFIGS / "detector.yaml")
    plan = run("stream", CONFIGS / "detector.yaml", "--format", "json").json
    planned = [cache["bytes"] for layer in plan["layers"] for cache in layer["keeps"]]
    by_hand = [4 * 3 * 6, *(4 * 32 * steps for steps in (4, 8, 16, 32, 64, 64))]
    assert [state.nbytes for state in live.initial_state()] == planned == by_hand


@pytest.mark.parametrize(
    ("layer", "hop", "delay", "warm_up"),
    [
        (nn.Conv1d(C, C, 7, padding=3), 1, 3, 0),
        (nn.Conv1d(C, C, 7), 1, 6, 0),
        (nn.ConvTranspose1d(C, C, 8, 4, padding=2), 1, 2, 0),
        (nn.Upsample(scale_factor=4, mode="linear"), 1, 2, 0),
        (Left(5, mode="replicate"), 1, 0, 0),
        (Left(5, mode="reflect"), 1, 0, 4),
        (nn.MaxPool1d(3), 3, 0, 0),
    ],
)
def test_the_figures_are_the_least_that_the_layer_allows(layer, hop, delay, warm_up):
    live = rfcli.streaming(layer, SHAPE)
    assert (live.hop, live.delay, live.warm_up) == (hop, delay, warm_up)


def test_a_push_gives_each_output_once_its_hop_is_complete(live):
    assert [live.push(torch.randn(1, C, 1)).shape[2] for _ in range(6)] == [0, 1, 0, 1, 0, 1]


def test_a_stream_starts_anew_after_a_flush_or_a_reset(model, live):
    x = torch.randn(1, C, 41)
    for end in (live.flush, live.reset):
        live.push(torch.randn(1, C, 33))
        end()
        assert_close(torch.cat([live.push(x), live.flush()], 2), model(x).detach())
    assert live.flush().shape == (1, C, 0)


def test_a_step_is_pure(live):
    chunk, state = torch.randn(1, C, 2), [torch.randn_like(tensor) for tensor in live.initial_state()]
    given = copy.deepcopy([chunk, *state])
    first, second = live.step(chunk, *state), live.step(chunk, *state)
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, given, [chunk, *state]))
    assert not any(tensor.requires_grad or tensor.is_inference() for tensor in first)


@pytest.mark.parametrize("function", [lambda x: x, lambda x: F.pad(x, (1, -1)), lambda x: x.cumsum(-1)])
def test_a_caller_may_reuse_its_chunk_and_overwrite_an_output(function):
    live, x, chunk = rfcli.streaming(Apply(function), SHAPE), torch.randn(SHAPE), torch.empty(1, C, 1)
    state, pushed, stepped = live.initial_state(), [], []
    for step in x.split(1, 2):
        y, *state = live.step(chunk.copy_(step), *state)
        for results, result in ((stepped, y), (pushed, live.push(chunk))):
            results.append(result.clone())
            result.fill_(7)
    assert_close(torch.cat(stepped, 2), function(x))
    assert_close(torch.cat(pushed, 2), function(x))


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (torch.zeros(1, C + 1, 2), r"must be a tensor \[1, 4, any\] of float32, but is a tensor \[1, 5, 2\]"),
        (torch.zeros(2, C, 2), r"but is a tensor \[2, 4, 2\]"),
        (torch.zeros(C, 2), r"but is a tensor \[4, 2\]"),
        (torch.zeros(1, C, 2, dtype=torch.float64), "of float64"),
        (torch.zeros(1, C, 2).numpy(), "but is a ndarray"),
    ],
)
def test_a_wrong_chunk_gets_a_message_and_leaves_the_state(model, live, chunk, message):
    x = torch.randn(1, C, 50)
    first = live.push(x[..., :21])
    for call in (live.push, lambda chunk: live.step(chunk, *live.initial_state())):
        with pytest.raises(rfcli.RfcliError, match=message):
            call(chunk)
    assert_close(torch.cat([first, live.push(x[..., 21:]), live.flush()], 2), model(x).detach())


def test_a_step_takes_one_hop_and_its_whole_state(live):
    state = live.initial_state()
    for given, message in (
        ((torch.zeros(1, C, 4), *state), "one hop, which is 2 steps, but got 4"),
        ((torch.zeros(1, C, 2), state), "a chunk and 3 states"),
        ((torch.zeros(1, C, 2), *state[::-1]), r"state 0 must be a tensor \[1, 4, 2\]"),
    ):
        with pytest.raises(rfcli.RfcliError, match=message):
            live.step(*given)


def test_a_long_stream_holds_no_more_memory(live):
    def held_after(pushes):
        for size in [2, 2, 3, 1] * pushes:
            live.push(torch.zeros(1, C, size))
        gc.collect()
        tensors = (value for value in gc.get_objects() if type(value) is torch.Tensor)
        return sum(tensor.numel() for tensor in tensors), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = held_after(50), held_after(300)
    finally:
        tracemalloc.stop()
    assert late[0] == early[0]
    assert late[1] < early[1] + 20_000


def test_the_model_stays_as_it_was():
    model = nn.Sequential(Left(), nn.BatchNorm1d(C), nn.Dropout(0.5)).train()
    before, address, seed = copy.deepcopy(model.state_dict()), model[0].weight.data_ptr(), torch.get_rng_state()
    live = rfcli.streaming(model, SHAPE)
    assert torch.get_rng_state().equal(seed)
    x = torch.randn(SHAPE)
    streamed = torch.cat([live.push(x), live.flush()], 2)
    assert model.training
    assert model[0].weight.data_ptr() == address
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    assert_close(streamed, model.eval()(x).detach())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_stream_has_the_models_type(dtype):
    model, x = stack().to(dtype), torch.randn(SHAPE, dtype=dtype)
    live = rfcli.streaming(model, SHAPE)
    assert {state.dtype for state in live.initial_state()} == {dtype}
    torch.testing.assert_close(live.push(x), model(x), atol=30 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("change", [lambda model: model[0].weight.data.mul_(2), nn.Module.double])
def test_weights_that_have_changed_are_not_mixed_with_the_old(change):
    live = rfcli.streaming(model := stack(), SHAPE)
    change(model)
    for call in (live.initial_state, lambda: live.push(torch.zeros(SHAPE))):
        with pytest.raises(rfcli.RfcliError, match="weights have changed"):
            call()


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.start, self.rnn = nn.Conv1d(C, C, 3, padding=1), nn.Linear(3, C), nn.GRU(C, C)
        self.head = Left(2, stride=2)

    def forward(self, x, speaker):
        start = self.start(speaker)
        steps = self.rnn((self.conv(x) * start[..., None]).permute(2, 0, 1), start[None])[0].permute(1, 2, 0)
        return {"steps": steps, "slow": self.head(x)}


def test_a_further_input_and_several_outputs(tmp_path):
    model, x, speaker = Conditioned().eval(), torch.randn(2, C, 40), torch.randn(2, 3)
    live, expected = rfcli.streaming(model, (x, torch.ones(2, 3))), model(x, speaker)
    assert (live.hop, live.delay, live.warm_up) == (2, (1, 0), (0, 0))
    pieces = [*(live.push(chunk, speaker) for chunk in x.split(3, 2)), live.flush()]
    for name, whole in expected.items():
        assert_close(torch.cat([piece[name] for piece in pieces], 2), whole.detach())
    assert_close(live.push(x)["steps"], model(x, torch.ones(2, 3))["steps"][..., :-1].detach())
    for step in (live.step, onnx_step(live, tmp_path)):
        state, pieces = live.initial_state(), []
        for chunk in x.split(2, 2):
            steps, _, *state = step(chunk.contiguous(), speaker, *state)
            pieces.append(steps)
        assert_close(torch.cat(pieces, 2)[..., 1:], expected["steps"][..., :-1].detach())


class TwoSignals(Left):
    def forward(self, microphone, reference):
        return microphone - super().forward(reference)


def test_two_signals():
    model, near, far = TwoSignals(), torch.randn(SHAPE), torch.randn(SHAPE)
    live = rfcli.streaming(model, [SHAPE, SHAPE])
    pieces = [live.push(*chunks) for chunks in zip(near.split(5, 2), far.split(5, 2))]
    assert_close(torch.cat(pieces, 2), model(near, far).detach())
    with pytest.raises(rfcli.RfcliError, match="equally long"):
        live.push(near, far[..., :3])
    with pytest.raises(rfcli.RfcliError, match="takes 2 inputs, but got 1"):
        live.push(near)


class WithLengths(Left):
    def forward(self, x, lengths):
        return super().forward(x * (torch.arange(x.shape[2]) < lengths[:, None, None]))


def test_a_stream_has_no_padding_so_it_takes_no_lengths():
    model, x = WithLengths(), torch.randn(SHAPE)
    live = rfcli.streaming(model, (x, torch.tensor([64])))
    assert_close(live.push(x), model(x, torch.tensor([64])).detach())


class Switched(Left):
    def forward(self, x, mode):
        return super().forward(x) * (2 if mode.sum() > 100 else 1)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(C, 100))

    def forward(self, x):
        return x + self.table[:, : x.shape[2]]


@pytest.mark.parametrize(
    ("make", "options", "end"),
    [(Table, {}, 100), (all_the_past, {"max_length": 90}, 90), (Left, {"max_length": 70}, 70)],
)
def test_a_stream_ends_at_max_length(make, options, end, tmp_path):
    live, chunk = rfcli.streaming(make(), SHAPE, **options), torch.zeros(1, C, 1)
    assert live.max_length == end
    live.push(torch.zeros(1, C, end - 1))
    with pytest.raises(rfcli.RfcliError, match=f"ends at max_length, {end} steps"):
        live.push(torch.zeros(1, C, 2))
    assert live.push(chunk).shape == (1, C, 1)
    for step, message in ((live.step, "max_length"), (onnx_step(live, tmp_path), "out of data bounds")):
        state = live.initial_state()
        for _ in range(end):
            _, *state = step(chunk, *state)
        with pytest.raises(Exception, match=message):
            step(chunk, *state)


def test_a_model_may_hold_a_conjugated_buffer():
    model = stack()
    model.register_buffer("phases", torch.randn(3, dtype=torch.cfloat).conj())
    x = torch.randn(SHAPE)
    live = rfcli.streaming(model, SHAPE)
    assert_close(torch.cat([live.push(x), live.flush()], -1), model(x).detach())


@pytest.mark.parametrize(
    ("draw", "args"), [("cauchy", ()), ("log_normal", ()), ("random", (9,)), ("geometric", (0.5,))]
)
def test_a_draw_is_not_taken_for_a_constant(draw, args):
    model = Apply(lambda x: x + 1e-9 * getattr(torch.empty(1), f"{draw}_")(*args))
    with pytest.raises(rfcli.RfcliError, match=f"{draw} draws random numbers"):
        rfcli.streaming(model, SHAPE)


def test_max_length_cannot_go_past_a_table():
    with pytest.raises(rfcli.RfcliError, match="positions for only 100 steps"):
        rfcli.streaming(Table(), SHAPE, max_length=101)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: F.group_norm(x, 1), "group_norm reads the whole time axis"),
        (lambda x: x / x.shape[-1], "div has an argument that depends on the length"),
        (lambda x: x * torch.linspace(0, 1, x.shape[-1]), "linspace"),
        (lambda x: x / 2 if x.shape[-1] > 300 else x.tanh(), "runs at one length of the input and not at another"),
        (lambda x: x * (2 if x.shape[-1] > 300 else 1.5), "depends on the length"),
        (lambda x: x + torch.randn_like(x), "draws random numbers"),
        (lambda x: x + torch.randn(C, 1), "draws random numbers"),
        (lambda x: x * 2 if x.max() > 50 else x, "cannot be modelled"),
        (lambda x: (x, x.sum(-1)), "pick"),
    ],
)
def test_a_refusal_names_the_line_and_the_reason(function, reason):
    with pytest.raises(rfcli.RfcliError, match=reason) as refused:
        rfcli.streaming(Apply(lambda x, conv: function(conv(x)), Left()), SHAPE)
    assert refused.value.place.file.endswith("test_generated_stream.py")


def test_a_branch_on_a_further_input_is_not_frozen():
    with pytest.raises(rfcli.RfcliError, match=r"further input|cannot be modelled"):
        rfcli.streaming(Switched(), (torch.randn(SHAPE), torch.randn(1, 3)))


def test_a_leak_that_only_the_gate_finds_is_refused():
    mixes_rows = Apply(lambda x: x + x.mean(0))
    with pytest.raises(rfcli.RfcliError, match="batch-mixing"):
        rfcli.streaming(mixes_rows, SHAPE)


def test_a_stream_that_is_wrong_is_not_handed_over(monkeypatch, tmp_path):
    from rfcli.stream.live import onnx_rewrites, rewrites

    def wrong(input, weight, bias, **args):
        return torch.convolution(input, weight * 1.01, bias, *args.values())

    monkeypatch.setitem(onnx_rewrites.FOR_ONNX, "convolution", wrong)
    with pytest.raises(rfcli.RfcliError, match=r"off by .* in onnxruntime"):
        rfcli.streaming(stack(), SHAPE).export(tmp_path / "step.onnx")
    assert not list(tmp_path.iterdir())
    monkeypatch.setitem(rewrites.FOR_PYTORCH, "convolution", wrong)
    with pytest.raises(rfcli.RfcliError, match="its stream is off by"):
        rfcli.streaming(stack(), SHAPE)


def test_the_command_writes_a_step_graph(project, tmp_path):
    ran = run("stream", CONFIGS / "detector_centered.yaml", "-o", "step.onnx", "--chunk", "8ms", "--format", "json")
    assert ran.status == 0
    assert (ran.json["hop"], ran.json["per_hop"], ran.json["delay"], ran.json["random_weights"]) == (8, [4], [94], True)
    onnx.checker.check_model(tmp_path / "step.onnx", full_check=True)
    again = run("stream", CONFIGS / "detector.yaml", "-o", "step.onnx")
    assert (again.status, "--force" in again.err) == (2, True)
    assert (
        "takes 2 steps, and gives 1 output"
        in run("stream", CONFIGS / "detector.yaml", "-o", "step.onnx", "--force").words
    )


def test_the_command_writes_nothing_for_what_cannot_stream(project, tmp_path):
    project("net.yaml", "- {kernel: 3, padding: causal}\n- groupnorm\n")
    ran = run("stream", "net.yaml", "-o", "step.onnx")
    assert (ran.status, ran.out) == (1, "")
    assert "net.yaml:2: cannot stream: groupnorm1 reads the whole time axis" in ran.err
    assert not (tmp_path / "step.onnx").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "step.pt"], "must end in .onnx"),
        (["-o", "step.onnx", "--against", "live.py:Live"], "Give one of them"),
        (["-o", "step.onnx", "--layer", "stem"], "takes no --layer"),
        (["-o", "step.onnx", "--chunk", "3"], "no multiple of the hop"),
        (["-o", "step.onnx", "--max-length", "1"], "less than one hop"),
        (["--max-length", "9"], "is for the streaming version"),
    ],
)
def test_the_command_refuses_options_that_do_not_fit(project, options, message):
    ran = run("stream", CONFIGS / "detector.yaml", *options)
    assert (ran.status, message in ran.err) == (2, True)


def test_an_offline_onnx_file_streams(model, tmp_path):
    names = {"input_names": ["x"], "dynamic_axes": {"x": {2: "time"}}}
    torch.onnx.export(model, (torch.zeros(SHAPE),), tmp_path / "offline.onnx", dynamo=False, **names)
    assert_equals_offline(rfcli.streaming(tmp_path / "offline.onnx", SHAPE), model, SHAPE, folder=tmp_path)
