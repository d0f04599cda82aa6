"""Loads trained weights from a file."""

import pickle
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rfcli.errors import Place, RfcliError, listing
from rfcli.units import counted

_DEEPEST = 4


def load_weights(model: nn.Module, path: Path, chosen: str | None) -> None:
    """Loads a checkpoint. `chosen` names one of its sets of weights, if it has several."""
    place, expected = Place(str(path)), model.state_dict()
    tensors, versions = dict[str, torch.Tensor](), dict[str, Any]()
    for prefix, part in _nested(_state_in(path), ""):
        tensors |= {f"{prefix}{key}": value for key, value in part.items() if isinstance(value, torch.Tensor)}
        versions |= {f"{prefix}{key}".rstrip("."): value for key, value in getattr(part, "_metadata", {}).items()}
    prefix = _prefix(tensors, list(expected), chosen, place)
    state: Any = OrderedDict(
        (key.removeprefix(prefix), value) for key, value in tensors.items() if key.startswith(prefix)
    )
    # Some modules refuse weights without a version. Where the file has none, assume the current one.
    state._metadata = {
        key: versions.get(f"{prefix}{key}".rstrip("."), now) for key, now in vars(expected)["_metadata"].items()
    }
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except (RuntimeError, ValueError) as error:
        raise RfcliError(f"it does not fit the model: {str(error).splitlines()[-1].strip()}", place) from None
    filled = {
        expected[key].data_ptr() for key in state if key in expected
    }  # safetensors keeps one of each set of tied weights.
    missing = [key for key in missing if expected[key].data_ptr() not in filled]
    for keys, problem in ((missing, "it lacks"), (unexpected, "the model has no place for")):
        if keys:
            raise RfcliError(f"{problem} {counted(len(keys), 'tensor')}, such as {keys[0]!r}", place)


def _nested(state: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    yield prefix, state
    for key, part in state.items() if prefix.count(".") < _DEEPEST else ():
        if isinstance(part, Mapping):
            yield from _nested(part, f"{prefix}{key}.")


def _prefix(tensors: Mapping[str, torch.Tensor], wanted: list[str], chosen: str | None, place: Place) -> str:
    """Finds the prefix of the model's keys in a checkpoint: the names of dicts, and of wrappers like DataParallel."""
    known = set(wanted)
    starts = ((key, at) for key in tensors for at in range(len(key)) if not at or key[at - 1] == ".")
    counts = Counter(key[:at] for key, at in starts if key[at:] in known)
    sets = {prefix.rstrip(".") or ".": prefix for prefix, count in counts.items() if count == max(counts.values())}
    if chosen is not None:
        fitting = [name for name in sets if chosen == name] or [name for name in sets if chosen in name.split(".")]
        if len(fitting) != 1:
            raise RfcliError(
                f"--weight-set {chosen}: its sets of weights are {listing(sets or ['none that fits'])}", place
            )
        return sets[fitting[0]]
    first, *others = sets.values() or [""]
    shared = [key for key in wanted if all(prefix + key in tensors for prefix in sets.values())]
    if not all(tensors[first + key].equal(tensors[other + key]) for other in others for key in shared):
        raise RfcliError(f"it holds several sets of weights, {listing(sets)}; choose one with --weight-set", place)
    return first


def _state_in(path: Path) -> Mapping[str, Any]:
    """Reads the weights in a checkpoint. No code in the file runs."""
    from safetensors.torch import load_file

    place = Place(str(path))
    try:
        with torch.serialization.safe_globals([Namespace]):  # Training scripts save their options in one.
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
