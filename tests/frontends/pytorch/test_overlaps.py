"""Models that cut their input into chunks or flatten it, with shortcuts around the work on those."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import reads_by_nudging
from torch import nn
from traced import Apply, C, seeded

import rfcli


def dual_path(x, inside, across):
    cut = {"kernel_size": (8, 1), "padding": (8, 0), "stride": (4, 1)}
    chunks = F.unfold(x[..., None], **cut).unflatten(1, (C, 8)).permute(0, 3, 2, 1)
    chunks = chunks + inside(chunks.flatten(0, 1))[0].view(chunks.shape)
    chunks = chunks.transpose(1, 2)
    chunks = chunks + across(chunks.flatten(0, 1))[0].reshape(chunks.shape)
    return F.fold(chunks.permute(0, 3, 1, 2).flatten(1, 2), (x.shape[-1], 1), **cut)[..., 0]


def gru(both_ways):
    return nn.GRU(C, C // (1 + both_ways), batch_first=True, bidirectional=both_ways)


@pytest.mark.parametrize("both_ways_inside", [True, False])
def test_a_dual_path_rnn_waits_for_one_chunk_at_most(both_ways_inside):
    model = seeded(lambda: Apply(dual_path, gru(both_ways_inside), gru(False))).double()
    outputs, inputs = np.nonzero(reads_by_nudging(model, (1, C, 48)))
    report = rfcli.check(model, (1, C, 48), layout="NCT", max_latency=8, max_length=100)
    assert (report.passed, report.lookahead) == (True, (inputs - outputs).max())


def test_a_dual_path_rnn_that_runs_both_ways_across_chunks_has_no_latency():
    model = seeded(lambda: Apply(dual_path, gru(True), gru(True)))
    report = rfcli.check(model, (1, C, 48), layout="NCT", max_latency=8)
    assert (report.passed, report.causal, report.latency) == (False, False, None)


@pytest.mark.parametrize("ahead", [0, 1, 7])
def test_attention_over_flattened_frames_with_a_shortcut(ahead):
    def attended(x):
        tokens = x.flatten(2).mT
        allowed = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).tril(ahead)
        return x + F.scaled_dot_product_attention(tokens.tanh(), tokens.tanh(), tokens, allowed).mT.reshape(x.shape)

    outputs, inputs = np.nonzero(reads_by_nudging(Apply(attended), (1, C, 16, 6), 2, 2))
    report = rfcli.check(Apply(attended), (1, C, 16, 6), layout="NCTW", max_length=40)
    assert (report.passed, report.lookahead) == (not ahead, (inputs - outputs).max())
