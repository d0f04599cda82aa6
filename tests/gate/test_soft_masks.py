"""Masks with a finite fill, outside the given call and when they are accepted."""

import pytest
import torch
import torch.nn.functional as F
from helpers import errors
from torch import nn

import rfcli


class Attention(nn.Module):
    """Fused and causal, but written out with a finite fill whenever `is_written_out` says so."""

    def __init__(self, is_written_out, fill=-1000, bound=torch.clone, ahead=0):
        super().__init__()
        self.is_written_out, self.fill, self.bound, self.ahead = is_written_out, fill, bound, ahead

    def forward(self, x):
        x = F.pad(x, (0, 0, self.ahead, -self.ahead))
        if not self.is_written_out(self, x):
            return F.scaled_dot_product_attention(x, x, x, is_causal=True)
        later = torch.ones(x.shape[1], x.shape[1]).triu(1)
        return (self.bound(x @ x.roll(1, 2).mT) + self.fill * later).softmax(-1) @ x


def rules(model, **options):
    report = rfcli.check(model, (1, 24, 4), layout="NTC", max_length=64, **options)
    return {rule for rule, _ in errors(report.to_dict())}


WHEN = {"in training": lambda model, x: model.training, "when long": lambda model, x: x.shape[1] > 30}


@pytest.mark.parametrize("fill", [-1000, -1e4])
@pytest.mark.parametrize("when", WHEN)
def test_a_soft_mask_is_judged_in_every_scenario(when, fill):
    assert "soft-mask" in rules(Attention(WHEN[when], fill))
    assert rules(Attention(WHEN[when], fill, torch.tanh)) == set()


def test_a_question_does_not_rest_on_a_soft_mask_that_nothing_has_bounded():
    assert rules(Attention(WHEN["when long"], ahead=1), order="raster", max_lookahead=-1)


def test_an_accepted_soft_mask_excuses_no_leak_on_ordinary_input():
    accepted = {"ignore": {"soft-mask": "*"}}
    assert rules(Attention(lambda model, x: True), **accepted) == set()
    assert rules(Attention(lambda model, x: True, bound=lambda scores: 1e4 * scores), **accepted)


class Sharpened(Attention):
    """Always written out, with scores that are bounded except when `is_sharp` says so."""

    def __init__(self, is_sharp):
        super().__init__(lambda model, x: True)
        self.is_sharp = is_sharp

    def forward(self, x):
        scores = x @ x.roll(1, 2).mT
        scores = scores.clamp(-400, 400) if self.is_sharp(self, x) else scores.tanh()
        return (scores + self.fill * torch.ones_like(scores).triu(1)).softmax(-1) @ x


@pytest.mark.parametrize("when", WHEN)
def test_a_mask_that_holds_as_given_is_measured_again_on_another_path(when):
    assert rules(Sharpened(lambda model, x: False)) == set()
    assert rules(Sharpened(WHEN[when])) == rules(Sharpened(lambda model, x: True)) == {"soft-mask"}


def test_a_bounded_mask_does_not_vouch_for_another_in_a_question():
    bounded = Sharpened(lambda model, x: False)
    asked = {"order": "raster", "max_lookahead": -1}
    assert rules(nn.Sequential(bounded, Attention(lambda model, x: False, ahead=1)), **asked) == set()
    assert rules(nn.Sequential(bounded, Attention(WHEN["when long"], ahead=1)), **asked)


@pytest.mark.parametrize("when", WHEN)
def test_a_question_measures_a_mask_on_each_path_and_in_each_block(when):
    asked = {"order": "raster", "max_lookahead": -1}
    delay = Attention(lambda model, x: False, ahead=1)
    assert rules(nn.Sequential(Sharpened(WHEN[when]), delay), **asked) == {"soft-mask"}
    bounded = Attention(lambda model, x: True, bound=torch.tanh)
    assert rules(nn.Sequential(bounded, Attention(WHEN[when], ahead=1)), **asked) == {"soft-mask"}
    assert rules(nn.Sequential(bounded, Attention(WHEN[when], bound=torch.tanh, ahead=1)), **asked) == set()
