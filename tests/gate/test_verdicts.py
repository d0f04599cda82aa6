"""What a verdict on a model says of its own limits, and when there is none."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import errors, run
from idioms import IDIOMS
from mistakes import MISTAKES, ThroughAnFFT, With, attend, centered, later, scores
from oracle import reads_by_nudging
from torch import nn
from traced import Apply, C, Left, check_model, over_steps

import rfcli
from rfcli.frontends.pytorch.registry import CUSTOM_RULES

SHAPE = (1, C, 64)


def words(model, shape=SHAPE, **options):
    return " ".join(str(rfcli.check(model, shape, **options)).split())


def findings(report):
    return [(finding["rule"], finding["severity"]) for finding in report["findings"]]


@pytest.mark.slow
def test_a_pass_names_the_time_dimension_and_the_cross_check():
    assert words(Left()) == "PASS Left: causal; time is dimension 2; lengths 1 to 1,025; cross-checked"
    assert "time is dimension 1" in words(nn.GRU(C, C, batch_first=True), (1, 64, C), layout="NTC")


# Heads


class Classifier(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features, self.pool, self.dense = features, nn.AdaptiveAvgPool1d(1), nn.Linear(C, 64)

    def forward(self, x):
        return self.dense(self.pool(self.features(x)).flatten(1))


def test_a_verdict_that_stops_before_a_head_says_so():
    assert "causal up to `features`; the head `pool` reads the whole input" in words(Classifier(Left()))
    assert check_model(Classifier(Left()))["summary"]["head"] == "pool"


def test_what_a_functional_head_reads_is_cross_checked_too(monkeypatch):
    class Blur(nn.AvgPool1d):
        pass

    model = Apply(lambda x, conv, blur: (conv(x) + blur(x)).mean(-1), Left(), Blur(3, 1, 1))
    monkeypatch.setitem(CUSTOM_RULES, Blur, lambda _: rfcli.Window(3, before=2))
    assert errors(check_model(model)) == [("cross-check", "add")]


def test_a_final_state_and_a_loss_are_heads_of_their_own():
    report = check_model(nn.LSTM(C, 32, 2, batch_first=True), (1, 32, C), layout="NTC")
    assert report["passed"]
    assert check_model(lambda x: (x.tanh(), (x.tanh() - x).square().mean()))["passed"]
    assert not check_model(lambda x: (x.tanh(), x.mean(-1, keepdim=True).expand_as(x) * 2))["passed"]


@pytest.mark.slow
def test_a_recurrence_after_a_pool_over_frequency_is_no_part_of_the_head():
    def classify(x, conv, rnn):
        return rnn(conv(x).mean(2).mT)[0].mean(1)

    for both_ways in (False, True):
        model = Apply(classify, nn.Conv2d(1, C, 3), nn.GRU(C, C, batch_first=True, bidirectional=both_ways))
        assert check_model(model, (1, 1, 8, 64), layout="NCHT")["passed"] != both_ways


@pytest.mark.parametrize("name", ["naflexvit_base_patch16_gap", "hiera_tiny_224"])
@pytest.mark.slow
def test_a_transformer_is_not_taken_for_a_head(name):
    report = rfcli.analyze(f"timm:{name}")
    assert report.reach == ("global", "global")


# Lengths


@pytest.mark.slow
def test_a_leak_at_other_lengths_names_one_that_brute_force_confirms():
    model = MISTAKES["resized to a skip"].model
    length, ahead = map(int, re.search(r"at a length of (\d+), \S+ reads (\d) samples", words(model)).groups())
    reads = reads_by_nudging(model.double(), (1, C, length))
    assert max(row.nonzero()[0][-1] - n for n, row in enumerate(reads)) == ahead
    assert check_model(model, max_lookahead=3)["passed"]


@pytest.mark.parametrize("length", [1, 2, 3])
def test_a_short_input_is_lengthened(length):
    report = check_model(over_steps(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)), (1, C, length))
    assert (report["passed"], report["summary"]["reach"]) == (True, ["past"])
    assert not check_model(lambda x: x - x.mean(-1, keepdim=True), (1, C, length), layout="NCT")["passed"]


def test_a_short_input_that_shows_the_whole_field_stays():
    assert check_model(Left(), (1, C, 5))["input"] == [C, 5]


def test_a_model_of_one_frame_is_refused():
    with pytest.raises(rfcli.RfcliError, match="one step in time"):
        check_model(nn.Sequential(nn.Flatten(), nn.Linear(C, C)), (1, C, 1))


def test_fewer_queries_than_keys_set_the_jump():
    report = check_model(over_steps(lambda x: F.scaled_dot_product_attention(x[:, ::2], x, x, is_causal=True)))
    assert [layer["jump"] for layer in report["layers"] if layer["type"] == "attention"] == [[2]]
    assert (report["summary"]["jump"], report["passed"]) == ([2], True)


def test_layers_behind_an_unfold_keep_their_rows_and_their_blame():
    def net(x, unfold, first, second):
        return second(first(unfold(x).tanh().unflatten(2, x.shape[2:])))

    model = Apply(net, nn.Unfold((1, 3), padding=(0, 1)), nn.Conv2d(6, 2, 1), nn.Conv2d(2, 2, 3, padding=1))
    assert errors(check_model(model, (1, 2, 20, 7), layout="NCTC")) == [("future-padding", "parts.2")]


# Other inputs


class WithSecond(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x, second):
        return self.function(x, second, *self.parts)


def check_with_second(model, shape=(1,), layout="N", dtype="int64"):
    return check_model(model, SHAPE, shape, layout=("NCT", layout), dtype=("float32", dtype))


def attend_within(x, lengths, hidden):
    padding = torch.arange(x.shape[-1]) >= lengths[:, None, None]
    return attend(x, scores(x).masked_fill(padding | hidden, -torch.inf).softmax(-1))


def test_a_length_holds_the_full_length():
    report = check_with_second(WithSecond(lambda x, lengths: attend_within(x, lengths, later(x))))
    assert report["passed"]
    assert "Input 2 is taken for the length" in report["notes"][0]
    assert not check_with_second(WithSecond(lambda x, lengths: attend_within(x, lengths, False)))["passed"]


@pytest.mark.parametrize("look_up", [lambda table, ids: table(ids), lambda table, ids: table.weight[ids]])
def test_a_speakers_number_is_no_length(look_up):
    report = check_with_second(WithSecond(lambda x, ids, table: x + look_up(table, ids)[..., None], nn.Embedding(3, C)))
    assert (report["passed"], report["notes"]) == (True, [])


def test_no_other_invented_value_shapes_a_result():
    model = WithSecond(lambda x, flag, conv: x if flag.all() else conv(x), centered())
    assert {rule for rule, _ in errors(check_with_second(model, dtype="bool"))} == {"unknown-op"}


@pytest.mark.parametrize("padded", [lambda mask: mask, torch.logical_not])
def test_a_padding_mask_of_either_sense_is_no_leak(padded):
    def masked(x, mask):
        return attend(x, scores(x).masked_fill(later(x) | padded(mask)[:, None], -1e30).softmax(-1))

    assert check_with_second(WithSecond(masked), (1, 64), "NT", "bool")["passed"]


# Training


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm1d(C), nn.InstanceNorm1d(C, track_running_stats=True), MISTAKES["a batch norm by hand"].model],
    ids=["batch", "instance", "by hand"],
)
def test_statistics_that_only_training_takes_are_a_note(norm):
    assert findings(check_model(nn.Sequential(Left(), norm))) == [("training-leak", "note")]


@pytest.mark.parametrize("in_training", [lambda x: x + 0 * x.max().item(), lambda x: x.labels])
def test_training_that_cannot_be_modelled_is_a_warning(in_training):
    report = check_model(With(lambda m, x: in_training(x) if m.training else x + 1))
    assert (report["passed"], findings(report)) == (True, [("training-leak", "warning")])


def test_an_ignored_leak_in_training_passes_but_is_not_called_causal():
    text = words(MISTAKES["padded for training"].model, ignore={"training-leak": "*"})
    assert "PASS With: not causal, reads 1 sample ahead in training mode" in text


def test_an_ignored_leak_does_not_hide_a_leak_across_rows():
    model = nn.Sequential(nn.GroupNorm(1, C), MISTAKES["batch_first forgotten"].model)
    assert [rule for rule, _ in errors(check_model(model, ignore={"global-mixing": "0"}))] == ["batch-mixing"]


# The cross-check


def test_the_witness_is_one_that_brute_force_confirms():
    model = MISTAKES["a hint against the mask"].model
    witness = check_model(model)["cross_check"]["witness"]
    assert witness["input"] == witness["output"] + 1
    assert reads_by_nudging(model.double().eval(), SHAPE)[witness["output"], witness["input"]]
    assert f"moves by {witness['change']:.3g} when input {witness['input']} changes" in words(model.float())


def test_a_contradiction_cannot_be_ignored_nor_turned_off():
    model = MISTAKES["a hint against the mask"].model
    assert not rfcli.check(model, SHAPE, causal=False, target=1)
    assert rfcli.analyze(model, SHAPE).causal is False
    with pytest.raises(rfcli.RfcliError, match="cannot be ignored"):
        rfcli.check(model, SHAPE, ignore={"cross-check": "*"})


@pytest.mark.parametrize("seed", range(10))
def test_rounding_is_no_leak(seed, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setitem(CUSTOM_RULES, ThroughAnFFT, lambda _: rfcli.Window(9, before=8))
    assert check_model(nn.Sequential(*(part for _ in range(4) for part in (ThroughAnFFT(), Left(), nn.ReLU()))))[
        "passed"
    ]


@pytest.mark.parametrize("function", [lambda x: x.exp().exp().cumsum(-1), lambda x: x.log().cumsum(-1)])
def test_an_overflow_proves_nothing(function):
    assert "; cross-checked" in words(Apply(function))


def test_a_model_that_cannot_run_is_not_cross_checked():
    assert (
        "PASS Left: causal; time is dimension 2; lengths 3 to 1,025; not cross-checked, since it has no weights"
        in words(Left().to("meta"))
    )
    assert "not cross-checked, since its output overflows" in words(Apply(lambda x: x * torch.nan))


# Unsure is unknown


def masked(m, x):
    hidden = getattr(m, "hidden", torch.ones(64, 64, dtype=torch.bool, device=x.device).triu(m.start))
    return attend(x, scores(m.conv(x)).masked_fill(hidden, -torch.inf).softmax(-1))


def test_a_buffer_on_the_meta_device_holds_no_mask():
    report = check_model(With(masked, conv=Left(), start=1, hidden=later(torch.empty(1, C, 64))).to("meta"))
    assert ([rule for rule, _ in errors(report)], report["summary"]["causal"]) == (["unknown-op"], None)


@pytest.mark.parametrize(("start", "lookahead"), [(1, 0), (3, 2)])
def test_a_mask_that_is_made_in_a_model_without_weights_is_read(start, lookahead):
    with rfcli.without_weights():
        model = With(masked, conv=Left(), start=start)
    assert model.conv.weight.is_meta
    assert check_model(model)["summary"]["lookahead"] == lookahead


def test_mixing_that_is_undone_is_not_stated_as_a_leak():
    report = check_model(lambda x: torch.fft.ifft(torch.fft.fft(x).roll(1, -1)).abs())
    assert ({rule for rule, _ in errors(report)}, report["summary"]["causal"]) == ({"unknown-op"}, None)


# Outputs and custom rules


class Slotted:
    __slots__ = ("signal",)

    def __init__(self, signal):
        self.signal = signal


@pytest.mark.parametrize(
    ("wrap", "rule"),
    [
        (Slotted, "future-padding"),
        (lambda y: torch.distributions.Normal(y, 1, validate_args=False), "future-padding"),
        (lambda y: lambda: y, "unknown-op"),
        (lambda y: iter([y]), "unknown-op"),
    ],
)
def test_no_output_is_skipped(wrap, rule):
    assert {own for own, _ in errors(check_model(lambda x: (x + 1, wrap(F.pad(x, (-1, 1))))))} == {rule}


class Shift(nn.Module):
    def forward(self, x, steps=0, gain=None):
        return F.pad(x if gain is None else x * gain, (-steps, steps))


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda x, shift: shift(x=x, steps=0), None),
        (lambda x, shift: shift(x, 0, x.tanh()), None),
        (lambda x, shift: shift(x, 2), "unknown-op"),
        (lambda x, shift: shift(x, steps=2), "unknown-op"),
        (lambda x, shift: shift(x, gain=x.tanh()), "unknown-op"),
    ],
)
def test_an_argument_that_a_custom_rule_does_not_read_is_unknown(call, rule, monkeypatch):
    monkeypatch.setitem(CUSTOM_RULES, Shift, lambda shift: rfcli.Window())
    assert [own for own, _ in errors(check_model(Apply(call, Shift())))] == [rule] * bool(rule)


def test_a_custom_rule_gets_the_arguments_that_it_names(monkeypatch):
    monkeypatch.setitem(CUSTOM_RULES, Shift, lambda shift, steps, gain: rfcli.Window(before=-steps, after=steps))
    assert check_model(Apply(lambda x, shift: shift(x, steps=2, gain=x), Shift()))["summary"]["lookahead"] == 2


# A check that checks nothing


@pytest.fixture
def nets(project):
    project("nets.py", "from torch import nn\nimage, steps = nn.Conv2d(2, 2, 3), nn.Softmax(1)")


@pytest.mark.parametrize(
    ("args", "status"),
    [
        ("nets.py:image --shape 1,2,16,16", 2),
        ("nets.py:image", 2),
        ("nets.py:image --shape 1,2,16,16 --layout NCHW", 2),
        ("nets.py:image --shape 1,2,16,16 --target 3", 0),
        ("nets.py:steps --shape 1,64,4", 2),
        ("nets.py:steps --shape 1,64,4 --layout NCT", 0),
        ("nets.py:steps --shape 1,64,4 --layout NTC", 1),
        ("nets.py:steps --shape 1,4,64", 0),
    ],
)
def test_a_guessed_layout_that_shows_nothing_is_refused(nets, args, status):
    ran = run("check", *args.split())
    assert (ran.status, "--layout" in ran.err) == (status, status == 2)
    assert run("analyze", *args.split()).status == 0


@pytest.mark.parametrize("name", ["experts choose their tokens", "a capacity filled by score"])
def test_a_choice_among_the_steps_is_one_finding(name):
    (finding,) = check_model(IDIOMS[name].model)["findings"]
    assert finding["help"].startswith("let each step choose for itself")
