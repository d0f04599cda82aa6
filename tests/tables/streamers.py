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


class Decoder(nn.Module):
    """Two layers of attention, to all the past or to a window of it. A convolution may come before them."""

    def __init__(self, window=None, has_conv=False):
        super().__init__()
        self.window, self.qkvs = window, nn.ModuleList(nn.Linear(4, 12) for _ in range(2))
        self.conv = nn.Conv1d(4, 4, 3) if has_conv else None

    def allowed(self, queries, keys):
        lags = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        return (lags >= 0) & (lags < (self.window or keys))

    def forward(self, x):
        x = self.conv(F.pad(x.mT, (2, 0))).mT if self.conv else x
        for qkv in self.qkvs:
            x = x + F.scaled_dot_product_attention(*qkv(x).chunk(3, -1), self.allowed(x.shape[1], x.shape[1]))
        return x


class Generating(Decoder):
    """Takes a prompt and then single steps. A later chunk of several steps is not masked."""

    def __init__(self, window=None, has_conv=False, quirk=None):
        super().__init__(window, has_conv)
        self.quirk, self.pasts, self.tail = quirk, {}, None

    def is_masked(self, steps, seen):
        return {
            "unmasked prompt": False,
            "masks only short prompts": steps < 32 and not seen,
            "masks only long prompts": steps >= 32 and not seen,
            "masks every chunk": True,
            "masks the first chunks": seen < 40,
        }.get(self.quirk, not seen)

    def forward(self, x):
        is_long = x.shape[1] > 1
        if is_long and (self.quirk == "raises on any prompt" or (self.quirk == "raises later" and self.pasts)):
            raise ValueError("one step at a time")
        if is_long and self.quirk == "unmasked prompt in single precision":
            self.quirk, x = "unmasked prompt", x @ torch.eye(4, dtype=torch.float32)
        x = x[:, -1:] if self.quirk == "reads one step" else x
        if self.conv:
            x, self.tail = cached(x.new_zeros(len(x), 4, 2) if self.tail is None else self.tail, x.mT, 2)
            x = self.conv(x).mT
        for qkv in self.qkvs:
            query, pairs = qkv(x).tensor_split([4], -1)
            past = self.pasts.get(qkv, pairs[:, :0])
            pairs = self.pasts[qkv] = torch.cat([past, pairs], 1)
            has_mask = not is_long or self.is_masked(x.shape[1], past.shape[1])
            mask = self.allowed(x.shape[1], pairs.shape[1]) if has_mask else None
            x = x + F.scaled_dot_product_attention(query, *pairs.chunk(2, -1), mask)
        return x[:, -1:] if self.quirk == "returns the last step" else x
