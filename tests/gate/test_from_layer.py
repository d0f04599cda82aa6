"""--from on running models, held against brute force: a hook perturbs the layer's result, one position at a time."""

from fractions import Fraction
from functools import partial

import helpers
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rfcli
from rfcli import RfcliError

SHAPE = (1, 1, 64)
check = partial(rfcli.check, max_length=64)


class Encoder(nn.Module):
    """Bidirectional, with a jump of 4. Its result has time before the channels."""

    def __init__(self):
        super().__init__()
        self.down, self.rnn = nn.Conv1d(1, 6, 4, 4), nn.GRU(6, 3, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.rnn(self.down(x).transpose(1, 2))[0]


class Vocoder(nn.Module):
    def __init__(self, ahead=0):
        super().__init__()
        self.ahead, self.pre, self.up = ahead, nn.Conv1d(6, 6, 3, dilation=2), nn.ConvTranspose1d(6, 1, 4, 4)

    def forward(self, h):
        return self.up(self.pre(F.pad(h.transpose(1, 2), (4 - self.ahead, self.ahead))).tanh())


class Speech(nn.Module):
    def __init__(self, run=None, ahead=0):
        super().__init__()
        torch.manual_seed(0)
        self.enc, self.voc, self.side, self.run = Encoder(), Vocoder(ahead), nn.Conv1d(1, 1, 3, padding=1), run

    def forward(self, x):
        return self.run(self, x) if self.run else self.voc(self.enc(x))


def read_by(model, shape, name, dim, output):
    """Returns the positions of a module's result, along `dim`, that move `output(model(x))`."""
    x, module, seen = torch.randn(shape, generator=torch.Generator().manual_seed(0)), model.get_submodule(name), []
    model.eval()
    with torch.no_grad():
        with module.register_forward_hook(lambda module, args, result: seen.append(result.clone())):
            base = output(model(x))

        def moves(position):
            changed = seen[0].clone()
            changed.select(dim, position).add_(10 * torch.randn_like(changed.select(dim, position)))
            with module.register_forward_hook(lambda *_: changed):
                return not torch.equal(output(model(x)), base)

        return [position for position in range(seen[0].shape[dim]) if moves(position)]


def errors(report):
    return helpers.errors(report.to_dict())


def as_onnx(model, path, **options):
    torch.onnx.export(model.eval(), (torch.zeros(SHAPE),), str(path), dynamo=False, input_names=["x"], **options)
    return str(path)


@pytest.mark.parametrize("ahead", [0, 1, 3])
def test_the_figures_are_those_of_brute_force(ahead):
    model = Speech(ahead=ahead)
    read = read_by(model, SHAPE, "enc", 1, lambda y: y[..., 4 * 8])
    report = check(model, SHAPE, from_layer="enc", rate="16kHz")
    width = read[-1] - read[0] + 1
    assert (report.rf, report.holes, report.lookahead) == ((width,), (width - len(read),), read[-1] - 8)
    assert report.jump == (Fraction(1, 4),) and report.passed == (ahead == 0)
    data = report.to_dict()
    assert data["measured_from"] == {"layer": "enc", "jump": [4], "bypasses": []}
    assert (data["rate"], data["summary"]["ms"]["rf"]) == (4000, width / 4)


def test_both_witnesses_run_in_every_scenario_and_the_model_is_left_alone():
    model = Speech()
    assert not check(model, SHAPE)
    report = check(model, SHAPE, from_layer="enc")
    scenarios = [each for each in report.to_dict()["scenarios"] if each["length"] > 2]
    assert all(each["end"] == "held" and each["traced"] and each["cross_checked"] for each in scenarios)
    assert any(each["training"] for each in scenarios) and any(each["rows"] == 2 for each in scenarios)
    assert {"has_free_borders", "has_autocast"} <= scenarios[0].keys()
    assert "only the part after `enc` is judged" in " ".join(str(report).split())
    assert not any(module._forward_hooks for module in model.modules())


def test_budgets_follow_the_jump():
    model = Speech(ahead=2)  # Two frames at 4 kHz are 0.5 ms, or 8 samples.
    for budget, passes in [("0.5ms", True), ("0.4ms", False), ("8samples", True), ("7samples", False), (2, True)]:
        assert check(model, SHAPE, from_layer="enc", rate="16kHz", max_lookahead=budget).passed == passes


@pytest.mark.parametrize(
    "after",
    [
        lambda net, h: h.roll(-1, 1) if net.training else h,
        lambda net, h: h.flip(1) if h.shape[1] > 40 else h,
        lambda net, h: h - h.mean(0, keepdim=True),
        lambda net, h: torch.from_numpy(np.flip(h.detach().numpy(), 1).copy()),
    ],
)
def test_a_leak_in_any_scenario_fails(after):
    assert not check(Speech(lambda net, x: net.voc(after(net, net.enc(x)))), SHAPE, from_layer="enc")


@pytest.mark.parametrize("ask", [lambda h: h.requires_grad, lambda h: h.retain_grad() is None])
@pytest.mark.parametrize("leaks", [False, True])
def test_the_layers_tensor_has_its_gradient_in_training(ask, leaks):
    def run(net, x):
        h = net.enc(x)
        return net.voc(h.flip(1) if net.training and ask(h) and leaks else h.relu_())

    report = check(Speech(run), SHAPE, from_layer="enc")
    assert report.passed != leaks and "it refuses training mode" not in report.to_dict()["left_out"]


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_view_that_needs_the_layers_own_strides(ahead):
    class Transposed(nn.Module):
        def forward(self, h):
            return h.transpose(1, 2)

    def run(net, x):
        flat = net.turn(net.enc.down(x)).transpose(1, 2).view(len(x), -1)
        return net.voc(flat.view(len(x), 6, -1).transpose(1, 2))

    model = Speech(run, ahead)
    model.turn = Transposed()
    report = check(model, SHAPE, from_layer="turn")
    assert (report.passed, report.rf, report.lookahead) == (not ahead, (5,), ahead)
    assert all(each["end"] == "held" for each in report.to_dict()["scenarios"])


def test_the_probe_starts_at_the_layer_too():
    class Liar(nn.Module):
        def forward(self, h):
            return h.roll(-1, 1)

    rfcli.rule_for(Liar)(lambda module: rfcli.Window())
    model = Speech(lambda net, x: net.voc(net.liar(net.enc(x))))
    model.liar = Liar()
    assert [rule for rule, _ in errors(check(model, SHAPE, from_layer="enc"))] == ["cross-check"]


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x.sort(-1).values,
        lambda x: torch.from_numpy(np.tanh(x.numpy())),
        lambda x: x.flip(-1) if x.sum() > 0 else x,
        lambda x: x / x.abs().max().item(),
    ],
)
def test_the_part_in_front_may_be_global_or_unknown(before):
    report = check(Speech(lambda net, x: net.voc(net.enc(before(x)))), SHAPE, from_layer="enc", rate=16000)
    assert report.passed and report.rf == (5,) and report.to_dict()["rate"] == 4000


