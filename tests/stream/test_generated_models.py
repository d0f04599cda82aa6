"""Whole models of each kind as generated streams, against the offline result."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import run
from random_specs import random_spec
from streamed import assert_equals_offline
from torch import nn
from traced import Apply, Left, over_steps, seeded

import rfcli
from rfcli.frontends.spec.to_module import module_source
from rfcli.project.jobs import Job


def lags(length):
    return torch.arange(length)[:, None] - torch.arange(length)


def rotated(x):
    angle = torch.arange(x.shape[-2])[:, None] * 100 ** -torch.linspace(0, 1, x.shape[-1] // 2)
    return torch.view_as_real(
        torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * torch.polar(angle**0, angle)
    ).flatten(-2)


def attention(allowed, positions=rotated):
    def attend(x, qkv):
        q, k, v = qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(positions(q), positions(k), v, allowed(x.shape[1]))
        return x + mixed.transpose(1, 2).flatten(2)

    return over_steps(attend, nn.Linear(8, 24))


def window(back, ahead=0):
    return lambda length: (lags(length) <= back) & (lags(length) >= -ahead)


def chunks(size, back):
    def allowed(length):
        apart = (chunk := torch.arange(length) // size)[:, None] - chunk
        return (apart >= 0) & (apart <= back)

    return allowed


def mask_from_a_loop(length):
    mask = torch.zeros(length, length, dtype=torch.bool)
    for row in range(length):
        mask[row, max(0, row - 5) : row + 1] = True
    return mask


def relative_bias(x, table):
    lag = lags(x.shape[1])
    scores = x @ x.transpose(1, 2) / 8 + table(lag.clamp(0, 9))[..., 0]
    return scores.masked_fill((lag < 0) | (lag > 20), -1e9).softmax(-1) @ x


def sinusoids(lag):
    angle = lag[:, None] * 100 ** -torch.linspace(0, 1, 4)
    return torch.cat([angle.sin(), angle.cos()], -1)


def shifted_relative(allowed, table=None):
    """The Conformer's scores: a product with one column for each lag, whose rows are then shifted by reshapes."""

    def attend(x, qkv, project):
        length, (q, k, v) = x.shape[1], qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        lags = (
            sinusoids(torch.arange(length - 1, -length, -1)) if table is None else table[3000 - length : 2999 + length]
        )
        by_lag = (q + 0.3) @ project(lags).view(1, -1, 2, 4).permute(0, 2, 3, 1)
        padded = torch.cat([by_lag.new_zeros(*by_lag.shape[:3], 1), by_lag], -1).view(len(x), 2, -1, length)
        scores = q @ k.transpose(2, 3) + padded[:, :, 1:].view_as(by_lag)[..., :length]
        return (scores.masked_fill(~allowed(length), -torch.inf).softmax(-1) @ v).transpose(1, 2).flatten(2)

    return over_steps(attend, nn.Linear(8, 24), nn.Linear(8, 8))


def running_mean_in_a_loop(x):
    mean, results = torch.zeros(x.shape[:2]), []
    for t in range(x.shape[-1]):
        mean = mean + (x[..., t] - mean) / (t + 1)
        results.append(mean)
    return torch.stack(results, -1)


def masker(x, rnn, head):
    hann = torch.hann_window(32)
    spectrum = torch.stft(x[:, 0], 32, 8, window=hann, return_complex=True)
    mask = head(rnn(spectrum.abs().transpose(1, 2))[0]).sigmoid().transpose(1, 2)
    turned = torch.polar(spectrum.abs() * mask, (spectrum + 9).angle())
    return torch.istft(spectrum * turned, 32, 8, window=hann, length=x.shape[-1])[:, None]


