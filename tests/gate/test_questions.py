"""The questions on models that are written out: what is blamed, what is reported, and what is refused."""

import pytest
import torch
import torch.nn.functional as F
from helpers import errors, run
from random_questions import C, Masked, delayed
from torch import nn
from traced import Apply, seeded

import rfcli

BRIEF = {"max_length": 40}
A, B, BOTH = [1] * 4 + [0] * 5, [1] * 5 + [0] * 4, ["NCT", "NCT"]
STRICT = {"order": "raster", "max_lookahead": -1}


def checked(model, shape, **options):
    return rfcli.check(model, shape, **options).to_dict()


def words(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize(
    ("layers", "blamed"),
    [
        (lambda: [Masked(B), Masked(B)], ("own-step", "0")),
        (lambda: [Masked(A), Masked(B), Masked([1] * 6 + [0] * 3), Masked(B)], ("own-step", "2")),
        (lambda: [Masked(A), Masked([1] * 9), Masked(B)], ("raster-leak", "1")),
        (lambda: [Masked(A), nn.GroupNorm(1, C), Masked(B)], ("raster-leak", "1")),
        (lambda: [Apply(lambda x, conv: x + conv(x), Masked(A)), Masked(B)], ("own-step", "0.add")),
    ],
)
def test_raster_order_blames_the_layer_at_fault(layers, blamed):
    assert errors(checked(seeded(lambda: nn.Sequential(*layers())), (1, C, 8, 8), **STRICT)) == [blamed]


@pytest.mark.parametrize(
    "arranged",
    [
        lambda y: y.permute(0, 2, 3, 1),
        lambda y: y.flatten(2),
        lambda y: y.flatten(2).mT.flatten(0, 1),
        lambda y: y.flatten(1),
        lambda y: F.interpolate(y, scale_factor=2),
        lambda y: {"logits": y[:, None], "size": torch.tensor(y.shape)},
    ],
)
def test_an_output_may_hold_its_grid_in_any_arrangement(arranged):
    for mask, holds in ((A, True), (B, False)):
        model = Apply(lambda x, conv: arranged(conv(x)), seeded(lambda: Masked(mask)))  # noqa: B023
        assert checked(model, (1, C, 6, 6), **STRICT)["passed"] == holds


def test_an_output_without_the_grid_is_unknown():
    model = seeded(lambda: nn.Sequential(Masked(A), nn.MaxPool2d(2)))
    assert errors(checked(model, (1, C, 8, 8), **STRICT))[0][0] == "unknown-op"
    assert checked(model, (1, C, 8, 8), layer="0", **STRICT)["passed"]


def test_where_only_a_bound_is_known_the_answer_is_unknown():
    def run_both(x, weight):
        """The second channel reads ahead, and is dropped."""
        mask = torch.tensor([A, [1] * 9]).view(2, 1, 3, 3)
        return F.conv2d(x, weight.weight * mask, padding=1)[:, :1]

    report = checked(Apply(run_both, nn.Conv2d(C, 2, 3)), (1, C, 8, 8), **STRICT)
    assert errors(report) == [("unknown-op", "conv2d")] and report["questions"][0]["holds"] is None


def test_rows_must_stay_apart_in_raster_order():
    model = Apply(lambda x, gru: gru(x.flatten(2).mT)[0], nn.GRU(C, C))
    assert [rule for rule, _ in errors(checked(model, (1, C, 4, 4), order="raster"))] == ["batch-mixing"]


def test_padding_that_copies_the_centre_fills_a_blind_spot():
    def ring(mode):
        mask = torch.tensor([[1.0, 1, 1], [1, 0, 1], [1, 1, 1]])
        return Apply(lambda x: F.conv2d(F.pad(x, (1, 1, 1, 1), mode), mask[None, None]))

    verdicts = [checked(ring(mode), (1, 1, 8, 8), blind_spot=True)["passed"] for mode in ("reflect", "replicate")]
    assert verdicts == [True, False]


@pytest.mark.parametrize(("diagonal", "holds"), [(-1, True), (0, False)])
def test_a_masked_autoencoder_with_two_values_for_each_step(diagonal, holds):
    degrees = torch.tensor([3, 0, 6, 1, 5, 2, 4, 2, 0, 6, 1, 3])
    first, last = degrees[:, None] >= torch.arange(8), torch.arange(8)[:, None] + diagonal >= degrees

    def made(x, hidden, out):
        return F.linear(F.linear(x, hidden.weight * first).tanh(), out.weight * last.repeat(2, 1))

    model = seeded(lambda: Apply(made, nn.Linear(8, 12), nn.Linear(12, 16)))
    assert checked(model, (1, 8), layout="NT", max_lookahead=-1)["passed"] == holds


def test_a_model_that_drops_its_last_input_predicts_the_next_step():
    model = Apply(lambda x: x[..., :-1].cumsum(-1))
    assert checked(model, (1, C, 16), layout="NCT", lookahead=-1, **BRIEF)["passed"]


class Signals(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.centered = run, nn.Conv1d(C, C, 5, padding=2)

    def forward(self, sound, lips):
        return self.run(self, sound, lips)


SLOW, ALIKE = {"sound": (1, C, 32), "lips": (1, C, 8)}, {"sound": (1, C, 16), "lips": (1, C, 16)}


def test_each_signal_gets_its_own_figures():
    model = Signals(lambda m, sound, lips: delayed(sound, 3) + sound + m.centered(lips).repeat_interleave(4, -1))
    report = rfcli.check(model, SLOW, layout=BOTH, max_lookahead={"lips": 3}, **BRIEF)
    figures = [(each["input"], each["rate"], each["rf"], each["lookahead"]) for each in report.to_dict()["signals"]]
    assert figures == [("sound", 1, [4], 0), ("lips", 0.25, [5], 3)]
    # The first sample of a picture waits for the rest of it, and for two more pictures.
    assert (report.passed, report.causal, report.latency) == (True, False, 12)
    for option, holds in (({"max_latency": 12}, True), ({"max_latency": 11}, False), ({"max_lookahead": 11}, True)):
        assert rfcli.check(model, SLOW, layout=BOTH, **option, **BRIEF).passed == holds
    assert not rfcli.check(model, SLOW, layout=BOTH, max_lookahead={"lips": 3}, max_rf=19, **BRIEF)


def test_a_chunk_accepts_a_signals_own_step():
    model = Signals(lambda m, sound, lips: sound + lips.repeat_interleave(4, -1))
    assert [rfcli.check(model, SLOW, layout=BOTH, chunk=chunk, **BRIEF).passed for chunk in (2, 4)] == [False, True]


def test_a_finding_names_its_input():
    report = rfcli.check(Signals(lambda m, sound, lips: sound + m.centered(lips)), ALIKE, layout=BOTH)
    assert "for `lips`, centered reads 2 samples ahead" in words(report)


def test_no_budget_covers_a_signal_that_is_read_in_full():
    model = Signals(lambda m, sound, lips: sound + lips.mean(-1, keepdim=True))
    assert not rfcli.check(model, SLOW, layout=BOTH, max_lookahead={"lips": 5000}, **BRIEF)
    report = rfcli.check(model, SLOW, layout=BOTH, max_lookahead={"lips": "any"}, **BRIEF)
    assert report.passed and "`lips`" in words(report) and "read in full" in words(report)


def test_an_output_that_reads_only_the_second_signal_is_judged():
    model = Signals(lambda m, sound, lips: (sound, m.centered(lips)))
    assert errors(checked(model, SLOW, layout=BOTH, **BRIEF)) == [("signal-leak", "centered")]


def test_a_second_signal_is_judged_up_to_a_classifiers_head():
    model = Signals(lambda m, sound, lips: (sound + delayed(sound, 1)).mean(-1) + m.centered(lips).mean(-1))
    assert errors(checked(model, SLOW, layout=BOTH, **BRIEF)) == [("signal-leak", "centered")]


@pytest.mark.parametrize(("shift", "holds"), [(0, True), (1, False)])
def test_a_second_signal_keeps_to_its_segment(shift, holds):
    model = Signals(lambda m, sound, lips: sound + delayed(lips, shift).repeat_interleave(4, -1))
    assert checked(model, SLOW, layout=BOTH, causal=False, segments=[12, 20])["passed"] == holds


def test_a_horizon_for_one_input_leaves_the_others_free_and_says_so():
    model = Signals(lambda m, sound, lips: sound[..., :12].mean(-1, keepdim=True) + lips[..., -4:])
    assert not rfcli.check(model, ALIKE, layout=BOTH, horizon=4, **BRIEF)
    report = rfcli.check(model, ALIKE, layout=BOTH, horizon={"sound": 4}, **BRIEF)
    assert report.passed and "`lips` may be read in full" in words(report)


class Bins(nn.Module):
    """The same frames with other bins, and a recurrence that only the second signal reaches."""

    def __init__(self, ahead):
        super().__init__()
        self.ahead, self.rnn = ahead, nn.GRU(5, 9, batch_first=True)

    def forward(self, spec, bands):
        return spec * self.rnn(delayed(bands[:, 0].mT, -self.ahead).mT)[0][:, None]


@pytest.mark.parametrize("ahead", [0, 2])
def test_a_signal_with_other_bins(ahead):
    report = checked(Bins(ahead), [(1, 1, 16, 9), (1, 1, 16, 5)], layout="NCTF", **BRIEF)
    assert (report["passed"], report["signals"][1]["lookahead"]) == (not ahead, ahead)


class Translator(nn.Module):
    def __init__(self, ahead=0, *, is_aligned=False):
        super().__init__()
        self.ahead, self.is_aligned, self.embedding = ahead, is_aligned, nn.Embedding(20, 4)

    def attended(self, queries, keys, ahead):
        hidden = torch.arange(keys.shape[1])[None] > torch.arange(queries.shape[1])[:, None] + ahead
        return (queries @ keys.transpose(1, 2)).masked_fill(hidden, -torch.inf).softmax(-1) @ keys

    def forward(self, source, words):
        encoded, x = self.embedding(source), self.embedding(words)
        x = x + self.attended(x, x, self.ahead)
        return x + self.attended(x, encoded, 1 if self.is_aligned else 10**6)


@pytest.mark.parametrize("source_length", [12, 20])
@pytest.mark.parametrize("ahead", [0, 1])
def test_a_decoder_is_judged_on_its_own_tokens(ahead, source_length):
    report = rfcli.check(Translator(ahead), [(1, source_length), (1, 12)], **BRIEF)
    assert (report.passed, report.lookahead) == (not ahead, ahead)
    assert "The decoder is judged, along `words`" in words(report)


def test_a_signal_that_is_masked_but_not_enough_is_no_encoders():
    assert not rfcli.check(Translator(is_aligned=True), [(1, 12), (1, 12)], **BRIEF)


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.filterwarnings("ignore")
def test_a_decoder_in_an_onnx_file(ahead, tmp_path):
    names, file = ["input_ids", "decoder_input_ids"], tmp_path / "model.onnx"
    axes = {name: {0: "batch", 1: f"{name}_length"} for name in names}
    tokens = (torch.ones(1, 9, dtype=torch.int64), torch.ones(1, 7, dtype=torch.int64))
    torch.onnx.export(Translator(ahead), tokens, file, dynamo=False, input_names=names, dynamic_axes=axes)
    report = rfcli.check(file, **BRIEF)
    assert (report.passed, report.lookahead) == (not ahead, ahead)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 1])
