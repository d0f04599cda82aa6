"""Users' images, arrays and sounds as inputs for a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from rfcli.errors import Place, RfcliError
from rfcli.model.inputs import Input
from rfcli.project.files import IMAGE_SUFFIXES, read_image

_ARRAY_SUFFIXES = (".npy", ".wav")
_SUFFIXES = (*IMAGE_SUFFIXES, *_ARRAY_SUFFIXES)


@dataclass(frozen=True)
class SampleFile:
    path: Path
    values: torch.Tensor | None = None
    """The values, in the layout of the model's input but at their own size. None for an image, which is read later."""
    rate: int | None = None

    def cut_to(self, given: Input, share: float) -> torch.Tensor:
        """Cuts the recording to the input's size. `share`, from 0 to 1, is the excerpt's position in a longer one."""
        if self.values is None:
            return _image(self.path, given)
        piece = self.values
        for dim in given.axis_dims:
            if (spare := piece.shape[dim] - given.shape[dim]) < 0:
                problem = f"it is too small for an input of {given}; give a --shape that it fills"
                raise RfcliError(problem, Place(str(self.path)))
            piece = piece.narrow(dim, round(spare * share), given.shape[dim])
        return piece.expand(given.shape)


def recordings_in(paths: Sequence[Path], given: Input, most: int) -> list[SampleFile]:
    files: list[Path] = []
    for path in paths:
        inside = sorted(path.rglob("*")) if path.is_dir() else [path]
        known = [file for file in inside if file.suffix.lower() in _SUFFIXES and file.name[0] != "."]
        if not path.exists() or not known:
            problem = "no images, .npy or .wav files here" if path.exists() else "no such file or folder"
            raise RfcliError(problem, Place(str(path)))
        files += known
    evenly_spaced = files[:: max(1, len(files) // most)][:most]
    return [recording for file in evenly_spaced for recording in _read(file, given)][:most]


def _read(path: Path, given: Input) -> list[SampleFile]:
    if path.suffix.lower() not in _ARRAY_SUFFIXES:
        return [SampleFile(path)]
    import soundfile

    rate, place = None, Place(str(path))
    try:
        if path.suffix.lower() == ".wav":
            array, rate = soundfile.read(path, dtype="float32", always_2d=True)
        else:
            array = np.load(path, allow_pickle=False).astype(np.float32)
    except (OSError, ValueError, EOFError, RuntimeError) as error:
        raise RfcliError(f"cannot read it: {error}", place) from None
    if not array.size:
        raise RfcliError("it is empty", place)
    values = torch.from_numpy(array)
    if rate:
        mono = "C" not in given.layout or given.shape[given.layout.index("C")] == 1
        values = values.mean(1) if mono else values.T if given.layout.index("C") < given.axis_dims[0] else values
    return [SampleFile(path, sample, rate) for sample in _laid_out(values, given, place)]


def _laid_out(values: torch.Tensor, given: Input, place: Place) -> list[torch.Tensor]:
    """Reshapes an array into model inputs. It may omit dimensions of size 1, and may stack several inputs."""
    filled = [dim for dim, letter in enumerate(given.layout) if letter != "N" and given.shape[dim] > 1]
    dims = sorted({*filled, *given.axis_dims})
    squeezed = values.squeeze()
    batch = squeezed[None] if squeezed.dim() == len(dims) else squeezed
    sizes = dict(zip(dims, batch.shape[1:]))
    if batch.dim() != len(dims) + 1 or any(sizes[dim] != given.shape[dim] for dim in {*filled} - {*given.axis_dims}):
        raise RfcliError(f"its shape, {','.join(map(str, values.shape))}, does not suit an input of {given}", place)
    if not values.isfinite().all():
        raise RfcliError("it holds NaN or infinity", place)
    return [sample.reshape([sizes.get(dim, 1) for dim in range(len(given.shape))]) for sample in batch]


def _image(path: Path, given: Input) -> torch.Tensor:
    from PIL import ImageOps

    sizes = dict(zip(given.layout, given.shape))
    if sorted(given.layout.replace("N", "")) != ["C", "H", "W"] or sizes["C"] not in (1, 3):
        raise RfcliError(f"an image does not suit an input of {given}; give .npy files", Place(str(path)))
    image = ImageOps.fit(read_image(path).convert("RGB" if sizes["C"] == 3 else "L"), (sizes["W"], sizes["H"]))
    values = torch.from_numpy(np.array(image, np.float32) / 255).reshape(1, sizes["H"], sizes["W"], -1)
    if given.mean_and_std:
        mean, deviation = (torch.tensor(part[: sizes["C"]]) for part in given.mean_and_std)
        values = (values - mean) / deviation
    arranged = values[0].permute(*map("HWC".index, given.layout.replace("N", "")))
    return (arranged.unsqueeze(given.layout.index("N")) if "N" in sizes else arranged).expand(given.shape)
