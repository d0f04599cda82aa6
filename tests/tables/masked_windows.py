"""Ways to read a window of an image that is not a full box. Each gives one channel, at the input's size."""

import torch
import torch.nn.functional as F
from torch import nn

SIZE = 20
RING = torch.tensor([[1.0, 1, 1], [1, 0, 1], [1, 1, 1]])
CROSS = torch.tensor([[0.0, 1, 0], [1, 1, 1], [0, 1, 0]])
CORNER = torch.tensor([[1.0, 1, 1], [1, 0, 0], [0, 0, 0]])
SOBEL = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
CHECKERBOARD = (torch.arange(SIZE) + torch.arange(SIZE)[:, None]) % 2


class Reading(nn.Module):
    """Runs `function`, and then a dilated convolution."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.taps, self.kernel = nn.Parameter(torch.rand(9) + 1), nn.Parameter(torch.rand(1, 1, 3, 3) + 1)
        self.last = nn.Conv2d(1, 1, 3, padding=2, dilation=2)

    def forward(self, x):
        return self.last(self.function(x, self))


def patches(x, **options):
    return F.unfold(x, 3, **{"padding": 1} | options)


def windows(x):
    return F.pad(x, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1)


def near(within):
    """Gives which pixels may attend to which, by their offset down and across."""
    down, across = (own.flatten() for own in torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij"))
    return within(down - down[:, None], across - across[:, None])


def attended(x, allowed):
    tokens = x.flatten(2).mT
    return F.scaled_dot_product_attention(tokens, tokens, tokens, allowed).mT.view(x.shape)


def attended_eagerly(x, allowed):
    tokens = x.flatten(2).mT
    return ((tokens @ tokens.mT).masked_fill(~allowed, -torch.inf).softmax(-1) @ tokens).mT.view(x.shape)


def written_in_place(x, net):
    taken = patches(x).clone()
    taken[:, 4] = 0
    return (net.taps @ taken).view(x.shape)


def above(x, net):
    """Reads only the rows above, as each branch of the blind-spot network of Laine et al. (2019) does."""
    return F.conv2d(F.pad(x, (1, 1, 3, -1)), net.kernel)


def ring_of(x):
    return (patches(x) * RING.view(9, 1)).sum(1).view(x.shape)


def row_and_column(x, net):
    row = torch.tensor([[0.0, 0, 0], [1, 1, 1], [0, 0, 0]])
    weight = net.kernel * torch.stack([row, row.T])[:, None]
    return F.conv2d(F.conv2d(x, weight, padding=1), weight, padding=1, groups=2).sum(1, keepdim=True)


def shifted(x, *offsets):
    padded = F.pad(x, (1, 1, 1, 1))
    return [padded[..., down : down + SIZE, across : across + SIZE] for down, across in offsets]


EXACT = {
    "ring on patches": lambda x, net: (net.taps @ (patches(x) * RING.view(9, 1))).view(x.shape),
    "ring on the weights of patches": lambda x, net: ((net.taps * RING.flatten()) @ patches(x)).view(x.shape),
    "dilated cross on patches": lambda x, net: (
        (patches(x, padding=3, dilation=3) * CROSS.view(9, 1)).sum(1).view(x.shape)
    ),
    "corner on patches": lambda x, net: (patches(x) * CORNER.view(9, 1)).mean(1).view(x.shape),
    "patches by index": lambda x, net: patches(x)[:, [0, 1, 2, 3, 5, 6, 7, 8]].mean(1).view(x.shape),
    "patches without the middle": lambda x, net: (
        torch.cat([patches(x)[:, :4], patches(x)[:, 5:]], 1).sum(1).view(x.shape)
    ),
    "two of the patches": lambda x, net: (patches(x)[:, 0] + patches(x)[:, 8]).view(x.shape),
    "every other patch": lambda x, net: patches(x)[:, 1::2].sum(1).view(x.shape),
    "middle patch zeroed in place": written_in_place,
    "ring on windows": lambda x, net: (windows(x) * RING).sum((-1, -2)),
    "ring summed in two steps": lambda x, net: (windows(x) * RING).sum(-1).sum(-1),
    "ring by einsum": lambda x, net: torch.einsum("nchwij,ij->nchw", windows(x), net.kernel[0, 0] * RING),
    "diagonal of windows": lambda x, net: windows(x).diagonal(0, -2, -1).sum(-1),
    "softmax over a ring": lambda x, net: (
        windows(x).masked_fill(RING == 0, -torch.inf).flatten(-2).softmax(-1) * windows(x).flatten(-2)
    ).sum(-1),
    "all of the patches": lambda x, net: (net.taps @ patches(x)).view(x.shape),
    "stack of shifts": lambda x, net: torch.stack(shifted(x, (0, 1), (1, 0), (1, 2), (2, 1))).mean(0),
    "sum of rolls": lambda x, net: x.roll((1, 1), (2, 3)) + x.roll((-1, -1), (2, 3)),
    "four rotations of a half plane": lambda x, net: sum(
        above(x.rot90(k, (2, 3)), net).rot90(-k, (2, 3)) for k in range(4)
    ),
    "fixed ring": lambda x, net: F.conv2d(x, RING[None, None], padding=1),
    "fixed Sobel filter": lambda x, net: F.conv2d(x, SOBEL[None, None], padding=1),
    "transposed corner": lambda x, net: F.conv_transpose2d(x, net.kernel * CORNER, padding=1),
    "attention in a diamond": lambda x, net: attended(x, near(lambda down, across: down.abs() + across.abs() <= 2)),
    "attention along a diagonal": lambda x, net: attended(
        x, near(lambda down, across: (down == across) & (down.abs() < 2))
    ),
    "two rings in a row": lambda x, net: ring_of(ring_of(x)),
    "attention in a box": lambda x, net: attended(
        x, near(lambda down, across: (down.abs() <= 1) & (across.abs() <= 2))
    ),
    "eager attention in a cross": lambda x, net: attended_eagerly(
        x, near(lambda down, across: down.abs() + across.abs() == 1)
    ),
}
OVERSTATED = {
    "a row in one channel, a column in the other": row_and_column,
    "checkerboard on the image": lambda x, net: F.conv2d(x * CHECKERBOARD, net.kernel, padding=1),
    "checkerboard of two kernels": lambda x, net: torch.where(
        CHECKERBOARD == 0, x, F.conv2d(x, net.kernel * CROSS, padding=1)
    ),
    "two masks on the same windows": lambda x, net: (
        windows(x) * torch.where(CHECKERBOARD[..., None, None] == 0, RING, CROSS)
    ).sum((-1, -2)),
}
