"""Inputs that pack several documents or clips."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import errors, run
from oracle import reads_by_nudging
from real_models import HEADS, TINY
from torch import nn
from traced import C, Left, seeded

import rfcli
from rfcli.frontends.pytorch.registry import CUSTOM_RULES


class Packed(nn.Module):
    """Runs `mix(x, numbers, *parts)`, where `numbers` says which segment each step is in."""

    def __init__(self, mix, *parts):
        super().__init__()
        self.mix, self.parts = mix, nn.ModuleList(parts)

    def forward(self, x, seq_idx):
        return self.mix(x, seq_idx, *self.parts)


def attention(x, numbers, apart=True):
    past = torch.ones(x.shape[-1], x.shape[-1], dtype=torch.bool).tril()
    allowed = past & ((numbers[:, :, None] == numbers[:, None]) | (not apart))
    return F.scaled_dot_product_attention(x.mT.tanh(), x.mT.tanh(), x.mT, allowed).mT


def delayed(x, steps):
    return F.pad(x, (steps, -steps))


def taps_within(x, numbers, checked=(1, 2)):
    def tap(steps):
        return (
            delayed(x, steps) * (delayed(numbers, steps) == numbers)[:, None] if steps in checked else delayed(x, steps)
        )

    return x + tap(1) + tap(2)


def recurrence(x, numbers, cell, resets=True):
    state, states = x.new_zeros(len(x), C), []
    for step, goes_on in zip(x.unbind(-1), (delayed(numbers, 1) == numbers).unbind(-1)):
        states.append(state := cell(step, state * (goes_on[:, None] | (not resets))))
    return torch.stack(states, -1)


MODELS = seeded(
    lambda: {
        "attention within": (Packed(attention), []),
        "attention across": (Packed(lambda x, own: attention(x, own, apart=False)), ["scaled_dot_product_attention"]),
        "a convolution beside it": (Packed(lambda x, own, conv: attention(conv(x), own), Left()), ["parts.0"]),
        "two convolutions": (
            Packed(lambda x, own, a, b: b(attention(a(x), own)), Left(), Left()),
            ["parts.0", "parts.1"],
        ),
        "taps within": (Packed(taps_within), []),
        "one tap unchecked": (Packed(lambda x, own: taps_within(x, own, checked=[1])), ["add_2"]),
        "a state that is reset": (Packed(recurrence, nn.GRUCell(C, C)), []),
        "a state that is kept": (Packed(lambda *own: recurrence(*own, resets=False), nn.GRUCell(C, C)), ["stack"]),
        "a delay": (Packed(lambda x, own: delayed(x, 1)), ["pad"]),
    }
)


@pytest.mark.parametrize("segments", [(20, 12, 32), (16, 16, 16), (45, 2, 1)])
@pytest.mark.parametrize("name", MODELS)
def test_the_verdict_agrees_with_brute_force_and_names_the_layers(name, segments):
    (model, blamed), numbers = MODELS[name], np.repeat(np.arange(len(segments)), segments)
    shape = (1, C, len(numbers))
    reads = reads_by_nudging(lambda x: model.double()(x, torch.tensor(numbers)[None]), shape)
    assert (reads & (numbers[:, None] != numbers)).any() == bool(blamed)
    report = rfcli.check(model, [shape, shape[::2]], layout="NCT", segments=segments).to_dict()
    assert errors(report) == [("segment-leak", layer) for layer in blamed]
    assert report["passed"] == (not blamed)


def test_an_example_may_describe_the_packing_in_any_way():
    class BySizes(nn.Module):
        def forward(self, x, sizes):
            return torch.cat([own.cumsum(-1) for own in x.split(sizes.tolist(), -1)], -1)

    examples = [torch.randn(1, C, 40), torch.tensor([25, 15])]
    assert rfcli.check(BySizes(), examples, layout="NCT", segments=[25, 15])
    assert not rfcli.check(BySizes(), examples, layout="NCT", segments=[24, 16])


def test_a_mask_that_training_drops_fails():
    class Careless(nn.Module):
        def forward(self, x, seq_idx):
            return attention(x, seq_idx, apart=not self.training)

    for causal in (True, False):
        (finding,) = rfcli.check(Careless(), [(1, C, 32), (1, 32)], segments=[12, 20], causal=causal).findings
        assert (finding.rule, finding.message.startswith("in training mode")) == ("segment-leak", True)


def test_the_running_model_is_held_to_the_borders(monkeypatch):
    monkeypatch.setitem(CUSTOM_RULES, Left, lambda module: rfcli.Window())
    report = rfcli.check(nn.Sequential(Left()), (1, C, 32), layout="NCT", segments=[12, 20]).to_dict()
    assert errors(report) == [("cross-check", "0")]


@pytest.mark.slow
def test_a_hybrid_language_model_is_stopped_by_its_convolution(project):
    hf.LlamaConfig(**TINY, **HEADS).save_pretrained("llama")
    hf.Lfm2Config(**TINY, **HEADS, layer_types=["conv", "full_attention"]).save_pretrained("hybrid")
    assert (
        "keeps 3 segments apart; length 64; cross-checked" in run("check", "hf:llama", "--segments", "20,12,32").words
    )
    report = run("check", "hf:hybrid", "--shape", "1,64", "--segments", "20,12,32", "--format", "json").json
    assert [(rule, layer.startswith("layers.0.conv")) for rule, layer in errors(report)] == [("segment-leak", True)]


@pytest.mark.parametrize(("segments", "passed"), [([8, 12], True), ([9, 11], False)])
def test_a_stride_must_fit_the_borders_in_a_spec(segments, passed):
    assert rfcli.check({"check": {"segments": segments}, "layers": [{"kernel": 4, "stride": 4}]}).passed == passed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"segments": [20, 13]}, "add up to 33"),
        ({"segments": [32]}, "takes 2 to"),
        ({"segments": [32, 0]}, "from 1 up"),
    ],
)
def test_wrong_segments_are_refused(options, words):
    with pytest.raises(rfcli.RfcliError, match=words):
        rfcli.check(Left(), (1, C, 32), **options)


def test_segments_too_short_for_an_output_do_not_pass():
    with pytest.raises(rfcli.RfcliError, match="too short for any output"):
        rfcli.check([{"kernel": 99}], segments=[20, 12])