def overlap_add_by_index(x, mix):
    frames = mix(x.unfold(-1, 8, 4)).unflatten(-1, (2, 4)).flatten(2, 3)
    index = torch.arange(frames.shape[2] // 2 + 1).unfold(0, 2, 1).flatten()
    return frames.new_zeros(*x.shape[:2], len(index) // 2 + 1, 4).index_add(2, index, frames).flatten(2)


def overlap_add_in_a_loop(x):
    frames, hann = x.unfold(-1, 8, 4).tanh(), torch.hann_window(8) + 0.1
    y, weights = torch.zeros_like(x), torch.zeros(x.shape[-1])
    for n in range(frames.shape[2]):
        y[..., 4 * n : 4 * n + 8] += frames[:, :, n] * hann
        weights[4 * n : 4 * n + 8] += hann
    return y / weights.clamp(min=0.01)


def filtered_in_place(x):
    y = x.clone()
    for t in range(1, x.shape[-1]):
        y[..., t] += 0.9 * y[..., t - 1]
    return y


def alibi_from_numpy(length):
    lag = np.arange(length)[:, None] - np.arange(length)
    return torch.from_numpy(np.where(lag >= 0, -0.25 * lag, -np.inf).astype(np.float32))


def running_norm(x):
    counts = torch.from_numpy(np.arange(1, x.shape[-1] + 1) * x.shape[1]).float()
    mean, squares = x.sum(1, keepdim=True).cumsum(-1) / counts, (x * x).sum(1, keepdim=True).cumsum(-1) / counts
    return (x - mean) / (squares - mean**2 + 1e-3).sqrt()


def smoothed_from_the_first(x):
    results = [x[..., 0]]
    for t in range(1, x.shape[-1]):
        results.append(0.8 * results[-1] + 0.2 * x[..., t])
    return torch.stack(results, -1)


def biquad(x):
    last, before, results = torch.zeros(x.shape[:2]), torch.zeros(x.shape[:2]), []
    for step in x.unbind(-1):
        last, before = step + 0.5 * last - 0.3 * before, last
        results.append(last)
    return torch.stack(results, -1)


def old_state_is_the_output(x):
    state, results = x.new_ones(x.shape[:2]), x.new_zeros(*x.shape[:2], 0)
    for t in range(x.shape[-1]):
        results = torch.cat([results, state.tanh()[..., None]], -1)
        state = 0.5 * state + x[..., t]
    return results


def unet(x, convs):
    top = convs[0](x).relu()
    low = convs[1](F.avg_pool1d(top, 3, 2, 1, count_include_pad=False)).relu()
    return convs[2](torch.cat([F.interpolate(low, scale_factor=2, mode="linear")[..., : x.shape[-1]], top], 1))


def padded_to_a_multiple(x, down, up):
    return up(down(F.pad(x, (0, -x.shape[-1] % 24))))[..., : x.shape[-1]]


def dual_path(x, across, along):
    rows, width, length, bins = x.shape
    x = x.permute(0, 2, 3, 1)
    x = x + F.pad(across(x.reshape(-1, bins, width))[0].reshape(x.shape), (0, 0, 0, 0, 1, -1))
    mixed = along(x.transpose(1, 2).reshape(rows * bins, length, width))[0]
    return mixed.view(rows, bins, length, width).permute(0, 3, 2, 1)


def video(x, first, second):
    x = first(torch.cat([x[:, :, :1].repeat(1, 1, 2, 1, 1), x], 2))
    return second(F.interpolate(F.max_pool3d(x, 2), scale_factor=2, mode="trilinear"))


class LearnedStart(nn.Module):
    """Its RNN starts in the middle of a hop, from a state that is not zero."""

    def __init__(self):
        super().__init__()
        self.front, self.rnn, self.down = nn.Conv1d(8, 8, 7, padding=3), nn.GRU(8, 8), nn.Conv1d(8, 8, 4, 4)
        self.start, self.prefix = nn.Parameter(torch.randn(1, 1, 8)), nn.Parameter(torch.randn(1, 8, 2))

    def forward(self, x):
        steps = torch.cat([self.prefix, self.front(x)], 2).permute(2, 0, 1)
        return self.down(self.rnn(steps, self.start)[0].permute(1, 2, 0))


def _models():
    centered = [nn.Conv1d(8, 8, 5, padding=2), nn.Conv1d(8, 8, 3, padding=1), nn.Conv1d(16, 2, 3, padding=1)]
    one_axis = {
        "sliding window": attention(window(10)),
        "window longer than the example": attention(window(100)),
        "window that reads ahead, twice": nn.Sequential(attention(window(6, 2)), attention(window(3, 1))),
        "all the past": attention(window(10**9)),
        "all the past, after a delay": nn.Sequential(nn.Conv1d(8, 8, 5, padding=2), attention(window(10**9, 1))),
        "chunks": attention(chunks(6, 2)),
        "chunks, after a delay": nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), attention(chunks(4, 10**9))),
        "mask from a loop": attention(mask_from_a_loop),
        "mask from NumPy": attention(lambda length: torch.from_numpy(np.tri(length, dtype=bool))),
        "relative bias": over_steps(relative_bias, nn.Embedding(10, 1)),
        "keys with a prefix": over_steps(
            lambda x: F.scaled_dot_product_attention(
                x, keys := F.pad(x, (0, 0, 3, 0), value=0.5), keys, torch.ones(x.shape[1], x.shape[1] + 3).tril(3) > 0
            )
        ),
        "masker": Apply(masker, nn.LSTM(17, 8, batch_first=True), nn.Linear(8, 17)),
        "overlap-add by index": Apply(overlap_add_by_index, nn.Linear(8, 8)),
        "overlap-add in a loop": Apply(overlap_add_in_a_loop),
        "a filter in place": Apply(filtered_in_place),
        "ALiBi from NumPy": attention(alibi_from_numpy),
        "an LSTM with a projection": over_steps(
            lambda x, rnn: rnn(x)[0], nn.LSTM(8, 8, 2, batch_first=True, proj_size=4)
        ),
        "the last step again": Apply(lambda x: torch.cat([x[..., 1:] - x[..., :-1], x[..., -1:]], -1)),
        "shifted relative positions": shifted_relative(window(12, 1)),
        "shifted relative positions, chunks": shifted_relative(chunks(4, 2), sinusoids(torch.arange(2999, -3000, -1))),
        "shifted relative positions, all the past": shifted_relative(window(10**9)),
        "a running mean in a loop": Apply(running_mean_in_a_loop),
        "grouped and depthwise": nn.Sequential(
            *(nn.Conv1d(8, 8, 3, dilation=3, groups=groups, bias=groups < 8) for groups in (2, 8, 1))
        ),
        "running norm": Apply(running_norm),
        "a loop from the first step": Apply(smoothed_from_the_first),
        "a loop with two steps of state": Apply(biquad),
        "a loop that gives its old state": Apply(old_state_is_the_output),
        "a late loop": nn.Sequential(nn.Conv1d(8, 8, 5, padding=2), Apply(biquad), nn.Conv1d(8, 8, 3, 3)),
        "unet": Apply(unet, nn.ModuleList(centered)),
        "padded to a multiple": Apply(padded_to_a_multiple, nn.Conv1d(8, 8, 4, 4), nn.ConvTranspose1d(8, 8, 4, 4)),
        "padded once for all layers": Apply(
            lambda x, convs: convs(F.pad(x, (8, 0))), nn.Sequential(*(nn.Conv1d(8, 8, 3, dilation=d) for d in (1, 3)))
        ),
        "reflected ahead of an RNN": nn.Sequential(
            Left(5, mode="reflect", channels=(8, 8)),
            over_steps(lambda x, rnn: rnn(x)[0], nn.GRU(8, 8, batch_first=True)),
        ),
        "a learned start": LearnedStart(),
    }
    across, along = nn.GRU(4, 2, batch_first=True, bidirectional=True), nn.GRU(4, 4, batch_first=True)
    two_axes = nn.Sequential(nn.Conv2d(2, 4, (3, 2), (1, 2), 1), nn.ConvTranspose2d(4, 2, (3, 4), (1, 2), 1, groups=2))
    three_axes = nn.Conv3d(2, 4, 3, padding=(0, 1, 1)), nn.ConvTranspose3d(4, 1, 3, padding=1)
    return {name: (model, (1, 8, 48), "NCT") for name, model in one_axis.items()} | {
        "dual path": (Apply(dual_path, across, along), (2, 4, 24, 5), "NCTF"),
        "time last of two axes": (two_axes, (2, 2, 5, 32), "NCFT"),
        "video": (Apply(video, *three_axes), (1, 2, 16, 4, 4), "NCTHW"),
    }