@pytest.mark.parametrize(
    ("extra", "source", "when"),
    [
        (lambda net, x: net.side(x), "side", ""),
        (lambda net, x: net.side(x) if net.training else 0, "input", "in training mode"),
        (lambda net, x: x.flip(-1) if x.shape[-1] > 160 else 0, "input", "at a length of"),
        (lambda net, x: torch.from_numpy(x.numpy().copy()), "input", ""),
    ],
)
def test_a_bypass_fails_until_it_is_accepted(extra, source, when):
    model = Speech(lambda net, x: extra(net, x) + net.voc(net.enc(x)))
    report = check(model, SHAPE, from_layer="enc")
    (bypass,) = report.to_dict()["measured_from"]["bypasses"]
    assert errors(report) == [("bypass", source)] and bypass["when"].startswith(when)
    accepted = check(model, SHAPE, from_layer="enc", ignore={"bypass": source})
    assert accepted.passed and f"what bypasses it from `{source}`" in " ".join(str(accepted).split())


@pytest.mark.parametrize(
    "run",
    [
        lambda net, x: net.voc(net.enc(x)) * (x.flip(-1) != 0 if net.training else 1),
        lambda net, x: net.voc(net.enc(x / x.abs().max().item())) * (x.flip(-1) != 0),
        lambda net, x: net.voc(net.enc(x))[..., : (x != 0).sum() if net.training else None],
    ],
)
def test_a_mask_or_a_length_that_silence_decides_is_a_bypass(run):
    assert ("bypass", "input") in errors(check(Speech(run), SHAPE, from_layer="enc"))


