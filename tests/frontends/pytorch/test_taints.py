"""The element-by-element trace, against brute force on the real operators."""

import numpy as np
import pytest
from masked_windows import EXACT, OVERSTATED, SIZE, Reading
from operations import OPERATIONS
from oracle import reads_by_nudging, with_weights
from single_operators import SINGLE_OPERATORS
from traced import C, module, seeded

from rfcli.frontends.models import load_model
from rfcli.frontends.pytorch.trace import Settings, trace_taints
from rfcli.model.options import TraceOptions
from rfcli.model.runner import Returned
from rfcli.network.taint import Taint

LENGTH = 48
ROWS = {name: row for (reach, name), row in (OPERATIONS | SINGLE_OPERATORS).items() if reach != "unknown"}


def traced_reads(model):
    """Returns what each step of the output reads, as a matrix and as its newest step."""
    steps = np.arange(LENGTH).reshape(1, 1, -1)
    with load_model(model, TraceOptions.of((1, C, LENGTH)), weightless=False) as loaded_model:
        taints = [Taint(0, steps, keeps_sets=True), Taint(0, steps)]
        trace = trace_taints(loaded_model, taints, [Returned("output")], Settings())
    assert trace.unknown is None
    end = trace.ends[Returned("output")]

    def by_step(array):
        return np.broadcast_to(array, end.shape).reshape(-1, end.shape[-1]).max(0)

    matrix = np.stack([by_step(end.reads[0].includes(np.array(step))) for step in range(LENGTH)], 1)
    return matrix, by_step(end.reads[1].highest)


@pytest.mark.parametrize("name", ROWS)
def test_taints_reach_what_brute_force_moves(name):
    model = module(ROWS[name]).eval()
    measured = reads_by_nudging(with_weights(model), (1, C, LENGTH))
    matrix, newest = traced_reads(model)
    assert not (measured & ~matrix).any()
    assert newest.tolist() == np.where(matrix, np.arange(LENGTH), -1).max(1).tolist()
    # A single output may read less, where its values cancel.
    assert np.mean(newest == np.where(measured, np.arange(LENGTH), -1).max(1)) > 0.5


@pytest.mark.parametrize("name", EXACT | OVERSTATED)
def test_taints_keep_the_axes_of_an_image_together(name):
    model = seeded(lambda: Reading((EXACT | OVERSTATED)[name]))
    shape, pixels = (1, 1, SIZE, SIZE), np.arange(SIZE**2).reshape(1, 1, SIZE, SIZE)

    measured = reads_by_nudging(lambda x: model(x.float().view(shape)).flatten(2), (1, 1, SIZE**2))
    with load_model(model, TraceOptions.of(shape), weightless=False) as loaded_model:
        trace = trace_taints(loaded_model, [Taint(0, pixels, keeps_sets=True)], [Returned("output")], Settings())
    end = trace.ends[Returned("output")]
    each = (np.broadcast_to(end.reads[0].includes(pixel), end.shape).any((0, 1)).ravel() for pixel in pixels.ravel())
    traced = np.stack(list(each), 1)
    assert not (measured & ~traced).any()
    assert "channel" in name or np.array_equal(traced, measured)