MODELS = seeded(_models)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_streams(name, tmp_path):
    model, shape, layout = MODELS[name]
    live = rfcli.streaming(model.eval(), shape, layout=layout)
    assert_equals_offline(live, model, shape, layout.index("T"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sliding window", "all the past", "chunks, after a delay", "a learned start", "video", "masker"]
)
def test_a_model_streams_in_chunks_of_several_hops(name, tmp_path):
    model, shape, layout = MODELS[name]
    hop = rfcli.streaming(model.eval(), shape, layout=layout).hop
    live = rfcli.streaming(model, shape, layout=layout, chunk=3 * hop)
    assert live.hop == 3 * hop
    assert_equals_offline(live, model, shape, layout.index("T"), tmp_path)


@pytest.mark.slow
def test_a_window_keeps_its_own_keys_and_no_more():
    live = rfcli.streaming(MODELS["window longer than the example"][0], (1, 8, 48))
    assert [list(state.shape) for state in live.initial_state()] == [[1, 2, 100, 4], [1, 2, 100, 4], [1]]
    assert live.max_length is None


def tokens(shape):
    return torch.randint(3, 64, shape)


def language_model(kind, **options):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
    if kind != "mamba":
        sizes |= {"intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **options)
    net = seeded(lambda: transformers.AutoModelForCausalLM.from_config(config))
    return Apply(lambda ids, net: net(ids, use_cache=False).logits, net).eval()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("mistral", {"sliding_window": 24}), ("llama", {}), ("mamba", {})])