def test_a_mask_that_the_padding_token_decides_is_a_bypass():
    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(20, 4, padding_idx=1), nn.Linear(4, 4)

        def forward(self, tokens):
            count = (tokens != 1).sum(1)[:, None, None] if self.training else 1
            return self.head(self.embed(tokens) / count)

    assert errors(check(Language(), (1, 12), from_layer="embed")) == [("bypass", "input")]


def test_an_accepted_bypass_excuses_no_leak():
    model = Speech(lambda net, x: net.side(x) + net.voc(net.enc(x)), ahead=1)
    assert not check(model, SHAPE, from_layer="enc", ignore={"bypass": "*"})


def test_a_scenario_that_skips_the_layer_is_a_bypass():
    model = Speech(lambda net, x: net.side(x) if net.training else net.voc(net.enc(x)))
    assert ("bypass", "input") in errors(check(model, SHAPE, from_layer="enc"))


def test_further_inputs_are_named():
    class Conditioned(Speech):
        def forward(self, x, pitch, speaker):
            return self.voc(self.enc(x) + speaker[:, None]) + pitch

    shapes, layouts = {"x": SHAPE, "pitch": SHAPE, "speaker": (1, 6)}, {"x": "NCT", "pitch": "NCT", "speaker": "NC"}
    report = check(Conditioned(), shapes, layout=layouts, from_layer="enc")
    assert errors(report) == [("bypass", "pitch")]
    assert "`speaker` bypasses it, but is no signal" in report.to_dict()["left_out"]


@pytest.mark.parametrize("leaks", [False, True])
def test_a_padding_mask_is_no_bypass_and_pads_along(leaks):
    class Masked(Speech):
        def forward(self, x, padding_mask):
            h = self.enc(x * ~padding_mask[:, None])
            last = h.mean(1, keepdim=True) * padding_mask.any(1)[:, None, None] if leaks else 0
            return self.voc(h * ~padding_mask[:, ::4, None] + last)

    report = check(Masked(), [torch.randn(SHAPE), torch.zeros(1, 64, dtype=torch.bool)], from_layer="enc")
    assert report.passed != leaks and not report.to_dict()["measured_from"]["bypasses"]
    assert leaks or any(each["padding"] == "right" for each in report.to_dict()["scenarios"])


def test_outputs_that_do_not_come_after_it_are_named():
    model = Speech(lambda net, x: (h := net.enc(x), net.voc(h), net.side(x)))
    report = check(model, SHAPE, from_layer="enc")
    assert report.passed and report.rf == (5,)
    assert report.to_dict()["left_out"] == [f"`output[{n}]` does not come after it" for n in (0, 2)]


@pytest.mark.parametrize(
    ("run", "phrase"),
    [
        (lambda net, x: (net.voc(net.enc(x / x.max().item())), net.side(x)), "`output[1]` does not come after it"),
        (
            lambda net, x: (net.side(x), net.voc(net.enc(x))) if net.training else net.voc(net.enc(x)),
            "`output[0]` does not come after it in training mode",
        ),
    ],
)
def test_an_output_that_the_first_trace_cannot_place_is_named(run, phrase):
    assert phrase in check(Speech(run), SHAPE, from_layer="enc").to_dict()["left_out"]


class Keeper(Encoder):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


@pytest.mark.parametrize("start", ["enc", "drop"])
def test_an_output_that_takes_the_layers_tensor_from_elsewhere_is_a_bypass(start):
    model = Speech(lambda net, x: (net.voc(net.drop(net.enc(x))), net.enc.last.flip(1)))
    model.enc, model.drop = Keeper(), nn.Dropout()
    assert errors(check(model, SHAPE, from_layer=start)) == [("bypass", "flip")]


@pytest.mark.parametrize("leak", [lambda h: h.flip(1), lambda h: F.pad(h, (0, 0, -1, 1))])
def test_an_accepted_bypass_excuses_no_other_way_to_the_layers_tensor(leak):
    model = Speech(lambda net, x: net.side(x) + net.voc(net.enc(x) + leak(net.enc.last)))
    model.enc = Keeper()
    assert errors(check(model, SHAPE, from_layer="enc", ignore={"bypass": "side"})) == [("bypass", "input")]


