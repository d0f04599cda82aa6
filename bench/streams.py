"""Times one hop of generated streams beside their peers, on one thread. Exits 1 on a missed target."""

import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import onnxruntime
import torch
import tract
from stream_models import ByHand, CachedConv, Codec, ConvGru, Decoder, Detector, PytorchTcn, Tcn

import rfcli

ROUNDS, SECONDS_PER_ROUND, WARM_UP = 15, 0.03, 200
MOST_BUILD_SECONDS = 5
SMALL = {"Detector": Detector, "TCN": Tcn, "Codec": Codec, "Conv and GRU": ConvGru}
FULL_SIZE = {
    "Detector, 512 channels": partial(Detector, 512),
    "TCN, 16 layers of 256": partial(Tcn, 256, 8),
    "Codec, a hop of 320": partial(Codec, (32, 64, 128, 256, 512), (2, 4, 5, 8)),
    "Conv and GRU, 512 wide": partial(ConvGru, 512),
    "Decoder, 6 layers of 512": Decoder,
}
LEAST_SPEEDUP = {"Detector": 3, "TCN": 3} | dict.fromkeys(FULL_SIZE, 1)


def microseconds(steps):
    """Returns the least CPU time of a call of each function. They take turns, so a slow spell falls on all alike."""
    counts, least = {}, dict.fromkeys(steps, float("inf"))
    for name, step in steps.items():
        start = time.process_time()
        for _ in range(WARM_UP):
            step()
        counts[name] = max(3, int(SECONDS_PER_ROUND * WARM_UP / (time.process_time() - start)))
    for _ in range(ROUNDS):
        for name, step in steps.items():
            start = time.process_time()
            for _ in range(counts[name]):
                step()
            least[name] = min(least[name], (time.process_time() - start) / counts[name] * 1e6)
    return least


def stepping(live, chunk):
    state = live.initial_state()

    def step():
        _, *state[:] = live.step(chunk, *state)

    return step


def in_onnxruntime(live, chunk, folder):
    live.export(folder / "step.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "step.onnx", options)
    inputs, outputs = ([port.name for port in ports] for ports in (session.get_inputs(), session.get_outputs()))
    values = [tensor.numpy() for tensor in (chunk, *live.initial_state())]

    def step():
        values[1:] = session.run(outputs, dict(zip(inputs, values)))[1:]

    return step


def in_tract(model, chunk, folder):
    path, names = folder / "offline.onnx", {"input_names": ["x"], "dynamic_axes": {"x": {2: "S"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            torch.nn.Sequential(model), (torch.zeros(model.shape),), path, dynamo=False, opset_version=17, **names
        )
    graph = tract.onnx().load(str(path))
    graph.set_input_fact(0, f"1,{model.shape[1]},S,f32")
    graph.set_output_fact(0, None)
    graph = graph.into_model()
    graph.transform(tract.Pulse(chunk.shape[2], symbol="S"))
    state, array = graph.into_runnable().spawn_state(), chunk.numpy()
    return lambda: state.run([array])[0].to_numpy()


def measured(name, model, folder):
    """Returns the seconds that the stream takes to build, and the microseconds of a hop in each form."""
    start = time.process_time()
    live = rfcli.streaming(model, model.shape, layout="NCT")
    seconds, chunk = time.process_time() - start, torch.randn(*model.shape[:2], live.hop)
    peers = {"By hand": ByHand()}
    if name in ("Detector", "TCN"):
        peers |= {"cached_conv": CachedConv(model), "pytorch-tcn": PytorchTcn(model)}
    steps = {"step": stepping(live, chunk), "push": partial(live.push, chunk)}
    steps |= {peer: partial(model, chunk, run) for peer, run in peers.items()}
    steps["onnxruntime"] = in_onnxruntime(live, chunk, folder)
    if name in SMALL:
        steps["tract"] = in_tract(model, chunk, folder)
    with torch.inference_mode():
        return seconds, microseconds(steps)


def main():
    torch.set_num_threads(1)
    eager_peers = ("By hand", "cached_conv", "pytorch-tcn")
    columns, missed = ("step", "push", *eager_peers, "onnxruntime", "tract"), []
    print(f"| Model | Build s | {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) + 1)}")
    for name, make in (SMALL | FULL_SIZE).items():
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            seconds, times = measured(name, make().eval(), Path(folder))
        cells = (f"{times[column]:,.0f}" if column in times else "" for column in columns)
        print(f"| {name} | {seconds:.1f} | {' | '.join(cells)} |", flush=True)
        fastest_peer = min(times[peer] for peer in eager_peers if peer in times)
        missed += [f"{name}, eager"] * (fastest_peer < LEAST_SPEEDUP.get(name, 0) * times["step"])
        missed += [f"{name}, onnxruntime"] * (times.get("tract", float("inf")) < times["onnxruntime"])
        missed += [f"{name}, building"] * (name in SMALL and seconds > MOST_BUILD_SECONDS)
    sys.exit(f"\nmissed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
