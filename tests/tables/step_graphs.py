"""Blocks that stream as people write them, chained into step graphs; and what brute force says of such a stream."""

import warnings
from fractions import Fraction
from math import ceil, floor

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 2


class Block(nn.Module):
    """Is called with a chunk and its states, and returns both. `states` has their shapes."""

    states = ()
    rate = Fraction(1)
    has_no_end = False


class Cached(Block):
    def __init__(self, kernel=3, dilation=1, stride=1, groups=1, skip=False):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, kernel, stride, dilation=dilation, groups=groups)
        self.kept, self.skip, self.rate = (kernel - 1) * dilation + 1 - stride, skip, Fraction(1, stride)
        self.states = [(1, WIDTH, self.kept)]

    def forward(self, x, cache):
        both = torch.cat([cache, x], 2)
        y = self.conv(both).tanh()
        return (x + y if self.skip else y), both[..., -self.kept :]


class TwoOnOneCache(Cached):
    def __init__(self):
        super().__init__(5)
        self.conv = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 3), nn.Tanh(), nn.Conv1d(WIDTH, WIDTH, 2, dilation=2))


class CachedAfterItsActivation(Cached):
    def forward(self, x, cache):
        both = torch.cat([cache, x], 2).tanh()
        return self.conv(both), both[..., -self.kept :]


class Delay(Block):
    def __init__(self, steps=3):
        super().__init__()
        self.steps, self.states = steps, [(1, WIDTH, steps)]

    def forward(self, x, line):
        both = torch.cat([line, x], 2)
        return both[..., : -self.steps], both[..., -self.steps :]


class Echo(Delay):
    def forward(self, x, line):
        late, line = super().forward(x, line)
        return x + late, line


class OverlapAdd(Block):
    rate, states = Fraction(2), ((1, WIDTH, 3),)

    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose1d(WIDTH, WIDTH, 5, 2, bias=False)

    def forward(self, x, tail):
        y = self.up(x)
        y = y + F.pad(tail, (0, y.shape[2] - 3))
        return y[..., :-3], y[..., -3:]


class CachedUpsampling(Block):
    rate, states = Fraction(3), ((1, WIDTH, 1),)

    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose1d(WIDTH, WIDTH, 6, 3)

    def forward(self, x, last):
        return self.up(torch.cat([last, x], 2))[..., 3:-3], x[..., -1:]


class Recurrent(Block):
    states, has_no_end = ((1, 1, WIDTH),), True

    def __init__(self, both_ways=False):
        super().__init__()
        self.rnn, self.states = nn.GRU(WIDTH, WIDTH, bidirectional=both_ways), [(1 + both_ways, 1, WIDTH)]

    def forward(self, x, h):
        y, h = self.rnn(x.permute(2, 0, 1), h)
        return y.unflatten(2, (-1, WIDTH)).sum(2).permute(1, 2, 0), h


class Cell(Block):
    states, has_no_end = ((1, WIDTH), (1, WIDTH)), True

    def __init__(self):
        super().__init__()
        self.gates = nn.Linear(2 * WIDTH, 4 * WIDTH)

    def forward(self, x, h, c):
        steps = []
        for step in x.unbind(2):
            into, forget, new, out = self.gates(torch.cat([step, h], 1)).chunk(4, 1)
            c = forget.sigmoid() * c + into.sigmoid() * new.tanh()
            steps.append(h := out.sigmoid() * c.tanh())
        return torch.stack(steps, 2), h, c


class RunningSum(Block):
    states, has_no_end = ((1, WIDTH, 1),), True

    def forward(self, x, total):
        y = total + x.cumsum(2)
        return y / 50, y[..., -1:]


class Attention(Block):
    """Each step attends to itself and to the `kept` before it; with `in_chunks`, to all the keys at hand."""

    def __init__(self, kept=3, in_chunks=False):
        super().__init__()
        self.project, self.kept, self.in_chunks = nn.Linear(WIDTH, WIDTH), kept, in_chunks
        self.states = [(1, kept, WIDTH)]

    def forward(self, x, past):
        keys = torch.cat([past, self.project(x.transpose(1, 2))], 1)
        scores = x.transpose(1, 2) @ keys.transpose(1, 2)
        if not self.in_chunks:
            allowed = torch.ones(x.shape[2], keys.shape[1]).tril(self.kept).triu(0)
            scores = scores.masked_fill(allowed == 0, -torch.inf)
        return (scores.softmax(-1) @ keys).transpose(1, 2), keys[:, -self.kept :]


