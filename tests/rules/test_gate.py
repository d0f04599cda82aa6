import shlex

import pytest
from helpers import CONFIGS, ROOT, check_spec, errors, run
from rules_page import rules_page

import rfcli
from rfcli.rules import RULES

CENTERED = CONFIGS / "detector_centered.yaml"
CODEC = [{"kernel": 8, "stride": 8}, {"type": "conv_transpose", "kernel": 16, "stride": 8, "padding": "causal"}]


def rules(report):
    return [(finding["rule"], finding["severity"]) for finding in report["findings"]]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_a_rules_examples_fail_and_pass(rule, project):
    target = {"yaml": "net.yaml", "python": "net.py:Net"}[rule.example.language]
    for source, expected in ((rule.example.failing, {(rule.name, rule.severity)}), (rule.example.fixed, set())):
        project(target.split(":")[0], source)
        ran = run("check", target, *shlex.split(rule.example.options), "--format", "json")
        assert set(rules(ran.json)) == expected
        assert ran.status == (bool(expected) and rule.severity == "error")
    assert " ".join(rule.why.split()[:4]) in run("explain", rule.name).words


def test_the_rules_page_is_current():
    assert (ROOT / "docs/rules.md").read_text() == rules_page(), "run `make docs`"


def test_a_mistyped_rule_gets_the_nearest():
    ran = run("explain", "future_pading")
    assert ran.status == 2
    assert "'future-padding'" in ran.err


def test_forty_layers_behind_one_leak_give_one_finding():
    later = {"repeat": 40, "layers": [{"kernel": 3, "padding": "causal"}]}
    assert errors(check_spec([{"name": "leak", "kernel": 3, "padding": "same"}, later])) == [("future-padding", "leak")]


def test_many_batch_norms_give_one_note():
    assert rules(check_spec([{"repeat": 5, "layers": [[3], "batchnorm"]}])) == [("training-leak", "note")]


@pytest.mark.parametrize("name", ["resnet50", "vgg16"])
def test_a_stock_model_gives_no_warning(name):
    assert run("check", name, "--no-causal", "--format", "json").json["findings"] == []


@pytest.mark.parametrize(
    ("layers", "share"), [([[2, 4]], "1 in every 2"), ([[1, 3], [5]], "2 in every 3"), ([[3, 2, 2]], "1 in every 2")]
)
def test_inputs_that_no_output_reads(layers, share):
    (message,) = (one["message"] for one in check_spec(layers)["findings"] if one["rule"] == "skipped-input")
    assert share in message


def test_holes_that_neighbours_fill_are_no_skipped_input():
    assert rules(check_spec([[3, 2, 3]])) == [("holes", "warning")]


@pytest.mark.parametrize(("target", "status"), [("379", 0), ("380", 1), ("379ms", 0), ("0.38 s", 1)])
def test_target(target, status):
    assert run("check", CONFIGS / "detector.yaml", "--target", target).status == status


@pytest.mark.parametrize(
    ("layer", "reaches"), [("gru", True), ("attention", True), ("groupnorm", False), ("cumsum", False)]
)
def test_recurrence_and_attention_reach_any_target_and_statistics_do_not(layer, reaches):
    assert check_spec([[3], layer], target=1000, causal=False)["passed"] == reaches


@pytest.mark.parametrize(("bound", "status"), [("379", 0), ("378", 1), ("378.9ms", 1)])
def test_max_rf(bound, status):
    assert run("check", CONFIGS / "detector.yaml", "--max-rf", bound).status == status


def test_no_bound_holds_a_recurrence():
    assert errors(check_spec([[3], "gru"], max_rf=1000)) == [("long-field", "gru1")]


@pytest.mark.parametrize(("budget", "status"), [("189ms", 0), ("188.9ms", 1), ("188", 1), ("0", 1)])
def test_a_lookahead_budget_shows_who_spends_it(budget, status):
    ran = run("check", CENTERED, "--max-lookahead", budget, "--format", "json")
    assert ran.status == status
    assert rules(ran.json) == [("future-padding", "error" if status else "note")] * 7
    assert ran.json["summary"]["causal"] is False


@pytest.mark.parametrize("leak", ["groupnorm", {"kernel": 3, "padding": "causal", "padding_mode": "circular"}])
def test_no_budget_and_no_chunk_covers_a_leak_from_the_end(leak):
    assert not check_spec({"input": {"size": 64}, "layers": [leak]}, max_lookahead=1000, chunk=1000)["passed"]


def test_a_budget_covers_a_reflection_that_fits_it():
    reflecting = [{"kernel": 7, "padding": "causal", "padding_mode": "reflect"}]
    assert [check_spec(reflecting, max_lookahead=budget)["passed"] for budget in (5, 6)] == [False, True]


@pytest.mark.parametrize("chunk", [1, 2, 3, 4, 8, 12, 16, 320])
def test_chunks_move_the_due_sample(chunk):
    # Output n reads up to the end of its frame of 8, and is due at the end of its chunk.
    ahead = max((n // 8 + 1) * 8 - (n // chunk + 1) * chunk for n in range(8 * chunk))
    report = check_spec(CODEC, chunk=chunk)
    assert (report["summary"]["lookahead"], report["passed"]) == (ahead, ahead == 0)


def test_without_a_time_axis_causality_is_not_checked_and_cannot_be_asked_for():
    for asked in (["--no-causal"], ["--target", 44]):
        ran = run("check", CONFIGS / "unet.yaml", *asked)
        assert ran.status == 0 and "causality not checked" in ran.words
    ran = run("check", CONFIGS / "unet.yaml", "--causal")
    assert ran.status == 2
    assert "axes: [height, time]" in ran.err


@pytest.mark.parametrize(("target", "advice"), [("eeg.yaml", "axes: [height, time]"), ("resnet18", "--layout")])
def test_a_check_that_checks_nothing_is_refused(project, target, advice):
    project("eeg.yaml", "- {kernel: [1, 63], padding: same}")
    for _ in ("fresh", "from the cache"):
        ran = run("check", target)
        assert (ran.status, ran.out) == (2, "")
        assert all(words in ran.err for words in ("nothing was checked", advice, "--no-causal"))


def test_flags_turn_checks_on_and_off():
    assert run("check", CENTERED, "--no-causal").status == 0
    assert run("check", CONFIGS / "gridding.yaml", "--no-holes").status == 1


def test_an_ignore_covers_only_the_layers_that_it_names():
    report = rfcli.check(CENTERED, ignore={"future-padding": ["block*", "stem"]})
    assert [finding.layer for finding in report.findings] == ["down"]
    assert not report


def test_an_ignored_leak_passes_but_is_not_called_causal():
    ran = run("check", CENTERED, "--ignore", "future-padding:*")
    assert ran.status == 0
    assert "not causal, reads 189 samples (189 ms) ahead; latency 190 samples (190 ms); 7 ignored" in ran.words


def test_an_ignore_that_matches_nothing_is_reported():
    (finding,) = rfcli.check(CONFIGS / "detector.yaml", ignore={"holes": "blok1"}).findings
    assert finding.rule == "unused-ignore"
    assert "'block1'" in finding.message


def test_what_is_unknown_cannot_be_ignored():
    assert run("check", CENTERED, "--ignore", "unknown-op:*").status == 2


def test_one_broken_target_does_not_hide_the_others():
    ran = run("check", "missing.yaml", CENTERED, CONFIGS / "tcn.yaml")
    assert ran.status == 2
    assert "missing.yaml: no such file" in ran.err
    assert "FAIL centered detector" in ran.out
    assert "PASS TCN" in ran.out
