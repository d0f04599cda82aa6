"""Runs tiles as the report says, and compares them with the whole image."""

from itertools import product

import positional
import pytest
import shifted_windows
import torch
from helpers import run
from oracle import with_weights
from torch import nn
from traced import Apply, seeded

from rfcli.analysis import analyse
from rfcli.model.options import TraceOptions
from rfcli.project.jobs import Job
from rfcli.tools.tile import tiles_record


def tile_shifted(name, side, *options, **args):
    arguments = (part for key, value in args.items() for part in ("--arg", f"{key}={value!r}"))
    ran = run("tile", f"{shifted_windows.__file__}:{name}", "--shape", f"1,3,{side},{side}", *arguments, *options)
    assert ran.status == 0, ran.err
    return ran


def spans(figures, length):
    """Each tile's slice of the input, and the slice of its outputs that is kept."""
    starts = range(0, length - figures["tile"] + figures["step"], figures["step"])
    for start in starts:
        first = figures["crop_before"] if start else 0
        last = None if start == starts[-1] else figures["crop_before"] + figures["keep"]
        yield slice(start, start + figures["tile"]), slice(first, last)


def error_of_tiles(model, axes, size):
    """The largest difference from the whole image, as a share of the largest output."""
    model, x = model.double().eval(), seeded(lambda: torch.randn(1, 3, *size, dtype=torch.float64))
    rows, columns = (list(spans(*along)) for along in zip(axes, size))
    assert len(rows) > 2 < len(columns)
    with torch.no_grad():
        whole = model(x)
        tiles = [model(x[..., y, x_])[..., kept_y, kept_x] for (y, kept_y), (x_, kept_x) in product(rows, columns)]
    joined = torch.cat([torch.cat(tiles[n : n + len(columns)], 3) for n in range(0, len(tiles), len(columns))], 2)
    assert joined.shape == whole.shape
    return float((joined - whole).abs().max() / whole.abs().max())


@pytest.mark.parametrize(
    ("name", "args", "side", "size", "fill"),
    [
        ("stack", {}, 32, (100, 112), -100),
        ("stack", {"how": "fused"}, 32, (100, 112), -100),
        ("stack", {"how": "filled"}, 32, (100, 112), -100),
        ("stack", {"fill": -1e4}, 32, (100, 112), -1e4),
        ("stack", {"fill": "-inf"}, 32, (100, 112), None),
        ("Swin", {}, 48, (112, 123), -100),
        ("Swin", {}, 53, (117, 125), -100),
        ("Swin2SR", {}, 32, (104, 112), -200),
    ],
)
def test_masked_shifted_windows_give_exact_tiles(name, args, side, size, fill):
    report = tile_shifted(name, side, "--tile", 56, "--format", "json", **args).json
    model = seeded(lambda: getattr(shifted_windows, name)(**args))
    assert [axis["obstacle"] for axis in report["axes"]] == [None, None]
    assert error_of_tiles(model if name == "stack" else with_weights(model, seed=1), report["axes"], size) < 1e-10
    assert (report["soft_mask"] or {}).get("fill") == fill


GENEROUS = {"tile": 96, "step": 16, "keep": 16, "crop_before": 40}


@pytest.mark.parametrize(
    ("name", "args", "refused"),
    [
        ("stack", {"masked": ()}, [True, True]),
        ("stack", {"masked": (2,)}, [False, True]),
        ("stack", {"fill": -5}, [True, True]),
        ("stack", {"gain": 300}, [True, True]),
        ("stack", {"gain": 300, "how": "fused"}, [True, True]),
        ("last_unmasked", {}, [True, True]),
        ("Rolled", {}, [True, True]),
    ],
)
def test_a_wrap_that_no_mask_cuts_is_refused(name, args, refused):
    report = tile_shifted(name, 32, "--format", "json", **args).json
    assert [axis["obstacle"] is not None for axis in report["axes"]] == refused
    assert report["inexact"] is None
    assert error_of_tiles(seeded(lambda: getattr(shifted_windows, name)(**args)), [GENEROUS] * 2, (128, 128)) > 1e-6


@pytest.mark.parametrize("cut", [-5, -14])
def test_a_mask_that_also_cuts_a_window_elsewhere_is_refused(cut):
    exact = tile_shifted("stack", 32, "--tile", 56, "--format", "json", depth=1).json["axes"]
    assert error_of_tiles(seeded(lambda: shifted_windows.stack(1, cut=cut)), exact, (152, 152)) > 1e-6
    assert all(
        axis["obstacle"] for axis in tile_shifted("stack", 32, "--format", "json", depth=1, cut=cut).json["axes"]
    )


def test_the_text_says_what_the_tiles_rest_on():
    assert "while no score overcomes its fill of -100" in tile_shifted("stack", 32).words
    assert "overcome its mask of -100" in tile_shifted("stack", 32, gain=300).words


def u_net(norm):
    def forward(x, first, down, up, last, norm):
        skip = norm(first(x)).tanh()
        return last(torch.cat([skip, up(norm(down(skip)).tanh())], 1))

    convs = nn.Conv2d(3, 4, 5, 1, 2), nn.Conv2d(4, 4, 3, 2, 1), nn.ConvTranspose2d(4, 4, 4, 2, 1)
    return Apply(forward, *convs, nn.Conv2d(8, 1, 3, 1, 1), norm)


def tile_model(model):
    network = Job(model, TraceOptions.of((1, 3, 32, 32))).load().network
    return tiles_record(analyse(network), [32, 32])


