"""Accidental mistakes aimed at each guess that a question makes, with their sound twins."""

import pytest
import torch
import torch.nn.functional as F
from helpers import errors
from random_questions import C, Masked
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from traced import seeded

import rfcli

BRIEF = {"max_length": 40}
PADDED = {"causal": False, "padded": "right", **BRIEF}


def model_of(forward, **parts):
    """Makes a module whose `forward` is this function, so that its arguments have their names."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, make in parts.items():
        model.add_module(name, seeded(make))
    return model


def rules(report):
    return {rule for rule, _ in errors(report.to_dict())}


def words(report):
    return " ".join(str(report).split())


def delayed(x, steps):
    return F.pad(x, (steps, -steps))


@pytest.mark.parametrize("masks_memory", [True, False])
def test_an_encoders_input_is_padded_too(masks_memory):
    def forward(self, src, tgt, src_key_padding_mask):
        return self.transformer(
            self.table(src),
            self.table(tgt),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(tgt.shape[1]),
            src_key_padding_mask=src_key_padding_mask,
            memory_key_padding_mask=src_key_padding_mask if masks_memory else None,
        )

    model = model_of(
        forward,
        table=lambda: nn.Embedding(20, 8),
        transformer=lambda: nn.Transformer(8, 2, 1, 1, 16, 0, batch_first=True),
    )
    source, target, mask = torch.arange(1, 17)[None], torch.arange(1, 13)[None], torch.arange(16)[None] >= 10
    assert model(source, target, mask).allclose(model(source[:, :10], target, mask[:, :10]), atol=1e-5) == masks_memory
    report = rfcli.check(model, (source, target, mask & False), padded="right", max_length=24)
    assert rules(report) == (set() if masks_memory else {"padding-leak"})
    assert masks_memory or "steps of `src` that is padded" in words(report)


def test_a_free_input_without_a_mask_is_named_as_not_padded():
    model = model_of(lambda self, audio, voice: audio + voice.mean(-1, keepdim=True))
    report = rfcli.check(model, [(1, C, 32), (1, C, 8)], padded="right", max_lookahead={"voice": "any"}, **BRIEF)
    assert report.passed
    assert "`voice` not padded, since it has no mask" in words(report)


def test_a_horizon_asks_for_the_layout_if_it_fits_the_channels_too():
    model = model_of(lambda self, x: (x - x.mean(1, keepdim=True))[:, :96, 0])
    with pytest.raises(rfcli.RfcliError, match="add --layout NTC"):
        rfcli.check(model, (1, 120, 32), horizon=24)
    assert rules(rfcli.check(model, (1, 120, 32), horizon=24, layout="NTC")) == {"horizon-leak"}


def test_a_horizon_leaves_the_figures_as_they_are():
    def forward(self, x):
        x, steps = delayed(x, 8).mT, torch.arange(x.shape[-1])
        apart = steps[:, None] - steps
        return F.scaled_dot_product_attention(x, x, x, (apart >= 0) & (apart < 48)).mT

    report = rfcli.check(model_of(forward), (1, C, 32), layout="NCT", horizon=8, target=100, max_length=64)
    assert (report.rf, rules(report)) == ((48,), {"short-field"})


def test_a_horizon_holds_for_an_encoders_input():
    def forward(self, src, tgt):
        return delayed(tgt, 8) + src.mean(-1, keepdim=True)

    assert rules(rfcli.check(model_of(forward), [(1, C, 32)] * 2, layout="NCT", horizon=8)) == {"horizon-leak"}


def test_a_horizon_for_one_input_keeps_the_training_check_of_another():
    model = model_of(lambda self, x, y: delayed(x, -1 if self.training else 0) + delayed(y, 8))
    report = rfcli.check(model, [(1, C, 32)] * 2, layout="NCT", max_lookahead={"x": 0}, horizon={"y": 8}, **BRIEF)
    assert not report.passed
    assert "in training mode" in report.findings[0].message


def test_rows_that_are_folded_into_the_output_are_not_passed_unseen():
    def forward(self, x, lengths):
        real = torch.arange(x.shape[1])[:, None] < lengths[:, None, None]
        return (x + (x * real).sum(1, keepdim=True) / lengths.max()).flatten(0, 1)

    assert not rfcli.check(model_of(forward), {"x": (1, 32, C), "lengths": (1,)}, layout={"x": "NTC"}, **PADDED).passed


@pytest.mark.parametrize("shape", [(C, 6, 6), (C, 36)])
@pytest.mark.parametrize("question", [{"order": "raster"}, {"blind_spot": True}])
def test_a_dense_layer_that_gives_the_grid_again_is_no_head(shape, question):
    dense = nn.Linear(C * 36, C * 36)
    model = nn.Sequential(Masked([1] * 4 + [0] * 5), nn.Flatten(), dense, nn.Unflatten(1, shape))
    assert not rfcli.check(model, (1, C, 6, 6), **question).passed


def test_a_dense_layer_that_gives_time_again_is_no_head():
    start = nn.ConstantPad1d((2, 0), 0), nn.Conv1d(2, 2, 3)
    model = nn.Sequential(*start, nn.Flatten(), nn.Linear(64, 64), nn.Unflatten(1, (2, 32)))
    assert rules(rfcli.check(model, (1, 2, 32))) == {"global-mixing"}


@pytest.mark.parametrize("features", [32, 40])
def test_features_that_go_with_the_tokens_are_no_encoders(features):
    def forward(self, ids, style):
        return self.table(ids).mT + F.instance_norm(style)[..., : ids.shape[1]]

    model = model_of(forward, table=lambda: nn.Embedding(9, C))
    report = rfcli.check(
        model, (torch.arange(32)[None] % 9, torch.randn(1, C, features)), layout=["NT", "NCT"], **BRIEF
    )
    assert (report.passed, report.causal) == (False, False)


def test_a_free_first_input_is_not_the_clock_of_a_faster_one():
    model = model_of(lambda self, mel, audio: (mel + F.avg_pool1d(audio, 4)).repeat_interleave(4, -1))
    report = rfcli.check(model, [(1, C, 8), (1, C, 32)], max_lookahead={"mel": "any", "audio": 0}, **BRIEF)
    assert (report.passed, report.lookahead) == (False, 3)


def test_a_signal_that_nothing_judges_is_not_called_causal():
    model = model_of(lambda self, x, y: x + delayed(y, -1).repeat_interleave(4, -1))
    report = rfcli.check(model, [(1, C, 32), (1, C, 8)], causal=False, **BRIEF)
    assert (report.passed, report.causal, report.latency) == (True, None, None)


def test_a_trace_of_one_step_stands_for_no_longer_input():
    def forward(self, x, y):
        return x + (y / y.abs().amax(-1, keepdim=True).clamp(min=32768) if x.shape[-1] < 21 else y)

    assert not rfcli.check(model_of(forward), [(1, C, 32)] * 2, layout="NCT", max_lookahead={"y": 0}, **BRIEF).passed


def test_a_declared_padding_token_outranks_a_repeated_one():
    model = model_of(
        lambda self, ids: self.conv(self.table(ids).mT),
        table=lambda: nn.Embedding(9, C, padding_idx=0),
        conv=lambda: nn.Conv1d(C, C, 3, padding=1),
    )
    assert rfcli.check(model, (torch.arange(32)[None] // 2 % 7 + 2), **PADDED).passed


def test_unsorted_packed_rows_take_padding():
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(packed)[0], batch_first=True, total_length=x.shape[1])[0]

    model = model_of(forward, rnn=lambda: nn.LSTM(C, C, batch_first=True, bidirectional=True))
    assert rfcli.check(model, {"x": (1, 32, C), "lengths": (1,)}, layout={"x": "NTC"}, **PADDED).passed


def test_a_running_mean_on_a_separate_signal_mixes_no_rows():
    def forward(self, x, y):
        if self.training:
            self.mean.mul_(0.9).add_(0.1 * y.mean((0, 2), keepdim=True))
        return x + y - self.mean

    model = model_of(forward)
    model.register_buffer("mean", torch.zeros(1, C, 1))
    assert rfcli.check(model, [(1, C, 32)] * 2, layout="NCT", max_lookahead={"y": 0}, **BRIEF).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segments": [20, 12], "padded": "right"}, "has no padding"),
        ({"max_lookahead": {"input": "any"}}, "every signal is freed"),
    ],
)
def test_options_that_leave_nothing_to_ask_are_refused(options, message):
    with pytest.raises(rfcli.RfcliError, match=message):
        rfcli.check(nn.Conv1d(C, C, 1), (1, C, 32), **options)
