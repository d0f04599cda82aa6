import pytest
from helpers import CONFIGS, run
from torchvision import models

MEASURES = ("rf", "jump", "offset", "holes", "reach")


def analyzed(target, *options):
    ran = run("analyze", target, *options, "--format", "json")
    assert ran.status == 0, ran.err
    return ran.json


# Araujo, Norris and Sim, "Computing Receptive Fields of Convolutional Neural Networks" (2019), and brute force.
@pytest.mark.parametrize(
    ("name", "rf"), [("alexnet", 195), ("vgg16", 212), ("resnet18", 435), ("resnet50", 427), ("mobilenet_v2", 491)]
)
def test_receptive_field(name, rf):
    summary = analyzed(name)["summary"]
    assert (summary["rf"], summary["jump"], summary["reach"]) == ([rf] * 2, [32] * 2, ["local"] * 2)


@pytest.mark.parametrize(
    "name",
    ["vgg16", "resnet50", "densenet121", "convnext_tiny", "regnet_y_400mf", "shufflenet_v2_x0_5", "vit_b_32", "r3d_18"],
)
def test_cost_equals_the_published_one(name):
    published, report = models.get_model_weights(name).DEFAULT.meta, analyzed(name)
    assert report["params"] == published["num_params"]
    assert report["macs"] / 1e9 == pytest.approx(published["_ops"], abs=0.001)


@pytest.mark.parametrize("name", ["vgg16", "resnet50"])
def test_spec_agrees_with_the_traced_model(name):
    def windows(report):
        sliding = (layer for layer in report["layers"] if layer["kernel"])
        return [[layer[key] for key in (*MEASURES, "shape", "params", "macs")] for layer in sliding]

    spec, model = analyzed(CONFIGS / f"{name}.yaml"), analyzed(name)
    assert windows(spec) == windows(model)
    assert [spec["summary"][key] for key in MEASURES] == [model["summary"][key] for key in MEASURES]
    assert (spec["params"], spec["macs"]) == (model["params"], model["macs"])


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("efficientnet_b0", "features.1.0.block.1.avgpool"),
        ("vit_b_32", "encoder.layers.encoder_layer_0.self_attention"),
    ],
)
def test_names_the_layer_where_reach_becomes_global(name, first):
    summary = analyzed(name)["summary"]
    assert summary["reach"] == ["global"] * 2
    assert summary["reach_from"][0].startswith(first)


def test_a_window_that_covers_the_map_is_traced_on_a_larger_one():
    report = analyzed("swin_t")
    assert (report["summary"]["rf"], report["summary"]["reach"]) == ([1288] * 2, ["local"] * 2)
    assert "448×448 was traced" in report["notes"][0]


@pytest.mark.slow
def test_a_model_of_one_size_is_reported_at_that_size():
    report = analyzed("maxvit_t")
    assert report["summary"]["reach"] == ["global"] * 2
    assert "hold at this size" in report["notes"][0]


def test_segmentation_model_is_judged_at_its_output():
    assert analyzed("fcn_resnet50")["summary"]["jump"] == [1, 1]


@pytest.mark.parametrize(
    ("typed", "name"), [("VGG16", "vgg16"), ("ResNet-18", "resnet18"), ("MobileNetV2", "mobilenet_v2")]
)
def test_a_name_may_have_any_case_and_hyphens(typed, name):
    assert analyzed(typed)["params"] == models.get_model_weights(name).DEFAULT.meta["num_params"]


def test_a_file_or_a_config_target_of_that_name_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "VGG16").write_text("[[3]]")
    (tmp_path / "own.yaml").write_text("[[5]]")
    (tmp_path / "pyproject.toml").write_text('[[tool.rfcli.targets]]\nname = "ResNet50"\nmodel = "own.yaml"\n')
    assert [analyzed(name)["summary"]["rf"] for name in ("VGG16", "ResNet50")] == [[3], [5]]


def test_video_model_has_a_time_axis():
    report = analyzed("r3d_18")
    assert report["axes"] == ["time", "height", "width"]
    assert report["summary"]["lookahead"] == report["summary"]["rf"][0] // 2


def test_constructor_arguments_reach_torchvision():
    report = analyzed("resnet50", "--arg", "replace_stride_with_dilation=[False, True, True]")
    assert report["summary"]["jump"] == [8, 8]
