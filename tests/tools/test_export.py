import random

import pytest
import torch
import yaml
from helpers import CONFIGS, run
from operations import OPERATIONS
from random_specs import random_spec
from traced import C, traced

import rfcli
from rfcli.analysis import analyse
from rfcli.frontends.spec.to_module import module_source
from rfcli.project.jobs import Job
from rfcli.tools.export.to_spec import exported_spec

MEASURES = ("rf", "jump", "offset", "holes", "reach", "lookahead", "causal")


def measures(report):
    return [[output[key] for key in MEASURES] for output in report["outputs"]]


@pytest.mark.parametrize(("reach", "name"), OPERATIONS)
def test_a_traced_operation_exports_with_the_same_analysis_or_is_refused_by_name(reach, name):
    network = traced(OPERATIONS[reach, name], (1, C, 48))
    try:
        spec = yaml.safe_load(exported_spec(analyse(network), ""))
    except rfcli.RfcliError as refusal:
        assert any(f"cannot say {layer.name} (" in str(refusal) for layer in network.layers)
        assert not any(word in name for word in ("conv ", "pool,", "pad ", "transposed", "norm", "lstm")), refusal
    else:
        assert measures(rfcli.analyze(spec).to_dict()) == measures(rfcli.analyze(network).to_dict())


@pytest.mark.parametrize("name", ["resnet18", "vgg11", "mobilenet_v3_small", "densenet121", "r3d_18"])
def test_a_zoo_model_keeps_its_analysis_and_its_cost(name, project):
    assert run("export", name, "-o", "net.yaml").status == 0
    spec, model = (run("analyze", target, "--format", "json").json for target in ("net.yaml", name))
    assert measures(spec) == measures(model)
    assert (spec["params"], spec["macs"]) == (model["params"], model["macs"])


def test_several_outputs_stay_outputs(project):
    assert run("export", "retinanet_resnet50_fpn", "--shape", "1,3,256,256", "-o", "net.yaml").status == 0
    assert sorted(
        level["jump"][0] for level in run("analyze", "net.yaml", "--format", "json").json["outputs"]
    ) == sorted([8, 16, 32, 64, 128] * 2)


def test_no_file_is_overwritten_unless_asked(project):
    path = project("net.py", "mine")
    ran = run("export", CONFIGS / "tcn.yaml", "-o", "net.py")
    assert (ran.status, path.read_text()) == (2, "mine")
    assert "--force" in ran.err
    assert run("export", CONFIGS / "tcn.yaml", "-o", "net.py", "--force").status == 0
    assert "class Net" in path.read_text()


@pytest.mark.slow
def test_what_is_refused_leaves_no_file(project, tmp_path):
    ran = run("export", "swin_t", "-o", "net.yaml")
    assert ran.status == 2
    assert "cannot say features.1.0.attn" in ran.err
    assert not list(tmp_path.iterdir())


def assert_module_agrees(spec, shape, layout=None, same_cost=True):
    names = {}
    exec(module_source(Job(spec).load().spec), names)
    model = names["Net"]()
    ours, theirs = rfcli.analyze(spec).to_dict(), rfcli.analyze(model, shape, layout=layout).to_dict()
    assert measures(theirs) == measures(ours)
    assert model.eval()(torch.zeros(shape)).isfinite().all()
    if same_cost:
        assert (theirs["params"], theirs["macs"]) == (ours["params"], ours["macs"])


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_an_example_as_a_module_has_the_same_analysis(path):
    shape = (1, *rfcli.analyze(path).to_dict()["input"])
    assert_module_agrees(path, shape, "NCHT" if path.stem == "eeg" else None)


@pytest.mark.parametrize("seed", [*range(100), 935, 1151])  # The last two crop by a stride's remainder.
def test_a_random_spec_as_a_module_has_the_same_analysis(seed):
    size = 240 + seed % 7
    assert_module_agrees(
        {"input": {"channels": 2, "size": size}, "layers": random_spec(random.Random(seed))}, (1, 2, size)
    )


@pytest.mark.parametrize("axes", [["time"], ["sensor", "time"], ["time", "height", "width"]])
@pytest.mark.parametrize(
    "entry",
    [
        *("glu", "prelu", "softmax", "leaky_relu", "batchnorm", "layernorm", "groupnorm", "instancenorm", "cumsum"),
        *({"type": "linear", "channels": 3}, {"type": "gru", "num_layers": 2}, {"type": "lstm", "bidirectional": True}),
        *("attention", {"type": "attention", "causal": True}, {"branches": [[], ["global_pool"]], "merge": "mul"}),
    ],
    ids=str,
)
def test_each_kind_of_entry_as_a_module(entry, axes):
    size = [24 if axis == "time" else 5 for axis in axes]
    spec = {"axes": axes, "input": {"channels": 4, "size": size}, "layers": [{"name": "class", "kernel": 2}, entry]}
    assert_module_agrees(spec, (1, 4, *size), {1: "NCT", 2: "NCHT", 3: "NCTHW"}[len(axes)])
