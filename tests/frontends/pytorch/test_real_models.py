import pytest
from helpers import ROOT, errors, run

pytestmark = pytest.mark.slow

MODELS = ROOT / "tests/tables/real_models.py"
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


@pytest.mark.parametrize("weights", [True, False])
def test_mamba2_passes_past_three_of_its_own_chunks(weights):
    report = check("mamba2", "--arg", f"weights={weights}", "--shape", "1,32")
    assert report["passed"] and max(own["length"] for own in report["scenarios"] if own["traced"]) > 3 * 256


def test_a_state_that_is_returned_is_a_head_of_its_own():
    assert check("rwkv", "--arg", "use_cache=True", "--shape", "1,32")["passed"]


def test_encodec_passes_at_a_length_that_it_pads():
    assert check("encodec", "--arg", "pad_mode=constant", "--shape", "1,1,6500")["passed"]


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_a_mixture_of_experts_passes_however_it_is_run(experts):
    assert check("mixtral", "--arg", f"experts={experts}", "--shape", "1,32")["passed"]


def test_the_cost_of_a_mixture_counts_only_the_experts_that_a_token_chooses():
    costs = [check("mixtral", "--arg", f"experts={own}", "--shape", "1,32")["macs"] for own in ("eager", "batched_mm")]
    assert costs[0] == costs[1]


def test_gpt2_may_look_for_padding_in_order_to_warn():
    ran = run("check", f"{MODELS}:gpt2", "--arg", "pad_token_id=0", "--shape", "1,32")
    assert (ran.status, ran.err) == (0, "")


def test_llama_passes_with_an_attention_mask():
    assert check("llama", "--shape", "input_ids=1,32", "--shape", "attention_mask=1,32")["passed"]


@pytest.mark.parametrize(
    ("name", "jump"), [("naflexvit_base_patch16_gap", 16), ("hiera_tiny_224", 32), ("botnet26t_256", 32)]
)
def test_attention_over_a_list_of_patches_is_global(name, jump):
    summary = run("analyze", f"timm:{name}", "--format", "json").json["summary"]
    assert (summary["reach"], summary["jump"]) == (["global"] * 2, [jump] * 2)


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
