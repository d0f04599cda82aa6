"""Causal models, each with the streaming versions that a user could write by hand or build from another library."""

import torch
import torch.nn.functional as F
from torch import nn


def past_of(conv):
    """The input steps that a causal layer needs before its new ones."""
    if isinstance(conv, nn.ConvTranspose1d):
        return 1
    return (conv.kernel_size[0] - 1) * conv.dilation[0] + 1 - conv.stride[0]


class Offline:
    """Runs each layer on a whole signal."""

    def conv(self, conv, x):
        if isinstance(conv, nn.ConvTranspose1d):
            return conv(x)[..., : -conv.stride[0]]
        return conv(F.pad(x, (past_of(conv), 0)))

    def rnn(self, rnn, x):
        return rnn(x)[0]

    def attention(self, block, q, k, v):
        lag = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        return F.scaled_dot_product_attention(q, k, v, (lag >= 0) & (lag < block.window))


class ByHand:
    """Runs each layer on one hop, with a cache."""

    def __init__(self):
        self.caches = {}

    def conv(self, conv, x):
        if conv not in self.caches:
            self.caches[conv] = x.new_zeros(*x.shape[:2], past_of(conv))
        both = torch.cat([self.caches[conv], x], 2)
        self.caches[conv] = both[..., x.shape[2] :]
        return conv(both)[..., conv.stride[0] : -conv.stride[0]] if isinstance(conv, nn.ConvTranspose1d) else conv(both)

    def rnn(self, rnn, x):
        y, self.caches[rnn] = rnn(x, self.caches.get(rnn))
        return y

    def attention(self, block, q, k, v):
        if block in self.caches:
            k, v = (torch.cat([old, new], 2) for old, new in zip(self.caches[block], (k, v)))
        self.caches[block] = k[:, :, 1 - block.window :], v[:, :, 1 - block.window :]
        return F.scaled_dot_product_attention(q, k, v)


class CachedConv:
    def __init__(self, model):
        import cached_conv

        cached_conv.use_cached_conv(True)
        self.layers = {}
        for conv in model.convs:
            sizes = conv.in_channels, conv.out_channels, conv.kernel_size[0]
            options = {"stride": conv.stride[0], "dilation": conv.dilation[0], "padding": (past_of(conv), 0)}
            self.layers[conv] = cached_conv.Conv1d(*sizes, **options)
            self.layers[conv].load_state_dict(conv.state_dict())

    def conv(self, conv, x):
        return self.layers[conv](x)


class PytorchTcn:
    def __init__(self, model):
        from pytorch_tcn import TemporalConv1d

        self.layers = {}
        for conv in model.convs:
            sizes = conv.in_channels, conv.out_channels, conv.kernel_size[0]
            self.layers[conv] = TemporalConv1d(*sizes, stride=conv.stride[0], dilation=conv.dilation[0], causal=True)
            self.layers[conv].weight, self.layers[conv].bias = conv.weight, conv.bias

    def conv(self, conv, x):
        return self.layers[conv](x, inference=True)


OFFLINE = Offline()


class Detector(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        first = [nn.Conv1d(3, width, 7), nn.Conv1d(width, width, 5, stride=2)]
        self.convs = nn.ModuleList(first + [nn.Conv1d(width, width, 5, dilation=d) for d in (2, 4, 8, 16, 16)])
        self.shape = (1, 3, 512)

    def forward(self, x, run=OFFLINE):
        for conv in self.convs:
            x = run.conv(conv, x).relu()
        return x


class Tcn(nn.Module):
    def __init__(self, width=64, levels=5):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(width, width, 3, dilation=2 ** (n // 2)) for n in range(2 * levels))
        self.shape = (1, width, 160)

    def forward(self, x, run=OFFLINE):
        convs = iter(self.convs)
        for first, second in zip(convs, convs):
            x = (x + run.conv(second, run.conv(first, x).relu()).relu()).relu()
        return x


class Codec(nn.Module):
    def __init__(self, widths=(16, 32, 64, 64), strides=(2, 4, 4)):
        super().__init__()
        stages = list(zip(widths, widths[1:], strides))
        down = [nn.Conv1d(a, b, 2 * stride, stride) for a, b, stride in stages]
        up = [nn.ConvTranspose1d(b, a, 2 * stride, stride) for a, b, stride in reversed(stages)]
        self.convs = nn.ModuleList([nn.Conv1d(1, widths[0], 7), *down, *up, nn.Conv1d(widths[0], 1, 7)])
        self.shape = (1, 1, 16 * torch.Size(strides).numel())

    def forward(self, x, run=OFFLINE):
        for conv in self.convs:
            x = F.elu(run.conv(conv, x))
        return x


class ConvGru(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv1d(40, width, 5), nn.Conv1d(width, width, 3)])
        self.gru, self.head, self.shape = nn.GRU(width, width, batch_first=True), nn.Linear(width, 8), (1, 40, 48)

    def forward(self, x, run=OFFLINE):
        for conv in self.convs:
            x = run.conv(conv, x).relu()
        return self.head(run.rnn(self.gru, x.transpose(1, 2))).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width, window):
        super().__init__()
        self.window, self.norm, self.qkv = window, nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, run):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(run.attention(self, q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, width=512, layers=6, window=128):
        super().__init__()
        self.blocks, self.shape = nn.ModuleList(Block(width, window) for _ in range(layers)), (1, width, 32)

    def forward(self, x, run=OFFLINE):
        x = x.transpose(1, 2)
        for block in self.blocks:
            x = block(x, run)
        return x.transpose(1, 2)
