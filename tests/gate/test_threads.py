"""A run wakes PyTorch's threads only for operators that are worth it, and leaves their number as it was."""

import pytest
import torch
from torch import nn

import rfcli
from rfcli.probe import perturbation


@pytest.mark.parametrize(("width", "threads"), [(4, 1), (1024, 2)])
def test_the_threads_of_the_cross_check_follow_the_work(width, threads, monkeypatch):
    seen, run, before = set(), perturbation.run_untraced, torch.get_num_threads()

    def noting(loaded_model, *args):
        if loaded_model.length == 256:
            seen.add(torch.get_num_threads())
        return run(loaded_model, *args)

    monkeypatch.setattr(perturbation, "run_untraced", noting)
    torch.set_num_threads(2)
    try:
        assert rfcli.check(nn.Linear(width, width), (1, 256, width), layout="NTC", max_length=256).passed
        assert (seen, torch.get_num_threads()) == ({threads}, 2)
    finally:
        torch.set_num_threads(before)
