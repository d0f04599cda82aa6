"""Builds a cached network from the printed plan alone, and holds it against the offline one."""

import json
import random
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from helpers import CONFIGS, run
from random_specs import forward, random_spec

HOPS = 90
MODES = ("nearest", "linear")


def plan_of(project, spec, *options):
    return run("stream", project("net.json", json.dumps(spec)), "--format", "json", *options).json


def flat_spec(rng):
    """A random spec with zero padding and running sums, in which each layer has a name and names its inputs."""
    names, flat = count(), []

    def chain(layers, source):
        for layer in layers:
            if "type" in layer:
                zeros = {key: "zeros" for key in ("padding_mode", "mode") if layer.get(key, "nearest") not in MODES}
                entry = layer | zeros | {"from": [source]}
            else:
                ends = [chain(body, source) for body in layer.get("branches") or [layer["residual"], []]]
                entry = {"type": "add", "from": ends}
            flat.append(entry | {"name": (source := f"n{next(names)}")})
        return source

    layers = random_spec(rng)
    if rng.random() < 0.3:
        layers.insert(rng.randrange(len(layers) + 1), {"type": "cumsum"})
    chain(layers, "input")
    return flat


def applied(entry, inputs):
    if entry["type"] == "add":
        return sum(own[..., : min(other.shape[-1] for other in inputs)] for own in inputs)
    return inputs[0].cumsum(-1) if entry["type"] == "cumsum" else forward([entry], inputs[0])


def offline(entries, x):
    values = {"input": x}
    for entry in entries:
        values[entry["name"]] = applied(entry, [values[name] for name in entry["from"]])
    return values[entries[-1]["name"]]


def streamed(entries, plan, x):
    """Each layer sees only its cache and what this hop has brought. All else is junk."""
    layers = {layer["name"]: layer for layer in plan["layers"]}
    held, results = {}, []
    for hop in range(HOPS):
        made = {
            name: [max(0, (hop + end) * own["per_hop"] - own["delay"]) for end in (0, 1)]
            for name, own in layers.items()
        }
        made = {name: (start if hop else 0, stop) for name, (start, stop) in made.items()}
        new = {"input": x[..., slice(*made["input"])]}
        for entry in entries:
            name, inputs = entry["name"], []
            keeps = {own["of"]: own["steps"] for own in layers[name]["keeps"] if own["steps"]}
            for source in entry["from"]:
                seen = torch.cat([held.get((name, source), x[..., :0]), new[source]], -1)
                held[name, source] = seen[..., max(0, seen.shape[-1] - keeps.get(source, 0)) :]
                inputs.append(F.pad(seen, (made[source][1] - seen.shape[-1], 40), value=1e9))
            if entry["type"] == "cumsum":
                has_state = any(own["kind"] == "state" for own in layers[name]["keeps"])
                new[name] = inputs[0][..., slice(*made[name])].cumsum(-1) + held.get(name, 0) * has_state
                held[name] = new[name][..., -1:] if new[name].numel() else held.get(name, 0)
            else:
                new[name] = applied(entry, inputs)[..., slice(*made[name])]
        results.append(new[entries[-1]["name"]])
    return torch.cat(results, -1)


@pytest.mark.parametrize("seed", range(120))
def test_the_caches_of_the_plan_are_enough_and_none_can_be_shorter(seed, project):
    entries = flat_spec(random.Random(seed))
    plan = plan_of(project, entries)
    x = torch.rand(1, 1, (HOPS + 80) * plan["hop"], generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    whole = offline(entries, x)

    def is_right():
        result = streamed(entries, plan, x)
        return result.shape[-1] > HOPS // 9 and torch.allclose(result, whole[..., : result.shape[-1]])

    assert is_right()
    for cache in (cache for layer in plan["layers"] for cache in layer["keeps"] if cache["steps"]):
        cache["steps"] -= 1
        assert not is_right()
        cache["steps"] += 1


def kept(plan):
    return [
        (layer["name"], own["kind"], own["steps"], own["bytes"]) for layer in plan["layers"] for own in layer["keeps"]
    ]


def test_the_detectors_plan(project):
    plan = run("stream", CONFIGS / "detector.yaml", "--format", "json").json
    assert [steps for _, _, steps, _ in kept(plan)] == [6, 4, 8, 16, 32, 64, 64]
    assert (plan["hop"], plan["latency"], plan["warm_up"]) == (2, 1, 378)
    assert plan["bytes"] == 4 * (6 * 3 + 188 * 32)
    assert plan["work"]["cached"] == 2 * 7 * 3 * 32 + 6 * 5 * 32 * 32
    assert plan["work"]["recomputed"] == 190 * plan["work"]["cached"]


MIXED = {
    "input": {"channels": 8, "size": 64},
    "layers": [
        {"name": "block", "residual": [{"name": "conv", "kernel": 5, "padding": "same"}]},
        {"name": "lstm", "type": "lstm", "channels": 6, "num_layers": 2},
        {"name": "sum", "type": "cumsum"},
        {"name": "look", "type": "attention", "causal": True},
    ],
}
MIXED_CACHES = [
    ("window", 4, 4 * 8 * 4),
    ("delay", 2, 2 * 8 * 4),
    ("state", None, 2 * 2 * 6 * 4),
    ("state", None, 6 * 4),
    ("growing", None, 2 * 6 * 4),
]


def test_skips_states_and_attention_in_a_spec_and_in_its_model(project):
    assert [row[1:] for row in kept(plan_of(project, MIXED))] == MIXED_CACHES
    assert run("export", "net.json", "-o", "net.py").status == 0
    for batch in (1, 3):
        ran = run("stream", "net.py:Net", "--shape", f"{batch},8,64", "--format", "json")
        assert [row[1:] for row in kept(ran.json)] == MIXED_CACHES
    assert "growing" in run("stream", "net.json").out


def test_a_chunk_scales_the_hop_and_must_be_a_multiple_of_it(project):
    assert plan_of(project, [[4, 2]], "--chunk", "6")["layers"][-1]["per_hop"] == 3
    assert "no multiple of the hop" in run("stream", "net.json", "--chunk", "5").err


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "groupnorm"},
        {"type": "gru", "bidirectional": True},
        {"kernel": 3, "padding": 1, "padding_mode": "circular"},
    ],
)
def test_a_network_that_cannot_stream_gets_the_layers_name(layer, project):
    assert plan_of(project, [[3], layer | {"name": "culprit"}, [3]])["obstacle"]["layer"] == "culprit"
    ran = run("stream", "net.json")
    assert ran.status == 1 and "culprit" in ran.out
