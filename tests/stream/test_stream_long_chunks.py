"""Long chunks stand in for most short ones, but only where that hides no fault."""

import itertools
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from streamers import cached
from torch import nn

import rfcli
from rfcli.model.places import call_user

SHAPE = (1, 1, 600)
PAST = 40


class Dilated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 1, 3, dilation=PAST // 2)

    def before(self, x):
        return x

    def window(self, x):
        return self.conv(x)

    def forward(self, x):
        return self.window(F.pad(self.before(x), (PAST, 0)))


class Live(Dilated):
    def __init__(self, spoil=lambda past, chunk: past):
        super().__init__()
        self.spoil, self.past = spoil, torch.zeros(1, 1, PAST)

    def forward(self, chunk):
        x, past = cached(self.past, self.before(chunk), PAST)
        self.past = self.spoil(past, chunk)
        return self.window(x)


def assert_differs(offline, live, **options):
    with pytest.raises(AssertionError, match="stream-mismatch"):
        rfcli.assert_streams(offline, live, SHAPE, **options)


def test_a_right_stream_takes_few_calls(monkeypatch):
    calls = []
    monkeypatch.setattr("rfcli.stream.feeder.call_user", lambda *args: calls.append(1) or call_user(*args))
    rfcli.assert_streams(Dilated(), Live(), SHAPE)
    assert len(calls) < 100  # Single steps alone would be 600.


@pytest.mark.parametrize("step", [0, PAST // 2 + 1, PAST - 1])
@pytest.mark.parametrize("size", [1, 5, 7])
def test_a_step_of_the_cache_that_one_size_of_chunk_spoils(size, step):
    def spoil(past, chunk):
        return past * (torch.arange(PAST) != step) if chunk.shape[-1] == size else past

    assert_differs(Dilated(), Live(spoil))


@pytest.mark.parametrize("size", [1, 5])
def test_a_cache_that_clips_the_newest_sample_if_it_is_a_peak(size):
    def spoil(past, chunk):
        return torch.cat([past[..., :-1], past[..., -1:].clamp(-4.2, 4.2)], 2) if chunk.shape[-1] == size else past

    assert_differs(Dilated(), Live(spoil))


COUNTS = {
    "number": (lambda: 0, lambda count: count + 1, int),
    "tuple": (lambda: (0,), lambda count: (count[0] + 1,), lambda count: count[0]),
    "tensor": (lambda: torch.zeros(3), lambda count: count.add_(1), lambda count: int(count[0])),
    "array": (lambda: np.zeros(1), lambda count: np.add(count, 1, out=count), lambda count: int(count[0])),
    "list": (list, lambda count: [*count, None], len),
    "shape": (lambda: torch.zeros(0), lambda count: torch.zeros(len(count) + 1), len),
}


class Resetting(Live):
    def __init__(self, kind, last_call):
        super().__init__()
        start, self.advance, self.read = COUNTS[kind]
        self.count, self.last_call = start(), last_call

    def forward(self, chunk):
        self.count = self.advance(self.count)
        self.past = self.past * (self.read(self.count) != self.last_call)
        return super().forward(chunk)


@pytest.mark.parametrize("kind", COUNTS)
def test_a_stream_that_counts_gets_every_step(kind):
    rfcli.assert_streams(Dilated(), Resetting(kind, last_call=None), SHAPE, chunk=1)
    assert_differs(Dilated(), Resetting(kind, last_call=450), chunk=1)


class Queued(Dilated):
    def __init__(self, chunks):
        super().__init__()
        self.chunks = deque([torch.zeros(1, 1, 1) for _ in range(chunks)], chunks)

    def forward(self, chunk):
        past = F.pad(torch.cat(list(self.chunks), 2), (PAST, 0))[..., -PAST:]
        self.chunks.append(chunk)
        return self.window(torch.cat([past, chunk], 2))


def test_a_queue_of_chunks_that_long_ones_would_fill():
    rfcli.assert_streams(Dilated(), Queued(PAST), SHAPE)
    assert_differs(Dilated(), Queued(PAST - 1))


class Pooling:
    def window(self, x):
        return F.max_pool1d(x, PAST + 1, 1)


class Sparse:
    def before(self, x):
        return (x - 4).relu()


@pytest.mark.parametrize("kind", [Pooling, Sparse])
def test_an_oldest_step_that_is_rarely_read(kind):
    offline, live = (type(base.__name__, (kind, base), {}) for base in (Dilated, Live))
    rfcli.assert_streams(offline(), live(), SHAPE, chunk=1)
    assert_differs(offline(), live(lambda past, chunk: F.pad(past[..., 1:], (1, 0))), chunk=1)


def test_a_stream_that_is_wrong_only_in_long_chunks_passes_with_a_warning():
    live = Live(lambda past, chunk: past * (chunk.shape[-1] <= PAST))
    with pytest.warns(UserWarning, match="differs in a later chunk of"):
        rfcli.assert_streams(Dilated(), live, SHAPE)
    assert_differs(Dilated(), live, chunk=PAST + 1)


@pytest.mark.filterwarnings("error")
def test_a_stream_that_raises_on_long_chunks_is_still_tested():
    def limited(past, chunk):
        assert chunk.shape[-1] <= 8
        return past

    rfcli.assert_streams(Dilated(), Live(limited), SHAPE)
    assert_differs(Dilated(), Live(lambda past, chunk: limited(past, chunk).roll(1, -1)))


def test_a_stream_that_never_repeats_itself_is_not_taken_for_rounding():
    calls = itertools.count()

    class Drifting(nn.Conv1d):
        def forward(self, x):
            return super().forward(x) + next(calls) % 7

    with pytest.raises(AssertionError, match="differs"):
        rfcli.assert_streams(nn.Conv1d(2, 2, 1), Drifting(2, 2, 1), (1, 2, 64))


class Counted(Dilated):
    def __init__(self):
        super().__init__()
        self.count = nn.Parameter(torch.zeros(()), requires_grad=False)


class Forgetful(Counted):
    """Drops its cache in every 256th call."""

    def __init__(self, calls=None):
        super().__init__()
        self.calls, self.past = calls, torch.zeros(1, 1, PAST)

    def forward(self, x):
        count = next(self.calls) if self.calls else int(self.count.add_(1))
        both = torch.cat([self.past * (count % 256 != 255), x], 2)
        self.past = both[..., -PAST:]
        return self.conv(both)


@pytest.mark.parametrize("make", [Forgetful, lambda: Forgetful(itertools.count())])
def test_a_count_in_a_parameter_or_an_iterator_keeps_the_chunks_short(make):
    with pytest.raises(AssertionError, match="differs"):
        rfcli.assert_streams(Counted(), make(), SHAPE, chunk=1)
