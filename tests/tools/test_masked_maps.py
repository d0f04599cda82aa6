import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import run
from masked_windows import EXACT, OVERSTATED, SIZE, Reading
from traced import Apply, seeded, traced

from rfcli.analysis import analyse
from rfcli.tools.plot.view import FieldView

SOURCE = """
import torch
from torch import nn

class Masked(nn.Conv2d):
    def __init__(self, mask, dilation=1):
        super().__init__(1, 1, 3, padding=dilation, dilation=dilation, bias=False)
        self.register_buffer("mask", torch.tensor(mask, dtype=torch.float))
        nn.init.ones_(self.weight)

    def forward(self, x):
        return self._conv_forward(x, self.weight * self.mask, None)

def blind(dilation=2):
    return nn.Sequential(Masked([[1, 1, 1], [1, 0, 1], [1, 1, 1]]), Masked([[1] * 3] * 3, dilation))

def seeing():
    return blind(1)

def pixel_cnn():
    return nn.Sequential(*(Masked([[1, 1, 1], [1, centre, 0], [0, 0, 0]]) for centre in (0, 1, 1)))

class Checkered(nn.Conv2d):
    def __init__(self):
        super().__init__(1, 1, 3, padding=1)

    def forward(self, x):
        return super().forward(x * ((torch.arange(16) + torch.arange(16)[:, None]) % 2))

class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv1d(1, 1, 3, 2, 1), nn.ConvTranspose1d(1, 1, 3, 2, 1)

    def forward(self, x):
        return x + nn.functional.interpolate(self.up(self.down(x)), size=x.shape[-1])

class Doubling(UNet):
    def forward(self, x):
        return x + nn.functional.interpolate(self.down(x), size=x.shape[-1])
"""


def built(name):
    exec(SOURCE, scope := {})
    return scope[name]()


@pytest.mark.parametrize(("name", "count"), [("blind", 40), ("seeing", 25), ("pixel_cnn", 21)])
def test_the_map_of_a_masked_kernel_is_that_of_its_gradient(name, count, project):
    x = torch.zeros(1, 1, 21, 21, requires_grad=True)
    built(name)(x)[0, 0, 10, 10].backward()
    project("net.py", SOURCE)
    shown = run("show", f"net.py:{name}", "--shape", "1,1,21,21", "--format", "json").json
    assert shown["read"] == x.grad.count_nonzero() == count
    assert shown["reads_own_position"] == bool(x.grad[0, 0, 10, 10])
    assert ("not read: the output" in run("show", f"net.py:{name}").words) != shown["reads_own_position"]


def map_and_gradient(function, at):
    model, x = seeded(lambda: Reading(function)), seeded(lambda: torch.rand(1, 1, SIZE, SIZE, requires_grad=True))
    model(x)[0, 0, at[0], at[1]].backward()
    view = FieldView.by_paths(analyse(traced(model, tuple(x.shape))), at)
    drawn = {tuple(own) for own in (np.argwhere(view.influence.read) + view.influence.first).tolist()}
    return view, drawn, {tuple(own) for own in x.grad[0, 0].nonzero().tolist()}


@pytest.mark.parametrize("name", EXACT)
def test_a_mask_is_followed_pixel_by_pixel_wherever_it_stands(name):
    view, drawn, read = map_and_gradient(EXACT[name], (10, 9))
    assert (drawn, view.overstated_by) == (read, None)
    assert view.own_position.is_read == ((10, 9) in read)


@pytest.mark.parametrize("at", [(10, 10), (10, 9)])
@pytest.mark.parametrize("name", OVERSTATED)
def test_a_mask_that_changes_between_pixels_or_channels_gives_a_bound(name, at):
    view, drawn, read = map_and_gradient(OVERSTATED[name], at)
    assert drawn >= read
    assert view.overstated_by
    assert view.own_position.is_read is None


def test_a_bound_is_shown_as_one(project):
    project("net.py", SOURCE)
    assert "Read at most 9 of 9 pixels" in run("show", "net.py:Checkered", "--shape", "1,1,16,16").words
    shown = run("show", "net.py:Checkered", "--shape", "1,1,16,16", "--format", "json").json
    assert (shown["read_is_exact"], shown["reads_own_position"]) == (False, None)


@pytest.mark.parametrize(("name", "length"), [("UNet", 200), ("Doubling", 201)])
def test_tiles_are_exact_behind_a_nearest_resize_to_the_skips_size(name, length, project):
    project("net.py", SOURCE)
    (axis,) = run(
        "tile", f"net.py:{name}", "--shape", f"1,1,{length}", "--layout", "NCW", "--tile", "40", "--format", "json"
    ).json["axes"]
    model, x = built(name), torch.randn(1, 1, length)
    for start in range(0, length - axis["tile"], axis["step"]):
        kept = F.pad(model(x[..., start : start + axis["tile"]]), (-axis["crop_before"], -axis["crop_after"]))
        assert kept.shape[-1] == axis["keep"]
        torch.testing.assert_close(kept, model(x).narrow(-1, start + axis["before"], axis["keep"]))


def test_patches_that_lie_wholly_in_the_padding_keep_their_places():
    model = Apply(lambda x: F.unfold(x, 2, padding=2, stride=2).sum(1).view(1, 1, 12, 12))
    x = torch.rand(1, 1, 20, 20, requires_grad=True)
    model(x)[0, 0, 5, 5].backward()
    view = FieldView.by_paths(analyse(traced(model, (1, 1, 20, 20))), (5, 5))
    assert (np.argwhere(view.influence.read) + view.influence.first).tolist() == x.grad[0, 0].nonzero().tolist()
