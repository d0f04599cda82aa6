"""Models whose stream could equal them on a short input of noise, and be wrong on another."""

from math import ceil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from streamed import assert_close, onnx_step, stepped
from torch import nn
from traced import Apply, C, Left, over_steps

import rfcli

SHAPE = (1, C, 64)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def lags(x):
    return torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])


@torch.no_grad()
def assert_equal_on(x, model, folder, **options):
    live, expected = rfcli.streaming(model, SHAPE, **options), model(x)
    assert_close(torch.cat([*map(live.push, x.split(7, 2)), live.flush()], 2), expected)
    for step in (live.step, onnx_step(live, folder)):
        got = stepped(live, step, x, 2, 2)[..., live.delay :]
        assert_close(got, expected[..., : got.shape[2]])


@pytest.mark.parametrize(
    ("function", "end"),
    [
        (lambda x: x / x.abs().amax() if x.shape[-1] > 480_000 else x, 480_000),
        (lambda x: x / 2 if x.size(2) / 16_000 >= 30 else x, 479_999),
        (lambda x: x if x.shape[2] + 5 < 300_000 else -x, 299_994),
        (lambda x: -x if x.shape[-1] // 160 + 1 > 3000 else x, 479_999),
        (lambda x: -x if x.shape[-1] // 480_000 > 0 else x, 479_999),
        (lambda x: -x if x.shape[-1] * x.shape[-1] > np.int64(480_000) ** 2 else x, 480_000),
        (lambda x: torch.cat([part.cumsum(-1) for part in x.chunk(ceil(x.shape[-1] / 9e4), -1)], -1), 90_000),
        (lambda x: x[..., :480_000], 480_000),
        (lambda x: x[:, :, -200_000:], 200_000),
        (lambda x: torch.cat([part.cumsum(-1) for part in x.split(160_000, -1)], -1), 160_000),
    ],
)
def test_a_stream_ends_before_a_threshold_that_is_too_far_to_test(function, end):
    assert rfcli.streaming(Apply(function), SHAPE).max_length == end


def test_a_threshold_that_was_tested_and_changes_nothing_is_no_limit():
    assert rfcli.streaming(Apply(lambda x: x + x if x.shape[-1] > 100 else 2 * x), SHAPE).max_length is None


@pytest.mark.slow
def test_a_loop_that_starts_afresh_now_and_then_is_refused():
    def restarting(x):
        state, results = torch.zeros(x.shape[:2]), []
        for t in range(x.shape[-1]):
            state = (state if t % 1500 else torch.zeros(x.shape[:2])) * 0.9 + x[..., t]
            results.append(state)
        return torch.stack(results, -1)

    with pytest.raises(rfcli.RfcliError, match=r"from output 1500 on|loop"):
        rfcli.streaming(Apply(restarting), SHAPE)


@pytest.mark.slow
def test_a_window_inside_long_blocks_is_not_taken_to_slide(tmp_path):
    def attend(x):
        block = torch.arange(x.shape[1]) // 2000
        return F.scaled_dot_product_attention(x, x, x, (lags(x) >= 0) & (lags(x) < 9) & (block[:, None] == block))

    assert_equal_on(torch.randn(1, C, 2100), over_steps(attend), tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_running_sum_does_not_drift(dtype):
    model = Apply(lambda x, gain: gain(x).cumsum(-1), nn.PReLU()).to(dtype)
    x = (torch.rand(1, C, 3000) + 11.3).to(dtype)
    live = rfcli.streaming(model, SHAPE)
    torch.testing.assert_close(stepped(live, live.step, x, 2, 2), model(x), rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([x[..., :1], x.clamp(-5, 5)[..., :-1]], -1),
        lambda x: torch.cat([(late := (x - 5).relu())[..., :1] * 0, late[..., :-1]], -1) + x,
        lambda x: torch.cat([x.clamp(-5, 5)[..., 1:], x[..., -1:]], -1),
    ],
)
def test_padding_is_no_copy_just_because_it_is_equal_on_noise(function, tmp_path):
    assert_equal_on(torch.full(SHAPE, 20.0) + torch.randn(SHAPE), Apply(function), tmp_path)


def test_a_penalty_that_loud_input_overcomes_is_no_window(tmp_path):
    def attend(x):
        return ((x @ x.transpose(1, 2) - 1e3 * (lags(x) > 8)).masked_fill(lags(x) < 0, -torch.inf)).softmax(-1) @ x

    model, x = over_steps(attend), 40 * torch.randn(SHAPE, dtype=torch.float64)
    live = rfcli.streaming(model, SHAPE, dtype="float64")
    assert_close(torch.cat([live.push(chunk) for chunk in x.split(1, 2)], 2), model(x))


class Window(nn.Module):
    def forward(self, x, width):
        return F.scaled_dot_product_attention(x, x, x, (lags(x) >= 0) & (lags(x) < width[..., None]))


def test_a_window_whose_width_is_an_input_keeps_all_the_past():
    x, wide = torch.randn(1, 40, C), torch.tensor([[9]])
    live = rfcli.streaming(Window(), (x, torch.tensor([[1]])), layout=["NTC", "NC"])
    assert_close(torch.cat([live.push(chunk, wide) for chunk in x.split(1, 1)], 1), Window()(x, wide))


def ignoring_silence(x):
    allowed = (lags(x) >= 0) & (lags(x) < 4) & (x.abs().sum(-1) > 0)[:, None]
    return F.scaled_dot_product_attention(x, x, x, allowed)


@pytest.mark.parametrize("model", [over_steps(ignoring_silence), Apply(lambda x: x.abs().log().logcumsumexp(-1).exp())])
def test_silence_gives_no_nan_in_the_file(model, tmp_path):
    assert_equal_on(F.pad(torch.randn(1, C, 40), (12, 12)), model, tmp_path)


def test_a_gate_that_closes_far_stays_finite_in_the_file(tmp_path):
    assert_equal_on(30 * torch.randn(SHAPE), nn.LogSigmoid(), tmp_path)


def test_a_file_that_overflows_on_a_loud_signal_is_not_written(tmp_path):
    live = rfcli.streaming(Apply(lambda x: x.sigmoid().log()), SHAPE)
    try:
        step = onnx_step(live, tmp_path)
    except rfcli.RfcliError as error:
        assert "NaN or infinity" in str(error)
    else:  # Where onnxruntime's sigmoid is exact that far out.
        assert next(step(torch.full((1, C, 1), -25.0))).isfinite().all()


@pytest.mark.slow
def test_a_loop_that_counts_ends_where_it_was_tested():
    def capped_mean(x):
        mean, results = torch.zeros(x.shape[:2]), []
        for t in range(x.shape[-1]):
            mean = mean + (x[..., t] - mean) / min(t + 1, 1 / 0.0005)
            results.append(mean)
        return torch.stack(results, -1)

    assert rfcli.streaming(Apply(capped_mean), SHAPE).max_length < 2000


def test_a_buffer_that_was_replaced_counts_only_if_it_changes_the_result():
    model = nn.Sequential(Left(), nn.BatchNorm1d(C)).eval()
    live = rfcli.streaming(model, SHAPE)
    model[1].num_batches_tracked += 1
    assert len(live.initial_state()) == 1
    model[1].running_mean = torch.ones(C)
    with pytest.raises(rfcli.RfcliError, match="results have changed"):
        live.initial_state()


def test_two_outputs_do_not_share_memory():
    live = rfcli.streaming(Apply(lambda x: (y := x.tanh(), y.clone())), SHAPE)
    first, second = live.step(torch.ones(1, C, 1))
    first.zero_()
    assert second.all()


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_file_that_holds_the_first_steps_reads_as_far_ahead_as_its_model(chunk, tmp_path):
    live = rfcli.streaming(Apply(lambda x: x - x[..., :3].mean(-1, keepdim=True)), SHAPE, chunk=chunk)
    live.export(tmp_path / "step.onnx")
    assert rfcli.check(tmp_path / "step.onnx", max_lookahead=2)
    assert not rfcli.check(tmp_path / "step.onnx", max_lookahead=1)


class Gain(nn.Conv1d):
    def __init__(self):
        super().__init__(C, C, 3, stride=2, padding=1)
        self.factor = 1.0

    def forward(self, x, gain):
        return super().forward(x) * gain[..., None] * self.factor


def test_a_flush_uses_the_further_input_as_it_was_pushed():
    model, x, gain = Gain(), torch.randn(1, C, 63), torch.rand(1, C) + 1
    live, expected = rfcli.streaming(model, (x, gain)), model(x, gain).detach()
    first = live.push(x, gain)
    gain.zero_()
    assert_close(torch.cat([first, live.flush()], 2), expected)


def test_a_flush_does_not_mix_in_an_attribute_that_was_set():
    model, x, gain = Gain(), torch.randn(1, C, 63), torch.ones(1, C)
    live = rfcli.streaming(model, (x, gain))
    live.push(x, gain)
    model.factor = 2.0
    with pytest.raises(rfcli.RfcliError, match="results have changed"):
        live.flush()


def test_weights_in_another_order_count_as_changed():
    live = rfcli.streaming(model := Left(), SHAPE)
    model.weight.data.copy_(model.weight.flip(2))
    with pytest.raises(rfcli.RfcliError, match="weights have changed"):
        live.initial_state()


def test_a_token_beyond_the_vocabulary_gets_a_message():
    live = rfcli.streaming(nn.Embedding(16, C), (1, 32), dtype="int64")
    for call in (live.push, live.step):
        live.push(torch.tensor([[3, 4]]))
        with pytest.raises(rfcli.RfcliError, match="IndexError"):
            call(torch.tensor([[16]]))
