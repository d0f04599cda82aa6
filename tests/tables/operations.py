"""One row per operation: a function or module on [batch, 4, time], by the reach that it must get."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from traced import Apply, C, Left, over_steps, seeded

ALL = 10**9
"""A band that no input outgrows."""


def steps_apart(x, dim=1):
    """[i, j] is how many steps key j lies before query i."""
    steps = torch.arange(x.shape[dim])
    return steps[:, None] - steps


def by_hand(x, allowed, hide=lambda scores, allowed: scores.masked_fill(~allowed, float("-inf"))):
    return hide(torch.tanh(x @ x.transpose(1, 2)), allowed).softmax(-1) @ x


def fused(x, **options):
    return F.scaled_dot_product_attention(x.tanh(), x.tanh(), x, **options)


def band(x, before, after=0):
    return (steps_apart(x) <= before) & (steps_apart(x) >= -after)


def blocks(x, size):
    block = torch.arange(x.shape[1]) // size
    return block[:, None] - block


def softmax_written_out(x):
    scores = torch.tanh(x @ x.transpose(1, 2)).masked_fill(~band(x, ALL), float("-inf"))
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ x


def loop(x, step):
    return torch.stack([step(x, t) for t in range(x.shape[-1])], -1)


def recurrence(x, cell, order=iter):
    state, states = None, {}
    for t in order(range(x.shape[-1])):
        state = cell(x[..., t], state)
        states[t] = state[0] if isinstance(state, tuple) else state
    return torch.stack([states[t] for t in range(x.shape[-1])], -1)


def smoothing_in_place(x):
    y = torch.zeros_like(x)
    for t in range(x.shape[-1]):
        y[..., t] = 0.1 * x[..., t] + (0.9 * y[..., t - 1] if t else 0)
    return y


def weighted_average_in_place(x, keys, values):
    weights, values = keys(x).exp(), values(x)
    y, numerator, denominator = torch.zeros_like(x), 0, 0
    for t in range(x.shape[-1]):
        numerator, denominator = numerator + weights[..., t] * values[..., t], denominator + weights[..., t]
        y[..., t] = numerator / denominator
    return y


def growing(x):
    y = x[..., :1]
    for t in range(1, x.shape[-1]):
        y = torch.cat([y, (y[..., -1:] + x[..., t : t + 1]) * 0.9], -1)
    return y


def chunks_with_state(x, rnn):
    state, pieces = None, []
    for piece in x.split(24, 1):
        out, state = rnn(piece, state)
        pieces.append(out)
    return torch.cat(pieces, 1)


def written(change):
    def function(x):
        y = x.clone()
        change(y, x)
        return y

    return function


def shifted_channels(x):
    y = torch.zeros_like(x)
    y[:, :1, :-1], y[:, 1:2, 1:], y[:, 2:] = x[:, :1, 1:], x[:, 1:2, :-1], x[:, 2:]
    return y


def base_sees_the_write(x):
    y = x.clone()
    view = y.transpose(1, 2)
    view.add_(F.pad(x, (-1, 1)).transpose(1, 2))
    return y


def time_to_batch(x, conv):
    batch, channels, steps = x.shape
    folded = x.view(batch, channels, steps // 2, 2).permute(0, 3, 1, 2).reshape(batch * 2, channels, -1)
    return conv(folded).view(batch, 2, channels, -1).permute(0, 2, 3, 1).reshape(batch, channels, steps)


def spectrum(x, **options):
    window = torch.ones(options.get("win_length", 8), dtype=x.dtype)
    return torch.stft(x.sum(1), 8, 4, window=window, return_complex=True, **options)


def resynthesis(x):
    gains = torch.linspace(1, 2, 5, dtype=x.dtype)[:, None] ** 2.5
    return torch.istft(spectrum(x, pad_mode="constant") * gains, 8, 4, window=torch.ones(8, dtype=x.dtype))[:, None]


class MaskedConv(nn.Conv1d):
    def __init__(self, mask, in_place=False):
        super().__init__(C, C, len(mask), padding=len(mask) // 2)
        self.register_buffer("mask", torch.tensor(mask, dtype=torch.float32))
        self.in_place = in_place

    def forward(self, x):
        if self.in_place:
            self.weight.data *= self.mask
            return super().forward(x)
        return F.conv1d(x, self.weight * self.mask, self.bias, padding=self.padding)


def side_by_side(take):
    return Apply(lambda x, a, b, *more: take(torch.cat([a(x), b(x)], 1), *more), Left(3), centered(9), depthwise())


def centered(kernel=3, **options):
    return nn.Conv1d(C, C, kernel, padding=kernel // 2, **options)


def depthwise():
    return nn.Conv1d(2 * C, 2 * C, 2, groups=2 * C)


def _local():
    return {
        "conv": nn.Conv1d(C, C, 3, stride=2, dilation=2, padding=1),
        "conv same, even kernel": nn.Conv1d(C, C, 4, padding="same", dilation=3),
        "conv valid": nn.Conv1d(C, C, 3, padding="valid"),
        "conv grouped": nn.Conv1d(C, C, 3, groups=2),
        "conv reflect": centered(5, padding_mode="reflect"),
        "conv circular": centered(5, padding_mode="circular"),
        "conv unbatched": Apply(lambda x, conv: conv(x[0])[None], centered()),
        "conv as 2-D": Apply(lambda x, conv: conv(x[:, None])[:, 0], nn.Conv2d(1, 1, (3, 5), padding=(1, 1))),
        "weight norm": parametrizations.weight_norm(Left(3, 2)),
        "spectral norm": parametrizations.spectral_norm(centered()),
        "masked weight": MaskedConv([1, 1, 1, 0, 0]),
        "masked weight, in place": MaskedConv([1, 0, 1, 1, 0], in_place=True),
        "transposed": nn.ConvTranspose1d(C, C, 4, stride=2, padding=1),
        "transposed, dilated": nn.ConvTranspose1d(C, C, 3, stride=3, dilation=2, output_padding=1),
        "max pool": nn.MaxPool1d(3, 2, 1),
        "max pool, dilated": nn.MaxPool1d(2, 1, dilation=3),
        "max pool, ceil": nn.MaxPool1d(3, 2, ceil_mode=True),
        "avg pool": nn.AvgPool1d(4),
        "lp pool": nn.LPPool1d(2, 3, 2),
        "adaptive pool to a share": lambda x: F.adaptive_avg_pool1d(x[..., : x.shape[-1] // 2 * 2], x.shape[-1] // 2),
        "unfold": lambda x: x.unfold(-1, 5, 2).sum(-1),
        "unfold into a linear": Apply(lambda x, mix: mix(F.pad(x, (3, 0)).unfold(-1, 4, 1))[..., 0], nn.Linear(4, 1)),
        "F.unfold": lambda x: F.unfold(x[:, :, None], (1, 3), dilation=2, padding=(0, 2)),
        "F.fold": lambda x: F.fold(x, (1, 2 * x.shape[-1] + 2), (1, 4), stride=2)[:, :, 0],
        "stft": lambda x: spectrum(x, center=False).abs(),
        "stft centered": lambda x: torch.view_as_real(spectrum(x)).sum(-1),
        "stft short window": lambda x: spectrum(x, center=False, win_length=5).real,
        "istft": resynthesis,
        "nearest": nn.Upsample(scale_factor=3),
        "nearest exact": nn.Upsample(scale_factor=1.5, mode="nearest-exact"),
        "linear": nn.Upsample(scale_factor=2, mode="linear"),
        "linear down": lambda x: F.interpolate(x, scale_factor=0.25, mode="linear"),
        "linear to a size": lambda x: F.interpolate(x, size=2 * x.shape[-1], mode="linear"),
        "cubic": lambda x: F.interpolate(x[:, :, None], scale_factor=(1, 2), mode="bicubic")[:, :, 0],
        "repeat_interleave": lambda x: x.repeat_interleave(2, -1),
        "sub-pixel": lambda x: x.unflatten(1, (2, 2)).transpose(2, 3).flatten(2).tanh(),
        "expand and reshape": lambda x: x[..., None].expand(-1, -1, -1, 3).flatten(2),
        "interleave": Apply(lambda x, a, b: torch.stack([a(x), b(x)], -1).flatten(2), Left(2), Left(4)),
        "zero stuffing": Apply(lambda x, conv: conv(torch.stack([x, 0 * x.new_zeros(x.shape)], -1).flatten(2)), Left()),
        "frames as channels": Apply(
            lambda x, conv: conv(x[..., : x.shape[-1] // 2 * 2].unflatten(2, (-1, 2)).transpose(2, 3).flatten(1, 2)),
            Left(channels=(2 * C, C)),
        ),
        **{
            f"pad {mode}": (lambda x, mode=mode: F.pad(x, (3, 0), mode)) for mode in ("constant", "reflect", "circular")
        },
        "pad replicate": Left(4, mode="replicate"),
        "pad right": lambda x: F.pad(x, (0, 2)),
        "pad negative": lambda x: F.pad(x, (-2, 2)),
        "pad channels": Apply(lambda x, conv: conv(F.pad(x, (0, 0, 1, 1))), Left(channels=(C + 2, C))),
        "slice": lambda x: x[..., 2:-1],
        "slice with a step": Apply(lambda x, conv: conv(x)[..., ::2], centered()),
        "slice from an offset": Apply(lambda x, conv: conv(x)[..., 1::2], centered()),
        "narrow": lambda x: x.narrow(2, 1, x.shape[2] - 1),
        "crop to the input": Apply(lambda x, conv: conv(x)[..., : x.shape[-1]], nn.Conv1d(C, C, 3, padding=2)),
        "cat zeros before": lambda x: torch.cat([x.new_zeros(len(x), C, 3), x[..., :-3]], -1),
        "cat zeros after": lambda x: torch.cat([x[..., 2:], x.new_zeros(len(x), C, 2)], -1),
        "cat the first step": Apply(lambda x, c: c(torch.cat([x[..., :1].repeat(1, 1, 2), x], -1)), nn.Conv1d(C, C, 3)),
        "cat a reflection": Apply(lambda x, c: c(torch.cat([x[..., 1:3].flip(-1), x], -1)), nn.Conv1d(C, C, 3)),
        "cat a difference": lambda x: torch.cat([x[..., :1], x[..., 1:] - x[..., :-1]], -1),
        "roll forward": lambda x: x.roll(2, -1),
        "roll back": lambda x: x.roll(-1, -1),
        "roll channels": lambda x: x.roll(1, 1),
        "half a turn and back": Apply(lambda x, conv: conv(x.rot90(2, (1, 2))).rot90(-2, (1, 2)), Left()),
        "flip twice": Apply(lambda x, conv: conv(x.flip(-1)).flip(-1), Left()),
        "diff": lambda x: x.diff(),
        "diff with a start": lambda x: x.diff(prepend=x[..., :1]),
        "index": lambda x: x[..., torch.arange(1, x.shape[-1], 2)],
        "index ahead": lambda x: x[..., (torch.arange(x.shape[-1]) + 2).clamp(max=x.shape[-1] - 1)],
        "index_select": lambda x: x.index_select(2, (torch.arange(x.shape[-1]) - 1).clamp(min=0)),
        "gather": lambda x: x.gather(2, (torch.arange(x.shape[-1]) // 2 * 2).expand_as(x)),
        "write ahead": written(lambda y, x: y[..., :-1].add_(x[..., 1:])),
        "write behind": written(lambda y, x: y[..., 5:].add_(x[..., :-5])),
        "write far behind": written(lambda y, x: y[..., 20:].add_(x[..., :-20])),
        "write a channel": written(lambda y, x: y[:, 0].copy_(F.pad(x[:, 1], (-1, 1)))),
        "write by index": written(lambda y, x: y.index_copy_(1, torch.tensor([1]), F.pad(x[:, :1], (-2, 2)))),
        "write with out=": written(lambda y, x: torch.add(x, F.pad(x, (-1, 1)), out=y)),
        "write where negative": written(lambda y, x: y.__setitem__(F.pad(x, (-1, 1)) < 0, 7.0)),
        "write through a permute": base_sees_the_write,
        "shifted channels": shifted_channels,
        "shifted channels, past only": lambda x: shifted_channels(x)[:, 1:],
        "time into the batch": Apply(lambda x, conv: time_to_batch(x[..., : x.shape[-1] // 2 * 2], conv), Left()),
        "steps into the batch": over_steps(lambda x, mix: mix(x.reshape(-1, C)).view(x.shape), nn.Linear(C, C)),
        "chunk": lambda x: x.chunk(2, 1)[0] * x.chunk(2, 1)[1],
        "cat, then the first part": side_by_side(lambda both, _: both.tanh()[:, :C]),
        "cat, then the second part": side_by_side(lambda both, _: both.chunk(2, 1)[1]),
        "cat, depthwise, a part": side_by_side(lambda both, conv: conv(both)[:, :C]),
        "stack and unbind": Apply(lambda x, a, b: torch.stack([a(x), b(x)]).unbind()[0], Left(), centered(7)),
        "einsum over channels": lambda x: torch.einsum("bct,dc->bdt", x, torch.ones(C, C, dtype=x.dtype)),
        "matmul over channels": lambda x: torch.ones(3, C, dtype=x.dtype) @ x,
        "banded matrix": lambda x: x @ band(x.mT, 2).to(x.dtype).T,
        "glu": nn.GLU(1),
        "identity": nn.Identity(),
        "activations": nn.Sequential(nn.PReLU(), nn.Mish(), nn.Hardswish(), nn.Softsign(), nn.LogSigmoid(), nn.ELU()),
        "softmax over channels": nn.Softmax(1),
        "sort channels": lambda x: x.sort(1).values,
        "normalize over channels": lambda x: F.normalize(x, dim=1),
        "batch norm": nn.BatchNorm1d(C),
        "instance norm with running statistics": nn.InstanceNorm1d(C, track_running_stats=True),
        "layer norm per step": over_steps(lambda x, norm: norm(x), nn.LayerNorm(C)),
        "rms norm per step": over_steps(lambda x, norm: norm(x), nn.RMSNorm(C)),
        "local response norm": nn.LocalResponseNorm(2),
        "a gate by where": lambda x: torch.where(F.pad(x, (1, -1)) > 0, x, -x),
        "a gain per step": lambda x: x * torch.arange(1, x.shape[-1] + 1),
        "a large offset": lambda x: x - torch.tensor([0, 0, 0, 1e5], dtype=x.dtype)[:, None],
        "a comb along time": Apply(lambda x, conv: conv(x * (torch.arange(x.shape[-1]) % 3 > 0)), Left(4)),
        "unfold, then back to a map": Apply(
            lambda x, conv: conv(F.unfold(x[..., None].expand(-1, -1, -1, 3), 1).tanh().unflatten(2, (-1, 3))).mean(-1),
            nn.Conv2d(C, C, 3, padding=1),
        ),
        "loop over steps": lambda x: loop(x, lambda x, t: x[..., t].tanh()),
        "loop over windows": lambda x: loop(x, lambda x, t: x[..., max(0, t - 3) : t + 1].sum(-1)),
        "loop one ahead": lambda x: loop(x, lambda x, t: x[..., t : t + 2].mean(-1)),
        "loop of convolutions": Apply(
            lambda x, conv: torch.cat([conv(F.pad(x, (9, 10))[..., t : t + 20]) for t in range(x.shape[-1])], -1),
            nn.Conv1d(C, C, 20),
        ),
        "sliding attention": over_steps(lambda x: fused(x, attn_mask=band(x, 5))),
        "sliding attention by hand": over_steps(lambda x: by_hand(x, band(x, 4, 2))),
        "dilated attention": over_steps(lambda x: fused(x, attn_mask=band(x, 6) & (steps_apart(x) % 3 == 0))),
        "block attention": over_steps(lambda x: fused(x, attn_mask=blocks(x, 4) == 0)),
    }


def _past():
    layer = nn.TransformerEncoderLayer(C, 2, 8, batch_first=True)
    return {
        "cumsum": lambda x: x.cumsum(-1),
        "cummax": lambda x: x.cummax(-1).values,
        "running norm": lambda x: x - x.cumsum(-1) / torch.arange(1, x.shape[-1] + 1),
        "triangular matrix": lambda x: x @ torch.ones(x.shape[-1], x.shape[-1], dtype=x.dtype).triu(),
        "less the first step": lambda x: x - x[..., :1],
        "dilated, then a scan": Apply(lambda x, conv: conv(x).cumsum(-1), Left(3, 4)),
        "a scan, then dilated": Apply(lambda x, conv: conv(x.cumsum(-1)), Left(3, 4)),
        "a scan over every other step": Apply(lambda x, conv: conv(x[..., ::2].cumsum(-1)), Left(3)),
        "less a baseline": lambda x: x - x[..., :3].mean(-1, keepdim=True),
        "lstm": over_steps(lambda x, rnn: rnn(x)[0], nn.LSTM(C, C, 2, batch_first=True)),
        "gru, time first": Apply(lambda x, rnn: rnn(x.permute(2, 0, 1))[0].permute(1, 2, 0), nn.GRU(C, C)),
        "rnn": over_steps(lambda x, rnn: rnn(x)[0], nn.RNN(C, C, batch_first=True)),
        "rnn in chunks": over_steps(chunks_with_state, nn.GRU(C, C, batch_first=True)),
        "gru cell": Apply(recurrence, nn.GRUCell(C, C)),
        "lstm cell": Apply(recurrence, nn.LSTMCell(C, C)),
        "loop in place": smoothing_in_place,
        "loop in place over two layers": Apply(weighted_average_in_place, Left(1), Left(2)),
        "loop that grows": growing,
        "loop over prefixes": lambda x: loop(x, lambda x, t: x[..., : t + 1].mean(-1)),
        "loop over prefixes, one too long": lambda x: loop(x, lambda x, t: x[..., : t + 2].mean(-1)),
        "causal attention": over_steps(lambda x: fused(x, is_causal=True)),
        "boolean mask": over_steps(lambda x: fused(x, attn_mask=band(x, ALL))),
        "float mask": over_steps(lambda x: fused(x, attn_mask=~band(x, ALL) * torch.tensor(-1e9, dtype=x.dtype))),
        "mask off by one": over_steps(lambda x: fused(x, attn_mask=band(x, ALL, 1))),
        "chunked mask": over_steps(lambda x: fused(x, attn_mask=blocks(x, 4) >= 0)),
        "masked_fill": over_steps(lambda x: by_hand(x, band(x, ALL))),
        "masked_fill off by one": over_steps(lambda x: by_hand(x, band(x, ALL, 1))),
        "added mask": over_steps(lambda x: by_hand(x, band(x, ALL), lambda s, ok: s + ~ok * -1e4)),
        "subtracted mask": over_steps(lambda x: by_hand(x, band(x, ALL), lambda s, ok: s - 1e9 * ~ok)),
        "where mask": over_steps(lambda x: by_hand(x, band(x, ALL), lambda s, ok: torch.where(ok, s, -1e30))),
        "first row masked throughout": over_steps(
            lambda x: by_hand(x, band(x, ALL, -1), lambda s, ok: s.masked_fill(~ok, -1e9))
        ),
        "softmax written out": over_steps(softmax_written_out),
        "linear attention": over_steps(lambda x: (x @ x.mT).tril() @ x),
        "einsum attention": lambda x: torch.einsum("bij,bcj->bci", torch.einsum("bci,bcj->bij", x, x).tril(), x),
        "multi-head": over_steps(
            lambda x, mha: mha(x, x, x, attn_mask=~band(x, ALL))[0], nn.MultiheadAttention(C, 2, batch_first=True)
        ),
        "transformer layer": over_steps(lambda x, layer: layer(x, ~band(x, ALL), is_causal=True), layer),
    }


def _global():
    return {
        "mean": lambda x: x - x.mean(-1, keepdim=True),
        "max": lambda x: x / x.abs().max(),
        "std": lambda x: x / x.std((1, 2), keepdim=True),
        "norm": lambda x: F.normalize(x, dim=-1),
        "softmax over time": lambda x: (x / 100).softmax(-1),
        "sort": lambda x: x.sort(-1).values,
        "less the last step": lambda x: x - x[..., -1:],
        "group norm": nn.GroupNorm(2, C),
        "instance norm": nn.InstanceNorm1d(C),
        "layer norm over time": lambda x: F.layer_norm(x, x.shape[1:]),
        "batch norm without running statistics": nn.BatchNorm1d(C, track_running_stats=False),
        "squeeze-excite": lambda x: x * F.adaptive_max_pool1d(x, 1).sigmoid(),
        "pool as wide as the input": lambda x: x * F.avg_pool1d(x, x.shape[-1]),
        "dense over time": lambda x: x @ torch.ones(x.shape[-1], x.shape[-1], dtype=x.dtype),
        "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x).abs() + 0j, x.shape[-1]),
        "backward cumsum": lambda x: x.flip(-1).cumsum(-1).flip(-1),
        "bidirectional": over_steps(lambda x, rnn: rnn(x)[0], nn.LSTM(C, 2, batch_first=True, bidirectional=True)),
        "backward loop": Apply(lambda x, cell: recurrence(x, cell, reversed), nn.GRUCell(C, C)),
        "last state fed back": over_steps(lambda x, rnn: rnn(x, rnn(x)[1])[0], nn.GRU(C, C, batch_first=True)),
        "attention": over_steps(fused),
        "mask the wrong way round": over_steps(lambda x: by_hand(x, band(x, 0, ALL))),
        "mask of zeros, not -inf": over_steps(lambda x: by_hand(x, band(x, ALL), lambda s, ok: s * ok)),
        "mask too weak": over_steps(lambda x: by_hand(x, band(x, ALL), lambda s, ok: s - 5 * ~ok)),
        "mask after the softmax": over_steps(lambda x: (torch.tanh(x @ x.mT).softmax(-1) * band(x, ALL)) @ x),
        "softmax over the queries": over_steps(
            lambda x: torch.tanh(x @ x.mT).masked_fill(~band(x, ALL), -1e9).softmax(-2) @ x
        ),
    }


OPERATIONS = {
    (reach, name): operation
    for reach, table in (("local", _local), ("past", _past), ("global", _global))
    for name, operation in seeded(table).items()
}
