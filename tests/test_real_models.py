from pathlib import Path

import pytest
from helpers import errors, run

MODELS = Path(__file__).parent / "real_models.py"
AUDIO = ("--shape", "1,1,6400")


def check(name, *options):
    ran = run("check", f"{MODELS}:{name}", *options, "--format", "json")
    assert ran.status == (not ran.json["passed"]), ran.err
    return ran.json


def test_causal_tcn_passes():
    report = check("tcn")
    assert report["passed"]
    assert report["summary"]["rf"] == [1 + 2 * 2 * (1 + 2 + 4)]


def test_centered_tcn_names_its_convolutions():
    blamed = errors(check("tcn", "--arg", "causal=False"))
    assert [rule for rule, _ in blamed] == ["future-padding"] * 6
    convolutions = [f"network.{level}.conv{index}" for level in range(3) for index in (1, 2)]
    assert all(layer.startswith(name) for (_, layer), name in zip(blamed, convolutions))


@pytest.mark.parametrize(("pad_mode", "rules"), [("constant", set()), ("reflect", {"edge-leak"})])
def test_encodec_leaks_only_through_reflect_padding(pad_mode, rules):
    report = check("encodec", "--arg", f"pad_mode={pad_mode}", *AUDIO)
    assert (report["summary"]["jump"], report["summary"]["reach"]) == ([320], ["past"])
    assert {rule for rule, _ in errors(report)} == rules


@pytest.mark.parametrize(("norm", "reach"), [("layer", "local"), ("group", "global")])
def test_wav2vec2_is_causal_only_with_layer_norm(norm, reach):
    report = check("wav2vec2", "--arg", f"norm={norm}", "--shape", "1,6400")
    assert [report["summary"][key] for key in ("rf", "jump", "reach")] == [[400], [320], [reach]]
    assert report["passed"] == (norm == "layer")


@pytest.mark.parametrize("name", ["gpt2", "llama", "mamba", "rwkv"])
def test_language_model_reads_only_the_past(name):
    report = check(name, "--shape", "1,32")
    assert report["passed"]
    assert report["summary"]["reach"] == ["past"]


def test_a_state_that_is_returned_is_a_head_of_its_own():
    assert check("rwkv", "--arg", "use_cache=True", "--shape", "1,32")["passed"]


def test_encodec_passes_at_a_length_that_it_pads():
    assert check("encodec", "--arg", "pad_mode=constant", "--shape", "1,1,6500")["passed"]


def test_a_mixture_of_experts_is_unknown_and_no_stated_leak():
    assert {rule for rule, _ in errors(check("mixtral", "--shape", "1,32"))} == {"unknown-op"}


def test_sliding_window_attention_has_an_exact_window():
    report = check("mistral", "--shape", "1,64")
    assert report["passed"]
    assert (report["summary"]["rf"], report["summary"]["reach"]) == ([1 + 2 * 7], ["local"])


def test_bert_is_global_from_its_first_attention():
    report = check("bert", "--shape", "1,32")
    assert not report["passed"]
    assert report["summary"]["reach_from"][0].startswith("encoder.layer.0.attention")


@pytest.mark.parametrize(("name", "rf"), [("resnetblur18", 495), ("tf_efficientnet_lite0", 851)])
def test_timm_model(name, rf):
    summary = run("analyze", f"timm:{name}", "--format", "json").json["summary"]
    assert (summary["rf"], summary["jump"]) == ([rf, rf], [32, 32])


def test_attention_among_every_other_pixel_is_blamed_itself():
    summary = run("analyze", "timm:mobilevit_xxs", "--format", "json").json["summary"]
    assert summary["reach"] == ["global", "global"]
    assert summary["reach_from"][0].startswith("stages.2.1.transformer.0.attn")