class Stateless(Block):
    def __init__(self, inner, rate=1):
        super().__init__()
        self.inner, self.rate = inner, Fraction(rate)

    def forward(self, x):
        return (self.inner(x),)


BLOCKS = {
    "conv": Cached,
    "dilated": lambda: Cached(2, 5, skip=True),
    "depthwise": lambda: Cached(4, groups=WIDTH),
    "strided": lambda: Cached(4, stride=2),
    "two on one cache": TwoOnOneCache,
    "cached after its activation": CachedAfterItsActivation,
    "delay": Delay,
    "echo": lambda: Echo(7),
    "overlap-add": OverlapAdd,
    "cached upsampling": CachedUpsampling,
    "nearest": lambda: Stateless(nn.Upsample(scale_factor=2), 2),
    "gru": Recurrent,
    "cell": Cell,
    "running sum": RunningSum,
    "attention": Attention,
    "chunked attention": lambda: Attention(in_chunks=True),
    "both ways": lambda: Recurrent(both_ways=True),
    "centered": lambda: Stateless(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "group norm": lambda: Stateless(nn.GroupNorm(1, WIDTH)),
}


class Chain(nn.Module):
    """With `is_flat`, all the states travel in one vector."""

    def __init__(self, blocks, is_flat=False):
        super().__init__()
        self.blocks, self.is_flat = nn.ModuleList(blocks), is_flat
        self.shapes = [shape for block in blocks for shape in block.states]
        self.sizes = [torch.Size(shape).numel() for shape in self.shapes]

    def zeros(self):
        return [torch.zeros(1, sum(self.sizes))] if self.is_flat else list(map(torch.zeros, self.shapes))

    def forward(self, x, *states):
        if self.is_flat:
            states = [part.reshape(shape) for part, shape in zip(states[0].split(self.sizes, 1), self.shapes)]
        given, kept = iter(states), []
        for block in self.blocks:
            x, *new = block(x, *(next(given) for _ in block.states))
            kept += new
        return (x, torch.cat([state.reshape(1, -1) for state in kept], 1)) if self.is_flat else (x, *kept)


def exported(model, inputs, outputs, open_dim=None, file="step.onnx"):
    """`inputs` maps names to tensors. `open_dim` is left open in the first of them."""
    axes = None if open_dim is None else {next(iter(inputs)): {open_dim: "time"}, outputs[0]: {open_dim: "made"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": list(inputs), "output_names": outputs}
        torch.onnx.export(model.eval(), tuple(inputs.values()), file, dynamo=False, dynamic_axes=axes, **names)
    return file


def exported_chain(chain, chunk, **options):
    states = {f"state_{index}": state for index, state in enumerate(chain.zeros())}
    inputs = {"x": torch.randn(1, WIDTH, chunk), **states}
    return exported(chain, inputs, ["y", *(f"new_{name}" for name in states)], **options)


def measured(chain, chunk, hop=None, length=96):
    """Streams a signal, and takes the gradient of each output of the last call. Gives the figures as rfcli has them."""
    hop, chain = hop or chunk, chain.double()
    calls = ceil(length / hop)
    x = (torch.randn(1, WIDTH, chunk + (calls - 1) * hop, dtype=torch.double) / 2).requires_grad_()
    states = [state.double() for state in chain.zeros()]
    for call in range(calls):
        y, *states = chain(x[..., call * hop : call * hop + chunk], *states)
    jump, start = Fraction(hop, y.shape[2]), (calls - 1) * hop
    grads = (torch.autograd.grad(step @ step.new_tensor([1, 0.37]), x, retain_graph=True)[0] for step in y[0].T)
    taps = [(grad[0].abs().sum(0).nonzero().flatten() - start).tolist() for grad in grads]
    chain.float()
    overlap = max(0, max(row[-1] for row in taps) + 1 - hop)
    figures = {
        "jump": jump,
        "lookahead": max(0, *(row[-1] - (ceil((n + 1) * jump) - 1 + overlap) for n, row in enumerate(taps))),
        "latency": max(chunk, *(row[-1] - floor(n * jump) + 1 for n, row in enumerate(taps))),
        "reach": "past" if any(block.has_no_end for block in chain.blocks) else "local",
    }
    if figures["reach"] == "local":
        assert min(row[0] for row in taps) > -start, "the stream is too short to show the window"
        figures["rf"] = max(row[-1] - row[0] + 1 for row in taps)
        figures["holes"] = max(row[-1] - row[0] + 1 - len(row) for row in taps)
    return figures
