"""TorchScript files as targets, and the message for each file that is none."""

import pickle
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import run
from safetensors.torch import save_file
from torch import nn

import rfcli

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
SHAPE = ("--shape", "1,4,32")
WEIGHTS = {"weight": torch.ones(3)}


class Padded(nn.Module):
    def __init__(self, right=0):
        super().__init__()
        self.conv, self.right = nn.Conv1d(4, 4, 5), right

    def forward(self, x):
        return self.conv(F.pad(x, (4 - self.right, self.right)))


FORMS = {
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, torch.zeros(1, 4, 32)),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model.eval())),
}


@pytest.mark.parametrize("right", [0, 2])
@pytest.mark.parametrize("form", FORMS)
def test_a_torchscript_file_is_judged(project, form, right):
    FORMS[form](Padded(right)).save("model.pt")
    report = run("check", "model.pt", *SHAPE, "--format", "json").json
    assert (report["passed"], report["summary"]["rf"], report["summary"]["lookahead"]) == (not right, [5], right)


@pytest.mark.parametrize("file", ["model", "model.pt2", "model.onnx"])
def test_its_content_decides_and_not_its_name(project, file):
    torch.jit.script(Padded(1)).save(file)
    assert rfcli.check(Path(file), (1, 4, 32)).lookahead == 1


def test_it_serves_the_config_and_the_other_commands(project):
    torch.jit.script(Padded()).save("model.pt")
    project("pyproject.toml", '[tool.rfcli]\ntargets = [{model = "*.pt", shape = [1, 4, 32]}]')
    statuses = [run(command, "model.pt").status for command in ("analyze", "verify", "erf", "stream", "export")]
    assert (run("check").status, statuses) == (0, [0] * 5)


class Live(nn.Module):
    def __init__(self, offline, forgets):
        super().__init__()
        self.conv, self.forgets = offline.conv, forgets

    def forward(self, chunk, state):
        joined = torch.cat([state, chunk], -1)
        return self.conv(joined), state if self.forgets else joined[..., -4:]


@pytest.mark.parametrize("forgets", [False, True])
def test_it_can_be_the_streaming_version(project, forgets):
    torch.jit.script(offline := Padded()).save("model.pt")
    torch.jit.script(Live(offline, forgets)).save("live.pt")
    assert run("stream", "model.pt", *SHAPE, "--against", "live.pt", "--state", "1,4,4").status == forgets


def scripted_with(body):
    """Saves a scripted function that ends in these lines. Its `y` is causal, and its `ahead` is not."""
    lines = ["y = x.cumsum(-1)", "ahead = x.roll(-1, -1)", *body.split("\n")]
    source = "def forward(x):\n" + "".join(f"    {line}\n" for line in lines)
    torch.jit.CompilationUnit(source).forward.save("model.pt")


@pytest.mark.parametrize(
    "condition",
    [
        "x.abs().max() > 1e9",
        "float(x[0, 0, -1]) == 77.0",
        "torch.equal(x, torch.ones_like(x))",
        "(x == 77).nonzero().size(0) > 0",
        "77.0 in torch.jit.annotate(List[float], x[0, 0].tolist())",
        "'77.000' in str(x[0, 0, -1])",
        "'77.000' in '{}'.format(x[0, 0, -1])",
    ],
)
def test_a_branch_on_values_passes_no_leak(project, condition):
    scripted_with(f"return ahead if {condition} else y")
    ran = run("check", "model.pt", *SHAPE)
    assert (ran.status > 0, "PASS" in ran.out, "Traceback" in ran.err) == (True, False, False)


def test_a_branch_on_values_is_unknown_however_deep_it_lies(project):
    # No run that gives all four conditions one answer, or answers them by turns, takes the leaking path.
    scripted_with("return ahead if x.max() < 1e9 and x.min() < 1e9 and x.max() > 1e6 and not x.max() > 1e7 else y")
    ran = run("check", "model.pt", *SHAPE)
    assert (ran.status, "error[unknown-op]" in ran.out) == (1, True)


class LeaksWhenLong(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def forward(self, x):
        return x.flip(-1) if x.size(-1) > self.limit else x.cumsum(-1)


@pytest.mark.parametrize("form", ["scripted", "frozen"])  # Freezing turns the attribute into a literal.
def test_a_length_in_compiled_code_is_passed(project, form):
    FORMS[form](LeaksWhenLong(3000)).save("model.pt")
    assert run("check", "model.pt", *SHAPE).status == 1


def test_a_tensor_in_a_message_is_no_branch(project):
    scripted_with("assert x.dim() == 3, 'got {}'.format(x) + str(x)\nreturn y")
    assert run("check", "model.pt", *SHAPE).status == 0


def test_compiled_code_writes_no_file(project):
    scripted_with("torch.save(x, 'best.pt')\nreturn y")
    ran = run("check", "model.pt", *SHAPE)
    assert (ran.status, "calls torch.save()" in ran.err, Path("best.pt").exists()) == (2, True, False)


class MakesAFile:
    def __reduce__(self):
        return open, ("ran", "w")


def cut_short(file):
    torch.jit.script(Padded()).save(file)
    Path(file).write_bytes(Path(file).read_bytes()[:500])


def other_archive(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("config.json", "{}")


def ort_file(file):
    import onnxruntime

    torch.onnx.export(nn.Conv1d(4, 4, 3), (torch.zeros(1, 4, 32),), "source.onnx", dynamo=False)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = file
    onnxruntime.InferenceSession("source.onnx", options)


def holding(content):
    return lambda file: Path(file).write_bytes(content)


NO_TARGETS = {
    "best.pt": (lambda file: torch.save(MakesAFile(), file), "a checkpoint"),
    "best.pt2": (lambda file: torch.save(MakesAFile(), file), "a checkpoint"),
    "best.onnx": (lambda file: torch.save(WEIGHTS, file), "a checkpoint"),
    "old.pth": (lambda file: torch.save(MakesAFile(), file, _use_new_zipfile_serialization=False), "a checkpoint"),
    "model.pkl": (holding(pickle.dumps(MakesAFile())), "a Python pickle"),
    "model.safetensors": (lambda file: save_file(WEIGHTS, file), "a safetensors checkpoint"),
    "model.ort": (ort_file, "ORT format"),
    "saved_model.pb": (holding(b"\x08\x01\x12\xff"), "TensorFlow graph"),
    "model.onnx": (holding(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "cut.pt": (cut_short, "cut short"),
    "model.keras": (other_archive, "neither TorchScript nor"),
    "list.pt": (lambda file: torch.jit.script(nn.ModuleList([])).save(file), "no `forward`"),
    "missing.pt": (lambda file: None, "no such file"),
}


@pytest.mark.parametrize("file", NO_TARGETS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_any_other_file_is_named_for_what_it_is_and_nothing_in_it_runs(project, file):
    write, words = NO_TARGETS[file]
    write(file)
    for command in ("check", "analyze"):
        ran = run(command, file, *SHAPE)
        assert (ran.status, ran.err.count("\n"), Path("ran").exists()) == (2, 1, False)
        assert ran.err.startswith(f"error: {file}: ") and words in ran.err