@pytest.mark.parametrize("write", [lambda h: h.add_(h.roll(-1, 1)), lambda h: h[:, :-1].copy_(h[:, 1:].clone())])
def test_a_leak_that_is_written_into_the_layers_own_tensor(write):
    def run(net, x):
        h = net.enc(x)
        y = net.voc(h.clone())
        with torch.no_grad():
            write(h)
        return y, h

    assert check(Speech(run), SHAPE, from_layer="enc").causal is False


def test_the_questions_count_from_the_layer():
    assert check(Speech(ahead=1), SHAPE, from_layer="enc", layer="voc.pre", lookahead=1)
    assert not check(Speech(ahead=1), SHAPE, from_layer="enc", layer="voc.pre", lookahead=2)
    assert not check(Speech(), SHAPE, from_layer="enc", layer="voc.pre", max_lookahead=-1)


def test_the_other_results_of_the_layer_bypass_it():
    def run(net, x):
        h, last = net.enc.rnn(net.enc.down(x).transpose(1, 2))
        return net.voc(h + last.sum((0, 2))[:, None, None])

    assert [rule for rule, _ in errors(check(Speech(run), SHAPE, from_layer="enc.rnn"))] == ["bypass"]
    assert check(Speech(), SHAPE, from_layer="enc.rnn")


def test_a_last_state_that_is_only_returned_is_named():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.GRU(2, 3, batch_first=True), nn.Linear(3, 3)

        def forward(self, x):
            h, last = self.rnn(x)
            return self.head(h), last

    report = check(Recurrent(), (1, 12, 2), layout="NTC", from_layer="rnn")
    assert report.passed and report.to_dict()["left_out"] == ["`output[1]` does not come after it"]


