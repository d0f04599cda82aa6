import pytest
import torch
import torch.nn.functional as F
from idioms import IDIOMS
from operations import OPERATIONS
from oracle import length_function, measure, reads_by_nudging
from single_operators import SINGLE_OPERATORS
from torch import nn
from traced import Apply, C, Left, assert_agrees, check_model, module, seeded, traced

from rfcli.analysis import analyse
from rfcli.frontends.pytorch.trace.constants.parts import DERIVATIONS
from rfcli.frontends.pytorch.trace.ops import rule_of
from rfcli.frontends.pytorch.trace.ops.call import OPERATOR_RULES, REASONS, OperatorCall
from rfcli.frontends.pytorch.trace.ops.decompositions import RESTATED
from rfcli.model.operators import Invocation, plain_name

ROWS = OPERATIONS | SINGLE_OPERATORS


@pytest.mark.parametrize(("reach", "name"), ROWS)
def test_operation_agrees_with_brute_force(reach, name):
    assert assert_agrees(ROWS[reach, name], shape=(1, C, 48))["reach"] == [reach]


@pytest.mark.parametrize(("reach", "name"), [key for key in ROWS if key[0] != "local"])
def test_a_wider_reach_leaves_the_window_around_it(reach, name):
    """The window must be that of the same stack with a plain window as wide as the row's own in its place."""
    alone = check_model(ROWS[reach, name], (1, C, 48))["summary"]
    channels = module(ROWS[reach, name])(torch.ones(1, C, 48)).shape[1]
    before, after = seeded(lambda: (Left(3, 2), nn.Conv1d(channels, C, 2, dilation=3)))
    summary = check_model(nn.Sequential(before, module(ROWS[reach, name]), after), (1, C, 48))["summary"]
    if alone["rf"] == [None]:
        assert summary["rf"] == [None]
        return
    stand_in = seeded(lambda: Left(alone["rf"][0], stride=alone["jump"][0], channels=(C, channels)))
    twin = nn.Sequential(before, stand_in, after).double()
    measured = measure(reads_by_nudging(twin, (1, C, 48)), length_function(twin, (1, C, 48)), 4)
    assert (summary["rf"], summary["jump"], summary["reach"]) == ([measured.rf], [measured.jump], [reach])


@pytest.mark.slow
def test_every_rule_has_a_row(monkeypatch):
    used, overlooked = set(), OperatorCall.overlooked

    def noting(call, rule):
        used.update([plain_name(call.func), f"{plain_name(call.func)}.{call.func._overloadname}"])
        return overlooked(call, rule)

    monkeypatch.setattr(OperatorCall, "overlooked", noting)
    for table, shape in ((ROWS, (1, C, 48)), (IMAGES, (1, C, 20, 24)), (VOLUMES, (1, 1, 16, 16, 16))):
        for row in table.values():
            traced(row, shape)
    for row in (*DRAWS.values(), IDIOMS["an embedding with a largest norm"].model):
        traced(row)
    in_files_of_their_own = ["dequantize.self", "quantize_per_tensor", "torchaudio::_lfilter_core_loop"]
    assert sorted(set(OPERATOR_RULES) - used) == in_files_of_their_own


