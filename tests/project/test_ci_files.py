"""The GitHub Action, the workflows in the manual, and the pre-commit hooks."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml
from helpers import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = {step.get("name"): step for step in ACTION["runs"]["steps"]}
WORKFLOWS = re.findall(r"```yaml\n(name: rfcli\n.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)


@pytest.fixture
def run_step(project, tmp_path):
    """Runs a step as a runner does. Its `pip` only prints its arguments, and its `rfcli` is the real one."""
    programs = {"pip": 'printf "<%s>" "$@"; echo', "rfcli": f'exec "{sys.executable}" -m rfcli "$@"'}
    for name, code in programs.items():
        project(f"temp/rfcli/bin/{name}", f"#!/bin/sh\n{code}\n").chmod(0o755)

    def run(name, **inputs):
        inputs = {key: spec["default"] for key, spec in ACTION["inputs"].items()} | inputs
        values = {f"inputs.{key}": value for key, value in inputs.items()}
        values["steps.python.outputs.python-path"] = "true"
        env = {key: values[expression.strip("${} ")] for key, expression in STEPS[name]["env"].items()}
        env |= {"RUNNER_TEMP": str(tmp_path / "temp"), "GITHUB_ACTION_PATH": "/an action", "PYTHONPATH": str(ROOT)}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", STEPS[name]["run"]]
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    return run


def test_no_input_is_pasted_into_a_script():
    assert [name for name, step in STEPS.items() if "${{" in step.get("run", "")] == []


def test_the_cpu_build_is_installed_first_and_then_rfcli_with_the_project(run_step):
    torch, rest = run_step("Install rfcli", install="-r 'my needs.txt'\n.[a]").stdout.splitlines()
    assert re.fullmatch(r"<install><--index-url><\S+/whl/cpu><torch><torchvision>", torch)
    assert rest == "<install></an action[onnx]><-r><my needs.txt><.[a]>"
    assert run_step("Install rfcli", extras="").stdout.splitlines()[1] == "<install></an action>"


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ("", 0, "PASS causal"),
        ("'a leak.yaml'", 1, "::error file=a leak.yaml"),
        ("'a leak.yaml'\n--max-lookahead 2", 0, "PASS"),
        ("$(touch${IFS}ran).yaml ;touch.yaml", 2, "no such file"),
        ("'a leak.yaml", 1, "unmatched single quote"),
    ],
)
def test_the_check_gets_its_arguments_and_gives_its_status(run_step, project, tmp_path, args, status, words):
    project("pyproject.toml", '[tool.rfcli]\ntargets = ["causal.yaml"]')
    project("causal.yaml", "[{kernel: 5, padding: causal}]")
    project("a leak.yaml", "[{kernel: 5, padding: same}]")
    ran = run_step("Check", args=args)
    assert (ran.returncode, words in ran.stdout + ran.stderr, (tmp_path / "ran").exists()) == (status, True, False)


def test_a_failed_check_still_writes_its_sarif(run_step, project, tmp_path):
    project("leak.yaml", "[{kernel: 5, padding: same}]")
    assert run_step("Check", **{"args": "leak.yaml", "sarif-file": "out.sarif"}).returncode == 1
    assert '"ruleId": "future-padding"' in (tmp_path / "out.sarif").read_text()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_the_action_and_the_manuals_workflows(project):
    subprocess.run(["git", "init", "--quiet"], check=True)
    shutil.copy(ROOT / "action.yml", ".")
    for number, workflow in enumerate(WORKFLOWS):
        project(f".github/workflows/{number}.yml", workflow.replace("OWNER/REPOSITORY@COMMIT", "./"))
    # actionlint reads the steps of workflows only, so the action's own are put into one.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    project(".github/workflows/own.yml", yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}}))
    ran = subprocess.run(["actionlint"], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, len(WORKFLOWS)) == (0, "", 2)


def test_the_action_and_the_hook_install_an_extra_that_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    hook = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())[0]
    extra = ACTION["inputs"]["extras"]["default"]
    assert (extra in extras, hook["additional_dependencies"]) == (True, [f".[{extra}]"])