def test_the_own_step_in_a_step_graph(shift, tmp_path):
    model = nn.Sequential(nn.ConstantPad1d((2 + shift, -shift), 0), nn.Conv1d(C, C, 3))
    rfcli.streaming(model, (1, C, 32)).export(tmp_path / "step.onnx")
    assert rfcli.check(tmp_path / "step.onnx", max_lookahead=-1).passed == bool(shift)


class Padded(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.first, self.second = run, nn.Conv1d(C, C, 3, padding=1), nn.Conv1d(C, C, 3, padding=1)

    def forward(self, x, lengths):
        return self.run(self, x, torch.arange(x.shape[-1]) < lengths[:, None, None])


def padded(run_it, **options):
    shapes = {"x": (1, C, 16), "lengths": (1,)}
    return checked(
        seeded(lambda: Padded(run_it)), shapes, layout={"x": "NCT"}, causal=False, padded="right", **options, **BRIEF
    )


def test_padding_blames_the_layer_at_which_the_rows_part():
    assert errors(padded(lambda m, x, real: m.second(m.first(x * real)))) == [("padding-leak", "second")]
    assert padded(lambda m, x, real: m.second(m.first(x * real) * real))["passed"]


def test_reading_padding_that_is_zeros_may_be_accepted():
    def unmasked_input(m, x, real):
        return m.second(m.first(x) * real)

    assert errors(padded(unmasked_input)) == [("reads-padding", "first")]
    assert padded(unmasked_input, ignore={"reads-padding": "first"})["passed"]
    assert not padded(lambda m, x, real: m.second(m.first(x)), ignore={"reads-padding": "*"})["passed"]


@pytest.mark.parametrize("is_masked", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_a_stock_transformer_encoder_with_padding(is_masked):
    class Stock(nn.TransformerEncoder):
        def forward(self, x, padding_mask):
            return super().forward(x, src_key_padding_mask=padding_mask if is_masked else None)

    model = Stock(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    shapes = {"x": (1, 16, 4), "padding_mask": (1, 16)}
    assert checked(model, shapes, layout={"x": "NTC"}, causal=False, padded="right", **BRIEF)["passed"] == is_masked


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "blamed"), [("layer", []), ("group", ["feature_extractor.conv_layers.0.layer_norm"])])
def test_wav2vec2_takes_padding_only_with_layer_norms(norm, blamed):
    """Its documentation tells users of the group norm to pass no mask, and to expect slightly different results."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}
    convs = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(feat_extract_norm=norm, **sizes, **convs))
    shapes = {"input_values": (1, 400), "attention_mask": (1, 400)}
    report = checked(model, shapes, causal=False, padded="right", max_length=400)
    assert [layer for _, layer in errors(report)] == blamed


SHIFTED = [{"type": "pad", "amount": [1, -1]}, {"kernel": 3, "padding": "causal"}]
ABOVE = {"axes": ["height", "width"], "layers": [{"kernel": [2, 3], "padding": [[1, 0], 1], "name": "rows"}]}


@pytest.mark.parametrize(
    ("spec", "check", "found"),
    [
        ({"layers": SHIFTED}, {"max-lookahead": -1}, []),
        ({"layers": SHIFTED[1:]}, {"max-lookahead": -1}, [("own-step", "conv1")]),
        ({"layers": [SHIFTED[0], *SHIFTED]}, {"lookahead": -1}, [("extra-delay", "pad2")]),
        ({"layers": SHIFTED}, {"horizon": 1, "blind-spot": True}, []),
        ({"layers": [*SHIFTED, "groupnorm"]}, {"horizon": 2}, [("horizon-leak", "groupnorm1")]),
        (ABOVE, {"order": "raster"}, [("raster-leak", "rows")]),
        (ABOVE, {"order": "raster", "max-lookahead": 1}, []),
        (ABOVE, {"blind-spot": True}, [("no-blind-spot", "rows")]),
    ],
)
def test_a_spec_takes_the_questions(spec, check, found):
    assert errors(checked(spec | {"check": check}, None)) == found


def test_a_flag_keeps_the_configs_rules_for_other_inputs(project):
    source = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x, answers): return x + answers"
    config = """[[tool.rfcli.targets]]
model = "net.py:Net"
shape = [[1, 4, 16], [1, 4, 16]]
layout = "NCT"
max-lookahead = { answers = -1 }"""
    project("net.py", source)
    project("pyproject.toml", config)
    assert errors(run("check", "--max-lookahead", "5", "--format", "json").json) == [("own-step", "add")]


def test_analyze_and_show_say_what_is_left_out(project):
    project("net.yaml", "- {type: pad, amount: [2, -2]}\n- {kernel: 3, padding: causal}")
    project("plain.yaml", "- [3]")
    assert "Own step not read: the newest tap is 2 samples earlier" in run("analyze", "net.yaml").words
    assert "Horizon reads none of the last 2 steps" in run("analyze", "net.yaml", "--horizon", "2").words
    assert "Own position not read" in run("show", "net.yaml").words
    assert "Own position read" in run("show", "plain.yaml").words


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_lookahead": {"lip": -1}}, "none of the inputs. Did you mean 'lips'"),
        ({"max_lookahead": "any"}, "expected INPUT=any"),
        ({"max_lookahead": [1, 2]}, "given twice"),
        ({"lookahead": 1.5}, "expected a whole number"),
        ({"horizon": 4}, "one --horizon does not fit both"),
        ({"horizon": {"lips": 8}}, "leaves nothing"),
        ({"horizon": 0}, "above 0"),
        ({"order": "column"}, "expected raster"),
        ({"padded": True}, "expected left or right"),
        ({"blind_spot": True}, "other axes than the first input"),
        ({"max_lookahead": -1, "ignore": {"own-step": "*"}}, "cannot be ignored"),
    ],
)
def test_bad_options_are_refused(options, message):
    model = Signals(lambda m, sound, lips: sound + lips.repeat_interleave(4, -1))
    with pytest.raises(rfcli.RfcliError, match=message):
        rfcli.check(model, SLOW, layout=BOTH, **options)


def test_what_cannot_be_asked_is_refused():
    with pytest.raises(rfcli.RfcliError, match="at most 16,384 positions"):
        rfcli.check(Masked(A), (1, C, 129, 128), blind_spot=True)
    with pytest.raises(rfcli.RfcliError, match="--padded has checked nothing"):
        rfcli.check(nn.Linear(16, 16), (1, C, 16), layout="NCT", causal=False, padded="right")
    with pytest.raises(rfcli.RfcliError, match="`lips` has axes of its own"):
        rfcli.streaming(Signals(lambda m, sound, lips: sound + lips.repeat_interleave(4, -1)), SLOW, layout=BOTH)


@pytest.mark.parametrize("bias", [0, 1])
def test_without_a_mask_every_signal_is_padded_with_silence(bias):
    class Mixed(nn.Module):
        def forward(self, x, y):
            return nn.functional.avg_pool1d(x + y + bias, 3, 1, 1)

    assert checked(Mixed(), [(1, C, 16)] * 2, causal=False, padded="right", **BRIEF)["passed"] == (not bias)


def test_signals_without_a_mask_may_differ_in_length_and_in_rows():
    class Decoder(nn.Module):
        def forward(self, x, memory):
            return F.scaled_dot_product_attention(x, memory, memory)

    class Sum(nn.Module):
        def forward(self, x, y):
            return x + y

    assert checked(Decoder(), [(2, 12, C), (2, 7, C)], layout="NTC", **BRIEF)["passed"]
    assert checked(Sum(), [(1, C, 16), (3, C, 16)], **BRIEF)["passed"]