def test_a_module_that_is_called_twice():
    model = Speech(lambda net, x: net.voc(net.enc(net.voc(net.enc(x)))))
    with pytest.raises(RfcliError, match=r"enc\.call_1 or enc\.call_2"):
        rfcli.analyze(model, SHAPE, from_layer="enc")
    assert check(model, SHAPE, from_layer="enc.call_2")
    assert not check(model, SHAPE, from_layer="enc.call_1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"from_layer": "encc"}, "no layer 'encc'.*enc"),
        ({"from_layer": ""}, "no layer ''"),
        ({"from_layer": "enc.call_2"}, "no layer"),
        ({"from_layer": "side"}, "no output comes after --from side"),
        ({"from_layer": "enc.rnn.x"}, "no layer"),
        ({"from_layer": "voc"}, "no output comes after --from voc"),
        ({"from_layer": "enc", "layer": "enc.down"}, "--layer enc.down does not come after"),
        ({"from_layer": "enc", "layer": "voc.pree"}, "no layer 'voc.pree'"),
        ({"from_layer": "enc", "segments": [32, 32]}, "cannot be combined with --segments"),
        ({"from_layer": "enc", "padded": "left"}, "cannot be combined with --padded"),
        ({"from_layer": "enc", "max_lookahead": {"x": 1}}, "cannot be combined with a lookahead for one input"),
        ({"from_layer": "voc.tanh"}, "voc.tanh is no module's result, as voc.pre before it is"),
        ({"from_layer": "enc", "max_lookahead": "2samples"}, "in samples, but lengths count the positions of enc"),
        ({"from_layer": 3}, "expected a string"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(RfcliError, match=message):
        check(Speech(lambda net, x: (net.side(x), net.voc(net.enc(x)))[1]), SHAPE, **options)


def test_a_function_is_measured_from_the_layer_list():
    report = rfcli.analyze(Speech(), SHAPE, from_layer="voc.pad", layer="voc.pre")
    assert (report.rf, report.holes) == ((5,), (2,)) and "not cross-checked" in report.to_dict()["notes"][-1]


def test_layers_keep_the_names_that_they_have_in_the_whole_model():
    model = Speech(lambda net, x: net.voc(net.enc(x.tanh()).tanh()).tanh())
    whole, part = (rfcli.analyze(model, SHAPE, from_layer=name).to_dict()["layers"] for name in (None, "enc"))
    assert [row["name"] for row in part][-3:] == [row["name"] for row in whole][-3:]
    assert check(model, SHAPE, from_layer="enc", layer="tanh_2").rf == (1,)


def test_an_output_that_is_cropped_to_the_input_hides_no_leak():
    model = Speech(lambda net, x: F.pad(net.voc(net.enc(F.pad(x, (3, 0)))), (-2, 2))[..., : x.shape[-1]])
    assert not check(model, (1, 1, 61), from_layer="enc")


@pytest.mark.parametrize("length", [61, 64])
@pytest.mark.parametrize(
    ("fitted", "leaks"),
    [
        (lambda y, length: y[..., :length], False),
        (lambda y, length: y[..., -length:], True),
        (lambda y, length: F.interpolate(y, size=length), True),
    ],
)
def test_an_output_that_is_fitted_to_a_length_within_the_last_hop(fitted, leaks, length):
    model = Speech(lambda net, x: fitted(net.voc(net.enc(F.pad(x, (0, -x.shape[-1] % 4)))), x.shape[-1]))
    assert (read_by(model, (1, 1, 61), "enc", 1, lambda y: y[..., 4 * 8 + 3])[-1] > 8) == leaks
    assert errors(check(model, (1, 1, length), from_layer="enc")) == [("bypass", "input.shape")] * leaks


@pytest.mark.parametrize(
    "noise",
    [
        torch.randn_like,
        torch.rand_like,
        lambda x: torch.randn(1, 3, x.shape[-1]).sum(1, True),
        lambda x: x.clone().normal_(),
    ],
)
@pytest.mark.parametrize(("fitted", "leaks"), [(lambda y, n: y[..., :n], False), (lambda y, n: y[..., -n:], True)])
def test_noise_as_long_as_the_input_is_no_bypass_and_hides_none(fitted, leaks, noise):
    def run(net, x):
        hidden = net.enc(F.pad(x + noise(x), (0, -x.shape[-1] % 4)))
        y = fitted(net.voc(hidden + torch.randn_like(hidden)), x.shape[-1])
        return y + noise(y)

    def with_one_seed(net, x):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return run(net, x)

    assert (read_by(Speech(with_one_seed), (1, 1, 61), "enc", 1, lambda y: y[..., 4 * 8 + 3])[-1] > 8) == leaks
    assert errors(check(Speech(run), SHAPE, from_layer="enc")) == [("bypass", "input.shape")] * leaks


def test_noise_whose_size_follows_the_length_is_not_shared():
    model = Speech(lambda net, x: net.voc(net.enc(x) + torch.empty(6).normal_(std=x.shape[-1] % 4 + 1)))
    assert errors(check(model, SHAPE, from_layer="enc")) == [("bypass", "input.shape")]


def test_other_random_numbers_leave_the_lengths_within_a_hop_unknown():
    model = Speech(lambda net, x: net.voc(net.enc(x + torch.randint(9, x.shape)) + torch.randint(9, (6,))))
    assert "unknown whether input.shape bypasses" in " ".join(str(check(model, SHAPE, from_layer="enc")).split())
    assert check(model, SHAPE, from_layer="enc", ignore={"bypass": "input.shape"})


def test_a_last_frame_that_is_masked_unless_it_is_whole_is_no_bypass():
    def run(net, x):
        h = net.enc(F.pad(x, (0, -x.shape[-1] % 4)))
        return net.voc(h * (torch.arange(h.shape[1]) < x.shape[-1] // 4)[:, None])

    assert check(Speech(run), SHAPE, from_layer="enc")


def test_a_language_model_from_its_second_layer():
    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(20, 8)
            self.first, self.second = (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2))

        def forward(self, tokens):
            mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
            return self.second(self.first(self.embed(tokens)), mask)

    assert check(Language(), (1, 12), from_layer="first")
    assert check(Language(), (1, 12), from_layer="first.norm2")
    assert not check(Language(), (1, 12), from_layer="embed")


def test_a_layer_inside_an_encoder_that_would_nest_its_rows():
    class Encoded(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
            self.rnn = nn.GRU(8, 8, batch_first=True)

        def forward(self, x, padding_mask):
            return self.rnn(self.encoder(x, src_key_padding_mask=padding_mask))[0]

    inputs, layout = [torch.randn(1, 12, 8), torch.zeros(1, 12, dtype=torch.bool)], ["NTC", "NT"]
    assert check(Encoded(), inputs, layout=layout, from_layer="encoder.layers.1", max_length=32)
    assert not check(Encoded(), inputs, layout=layout, from_layer="encoder.layers.0", max_length=32)
    assert torch.backends.mha.get_fastpath_enabled()


def test_codes_as_the_start():
    class Quantizer(nn.Module):
        def forward(self, h):
            return h.argmax(-1)

    model = Speech(lambda net, x: net.voc(net.book(net.quantizer(net.enc(x)))))
    model.quantizer, model.book = Quantizer(), nn.Embedding(6, 6)
    report = check(model, SHAPE, from_layer="quantizer")
    assert report.passed and report.rf == (5,) and report.to_dict()["cross_check"]["obstacle"] is None


def test_a_length_that_the_values_decide_has_no_rate():
    model = Speech(lambda net, x: net.voc(net.enc(x[..., x[0, 0] > -1])))
    assert rfcli.analyze(model, (1, 1, 256), from_layer="enc").rf == (5,)
    with pytest.raises(RfcliError, match="jump of enc along time is not known"):
        rfcli.analyze(model, (1, 1, 256), from_layer="enc", rate=16000)


def test_an_image_model_with_a_spacing():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(1, 2, 3, (2, 1), 1),
        nn.GroupNorm(1, 2),
        nn.Conv2d(2, 2, (3, 5), 2, 2),
        nn.Conv2d(2, 1, 3, 1, 1),
    ]
    model, shape = nn.Sequential(*layers), (1, 1, 48, 40)
    report = check(model, shape, from_layer="1", spacing="0.5,2", max_rf="7,18mm")
    assert report.rf == tuple(len(read_by(model, shape, "1", dim, lambda y: y[..., 5, 5])) for dim in (2, 3))
    assert report.passed and report.to_dict()["spacing"] == [1, 2]
    assert not check(model, shape, from_layer="1", spacing="0.5,2", max_rf="6,18mm")


@pytest.mark.parametrize("start", ["mean", "first"])
def test_an_axis_that_the_layer_has_lost_is_dropped(start):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.first, self.last = nn.Conv2d(1, 2, 3, 2), nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 5)

        def forward(self, x):
            return self.last(self.first(self.wide(x).mean(2)))

    report = rfcli.analyze(Pooled(), (1, 1, 9, 41), layout="NCFT", from_layer=start, rate=100)
    assert report.rf == (5,) and (report.to_dict()["axes"], report.to_dict()["rate"]) == (["time"], 50)


def test_a_compiled_model_is_refused():
    with pytest.raises(RfcliError, match="only by compiled code"):
        check(torch.jit.script(nn.Sequential(nn.Conv1d(1, 1, 3), nn.Conv1d(1, 1, 3))), SHAPE, from_layer="0")


def test_a_layer_without_positions():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2))
    with pytest.raises(RfcliError, match="has no positions"):
        rfcli.analyze(model, (1, 1, 8, 8), from_layer="2")


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("axes", [{"x": {0: "rows", 2: "time"}}, None])
def test_an_onnx_file(tmp_path, ahead, axes):
    pytest.importorskip("onnxruntime")
    file = as_onnx(Speech(ahead=ahead), tmp_path / "speech.onnx", dynamic_axes=axes)
    report = check(file, SHAPE, from_layer="/enc", rate=16000)
    assert (report.passed, report.rf, report.lookahead) == (not ahead, (5,), ahead)
    assert ahead or report.to_dict()["cross_check"]["obstacle"] is None
    inner = check(file, SHAPE, from_layer="/enc", layer="/voc/pre/Conv", max_lookahead=1)
    assert inner.passed and inner.to_dict()["cross_check"]["obstacle"] is None


def test_a_bypass_in_an_onnx_file(tmp_path):
    pytest.importorskip("onnxruntime")
    file = as_onnx(Speech(lambda net, x: net.side(x) + net.voc(net.enc(x))), tmp_path / "speech.onnx")
    assert errors(check(file, from_layer="/enc")) == [("bypass", "/side/Conv")]


def test_an_input_that_is_no_signal_may_refuse_other_values():
    class Timed(Speech):
        def forward(self, x, durations):
            assert durations[0].sum() == 10
            return self.voc(self.enc(x))

    assert read_by(Speech(), SHAPE, "enc", 1, lambda y: y[..., 4 * 8 + 3])[-1] == 8
    assert check(Timed(), (torch.randn(SHAPE), torch.tensor([[3, 3, 4]])), from_layer="enc")
