"""Ways to say how a model is called: example inputs, named arguments, a part of the result, and files."""

import json
from collections import namedtuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import errors, run
from real_models import HEADS, TINY
from torch import nn
from traced import Apply, C, Left

import rfcli

ENCODER = """
    import torch
    import torch.nn.functional as F
    from torch import nn


    class Encoder(nn.Module):
        def __init__(self, act=None):
            super().__init__()
            self.conv, self.speaker = nn.Conv1d(4, 4, 3), nn.Linear(7, 4)

        def forward(self, audio, lengths=None, speaker=None, *, right=0):
            y = self.conv(F.pad(audio, (2 - right, right)))
            y = y if speaker is None else y + self.speaker(speaker)[..., None]
            y = y if lengths is None else y * (torch.arange(y.shape[-1]) < lengths[:, None])[:, None]
            return {"steps": y, "extras": (y + 1, y - y.mean(-1, keepdim=True))}


    def with_args():
        return Encoder(), (torch.randn(2, 4, 40), torch.tensor([40, 31]))


    def with_kwargs(right=0):
        return Encoder(), (torch.randn(1, 4, 40),), {"speaker": torch.randn(1, 7), "right": right}


    def with_one_tensor():
        return Encoder(), torch.randn(1, 4, 40)


    def with_a_wrong_third():
        return Encoder(), (torch.randn(1, 4, 40),), 3
"""


@pytest.fixture
def encoder(project):
    project("encoder.py", ENCODER)
    return lambda name, *options: run("check", f"encoder.py:{name}", *options, "--format", "json")


@pytest.mark.parametrize("factory", ["with_args", "with_kwargs", "with_one_tensor"])
def test_a_factory_may_give_example_inputs(encoder, factory):
    report = encoder(factory, "--pick", "steps").json
    assert (report["passed"], report["input"], report["summary"]["rf"]) == (True, [4, 40], [3])


def test_a_plain_value_reaches_forward_from_an_example_or_an_option(encoder):
    for options in (("with_kwargs", "--arg", "right=1"), ("Encoder", "--shape", "1,4,40", "--call-arg", "right=1")):
        assert encoder(*options, "--pick", "steps").json["summary"]["lookahead"] == 1


def test_a_shape_resizes_an_example(encoder):
    assert encoder("with_args", "--shape", "2,4,72", "--pick", "steps").json["input"] == [4, 72]


def test_inputs_go_by_name(encoder):
    shapes = ("--shape", "audio=1,4,40", "--shape", "speaker=1,7", "--layout", "speaker=NC", "--shape", "lengths=1")
    report = encoder("Encoder", *shapes, "--pick", "steps").json
    assert report["passed"]
    assert any("taken for the length" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("pick", "passed"), [("steps", True), ("0", True), ("extras.0", True), ("extras[-1]", False), ("extras", False)]
)
def test_pick_chooses_what_is_judged(encoder, pick, passed):
    assert encoder("with_one_tensor", "--pick", pick).json["passed"] == passed


def test_pick_takes_the_field_of_a_named_tuple():
    result = namedtuple("result", "ahead now")
    assert rfcli.check(Apply(lambda x: result(F.pad(x, (-1, 1)), x + 1)), (1, C, 32), layout="NCT", pick="now")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("with_one_tensor", "--pick", "step"), "the result has no 'step'; it has steps and extras"),
        (("Encoder", "--shape", "audoi=1,4,40"), "Encoder.forward takes no 'audoi'. Did you mean 'audio'?"),
        (("Encoder", "--shape", "1,4,40", "--call-arg", "left=1"), "Encoder.forward takes no 'left'"),
        (("Encoder", "--shape", "1,4,40", "--dtype", "speaker=float32"), "--dtype names speaker, which is none"),
        (("Encoder", "--shape", "audio=1,4,40", "--shape", "audio=1,4,40"), "--shape is given twice for audio"),
        (("Encoder", "--arg", "act=nn.ReLU()"), "nn.ReLU() looks like a call"),
        (("Encoder", "--arg", "act=[1, range(3)]"), "looks like a call"),
        (("with_args", "--shape", "2,40"), "--shape has 2 dimensions, but the example input has 3"),
        (("with_a_wrong_third",), "the third part is a int"),
    ],
)
def test_a_wrong_call_gets_one_message(encoder, options, words):
    ran = encoder(*options)
    assert (ran.status, "Traceback" in ran.err) == (2, False)
    assert words in " ".join(ran.err.replace("│", "").split())


