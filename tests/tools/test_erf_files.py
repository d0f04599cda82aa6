"""Checkpoints and inputs as people really save them."""

from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import run
from PIL import Image
from safetensors.torch import save_file, save_model
from torch import nn
from torchvision import models

from rfcli.model.zoo import torchvision_model
from rfcli.project.files import read_image
from rfcli.tools.erf.checkpoints import load_weights


def net(value):
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Conv1d(2, 2, 3))
    for weight in model.parameters():
        nn.init.constant_(weight, value)
    return model


@pytest.mark.parametrize("is_flat", [False, True])
def test_of_several_sets_of_weights_one_has_to_be_chosen(is_flat, tmp_path):
    sets = {"teacher": net(1).state_dict(), "student": net(2).state_dict()}
    flat = {f"{name}.{key}": value for name, own in sets.items() for key, value in own.items()}
    torch.save({"state_dict": flat, "args": Namespace(rate=1)} if is_flat else sets, path := tmp_path / "both.pt")
    with pytest.raises(Exception, match=r"teacher and .*student; choose one with --weight-set"):
        load_weights(net(0), path, None)
    load_weights(model := net(0), path, "student")
    assert model[1].weight.eq(2).all()


def test_tied_weights_in_safetensors(tmp_path):
    saved, model = net(3), net(0)
    saved[1].weight, model[1].weight = saved[0].weight, model[0].weight
    save_model(saved, path := tmp_path / "tied.safetensors")
    load_weights(model, path, None)
    assert model[1].weight.eq(3).all()


@pytest.mark.parametrize(("save", "name"), [(torch.save, "m.pt"), (save_file, "m.safetensors")])
def test_a_model_that_asks_for_the_version_of_its_weights(save, name, tmp_path):
    saved, model = models.mnasnet0_5(), models.mnasnet0_5()
    save(saved.state_dict(), tmp_path / name)
    load_weights(model, tmp_path / name, None)
    assert model.classifier[1].weight.equal(saved.classifier[1].weight)


def test_a_weight_name_brings_its_own_size_and_normalisation(monkeypatch):
    monkeypatch.setattr(models, "get_model_builder", lambda name: lambda weights: nn.Identity())
    (given,) = torchvision_model("regnet_y_16gf", {"weights": "IMAGENET1K_SWAG_E2E_V1"}, weightless=False).inputs
    assert given.shape == (1, 3, 384, 384)
    (given,) = torchvision_model("vgg16", {"weights": "IMAGENET1K_FEATURES"}, weightless=False).inputs
    assert given.mean_and_std[1][0] == pytest.approx(1 / 255)


@pytest.mark.parametrize("values", [np.float32([0, 0.5, 1]), np.float32([0, 2000, 4000]), np.int32([0, 40000, 80000])])
def test_a_deep_tiff_keeps_its_greys(values, tmp_path):
    Image.fromarray(values[None]).save(path := tmp_path / "deep.tiff")
    assert np.array(read_image(path).convert("L")).tolist() == [[0, 128, 255]]


def test_an_empty_array_is_refused(project):
    project("net.py", "import torch\nnet = torch.nn.Conv1d(2, 2, 3)")
    np.save("none.npy", np.zeros((0, 2, 64)))
    ran = run("erf", "net.py:net", "--inputs", "none.npy")
    assert ran.status == 2 and "none.npy: it is empty" in ran.err


def test_locate_takes_no_size_of_0():
    assert run("locate", "-", "--output", "0", "--size", "0", stdin=b"[[3]]").status == 2
