"""Loads trained weights from a file."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rfcli.errors import Place, RfcliError
from rfcli.units import counted

_WRAPPERS = ("state_dict", "model_state_dict", "model")


def load_weights(model: nn.Module, path: Path) -> None:
    state, place = _state_in(path), Place(str(path))
    state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state)
    wanted = list(model.state_dict())
    # A wrapper, such as DataParallel or a detector around its backbone, puts its own name before every key.
    prefixes = [key.removesuffix(wanted[0]) for key in map(str, state) if wanted and key.endswith(wanted[0])]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + key in state for key in wanted), default="")
    own = {str(key).removeprefix(prefix): value for key, value in state.items() if str(key).startswith(prefix)}
    try:
        missing, unexpected = model.load_state_dict(own, strict=False)
    except RuntimeError as error:
        raise RfcliError(f"it does not fit the model: {str(error).splitlines()[-1].strip()}", place) from None
    for keys, problem in ((missing, "it lacks"), (unexpected, "the model has no place for")):
        if keys:
            raise RfcliError(f"{problem} {counted(len(keys), 'tensor')}, such as {keys[0]!r}", place)


def _state_in(path: Path) -> Mapping[str, Any]:
    """Reads the weights in a checkpoint. No code in the file runs."""
    from safetensors.torch import load_file

    place = Place(str(path))
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except FileNotFoundError:
        raise RfcliError("no such file", place) from None
    except pickle.UnpicklingError:
        problem = "it holds more than tensors, and no pickled code is run; save model.state_dict()"
        raise RfcliError(problem, place) from None
    except Exception as error:
        raise RfcliError(f"cannot read it as weights: {error}", place) from None
    if not isinstance(state, Mapping):
        raise RfcliError(f"it holds a {type(state).__name__}, not a state dict", place)
    return state