def test_the_config_takes_the_same_options(project):
    project("encoder.py", ENCODER)
    project(
        "pyproject.toml",
        """
        [[tool.rfcli.targets]]
        model = "encoder.py:Encoder"
        shape = { audio = [1, 4, 40], speaker = "1,7" }
        layout = { speaker = "NC" }
        call-args = { right = 2 }
        pick = "steps"
        """,
    )
    assert run("check", "--format", "json").json["summary"]["lookahead"] == 2


@pytest.mark.slow
def test_python_takes_tensors_in_place_of_a_shape():
    x = torch.randn(1, C, 32)
    for examples in (x, [x], {"x": x}, ((), {"x": x})):
        assert rfcli.analyze(Left(5), examples).rf == (5,)


def test_examples_keep_the_values_that_a_model_insists_on():
    def of_a_power_spectrum(x):
        assert x.min() >= 0
        return F.pad(x.sqrt(), (1, -1))

    report = rfcli.check(Apply(of_a_power_spectrum), torch.rand(1, C, 32))
    assert "causal; time is dimension 2; lengths 1 to 1,025; cross-checked" in " ".join(str(report).split())


@pytest.mark.parametrize(("start", "lookahead"), [(1, 0), (2, 1)])
def test_an_example_mask_counts_as_fixed(start, lookahead):
    layer = nn.TransformerEncoderLayer(C, 2, 8, batch_first=True)
    report = rfcli.check(layer, [torch.randn(1, 32, C), torch.ones(32, 32).bool().triu(start)], layout="NTC")
    assert (report.lookahead, report.passed) == (lookahead, not lookahead)


def test_a_further_signal_at_another_rate_is_judged():
    class Conditioned(nn.Module):
        def forward(self, x, slow):
            return x + F.interpolate(slow.view(len(x), -1, slow.shape[-1]), x.shape[-1], mode="linear")

    report = rfcli.check(Conditioned(), [torch.randn(1, C, 32), torch.randn(1, C, 8)])
    assert [finding.rule for finding in report.findings] == ["signal-leak"]
    with pytest.raises(rfcli.RfcliError, match="differ in their axes"):  # A row of numbers may be an embedding.
        rfcli.check(Conditioned(), [(1, C, 32), (1, 8)])


class SkipsAFullMask(nn.Module):
    def __init__(self, forgets_to_be_causal):
        super().__init__()
        self.forgets = forgets_to_be_causal

    def forward(self, x, attention_mask):
        if attention_mask.all():
            return F.scaled_dot_product_attention(x, x, x, is_causal=True)
        past = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(x, x, x, attention_mask[:, None].bool() & (past | self.forgets))


@pytest.mark.parametrize("forgets", [False, True])
def test_both_ways_of_a_question_about_padding_are_judged(forgets):
    model, x, mask = SkipsAFullMask(forgets), torch.randn(1, 32, C), torch.arange(32)[None] < 30
    other = torch.cat([x[:, :20], -x[:, 20:]], 1)
    assert torch.equal(model(x, mask)[:, :20], model(other, mask)[:, :20]) != forgets
    report = rfcli.check(model, [(1, 32, C), (1, 32)], layout="NTC")
    assert [one.message.split(",")[0] for one in report.findings] == ["on another branch"] * forgets
    assert report.passed != forgets


def test_frequency_is_an_axis():
    model = nn.Sequential(nn.ConstantPad2d((4, 0, 1, 1), 0), nn.Conv2d(1, 1, (3, 5)))
    report = rfcli.check(model, (1, 1, 20, 32), layout="NCFT")
    assert (report.network.axes, report.rf, report.passed) == (("frequency", "time"), (3, 5), True)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize(("padding", "blamed"), [(0, []), (1, [("future-padding", "2")])])
