"""Small models that scan flattened patches, after Vision Mamba and VMamba."""

import torch
import torch.nn.functional as F
from torch import nn

from rfcli.model.state_space import Mamba

WIDTH, PATCH = 4, 2


class Loop(nn.Module):
    """A short causal convolution, a selective scan as a Python loop, and a gate."""

    def __init__(self, kernel=4):
        super().__init__()
        self.split, self.decay = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, kernel, padding=kernel - 1, groups=WIDTH)

    def forward(self, tokens):
        x, gate = self.split(tokens).chunk(2, -1)
        x = F.silu(self.conv(x.mT)[..., : tokens.shape[1]].mT)
        decays, state, states = self.decay(x).sigmoid(), 0, []
        for step in range(tokens.shape[1]):
            state = decays[:, step] * state + x[:, step]
            states.append(state)
        return (torch.stack(states, 1) + x) * F.silu(gate)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, tokens):
        return self.gru(tokens)[0]


class Sum(nn.Module):
    def forward(self, tokens):
        return tokens.cumsum(1).sin()


class OnlyWindow(nn.Module):
    def __init__(self, kernel=4):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, kernel, padding=kernel - 1)

    def forward(self, tokens):
        return self.conv(tokens.mT)[..., : tokens.shape[1]].mT


class CentredScan(nn.Conv1d):
    """The mistake of a centred convolution before the scan."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1)

    def forward(self, tokens):
        return super().forward(tokens.mT).mT.cumsum(1).sin()


SCANS = {"loop": Loop, "stand-in": lambda: Mamba(WIDTH, 2), "gru": Recurrent, "cumsum": Sum}
MIXERS = {**SCANS, "window": OnlyWindow, "centred": CentredScan}


class Scanner(nn.Module):
    """Embeds the patches of an image or a video, and mixes them in raster order, in each of the `ways`."""

    def __init__(self, mixer, ways=(1, -1), token=False, head=None, axes=2, depth=2, ahead=0, shortcut=True):
        super().__init__()
        self.ways, self.head, self.ahead, self.shortcut = ways, head, ahead, shortcut
        size = (1, PATCH, PATCH)[-axes:]
        self.embed = (nn.Conv2d if axes == 2 else nn.Conv3d)(1, WIDTH, size, size)
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH)) if token else None
        self.blocks = nn.ModuleList(nn.ModuleList(MIXERS[mixer]() for _ in ways) for _ in range(depth))

    def forward(self, x):
        patches = self.embed(x)
        tokens = patches.flatten(2).mT
        middle = tokens.shape[1] // 2
        if self.token is not None:
            tokens = torch.cat([tokens[:, :middle], self.token.expand(len(x), -1, -1), tokens[:, middle:]], 1)
        for block in self.blocks:
            read = F.pad(tokens, (0, 0, -self.ahead, self.ahead)) if self.ahead else tokens
            mixed = sum(
                mixer(read) if way == 1 else mixer(read.flip(1)).flip(1) for way, mixer in zip(self.ways, block)
            )
            tokens = tokens + mixed if self.shortcut else mixed
        if self.head:
            return tokens[:, middle] if self.head == "token" else tokens.mean(1)
        if self.token is not None:
            tokens = torch.cat([tokens[:, :middle], tokens[:, middle + 1 :]], 1)
        return tokens.mT.reshape(patches.shape)


class FourWays(nn.Module):
    """Scans by rows and by columns, forwards and backwards, all in one loop."""

    def __init__(self):
        super().__init__()
        self.embed, self.local = nn.Conv2d(1, WIDTH, PATCH, PATCH), nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.decay = nn.Conv1d(4 * WIDTH, 4 * WIDTH, 1, groups=4)

    def forward(self, x):
        x = self.local(self.embed(x))
        rows, _, height, width = x.shape
        ways = x.new_empty(rows, 4, WIDTH, height * width)
        ways[:, 0], ways[:, 1] = x.flatten(2), x.mT.flatten(2)
        ways[:, 2:] = ways[:, :2].flip(-1)
        ways = ways.flatten(1, 2)
        decays, state, states = self.decay(ways).sigmoid(), 0, []
        for step in range(height * width):
            state = decays[..., step] * state + ways[..., step]
            states.append(state)
        scanned = (torch.stack(states, -1) + ways).unflatten(1, (4, WIDTH))
        by_rows, by_columns = (scanned[:, :2] + scanned[:, 2:].flip(-1)).unbind(1)
        return by_rows.view_as(x) + by_columns.unflatten(-1, (width, height)).mT
