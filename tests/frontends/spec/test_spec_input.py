"""Specs as people type and save them: the clean result, or one message that names the cause and the line."""

import csv
import io

import jsonschema
import pytest
import yaml
from helpers import CONFIGS, run

CLEAN = """\
name: Détecteur
rate: 16000
axes: [sensor, time]
check: {target: 4800}
layers:
  - {name: début, kernel: [3, 3], stride: 2, padding: causal}
  - {name: fin, kernel: [3, 3], stride: 2, padding: causal}
"""


def analyzed(content):
    return run("check", "-", "--format", "json", stdin=content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "---\n" + CLEAN.replace("rate: 16000\naxes: [sensor, time]", "<<: {rate: 16000, axes: [sensor, time]}"),
        CLEAN.replace("kernel", "Kernel")
        .replace("causal", "CAUSAL")
        .replace("time", "Time")
        .replace("layers", "LAYERS"),
        CLEAN.replace("stride: 2", "stride: '2'"),
        CLEAN.replace("stride: 2", "s: 2.0").replace("kernel", "type: nn.Conv2d, kernel_size"),
        CLEAN.replace("stride: 2", "stride: 02"),
        CLEAN.replace("[3, 3]", "3x3"),
        CLEAN.replace("[3, 3]", "'(3, 3)'"),
        CLEAN.replace("16000", "16kHz").replace("4800", "0.3 s"),
        CLEAN.replace("16000", "1.6e4").replace("4800", "300ms"),
        CLEAN.replace("- {name: début", "- &first {name: début").split("fin,")[0] + "fin, <<: *first}",
    ],
    ids=range(13),
)
def test_a_variant_gives_the_clean_result(variant):
    assert analyzed(variant).json == analyzed(CLEAN).json


def test_a_leading_zero_is_not_octal_and_a_tuple_is_a_list():
    assert analyzed("- kernel: 010").json["summary"]["rf"] == [10]
    assert run("analyze", "-", "--format", "json", stdin=b"- kernel: (3, 5)").json["summary"]["rf"] == [3, 5]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "empty"),
        ("- [3]\n- {kernel: 3", 2, "broken YAML"),
        ("layers:\n\t- [3]", 2, "a tab"),
        ("name:\xa0net\nlayers: [[3]]", 2, "no-break space"),
        ("```yaml\n- [3]\n```", 1, "Markdown"),
        ("- [3]\n- {kernal: 3}", 2, "Did you mean 'kernel'?"),
        ("- [3]\n- type: covn", 2, "Did you mean 'conv'?"),
        ("- kernel: 3\n  kernel: 5", 2, "repeated key"),
        ("- k: 3\n  kernel_size: 5", 2, "given twice"),
        ("- [3]\n- {kernel: 0}", 2, "greater than 0"),
        ("- [3]\n- {kernel: -3}", 2, "greater than 0"),
        ("- [3]\n- {kernel: 2.5}", 2, "whole number"),
        ("- {k:3}", 1, "a space after the colon"),
        ("- {kernel: (3, 3)}", 1, "write a list as [3, 3]"),
        ("- kernel: 1,000", 1, "whole number"),
        ("- kernel: 3\n  stride:", 2, "has no value"),
        ("- kernel: 3\n  padding: no", 2, "valid, same, causal"),
        ("- [3]\n- {type: add, from: nowhere}", 2, "names no layer"),
        ("- [3]\n- branches: [[[3, 2]], [[3]]]", 2, "different jumps"),
        ("- [3]\n- residual: [[3]]", 2, "different sizes"),
        ("input: {size: 8}\nlayers:\n  - [5]\n  - [5]", 4, "needs at least 9"),
        ("layers: [[3]]\ncheck: {taget: 3}", 2, "Did you mean 'target'?"),
        ("layers: [[3]]\ncheck: {ignore: [holes]}", 2, "each rule to layer names"),
        ("- &a {repeat: 2, layers: [*a]}", 1, "alias refers to"),
    ],
)
def test_bad_input_gets_one_message(text, line, cause):
    ran = analyzed(text)
    assert (ran.status, ran.out) == (2, "")
    assert ran.err.startswith(f"error: <stdin>:{line}: ")
    assert cause in ran.err
    assert ran.err.count("\n") == 1


def test_another_encoding_is_named():
    assert "save it as UTF-8" in analyzed(CLEAN.encode("cp1252")).err


@pytest.mark.parametrize(
    ("name", "in_markdown", "in_csv"),
    [
        ("[red]", r"\[red\]", "[red]"),
        (":100:", r"\:100\:", ":100:"),
        ("=1+1", "=1+1", "'=1+1"),
        ("a|*b", r"a\|\*b", "a|*b"),
    ],
)
def test_a_name_stays_text(name, in_markdown, in_csv):
    def printed(*args):
        return run(args[0], "-", *args[1:], stdin=f"- {{name: '{name}', kernel: 3, padding: 1}}".encode()).out

    assert f"\n{name} " in printed("analyze")
    assert f"| **{in_markdown}** (!) |" in printed("analyze", "--format", "markdown")
    assert next(csv.DictReader(io.StringIO(printed("analyze", "--format", "csv"))))["layer"] == in_csv
    assert f"::{name} reads 1 sample ahead" in printed("check", "--format", "github")


def test_names_and_paths_cannot_break_an_annotation(project):
    project(
        "a,b: 5%.yaml",
        'name: "x\\n::stop-commands::y"\nlayers: [{name: "9%\\n::error::\\e[2J", kernel: 3, padding: 1}]',
    )
    annotation, verdict = run("check", "a,b: 5%.yaml", "--format", "github").out.splitlines()
    assert annotation.startswith(
        "::error file=a%2Cb%3A 5%25.yaml,line=2,title=rfcli (future-padding)::9%25%0A::error::"
    )
    assert verdict.startswith("FAIL ")
    assert "\x1b" not in run("analyze", "a,b: 5%.yaml").out
    (result,) = run("check", "a,b: 5%.yaml", "--format", "sarif").json["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "a%2Cb%3A%205%25.yaml"


@pytest.fixture(scope="module")
def validator():
    schema = run("schema").json
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_the_schema_takes_the_examples(validator):
    for text in (CLEAN, "- {type: MaxPool2d, k: 3x3}", *(path.read_text() for path in CONFIGS.glob("*.yaml"))):
        validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    ["- {kernal: 3}", "- {kernel: 0}", "- {type: covn}", "- {type: pool}", "- residual: [{k: 3, scale: 2}]", "rate: 5"],
)
def test_the_schema_refuses(validator, text):
    assert not validator.is_valid(yaml.safe_load(text))
