"""The effective field as measured: the mean absolute input gradient of a central output."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import prod
from pathlib import Path

import numpy as np
import torch

from rfcli.analysis import Field
from rfcli.analysis.influence import Influence, Weights
from rfcli.errors import Place, RfcliError, listing
from rfcli.frontends.models import load_model
from rfcli.model.options import is_onnx
from rfcli.model.weights import randomise_zero_weights
from rfcli.model.zoo import weights_argument
from rfcli.network import Reach
from rfcli.project.jobs import Job
from rfcli.project.lengths import at_least
from rfcli.project.targets import is_stock
from rfcli.tools.erf.checkpoints import load_weights
from rfcli.tools.erf.draws import WeightDraws
from rfcli.tools.erf.measurement import Measurement
from rfcli.tools.erf.recordings import SampleFile, recordings_in
from rfcli.tools.erf.spread import Batch, standard_errors
from rfcli.tools.watched_model import Progress, WatchedModel
from rfcli.units import Length, counted

_MOST_CELLS = 1 << 21
_MOST_BATCHES = 16


@dataclass(frozen=True)
class Setup:
    """The options of `rfcli erf`."""

    weights: str | None
    inputs: Sequence[Path]
    samples: int
    device: str
    object_size: Length | None
    weight_set: str | None = None


def measure(job: Job, setup: Setup, progress: Progress) -> Measurement:
    device = _device(setup.device)
    in_file = setup.weights is not None and (Path(setup.weights).exists() or _looks_like_a_path(setup.weights))
    if setup.weight_set and not in_file:
        raise RfcliError("--weight-set chooses among the weights in a file; give that with --weights")
    stock = is_stock(job.model)
    if is_onnx(job.model) and (setup.weights or device.type != "cpu"):
        raise RfcliError("an ONNX file runs on the CPU with its own weights, so it takes no --weights and no --device")
    if setup.weights and not in_file:
        if not stock:
            raise RfcliError("no such file", Place(setup.weights))
        arg = {**job.tracing.arg, **weights_argument(job.model, setup.weights)}
        job = replace(job, tracing=replace(job.tracing, arg=arg))
    trained = bool(
        setup.weights or is_onnx(job.model) or job.tracing.arg.get("weights") or job.tracing.arg.get("pretrained")
    )
    with load_model(job.model, job.tracing, weightless=False) as loaded_model:
        if in_file:
            load_weights(loaded_model.model, Path(setup.weights or ""), setup.weight_set)
        elif stock and not trained:
            randomise_zero_weights(loaded_model.model, biases=False)
        recordings = recordings_in(setup.inputs, loaded_model.inputs[0], setup.samples)
        watched = WatchedModel.of(_at_rate_of(recordings, job), loaded_model)
        watched = watched if job.tracing.shape else _large_enough(watched, recordings)
        loaded_model.model.to(device)
        weights = None if trained else WeightDraws(job, loaded_model)
        output, mean, batches = _mean_gradient(watched, recordings, setup.samples, weights, progress)
    draws = 1 + batches[-1].draw
    influence = Influence((0,) * mean.ndim, mean / (mean.max() or 1), np.ones(mean.shape, bool))
    random = "The weights are " + ("random" if stock else "as the code makes them: random, unless it loads some")
    notes = [] if trained else [f"{random}. Training changes the effective field; --weights loads trained ones."]
    notes += [] if mean.any() else ["The gradient is all zero, so there is no field to measure."]
    notes += _clipping(watched, output)
    origin = f"from {listing(setup.inputs)}" if recordings else "of seeded noise"
    source = f"{counted(_count(recordings, setup.samples), 'input')} {origin}"
    size = at_least(watched.analysis.network, setup.object_size, "--object")
    errors = standard_errors(batches)
    return Measurement(
        watched.analysis, watched.layer, output, mean, influence, source, tuple(notes), size, errors, draws
    )


def _looks_like_a_path(weights: str) -> bool:
    return "/" in weights or Path(weights).suffix in (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def _device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RfcliError(f"--device {name}: {str(error).splitlines()[0]}") from None
    return torch.device(name)


def _at_rate_of(recordings: Sequence[SampleFile], job: Job) -> Job:
    for recording in (recording for recording in recordings if recording.rate):
        if job.rate not in (None, recording.rate):
            problem = f"its rate is {recording.rate} Hz, not {job.rate}; resample it"
            raise RfcliError(problem, Place(str(recording.path)))
        job = replace(job, rate=Fraction(recording.rate or 1))
    return job


def _large_enough(watched: WatchedModel, recordings: Sequence[SampleFile]) -> WatchedModel:
    """Enlarges the input to hold the whole receptive field, as far as the recordings and the model allow."""
    size = []
    for axis, (field, dim) in enumerate(zip(watched.fields, watched.loaded_model.inputs[0].axis_dims)):
        period = field.length_fn.advance if field.length_fn else 1
        wanted = max(watched.size[axis], watched.length_near(axis, (field.rf or 0) + period))
        available = min(
            (recording.values.shape[dim] for recording in recordings if recording.values is not None), default=wanted
        )
        size.append(wanted if wanted <= available else watched.length_near(axis, available - period + 1))
    return (watched.resized(size) if prod(size) <= _MOST_CELLS and min(size) > 0 else None) or watched


def _count(recordings: Sequence[SampleFile], samples: int) -> int:
    """Counts the inputs that the recordings provide. One sound file provides several excerpts."""
    return samples if any(recording.rate for recording in recordings) else len(recordings) or samples


def _central(field: Field, length: int, outputs: int) -> int:
    """Picks the output whose window lies nearest the middle of the input; for a recurrence, the last that fits."""
    if field.rf is None or field.jump is None:
        return outputs // 2
    start = (length - field.rf) // (1 if field.reach == Reach.PAST else 2)
    nearest = (start - (field.offset or 0)) / field.jump
    return min(max(int(nearest) if field.reach == Reach.PAST else round(nearest), 0), outputs - 1)


def _mean_gradient(
    watched: WatchedModel,
    recordings: Sequence[SampleFile],
    samples: int,
    weights: WeightDraws | None,
    progress: Progress,
) -> tuple[tuple[int, ...], Weights, list[Batch]]:
    """Returns the output, its mean gradient, and the batches of inputs. `weights` are drawn anew between batches."""
    count = _count(recordings, samples)
    output, chosen = _central_output(watched)
    total, draw = np.zeros(watched.size), 0
    batches: list[Batch] = []
    seeds = np.array_split(np.arange(count), min(count, _MOST_BATCHES))
    draws = min(weights.most, len(seeds)) if weights and count > 1 else 1
    for index in progress(list(range(len(seeds)))):
        if weights and index * draws // len(seeds) > draw:
            if weights.redraw(draw + 1):
                draw += 1
            else:
                weights = None
        summed = np.zeros(watched.size)
        for seed in seeds[index].tolist():
            summed += _gradient(watched, recordings, chosen, seed, count)
        total += summed
        batches.append(Batch.of(draw, summed))
    if not np.isfinite(total).all():
        raise RfcliError(f"the gradient of {watched.loaded_model.name} overflows or is NaN")
    return output, total / count, batches


def _central_output(watched: WatchedModel) -> tuple[tuple[int, ...], torch.Tensor]:
    """Returns the position of the output to measure, and a mask of its elements."""
    if not watched.loaded_model.samples()[0].is_floating_point():
        raise RfcliError(
            f"{watched.loaded_model.name} takes integers, which have no gradient; `rfcli verify` measures it"
        )
    example = watched.run(watched.loaded_model.samples())
    labels = [watched.labels(axis, example) for axis in range(len(watched.size))]
    output = tuple(map(_central, watched.fields, watched.size, (int(positions.max()) + 1 for positions in labels)))
    return output, torch.stack([(positions == n).expand(example.shape) for positions, n in zip(labels, output)]).all(0)


def _gradient(
    watched: WatchedModel, recordings: Sequence[SampleFile], chosen: torch.Tensor, seed: int, count: int
) -> Weights:
    """Returns the absolute gradient at each position, for input number `seed` of `count`."""
    given = watched.loaded_model.inputs[0]
    first, *others = watched.loaded_model.samples(seed=seed)
    if recordings:
        first = recordings[seed % len(recordings)].cut_to(given, (seed + 0.5) / count).to(first).clone()
    # Use random signs: after a norm over channels, the plain sum is constant and has no gradient.
    signs = torch.randint(2, (int(chosen.sum()),), generator=torch.Generator().manual_seed(seed)) * 2 - 1
    try:
        (gradient,) = watched.gradients([first, *others], chosen, [signs])
    except RuntimeError as error:
        raise RfcliError(f"{watched.loaded_model.name} gives no gradient: {str(error).splitlines()[0]}") from None
    axes_first = gradient.detach().abs().cpu().movedim(given.axis_dims, list(range(len(watched.size))))
    return axes_first.reshape(*watched.size, -1).sum(-1).double().numpy()


def _clipping(watched: WatchedModel, output: Sequence[int]) -> Iterator[str]:
    if any(field.reach != Reach.LOCAL for field in watched.fields):
        yield "The reach is not local: any input may clip the field, and only the measurement sees past the window."
    windows = [(field.taps(n), length) for field, n, length in zip(watched.fields, output, watched.size)]
    if any(taps and (taps.first < 0 or taps.last >= length) for taps, length in windows):
        yield "The field is clipped: the window does not fit in the input. A larger --shape holds more of it."
