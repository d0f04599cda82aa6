"""Offline models with streaming versions. `bug` plants one of the mistakes that people make in those."""

import torch
import torch.nn.functional as F
from torch import nn


def cached(past, x, steps):
    x = torch.cat([past, x], -1)
    return x, x[..., x.shape[-1] - steps :]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.down = nn.Conv1d(2, 4, 3, dilation=4), nn.Conv1d(4, 4, 4, stride=2)
        self.gru, self.gate = nn.GRU(4, 4, batch_first=True), nn.Conv1d(4, 4, 2, bias=False)
        nn.init.zeros_(self.gate.weight)

    def forward(self, x):
        x = self.down(F.pad(self.stem(F.pad(x, (8, 0))).tanh(), (2, 0)))
        x = self.gru(x.transpose(1, 2))[0].transpose(1, 2)
        return x + self.gate(F.pad(x, (1, 0)))


STATE = [(1, 2, 8), (1, 4, 2), (1, 1, 4), (1, 4, 1)]


class Passing(Net):
    def __init__(self, bug=None):
        super().__init__()
        self.bug = bug

    def forward(self, chunk, a, b, h, c):
        x, a = cached(a, chunk, 8)
        if self.bug == "short cache":
            a = F.pad(a[..., 1:], (1, 0))
        if self.bug == "cache from the chunk alone":
            a = F.pad(chunk[..., -8:], (8, 0))[..., -8:]
        if self.bug == "cache of two steps' chunks":
            a = x[..., 2:10]
        x, b = cached(b, self.stem(x).tanh(), 2)
        x, new = self.gru(self.down(x).transpose(1, 2), h)
        y, c = cached(c * float(self.bug != "behind a zero weight"), x.transpose(1, 2), 1)
        return x.transpose(1, 2) + self.gate(y), a, b, h if self.bug == "dropped state" else new, c


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.state = Passing(), [torch.zeros(shape) for shape in STATE]

    def forward(self, chunk):
        output, *state = self.inner(chunk, *self.state)
        for kept, new in zip(self.state, state):
            kept.copy_(new)
        return output


def with_state():
    return Passing(), [torch.zeros(shape) for shape in STATE]


def with_examples():
    return Passing(), (torch.zeros(1, 2, 8), *(torch.zeros(shape) for shape in STATE))


def with_flat_state():
    return Passing(), *(torch.zeros(shape) for shape in STATE)


class Centered(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(2, 2, 5), nn.Conv1d(2, 2, 3)

    def forward(self, x):
        x = x + self.first(F.pad(x, (2, 2)))
        return self.second(F.pad(x, (1, 1)))


class Late(Centered):
    def __init__(self, skip=2):
        super().__init__()
        self.skip, self.a, self.b = skip, torch.zeros(1, 2, 4), torch.zeros(1, 2, 2)

    def forward(self, chunk):
        x, self.a = cached(self.a, chunk, 4)
        x, self.b = cached(self.b, x[..., 4 - self.skip :][..., : chunk.shape[-1]] + self.first(x), 2)
        return self.second(x)


class Renamed(nn.Module):
    def __init__(self, keeps=True):
        super().__init__()
        self.one, self.two, self.keeps = nn.Conv1d(2, 2, 5), nn.Conv1d(2, 2, 3), keeps
        self.a, self.b = torch.zeros(1, 2, 4), torch.zeros(1, 2, 2)

    def forward(self, chunk):
        x, self.a = cached(self.a, chunk, 4)
        x, self.b = cached(self.b * self.keeps, x[..., 2:-2] + self.one(x), 2)
        return self.two(x)


def loaded(keeps=True):
    live, offline = Renamed(keeps), Centered()
    live.one.load_state_dict(offline.first.state_dict())
    live.two.load_state_dict(offline.second.state_dict())
    return live


class Deep(nn.Module):
    """Untrained, it hardly moves with its input."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(4, 4, 3) for _ in range(24))

    def forward(self, x):
        for conv in self.convs:
            x = conv(F.pad(x, (2, 0))).tanh()
        return x


class DeepLive(Deep):
    def __init__(self, forgetful=None):
        super().__init__()
        self.forgetful = forgetful

    def forward(self, x, pasts=None):
        kept = []
        for index, conv in enumerate(self.convs):
            x, past = cached(pasts[index] if pasts and index != self.forgetful else x.new_zeros(1, 4, 2), x, 2)
            x = conv(x).tanh()
            kept.append(past)
        return x, kept


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv = nn.Embedding(50, 8), nn.Linear(8, 24)

    def project(self, tokens, start):
        places = torch.arange(start, start + tokens.shape[1])[:, None] / 10
        return self.qkv(self.embed(tokens) + places.sin()).float().chunk(3, -1)

    def forward(self, tokens):
        return F.scaled_dot_product_attention(*self.project(tokens, 0), is_causal=True)


class Decoding(Attending):
    def __init__(self, bug=None):
        super().__init__()
        self.bug, self.keys, self.values, self.seen = bug, [], [], 0

    def forward(self, tokens):
        query, key, value = self.project(tokens, 0 if self.bug == "position" else self.seen)
        self.keys, self.values, self.seen = [*self.keys, key], [*self.values, value], self.seen + tokens.shape[1]
        keys, values = (torch.cat(own, 1)[:, -100 if self.bug == "window" else 0 :] for own in (self.keys, self.values))
        if self.bug == "no mask":
            return F.scaled_dot_product_attention(query, keys, values)
        allowed = torch.ones(query.shape[1], keys.shape[1], dtype=torch.bool).tril(keys.shape[1] - query.shape[1])
        return F.scaled_dot_product_attention(query, keys, values, allowed)
