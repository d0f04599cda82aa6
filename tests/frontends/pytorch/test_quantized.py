"""PyTorch's quantized modules, held against the float models that they were made from, and against brute force."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional
from traced import Apply, C, seeded

import rfcli

pytestmark = pytest.mark.filterwarnings("ignore")
BRIEF = {"max_length": 64}


class Stubbed(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.enter, self.body, self.leave = quantization.QuantStub(), body, quantization.DeQuantStub()

    def forward(self, x):
        return self.leave(self.body(self.enter(x)))


def statically(model, shape):
    model.qconfig = quantization.QConfig(quantization.default_observer, quantization.default_weight_observer)
    observed = quantization.prepare(model.eval())
    observed(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    return quantization.convert(observed)


def residual(ahead):
    def run(x, conv, joins):
        return joins.add_relu(x, conv(F.pad(x, (4 - ahead, ahead))))

    return Apply(run, nn.Conv1d(C, C, 3, dilation=2), FloatFunctional())


def fused():
    return quantization.fuse_modules(nn.Sequential(nn.Conv1d(C, C, 3, 2, groups=2), nn.ReLU()).eval(), ["0", "1"])


def per_step(*layers):
    return Apply(lambda x, body: body(x.transpose(1, 2)).transpose(1, 2), nn.Sequential(*layers))


SERIES = {
    "per step": lambda: per_step(nn.Linear(C, C), nn.LayerNorm(C), nn.Hardswish(), nn.ELU(), nn.LeakyReLU()),
    "fused": fused,
    "transposed": lambda: nn.ConvTranspose1d(C, C, 4, 2, 1, 1),
    "group norm": lambda: nn.GroupNorm(2, C),
    "instance norm": lambda: nn.InstanceNorm1d(C, affine=True),
    "product": lambda: Apply(lambda x, joins: joins.mul(x, F.pad(x, (0, 1))[..., 1:]), FloatFunctional()),
    "joined": lambda: Apply(lambda x, joins: joins.cat([x, F.pad(x, (1, 0))[..., :-1]], 1), FloatFunctional()),
    "causal": lambda: residual(0),
    "ahead": lambda: residual(1),
}


def figures(report):
    cost = report.to_dict()
    return report.passed, report.rf, report.jump, report.reach, report.lookahead, cost["params"], cost["macs"]


@pytest.mark.parametrize("name", SERIES)
def test_a_static_model_has_the_figures_of_its_float_model(name):
    model, shape = Stubbed(seeded(SERIES[name])).eval(), (1, C, 48)
    expected = figures(rfcli.check(model, shape, layout="NCT", **BRIEF))
    assert figures(rfcli.check(statically(model, shape), shape, layout="NCT", **BRIEF)) == expected


def test_a_static_image_model_has_the_figures_of_its_float_model():
    layers = lambda: nn.Sequential(nn.Conv2d(3, C, (3, 5), 2), nn.BatchNorm2d(C), nn.MaxPool2d(2), nn.Conv2d(C, C, 3))  # noqa: E731
    model, shape = Stubbed(seeded(layers)).eval(), (1, 3, 48, 48)
    assert figures(rfcli.analyze(statically(model, shape), shape)) == figures(rfcli.analyze(model, shape))


def first_output_moves(model):
    x = torch.randn(1, 32, C, generator=torch.Generator().manual_seed(0))
    louder = x.index_fill(1, torch.tensor(31), 100)
    return not model(x)[:, 0].equal(model(louder)[:, 0])


DYNAMIC = {
    "linear": lambda: nn.Sequential(nn.Linear(C, C)),
    "lstm": lambda: Apply(lambda x, rnn: rnn(x)[0], nn.LSTM(C, C, 2, batch_first=True)),
    "gru": lambda: Apply(lambda x, rnn: rnn(x)[0], nn.GRU(C, C, batch_first=True)),
}


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_quantization_reads_ahead_through_its_scale(name, dtype):
    model = quantization.quantize_dynamic(seeded(DYNAMIC[name]), dtype=dtype)
    leaks = first_output_moves(model)
    report = rfcli.check(model, (1, 32, C), layout="NTC", **BRIEF)
    assert (leaks, report.passed, report.causal) == (dtype == torch.qint8, not leaks, not leaks)
    assert [finding.message[:32] for finding in report.findings] == ["dynamic quantization reads ahead"] * leaks


def test_a_quantized_embedding_reads_its_own_token():
    model = nn.Sequential(nn.Embedding(20, 8))
    model = quantization.quantize_dynamic(model, {nn.Embedding: quantization.float_qparams_weight_only_qconfig})
    assert figures(rfcli.check(model, torch.arange(16)[None], **BRIEF))[:2] == (True, (1,))


def test_the_trace_shows_the_scale_of_a_recurrent_state():
    def as_the_state(x, cell):
        return cell(torch.ones(x.shape[1], C), x[0])[None]

    model = quantization.quantize_dynamic(seeded(lambda: Apply(as_the_state, nn.GRUCell(C, C))))
    assert first_output_moves(model)
    assert rfcli.analyze(model, (1, 32, C), layout="NTC").reach == ("global",)
