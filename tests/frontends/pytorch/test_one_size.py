"""Models whose pattern does not repeat. Their figures are exact at the traced size."""

import random
from contextlib import nullcontext

import pytest
import real_models
import torch
from helpers import errors
from idioms import in_pieces, within_documents
from oracle import reads_by_nudging
from torch import nn
from traced import Apply, C, Left, check_model, module, seeded

import rfcli
from rfcli.frontends.models import load_model
from rfcli.frontends.pytorch.trace import Settings, trace_layers
from rfcli.frontends.pytorch.trace.flow.layer_plan import GaveUp
from rfcli.frontends.pytorch.trace.path_search import record
from rfcli.model.options import TraceOptions


def widest(model, shape, dim):
    taps = [row.nonzero()[0] for row in reads_by_nudging(module(model).double(), shape, dim, dim)]
    return max(int(own[-1] - own[0] + 1) for own in taps if own.size)


def bands(x, conv):
    """Keeps the low bins, and merges ever more of the high ones."""
    widths = torch.tensor([1, 1, 1, 1, 2, 2, 3, 6])
    return conv(x @ torch.eye(len(widths), dtype=x.dtype).repeat_interleave(widths, 0))


def test_a_mask_without_a_pattern_gives_the_widest_window_and_says_so():
    model = seeded(lambda: nn.Sequential(Left(), Apply(lambda x: within_documents(x.tanh())), Left(2, 3)))
    report = check_model(model)
    assert (report["passed"], report["summary"]["rf"]) == (True, [widest(model, (1, C, 64), -1)])
    assert "exact at this size only" in report["notes"][0]


def test_a_bound_on_such_a_field_does_not_pass_where_it_grows_with_the_input():
    assert [rule for rule, _ in errors(check_model(within_documents, max_rf=30))] == ["long-field"]


def test_a_lookahead_without_a_pattern_fits_no_budget():
    assert not check_model(lambda x: within_documents(x, lambda x: False), max_lookahead=1000)["passed"]


@pytest.mark.parametrize(("padding", "blamed"), [(0, []), (1, [("future-padding", "parts.0")])])
def test_uneven_bands_leave_time_known_and_the_blame_in_place(padding, blamed):
    model = seeded(lambda: Apply(bands, nn.Conv2d(2, 2, 3, padding=(padding, 1))))
    report = check_model(model, (1, 2, 32, 17), layout="NCTF")
    assert report["summary"]["rf"] == [widest(model, (1, 2, 32, 17), dim) for dim in (2, 3)]
    assert errors(report) == blamed


@pytest.mark.slow
def test_a_loop_over_pieces_has_the_field_of_its_layers():
    model = seeded(in_pieces)
    assert check_model(model, (1, C, 65))["summary"]["rf"] == [widest(model, (1, C, 65), -1)]


def test_a_detectors_joined_levels_are_reported_one_by_one():
    def levels(x, *convs):
        maps = [x := conv(x) for conv in convs]
        return torch.cat([own.permute(0, 2, 3, 1).reshape(len(x), -1, 2) for own in maps], 1).sigmoid()

    report = rfcli.analyze(Apply(levels, *(nn.Conv2d(C, C, 3, 2, 1) for _ in range(3))), (1, C, 64, 64)).to_dict()
    found = [(own["output"], own["rf"][0], own["jump"][0]) for own in report["outputs"]]
    assert found == [("output[0:2048]", 3, 2), ("output[2048:2560]", 7, 4), ("output[2560:2688]", 15, 8)]


@pytest.mark.parametrize("sizes", [(96, 88, 82, 78), (103, 53, 107, 59, 61)])
def test_several_tables_in_a_row_do_not_multiply_their_periods(sizes):
    def picked_unevenly(x, conv):
        generator = random.Random(0)
        for size in sizes:
            x = conv(nn.functional.pad(x, (1, 0)))
            x = conv(x[..., sorted(generator.choices(range(x.shape[-1]), k=size))])
        return conv(nn.functional.pad(x, (1, 0)) + nn.functional.pad(x, (0, 1)))

    model = seeded(lambda: Apply(picked_unevenly, nn.Conv1d(C, C, 1)))
    assert rfcli.analyze(model, (1, C, 100)).to_dict()["summary"]["rf"] == [widest(model, (1, C, 100), -1)]


TOKENS = TraceOptions.of({"input_ids": (1, 24)}, layout="NT", pick="logits")


def test_a_weak_leak_beside_a_scan_with_fewer_queries_than_keys_fails():
    model, tokens = seeded(lambda: (real_models.prophetnet(2).double().eval(), torch.randint(3, 31, (1, 24))))
    changed = ((cut, model(tokens + (torch.arange(24) >= cut))) for cut in range(24))
    assert any((own.logits - model(tokens).logits)[:, :cut].any() for cut, own in changed)
    assert not rfcli.check(model, {"input_ids": (1, 24)}, layout="NT", pick="logits").passed


def backwards(x, *convs):
    x = x.flip(-1)
    for conv in convs:
        x = x + conv(x).tanh()
    return x.flip(-1)


@pytest.mark.parametrize(
    ("build", "options", "gives_up"),
    [
        (lambda: real_models.prophetnet(8, heads=8), TOKENS, True),
        (lambda: real_models.prophetnet(4), TOKENS, False),
        (lambda: Apply(backwards, *(Left(2) for _ in range(12))), TraceOptions.of((1, C, 64)), False),
    ],
)
@pytest.mark.slow
def test_leaving_a_fitting_early_changes_no_layer(build, options, gives_up):
    with load_model(seeded(build), options, weightless=False) as loaded_model:
        quick, patient = (
            trace_layers(loaded_model, Settings(may_give_up=may_give_up)) for may_give_up in (True, False)
        )
        assert quick.network.layers == patient.network.layers
        with pytest.raises(GaveUp) if gives_up else nullcontext():
            record(loaded_model, Settings())
