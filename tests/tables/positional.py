"""Local image models with a constant that depends on the position, and some that only look so."""

import torch
import torch.nn.functional as F
from torch import nn


class Positional(nn.Module):
    """Applies the method named `how` between two convolutions. `fill` initialises its table, which is `side` wide."""

    def __init__(self, how, side=128, fill=None):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 4, 4, 2, 1), nn.Conv2d(4, 2, 3, padding=1)
        self.table = nn.Parameter(torch.randn(1, 4, side, side) / 50)
        self.line = nn.Parameter(torch.randn(side) / 50)
        self.how = how
        for weight in (self.table, self.line) if fill is not None else ():
            nn.init.constant_(weight, fill)

    def forward(self, x):
        return self.last(getattr(self, self.how)(self.first(x)).tanh())

    def plain(self, x):
        return x

    def by_channel(self, x):
        return x + self.table[..., :1, :1]

    def sliced(self, x):
        return x + self.table[..., : x.shape[2], : x.shape[3]]

    def multiplied(self, x):
        return x * self.table[..., : x.shape[2], : x.shape[3]]

    def by_column(self, x):
        return x + self.line[: x.shape[3]]

    def interpolated(self, x):
        return x + F.interpolate(self.table, x.shape[2:], mode="bilinear")

    def sinusoid(self, x):
        return x + torch.arange(x.shape[2])[:, None].div(100).sin()

    def coordinates(self, x):
        rows, columns = torch.meshgrid(*(torch.linspace(-1, 1, size) for size in x.shape[2:]), indexing="ij")
        return torch.cat([x[:, :2], torch.stack([rows, columns])[None].to(x)], 1)

    def periodic(self, x):
        return x + torch.arange(x.shape[3]) % 3

    def scaled_by_size(self, x):
        return x / x.shape[3]

    def whole_table(self, x):
        return x + self.table

    def one_size(self, x):
        assert x.shape[1:] == self.table.shape[1:]
        return x


class Folded(Positional):
    """Makes the table that it uses in `eval()`, as a model with a reparameterisation does."""

    def train(self, mode=True):
        self.folded = 2 * self.table.detach()
        return super().train(mode)

    def forward(self, x):
        return self.last(self.first(x) + self.folded[..., : x.shape[2] // 2, : x.shape[3] // 2])


class Untied(nn.Module):
    """A convolution with a bias for each position."""

    def __init__(self, fill=None):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 3, 4, 4)), nn.Parameter(torch.randn(4, 64, 64))
        if fill is not None:
            nn.init.constant_(self.bias, fill)

    def forward(self, x):
        return F.conv2d(x, self.weight, None, 2, 1) + self.bias[:, : x.shape[2] // 2, : x.shape[3] // 2]


class Quantised(Positional):
    """Returns whole numbers, as a vocoder does. Like a kernel's, its rounding depends on the input's size."""

    def forward(self, x):
        scale = x.shape[2] + 0.3
        return (super().forward(x * scale / scale) * 2**16).long()


def in_half_precision(how):
    return Positional(how).bfloat16()