@pytest.mark.slow
def test_an_exported_program_is_judged_as_its_module(tmp_path, padding, blamed, decomposed):
    model = nn.Sequential(
        nn.ConstantPad1d((2 - 2 * padding, 0), 0), nn.BatchNorm1d(C), nn.Conv1d(C, C, 3, padding=padding)
    )
    program = torch.export.export(model.eval(), (torch.randn(1, C, 32),))
    program = program.run_decompositions() if decomposed else program
    torch.export.save(program, tmp_path / "model.pt2")
    reports = [rfcli.check(program).to_dict(), run("check", tmp_path / "model.pt2", "--format", "json").json]
    assert [[(rule, layer.split(".")[0]) for rule, layer in errors(report)] for report in reports] == [blamed] * 2
    assert rfcli.check(program.module(), (1, C, 32)).lookahead == padding


@pytest.mark.parametrize(("content", "words"), [(None, "no such file"), ("weights", "no archive")])
def test_a_broken_export_gets_one_message(project, content, words):
    if content:
        project("model.pt2", content)
    ran = run("check", "model.pt2")
    assert (ran.status, words in ran.err) == (2, True)


def test_a_model_whose_train_raises_is_judged_for_eval_mode():
    class Frozen(Left):
        def train(self, mode=True):
            assert not mode, "inference only"
            return self

    report = rfcli.check(Frozen(), (1, C, 32))
    assert (report.passed, [one.severity for one in report.findings]) == (True, ["warning"])


# Configs of transformers


@pytest.mark.slow
def test_a_config_is_enough(project):
    hf.MistralConfig(**TINY, **HEADS, sliding_window=8, architectures=["MistralForCausalLM"]).save_pretrained("lm")
    for layers in (2, 3):
        report = run("check", "hf:lm", "--arg", f"num_hidden_layers={layers}", "--format", "json").json
        assert (report["passed"], report["summary"]["rf"]) == (True, [1 + 7 * layers])
        assert report["cross_check"]["obstacle"] is None


@pytest.mark.parametrize("config", [hf.MistralConfig, hf.MixtralConfig])
@pytest.mark.slow
def test_a_large_config_is_built_without_weights(project, config):
    config(num_hidden_layers=2, sliding_window=16).save_pretrained("lm")
    report = run("check", "hf:lm", "--format", "json").json
    assert (report["passed"], report["summary"]["rf"], report["params"] > 5e8) == (True, [31], True)
    assert (report["cross_check"]["obstacle"], report["left_out"][0]) == (None, "run as a narrowed copy")
    assert run("verify", "hf:lm").status == 2


@pytest.mark.slow
def test_an_encoder_fails_and_a_decoder_is_judged_along_its_own_tokens(project):
    hf.BertConfig(**TINY, num_attention_heads=2).save_pretrained("bert")
    hf.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2).save_pretrained("t5")
    assert (run("check", "hf:bert").status, run("check", "hf:t5").status) == (1, 0)


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (None, (), "that folder has no config.json"),
        ("{", (), "its config cannot be read"),
        ('{"model_type": "own", "auto_map": {"AutoConfig": "code.Own"}}', (), "runs no code from the hub"),
        ('{"model_type": "gpt2"}', ("--arg", "n_layers=2"), "Did you mean 'n_layer'?"),
    ],
)
def test_a_config_that_cannot_be_built_gets_one_message(project, tmp_path, config, options, words):
    project("lm/code.py", "open('ran', 'w')")
    if config:
        project("lm/config.json", config)
    ran = run("check", "hf:lm", *options)
    assert (ran.status, words in ran.err, (tmp_path / "ran").exists()) == (2, True, False), ran.err


@pytest.mark.parametrize(
    ("config", "choice"),
    [
        (hf.MistralConfig(**TINY, **HEADS), {"attn_implementation": "kernels-community/flash-attn3"}),
        (hf.MistralConfig(**TINY, **HEADS), {"attn_implementation": "flash_attention_2"}),
        (hf.MixtralConfig(**TINY, **HEADS), {"experts_implementation": "sonicmoe"}),
        (hf.FuyuConfig(**TINY, num_attention_heads=2), {"attn_implementation": {"text_config": "someone/kernel"}}),
    ],
)
@pytest.mark.slow
def test_a_kernel_that_a_config_names_is_not_loaded(project, monkeypatch, config, choice):
    asked = mock.Mock(side_effect=OSError)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", asked)
    project("lm/config.json", json.dumps(config.to_dict() | choice))
    report = run("check", "hf:lm", "--format", "json").json
    assert (report["passed"], asked.called) == (True, False)
    assert "rfcli loads no kernel" in report["notes"][0]
