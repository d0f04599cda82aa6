"""Holds the figures of torchvision's detectors against gradients through their own heads."""

import pytest
import torch
from helpers import run
from torch import nn
from torchvision import models

from rfcli.model.detectors import DetectorHeads


def analyzed(target, *options):
    ran = run("analyze", target, *options, "--format", "json")
    assert ran.status == 0, ran.err
    return ran.json


def built(name):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return models.get_model(name, weights_backbone=None, num_classes=2).eval().requires_grad_(False)


def linearised(detector):
    """Gives every path a positive gradient, so that no tap hides behind a ReLU or a maximum."""
    for module in list(detector.modules()):
        if isinstance(module, nn.Conv2d):
            module.weight.fill_(1 / module.weight[0].numel())
            module.bias = None
        for name, child in module.named_children():
            if isinstance(child, nn.MaxPool2d):
                pool = nn.AvgPool2d(child.kernel_size, child.stride, child.padding, child.ceil_mode)
                setattr(module, name, pool)
    return detector


def box_maps(detector, x):
    """Runs the detector's own heads, and returns the boxes of each level before they are flattened."""
    features = list(detector.backbone(x).values())
    if hasattr(detector, "rpn"):
        return detector.rpn.head(features)[1]
    maps, head = [], detector.head.regression_head
    for conv in getattr(head, "module_list", None) or [head.bbox_reg]:
        conv.register_forward_hook(lambda _, __, result: maps.append(result))
    detector.head(features)
    return maps


def width_by_gradient(level, x, phases):
    """The most columns that an output in the middle of the level reads."""
    columns = range(level.shape[-1] // 2, level.shape[-1] // 2 + phases)
    gradients = (torch.autograd.grad(level[..., column].sum(), x, retain_graph=True)[0] for column in columns)
    reads = [gradient.any((0, 1, 2)).nonzero() for gradient in gradients]
    return max(int(read.max() - read.min()) + 1 for read in reads)


@pytest.mark.parametrize(
    ("name", "head", "size", "phases"),
    [
        ("retinanet_resnet50_fpn", "bbox_regression", (32, 1280), [4, 2, 1, 1]),
        ("fasterrcnn_resnet50_fpn", "bbox_deltas", (32, 768), [8, 4, 2, 1, 1]),
        ("ssd300_vgg16", "bbox_regression", (272, 272), [1]),
    ],
)
def test_each_level_sees_what_brute_force_says(name, head, size, phases):
    x = torch.ones(1, 3, *size, requires_grad=True)
    maps = box_maps(linearised(built(name)), x)
    measured = [width_by_gradient(level, x, count) for level, count in zip(maps, phases)]
    outputs = {output["output"]: output for output in analyzed(name)["outputs"]}
    assert [outputs[f"output['{head}'][{level}]"]["rf"][1] for level in range(len(phases))] == measured


@pytest.mark.parametrize(
    ("name", "side"), [("retinanet_resnet50_fpn", 64), ("fcos_resnet50_fpn", 64), ("ssdlite320_mobilenet_v3_large", 64)]
)
def test_the_maps_are_those_that_the_heads_flatten(name, side):
    detector, x = built(name), torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    joined, maps = detector.head(list(detector.backbone(x).values())), DetectorHeads(detector)(x)
    assert maps.keys() == joined.keys()
    for head, levels in maps.items():
        flat = torch.cat([level.permute(0, 2, 3, 1).flatten() for level in levels])
        assert torch.equal(flat, joined[head].flatten())
    assert DetectorHeads(detector).state_dict().keys() == detector.state_dict().keys()


def test_the_backbone_stays_within_reach():
    level = analyzed("retinanet_resnet50_fpn", "--layer", "backbone.fpn.layer_blocks.0")["summary"]
    x = torch.ones(1, 3, 32, 640, requires_grad=True)
    finest = linearised(built("retinanet_resnet50_fpn")).backbone(x)["0"]
    assert (level["rf"], level["jump"]) == ([width_by_gradient(finest, x, 4)] * 2, [8, 8])


def test_it_says_what_is_left_out():
    ran = run("check", "fasterrcnn_resnet50_fpn", "--shape", "1,3,64,64", "--max-rf", 700, "--format", "json")
    assert "the RoI heads and the post-processing are left out" in ran.out
    assert "without its RoI heads" in ran.out