def test_a_language_model_streams(kind, options, tmp_path):
    model = language_model(kind, **options)
    live = rfcli.streaming(model, (1, 32), dtype="int64")
    assert_equals_offline(live, model, (1, 32), 1, tmp_path, draw=tokens)
    if kind == "mistral":  # The window counts the query's own step, and two heads serve all four.
        assert [list(state.shape) for state in live.initial_state()[:4]] == [[1, 2, 23, 8]] * 4


@pytest.mark.slow
def test_a_stream_ends_where_dynamic_rotary_embeddings_would_change():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model = language_model("mistral", sliding_window=8, max_position_embeddings=3000, rope_parameters=rope)
    assert rfcli.streaming(model, (1, 32), dtype="int64").max_length in (2999, 3000)


def module_of(spec):
    names = {}
    exec(module_source(Job(spec).load().spec), names)
    return seeded(names["Net"]).eval()


@pytest.mark.parametrize("seed", range(40))
def test_a_random_spec_streams_with_the_hop_of_its_plan(seed, project, tmp_path):
    layers = json.loads(json.dumps(random_spec(random.Random(seed))).replace("circular", "zeros"))
    spec = {"input": {"channels": 2, "size": 96}, "axes": ["time"], "layers": layers}
    plan = run("stream", project("net.json", json.dumps(spec)), "--format", "json").json
    model = module_of(spec)
    live = rfcli.streaming(model, (1, 2, 96))
    assert live.hop == plan["hop"]
    assert_equals_offline(live, model, (1, 2, 96), folder=tmp_path, seed=seed)