DRAWS = {
    "poisson": lambda x: torch.poisson(x.abs()),
    "binomial": lambda x: torch.binomial(x.abs().ceil(), x.sigmoid()),
    "categorical": lambda x: torch.distributions.Categorical(logits=x.mT).sample(),
    "gamma": lambda x: torch.distributions.Gamma(x.abs() + 1, 1).sample(),
    "dirichlet": lambda x: torch.distributions.Dirichlet(x.mT.abs() + 1).sample().mT,
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_reads_only_its_own_step(name):
    """By their definitions. Brute force cannot show it, since each takes as many random numbers as it needs."""
    assert analyse(traced(DRAWS[name])).fields[-1][0].rf == 1


def test_every_core_operator_has_a_rule_or_a_stated_reason():
    names = (
        name.removeprefix("aten::").partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    operators = (getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names)
    core = [Invocation(own, (), {}) for own in operators if torch.Tag.core in own.tags]
    with_tensors = [own for own in core if any("Tensor" in str(arg.type) for arg in own.func._schema.arguments)]
    # These move no element, or hand a value to Python, which the tests of escapes cover.
    left = [
        own
        for own in with_tensors
        if not (own.is_view or own.name.startswith("sym_") or own.name in ("resize", "_local_scalar_dense"))
    ]
    assert len(left) > 120
    assert [own.overload for own in left if not (rule_of(own) or own.name in REASONS or own.name in RESTATED)] == []
    assert [name for name in REASONS if not hasattr(torch.ops.aten, name)] == []


def test_every_name_is_an_operator_and_every_harmless_argument_is_one_of_its_family():
    assert [
        name for name in DERIVATIONS if not any(hasattr(torch.ops.aten, own) for own in (name, f"__{name}__"))
    ] == []
    arguments = {}
    for name, rule in (entry for entry in OPERATOR_RULES.items() if "::" not in entry[0]):
        packet = getattr(torch.ops.aten, name.split(".")[0])
        forms = (getattr(packet, overload) for overload in packet.overloads())
        arguments.setdefault(rule.harmless, set()).update(arg.name for form in forms for arg in form._schema.arguments)
    newer = {"generator"} if torch.__version__ < "2.10" else set()  # There randn_like and its kin lack it.
    assert [name for harmless, known in arguments.items() for name in harmless - known - newer] == []


def same_grid(x, factor):
    axes = x.dim() - 2
    size = (*x.shape[:2], *(factor * length for length in x.shape[2:]))
    return F.affine_grid(torch.eye(axes, axes + 1, dtype=x.dtype).expand(len(x), -1, -1), size, align_corners=False)


def _on_images():
    return {
        "conv": nn.Conv2d(4, 4, (3, 2), (2, 1), (1, 0), (1, 3)),
        "conv same": nn.Conv2d(4, 4, (4, 3), padding="same", padding_mode="replicate"),
        "transposed": nn.ConvTranspose2d(4, 4, (4, 3), (2, 3), 1),
        "max pool": nn.MaxPool2d((3, 2), 2, (1, 0), ceil_mode=True),
        "avg pool": nn.AvgPool2d((2, 3), (1, 2)),
        "bilinear": nn.Upsample(scale_factor=(2, 4), mode="bilinear"),
        "grid": lambda x: F.grid_sample(x, same_grid(x, 2), align_corners=False),
        "fold of unfold": lambda x: F.fold(F.unfold(x, 3, padding=1).roll(1, 1), x.shape[2:], 3, padding=1),
        "pixel shuffle": nn.Sequential(nn.Conv2d(4, 4, 3), nn.PixelShuffle(2)),
        "pixel unshuffle": Apply(
            lambda x, conv: conv(F.pixel_unshuffle(x[..., : x.shape[2] // 2 * 2, : x.shape[3] // 2 * 2], 2)),
            nn.Conv2d(16, 4, 3),
        ),
        "pad and roll": lambda x: F.pad(x, (1, 0, 0, 2), "reflect") + F.pad(x.roll(1, 2), (0, 1, 2, 0)),
        "channels last": Apply(lambda x, norm: norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.LayerNorm(4)),
        "rows in the batch": Apply(
            lambda x, conv: conv(x[0].transpose(0, 1)).transpose(0, 1)[None], nn.Conv1d(4, 4, 3, dilation=2)
        ),
    }


def _on_volumes():
    return {
        "conv": nn.Conv3d(1, 2, (3, 1, 2), (1, 2, 1), dilation=(2, 1, 1)),
        "transposed": nn.ConvTranspose3d(1, 1, (2, 3, 1), (2, 1, 1)),
        "pool": nn.MaxPool3d((1, 2, 3), 2),
        "grid": lambda x: F.grid_sample(x, same_grid(x, 2), align_corners=False),
        "trilinear": nn.Upsample(scale_factor=2, mode="trilinear"),
        "pad": nn.ReplicationPad3d((1, 0, 0, 2, 1, 1)),
    }


IMAGES, VOLUMES = seeded(_on_images), seeded(_on_volumes)


@pytest.mark.parametrize("axis", range(2))
@pytest.mark.parametrize("name", IMAGES)
def test_operation_on_images(name, axis):
    assert assert_agrees(IMAGES[name], (1, 4, 20, 24), axis=axis, dim=2 + axis)["reach"] == ["local"] * 2


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("name", VOLUMES)
def test_operation_on_volumes(name, axis):
    assert assert_agrees(VOLUMES[name], (1, 1, 16, 16, 16), period=4, axis=axis, dim=2 + axis)["reach"] == ["local"] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_grid_that_misses_its_own_steps_only_by_rounding_reads_no_others(dtype):
    def unchanged(x):
        return F.grid_sample(x[:, :, None], same_grid(x[:, :, None].to(dtype), 1).to(x), align_corners=False)[:, :, 0]

    x = torch.randn(1, C, 50, dtype=dtype)
    assert unchanged(x).allclose(x, atol=1e-4)
    assert analyse(traced(unchanged, (1, C, 50))).fields[-1][0].rf == 1


def test_aligned_corners_give_the_worst_of_all_outputs():
    model = nn.Sequential(nn.Upsample(scale_factor=2, mode="linear", align_corners=True), nn.AvgPool1d(4, 1))
    taps = [row.nonzero()[0] for row in reads_by_nudging(model, (1, 4, 64))]
    assert check_model(model)["summary"]["rf"] == [max(own[-1] - own[0] + 1 for own in taps)]
