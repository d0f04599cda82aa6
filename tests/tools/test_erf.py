import numpy as np
import pytest
import soundfile
import torch
from helpers import run
from PIL import Image
from safetensors.torch import save_file

NETS = """
    from torch import nn

    def sound(depth=20):
        return nn.Sequential(*(nn.Conv1d(1, 1, 3, padding=1, bias=False) for _ in range(depth)))

    def picture():
        return nn.Sequential(nn.Conv2d(3, 2, 5), nn.ReLU(), nn.Conv2d(2, 2, 3, dilation=2))
"""
ONES = {f"{index}.weight": torch.ones(1, 1, 3) for index in range(20)}


@pytest.fixture(autouse=True)
def nets(project):
    project("nets.py", NETS)


def erf(name, *options):
    ran = run("erf", f"nets.py:{name}", *options, "--format", "json")
    assert ran.status == 0, ran.err
    return ran.json


@pytest.mark.parametrize(
    ("file", "save"),
    [
        ("w.pt", lambda file: torch.save(ONES, file)),
        ("w.safetensors", lambda file: save_file(ONES, file)),
        (
            "w.ckpt",
            lambda file: torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in ONES.items()}}, file),
        ),
    ],
)
def test_with_all_weights_1_it_measures_the_path_counts(file, save):
    save(file)
    found = erf("sound", "--weights", file, "--samples", 2, "-o", "map.npy", "-o", "map.png", "--object", 15)
    bell = np.polynomial.polynomial.polypow([1, 1, 1], 20)
    raw = np.load("map.npy")
    assert raw[raw > 0] == pytest.approx(bell, rel=1e-5)
    assert found["effective"]["measured"] == found["effective"]["structure"]
    assert found["effective"]["measured"]["half_peak"] == [9]
    assert found["area"]["holding"]["50"] == 5 / 41
    assert (found["object"]["verdict"], found["object"]["measured"]["verdict"]) == ("fully seen", "partly seen")
    assert not any("random" in note for note in found["notes"])
    assert Image.open("map.png").width > 1000


def test_says_when_weights_are_random_the_field_is_clipped_or_the_gradient_is_zero():
    notes = " ".join(erf("sound", "--shape", "1,1,30")["notes"])
    assert "random" in notes
    assert "clipped" in notes
    torch.save({key: 0 * value for key, value in ONES.items()}, "zero.pt")
    found = erf("sound", "--weights", "zero.pt")
    assert "all zero" in found["notes"][-1]
    assert found["effective"]["measured"] is None


@pytest.mark.slow
def test_the_input_grows_to_hold_the_window():
    found = run("erf", "resnet18", "--samples", 1, "--format", "json").json
    assert min(found["input_size"]) >= 435
    assert not any("clipped" in note for note in found["notes"])


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": Trap()}, "no pickled code"),
        ({"0.weight": torch.ones(1, 1, 3)}, "lacks 19"),
        (ONES | {"0.weight": torch.ones(2)}, "size mismatch"),
    ],
)
def test_weights_that_do_not_fit_are_refused_and_no_code_runs(content, message, tmp_path):
    torch.save(content, "w.pt")
    ran = run("erf", "nets.py:sound", "--weights", "w.pt")
    assert ran.status == 2
    assert message in ran.err
    assert not (tmp_path / "sprung").exists()


def test_the_users_own_inputs(tmp_path):
    noise = np.random.default_rng(0)
    (tmp_path / "photos").mkdir()
    for name, shape in (("a.png", (30, 50, 3)), ("b.JPG", (40, 20))):
        Image.fromarray(noise.integers(0, 255, shape, np.uint8)).save(f"photos/{name}")
    assert erf("picture", "--inputs", "photos")["inputs"] == "2 inputs from photos"
    np.save("batch.npy", noise.random((3, 3, 40, 40)))
    assert erf("picture", "--inputs", "batch.npy")["inputs"] == "3 inputs from batch.npy"
    soundfile.write("clip.wav", noise.random((500, 2)) - 0.5, 8000)
    assert erf("sound", "--inputs", "clip.wav")["input_size"] == [500]
    assert "8000 Hz, not 16000" in run("erf", "nets.py:sound", "--inputs", "clip.wav", "--rate", "16kHz").err
    assert "does not suit" in run("erf", "nets.py:sound", "--inputs", "batch.npy").err
