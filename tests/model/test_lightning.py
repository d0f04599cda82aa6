"""The `example_input_array` of a LightningModule, which is any module with that attribute."""

import numpy as np
import pytest
import torch
from torch import nn

import rfcli


def recurrent(example):
    class Model(nn.Module):
        example_input_array = property(lambda self: example())

        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(4, 4, batch_first=True)

        def forward(self, x):
            return self.rnn(x)[0]

    return Model()


def not_yet():
    raise NotImplementedError


@pytest.mark.parametrize(
    ("example", "length"),
    [
        (lambda: torch.zeros(1, 20, 4), 20),
        (lambda: {"x": torch.full((1, 20, 4), torch.nan)}, 20),
        (lambda: (torch.full((1, 20, 4), 1e30),), 20),
        (lambda: np.zeros((1, 20, 4)), 128),
        (lambda: (1, 20, 4), 128),
        (not_yet, 128),
    ],
)
def test_an_example_gives_the_shape_and_the_first_layer_the_layout(example, length):
    report = rfcli.check(recurrent(example), max_length=130)
    assert (report.passed, report.to_dict()["input"]) == (True, [length, 4])
    assert "; cross-checked" in " ".join(str(report).split())


@pytest.mark.parametrize("options", [{"ignore": {"holes": {"a"}}}, {"dtype": np.dtype("float32")}, {"args": []}])
def test_other_kinds_of_collection_and_type_are_taken(options):
    assert rfcli.check(nn.Conv1d(4, 4, 3), (1, 4, 32), max_length=32, **options).rf == (3,)