@pytest.mark.parametrize(
    "norm",
    [
        nn.InstanceNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.BatchNorm2d(4, track_running_stats=False),
        Apply(lambda x: (x - x.mean((2, 3), keepdim=True)) / x.std((2, 3), keepdim=True)),
        Apply(lambda x, pool: x * pool(x).sigmoid(), nn.AdaptiveAvgPool2d(1)),
    ],
)
def test_behind_statistics_the_context_is_that_of_the_windows(norm):
    model, plain = seeded(lambda: u_net(norm)), seeded(lambda: u_net(nn.Identity()))
    report, of_plain = tile_model(model), tile_model(plain)
    assert all(axis["obstacle"] and axis["before"] is axis["tile"] is None for axis in report["axes"])
    assert report["waste"] is of_plain["inexact"] is None
    axes = report["inexact"]["axes"]
    assert [axis | {"obstacle": None} for axis in axes] == of_plain["axes"]
    assert all(axis["obstacle"] for axis in axes)
    assert error_of_tiles(plain, axes, (80, 80)) < 1e-10
    assert error_of_tiles(model, axes, (80, 80)) > 1e-4


@pytest.mark.parametrize(
    ("spec", "has_context"),
    [("[[3], groupnorm]", True), ("[[3], groupnorm, gru]", False), ("[[3], groupnorm, attention]", False)],
)
def test_only_statistics_leave_a_context(spec, has_context):
    words = run("tile", "-", stdin=spec.encode()).words
    assert "tiles differ however far they overlap" in words
    assert ("Context" in words, "only what the windows need" in words) == (has_context,) * 2
    assert "Live history" not in words


def tile_positional(how, *options, **args):
    return tile_named("Positional", *options, how=how, **args)


def tile_named(name, *options, shape="1,3,32,32", **args):
    arguments = (part for key, value in args.items() for part in ("--arg", f"{key}={value!r}"))
    ran = run("tile", f"{positional.__file__}:{name}", "--shape", shape, *arguments, *options)
    assert ran.status == 0, ran.err
    return ran


def differs_in_tiles(model, axis):
    """Whether tiles along this axis differ from the whole, although they have all the context that windows need."""
    x = seeded(lambda: torch.randn(1, 3, 64, 64))
    tiles = [model(x.narrow(axis + 2, start, 32)).narrow(axis + 2, 2, 12) for start in (2, 14)]
    kept = [model(x).narrow(axis + 2, start // 2 + 2, 12) for start in (2, 14)]
    return not torch.allclose(torch.cat(tiles), torch.cat(kept), atol=1e-6)


@pytest.mark.parametrize(
    ("how", "args"),
    [
        *((how, {}) for how in ("plain", "by_channel", "sliced", "interpolated", "sinusoid", "coordinates")),
        *((how, {}) for how in ("periodic", "scaled_by_size")),
        ("sliced", {"fill": 0}),
        ("by_column", {"fill": 0}),
        ("multiplied", {"fill": 1}),
        ("by_channel", {"fill": 0}),
        ("sliced", {"side": 16}),
    ],
)
def test_tiles_are_refused_where_a_constant_depends_on_the_position(how, args):
    report = tile_positional(how, "--format", "json", **args).json
    trained = seeded(lambda: positional.Positional(how))
    differs = [differs_in_tiles(trained, axis) for axis in (0, 1)]
    assert [axis["obstacle"] is not None for axis in report["axes"]] == differs
    assert [check["differs"] for check in report["checks"]] == differs
    assert not any(check["skipped"] for check in report["checks"])
    assert report["inexact"] is None


def test_a_model_of_one_size_is_compared_with_itself_on_a_shifted_input():
    assert "gave other results in tiles" in tile_positional("whole_table", side=16).words
    assert "overlapping tiles of 32 pixels agree" in tile_positional("one_size", side=16).words


def test_tiles_that_cannot_be_run_are_not_called_checked():
    words = tile_positional("whole_table", shape="1,3,8,8", side=4).words
    assert "Not checked the tiles are exact only if nothing depends on the position" in words
    assert "Checked" not in words


def test_a_mask_at_a_hard_coded_position_is_refused():
    exact = tile_shifted("stack", 32, "--tile", 56, "--format", "json", depth=1).json["axes"]
    assert error_of_tiles(seeded(lambda: shifted_windows.stack(1, size=32)), exact, (152, 152)) > 1e-6
    report = tile_shifted("stack", 32, "--format", "json", depth=1, size=32).json
    assert all(axis["obstacle"] for axis in report["axes"])


def test_a_stock_model_is_built_with_weights_to_be_run():
    report = run("tile", "squeezenet1_1", "--shape", "1,3,64,64", "--layer", "features.3", "--format", "json").json
    assert all(check["length"] and not check["differs"] for check in report["checks"])


@pytest.mark.parametrize(("name", "args"), [("Folded", {"how": "plain"}), ("Untied", {})])
def test_an_untrained_table_is_found_in_a_bias_or_behind_eval(name, args):
    assert differs_in_tiles(seeded(lambda: getattr(positional, name)(**args)).eval(), 0)
    assert tile_named(name, "--format", "json", fill=0, **args).json["checks"][0]["differs"]


@pytest.mark.parametrize("how", ["plain", "sliced"])
def test_whole_numbers_that_rounding_tips_do_not_refuse_tiles(how):
    check = tile_named("Quantised", "--format", "json", how=how, shape="1,3,128,128").json["checks"][0]
    assert (check["differs"], check["skipped"]) == (
        differs_in_tiles(seeded(lambda: positional.Positional(how)), 0),
        None,
    )


def test_an_embedding_within_the_rounding_of_half_precision_is_not_called_checked():
    assert differs_in_tiles(seeded(lambda: positional.Positional("sliced")), 0)
    assert "Checked" not in tile_named("in_half_precision", how="sliced").words
