import pytest
from helpers import CONFIGS, run

# name: RF, jump, holes, lookahead. Worked out from the papers' layer tables, or by brute force.
EXPECTED = {
    "lenet5": ([16, 16], [4, 4], [0, 0], None),
    "vgg16": ([212, 212], [32, 32], [0, 0], None),
    "resnet50": ([427, 427], [32, 32], [0, 0], None),
    "resnet50_stride_on_1x1": ([483, 483], [32, 32], [0, 0], None),
    "detector": ([379], [2], [0], 0),
    "detector_centered": ([379], [2], [0], 189),
    "tcn": ([61], [1], [0], 0),
    "gridding": ([13, 13], [1, 1], [6, 6], None),
    "aspp": ([49, 49], [1, 1], [40, 40], None),
    "eeg": ([7, 127], [1, 4], [0, 0], 0),
    "unet": ([44, 44], [1, 1], [0, 0], None),
}


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_example(path):
    is_an_image = EXPECTED[path.stem][-1] is None
    ran = run("check", path, *["--no-causal"] * is_an_image, "--format", "json")
    assert tuple(ran.json["summary"][key] for key in ("rf", "jump", "holes", "lookahead")) == EXPECTED[path.stem]
    assert ran.status == (path.stem == "detector_centered")


@pytest.mark.parametrize(
    ("name", "verdict"), [("lenet5", "not covered"), ("vgg16", "partly seen"), ("resnet50", "partly seen")]
)
def test_an_object_of_150_pixels(name, verdict):
    words = run("analyze", CONFIGS / f"{name}.yaml", "--object", 150).words
    assert f"150 pixels: {verdict}" in words
    assert "by path counts" in words
