import pytest
import torch.nn.functional as F
from operations import OPERATIONS
from oracle import reads_by_nudging
from torch import nn
from traced import Apply, assert_agrees, check_model, seeded


@pytest.mark.parametrize(("reach", "name"), OPERATIONS)
def test_operation_agrees_with_brute_force(reach, name):
    assert assert_agrees(OPERATIONS[reach, name], shape=(1, 4, 48))["reach"] == [reach]


def _on_images():
    return {
        "conv": nn.Conv2d(4, 4, (3, 2), (2, 1), (1, 0), (1, 3)),
        "conv same": nn.Conv2d(4, 4, (4, 3), padding="same", padding_mode="replicate"),
        "transposed": nn.ConvTranspose2d(4, 4, (4, 3), (2, 3), 1),
        "max pool": nn.MaxPool2d((3, 2), 2, (1, 0), ceil_mode=True),
        "avg pool": nn.AvgPool2d((2, 3), (1, 2)),
        "bilinear": nn.Upsample(scale_factor=(2, 4), mode="bilinear"),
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


def test_aligned_corners_give_the_worst_of_all_outputs():
    model = nn.Sequential(nn.Upsample(scale_factor=2, mode="linear", align_corners=True), nn.AvgPool1d(4, 1))
    taps = [row.nonzero()[0] for row in reads_by_nudging(model, (1, 4, 64))]
    assert check_model(model)["summary"]["rf"] == [max(own[-1] - own[0] + 1 for own in taps)]
