"""Wrong types in a user's rule."""

import pytest
from torch import nn

import rfcli
from rfcli.frontends.pytorch.registry import CUSTOM_RULES


class Opaque(nn.Identity):
    pass


def test_a_rule_is_for_a_class_or_an_operator():
    with pytest.raises(rfcli.RfcliError, match="got 'Opaque'"):
        rfcli.rule_for("Opaque")


@pytest.mark.parametrize("kernel", ["3", 2.5, None])
def test_a_window_takes_whole_numbers(monkeypatch, kernel):
    monkeypatch.setitem(CUSTOM_RULES, Opaque, lambda module: rfcli.Window(kernel, before=2))
    with pytest.raises(rfcli.RfcliError, match="`kernel`, which must be a whole number"):
        rfcli.analyze(nn.Sequential(Opaque()), (1, 4, 32))
