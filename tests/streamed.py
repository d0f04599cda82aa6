"""Holds a generated stream against its offline model, through the public API alone."""

import random

import onnxruntime
import torch

TOLERANCE = 2e-4


def time_dim_of(model, x, time):
    """The output's dimension that grows with the input."""
    short, long = model(x.clone()), model(torch.cat([x, x], time))
    return next(dim for dim in range(long.dim()) if short.shape[dim] != long.shape[dim])


def assert_close(got, expected):
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    torch.testing.assert_close(got, expected, rtol=0, atol=TOLERANCE * scale, equal_nan=True)


def pushed(live, x, time, rng):
    """The results of pushes of random lengths. Runs of single hops take the compiled path."""
    pieces, at = [], 0
    while at < x.shape[time]:
        sizes = rng.choice([[1], [0], [-at % live.hop, *[live.hop] * 3], [2 * live.hop + 1], [5 * live.hop]])
        for size in sizes:
            size = min(size, x.shape[time] - at)
            pieces.append(live.push(x.narrow(time, at, size)))
            at += size
    return pieces


def stepped(live, step, x, time, dim):
    state, pieces = live.initial_state(), []
    assert not any(tensor.any() for tensor in state)
    for at in range(0, x.shape[time] - live.hop + 1, live.hop):
        y, *state = step(x.narrow(time, at, live.hop).contiguous(), *state)
        pieces.append(y)
    return torch.cat(pieces, dim)


def onnx_step(live, folder):
    live.export(folder / "step.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "step.onnx", options)
    names = [port.name for port in session.get_inputs()]

    def step(*tensors):
        assert len(tensors) == len(names)
        return map(torch.from_numpy, session.run(None, {name: x.numpy() for name, x in zip(names, tensors)}))

    return step


def takes(model, x):
    try:
        return model(x.clone())
    except RuntimeError:
        return None


@torch.no_grad()
def assert_equals_offline(live, model, shape, time=2, folder=None, seed=0, draw=torch.randn):
    """Pushes at several remainders of the hop, then steps, and with `folder` runs the ONNX file too."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dim = time_dim_of(model, draw(shape), time)
    whole = min(max(2 * shape[time], 40 * live.hop), live.max_length or 10**9) // live.hop * live.hop
    for length in (whole - rng.randrange(live.hop), whole - live.hop - 1, rng.randint(1, 9 * live.hop), whole):
        x = draw((*shape[:time], length, *shape[time + 1 :]))
        if (expected := takes(model, x)) is not None:
            assert_close(torch.cat([*pushed(live, x, time, rng), live.flush()], dim), expected)
    for step in [live.step, *([onnx_step(live, folder)] if folder else [])]:
        got = stepped(live, step, x, time, dim).movedim(dim, 0)
        assert not got[: live.delay].any()
        got = got[live.delay + live.warm_up :]
        assert len(got)
        assert_close(got, expected.movedim(dim, 0)[live.warm_up :][: len(got)])
