"""Gives a model the weights to measure it with."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rfcli.errors import Place, RfcliError
from rfcli.harness.state import Protect, has_memory
from rfcli.wording import counted

_WRAPPERS = ("state_dict", "model_state_dict", "model")


def wake(model: nn.Module, protect: Protect = lambda tensor: None, *, biases: bool = True) -> None:
    """Fills in the weights that are all zeros, such as the last norm of a residual branch: they hide their branch."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_bias = "bias" in name
        if parameter.is_floating_point() and has_memory(parameter) and (biases or not is_bias) and not parameter.any():
            protect(parameter)
            random = torch.randn(parameter.shape, generator=generator) / 10
            parameter.data.copy_(torch.ones(()) if parameter.dim() <= 1 and not is_bias else random)


def load_weights(model: nn.Module, path: Path) -> None:
    state = _state_in(path)
    state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state)
    wanted = list(model.state_dict())
    # A wrapper, such as DataParallel or a detector around its backbone, puts its own name before every key.
    prefixes = [key.removesuffix(wanted[0]) for key in map(str, state) if wanted and key.endswith(wanted[0])]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + key in state for key in wanted), default="")
    own = {str(key).removeprefix(prefix): value for key, value in state.items() if str(key).startswith(prefix)}
    try:
        missing, unexpected = model.load_state_dict(own, strict=False)
    except RuntimeError as error:
        raise RfcliError(
            f"it does not fit the model: {str(error).splitlines()[-1].strip()}", Place(str(path))
        ) from None
    for keys, problem in ((missing, "it lacks"), (unexpected, "the model has no place for")):
        if keys:
            raise RfcliError(f"{problem} {counted(len(keys), 'tensor')}, such as {keys[0]!r}", Place(str(path)))


def _state_in(path: Path) -> Mapping[str, Any]:
    """No code in the file runs."""
    from safetensors.torch import load_file

    place = Place(str(path))
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except FileNotFoundError:
        raise RfcliError("no such file", place) from None
    except pickle.UnpicklingError:
        raise RfcliError(
            "it holds more than tensors, and no pickled code is run; save model.state_dict()", place
        ) from None
    except Exception as error:
        raise RfcliError(f"cannot read it as weights: {error}", place) from None
    if not isinstance(state, Mapping):
        raise RfcliError(f"it holds a {type(state).__name__}, not a state dict", place)
    return state
