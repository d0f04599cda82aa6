"""How to call a PyTorch model. Apart from the tracer, so that reading options does not import torch."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from math import prod
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from rfcli.errors import RfcliError

T = TypeVar("T")
_DOTTED = r"\w+(\.\w+)*"
_LARGEST_STATE = 1 << 28
"""In elements. A comparison holds several copies, in double precision."""
PerInput = tuple[tuple[str | None, T], ...]
"""Values in the order of the inputs, or with the name of the argument that each is for."""
Examples = tuple[Sequence[Any], Mapping[str, Any]]
"""Arguments for `forward`, by position and by name."""


@dataclass(frozen=True, kw_only=True)
class TraceOptions:
    """How to build and call a model. An empty value means that the user did not set the option."""

    shape: PerInput[tuple[int, ...]] = ()
    layout: PerInput[str] = ()
    dtype: PerInput[str] = ()
    arg: Mapping[str, object] = field(default_factory=dict)
    """Keyword arguments for the model's constructor."""
    call_arg: Mapping[str, object] = field(default_factory=dict)
    """Plain values for `forward`."""
    pick: str | None = None
    """The part of the model's result that is judged."""
    method: str | None = None
    """The method to call in place of `forward`."""
    stand_ins: Mapping[str, object] = field(default_factory=dict)
    """By a kernel's dotted name, a function or its `file.py:NAME`. For a whole package, None takes rfcli's own."""
    examples: Examples | None = None
    project: Path | None = None
    """A further folder to import from."""
    pairs: tuple[str, ...] = ()
    """For an ONNX step graph: INPUT=OUTPUT for each state that it would not pair rightly by itself."""
    state: tuple[Any, ...] = ()
    """What a streaming version starts from: tensors, or zeros."""
    hop: int | None = None
    """The samples between the starts of two chunks, where chunks overlap."""
    chunk: int | None = None
    """The length of a chunk, if the signal always arrives in such."""
    named: tuple[str, ...] = ()
    """The inputs that an option gives a rule of their own."""
    free: tuple[str, ...] = ()
    """Those of them that may be read in full."""
    padded: str | None = None
    """The side of --padded, for which a stock model needs its padding mask."""

    @classmethod
    def of(
        cls,
        shape: object = None,
        *,
        layout: object = None,
        dtype: object = None,
        args: Mapping[str, object] | None = None,
        call_args: Mapping[str, object] | None = None,
        pick: str | int | None = None,
        state: object = None,
        hop: object = None,
        method: object = None,
        stand_ins: object = None,
    ) -> "TraceOptions":
        """Reads the options from the forms that people give. Example tensors may stand in place of `shape`."""
        shape = _plain(shape)
        examples = _examples(shape) if _holds_tensor(shape) else None
        if isinstance(shape, list | tuple) and shape and all(isinstance(size, Integral) for size in shape):
            shape = [shape]
        pairs, first_state = _states(state)
        return cls(
            shape=() if examples else _per_input(shape, _shape),
            layout=_per_input(layout, lambda letters: str(letters).upper()),
            dtype=_per_input(dtype, str),
            arg=args or {},
            call_arg=call_args or {},
            pick=None if pick is None else str(pick),
            examples=examples,
            pairs=pairs,
            state=first_state,
            hop=_steps(hop, "the hop"),
            method=_method(method),
            stand_ins=dict(_stand_ins(stand_ins)),
        )

    def first_given(self) -> str | None:
        names = ("shape", "layout", "dtype", "arg", "call_arg", "pick", "method", "stand_ins")
        return next((f"--{name.replace('_', '-').removesuffix('s')}" for name in names if getattr(self, name)), None)

    def over(self, weaker: "TraceOptions") -> "TraceOptions":
        """Returns a copy whose unset options are taken from `weaker`. The arguments of both are combined."""
        inherited = {key.name: getattr(weaker, key.name) for key in fields(self) if not getattr(self, key.name)}
        inherited |= {key: {**getattr(weaker, key), **getattr(self, key)} for key in ("arg", "call_arg", "stand_ins")}
        return replace(self, **inherited)


def _plain(shape: Any) -> object:
    """Makes a list of a shape that is a numpy array of integers."""
    is_array = "numpy" in sys.modules and isinstance(shape, sys.modules["numpy"].ndarray)
    if is_array and (shape.ndim != 1 or shape.dtype.kind not in "iu"):
        raise RfcliError("an example input is a tensor, not a numpy array; call torch.from_numpy on it")
    return shape.tolist() if is_array else shape


def _method(given: object) -> str | None:
    if given is not None and not (isinstance(given, str) and re.fullmatch(_DOTTED, given)):
        raise RfcliError(f"the method is a name, such as encode or codec.encode; got {given!r}")
    return given


def _stand_ins(given: object) -> Iterator[tuple[str, object]]:
    """Reads KERNEL=SOURCE or PACKAGE, a list of those, or a mapping. TOML makes nested tables of dotted keys."""
    for entry in given.items() if isinstance(given, Mapping) else _each(given):
        name, *sources = entry if isinstance(entry, tuple) and entry else map(str.strip, str(entry).split("=", 1))
        source = next(iter(sources), None)
        if isinstance(source, Mapping):
            yield from _stand_ins({f"{name}.{part}": inner for part, inner in source.items()})
            continue
        is_function = callable(source) or (isinstance(source, str) and re.fullmatch(rf".+:{_DOTTED}", source))
        if not (re.fullmatch(_DOTTED, str(name)) and (source is None or (is_function and "." in name))):
            raise RfcliError(f"a stand-in is given as package.kernel=file.py:function; got {entry!r}")
        yield name, source


def _states(given: object) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """Splits `--state` into the INPUT=OUTPUT pairs, and the values that a streaming version starts from."""
    each: list[Any] = [f"{key}={value}" for key, value in given.items()] if isinstance(given, Mapping) else _each(given)
    each = [each] if each and all(isinstance(size, Integral) for size in each) else each
    pairs = tuple(entry for entry in each if isinstance(entry, str) and "=" in entry)
    others = (entry for entry in each if not (isinstance(entry, str) and entry in pairs))
    return pairs, tuple(
        entry if entry is None or _holds_tensor(entry) else Zeros(_shape(entry, least=0)) for entry in others
    )


def _steps(given: object, name: str) -> int | None:
    if given is not None and not re.fullmatch(r"0*[1-9][0-9]{0,11}", str(given)):
        raise RfcliError(f"{name} is a whole number of steps from 1 up, such as 64; got {given!r}")
    return None if given is None else int(str(given))


def _holds_tensor(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_tensor, value.values() if isinstance(value, Mapping) else value))
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _examples(given: object) -> Examples:
    match given:
        case Mapping():
            return (), given
        case (list() | tuple() as args, Mapping() as kwargs):
            return args, kwargs
    return _each(given), {}


def _each(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _per_input(given: object, read: Callable[[object], T]) -> PerInput[T]:
    def named(value: object) -> tuple[str | None, T]:
        found = re.fullmatch(r"\s*([^=]+?)\s*=\s*(.*)", value) if isinstance(value, str) else None
        return (found[1], read(found[2])) if found else (None, read(value))

    if isinstance(given, Mapping):
        if not all(isinstance(name, str) for name in given):
            raise RfcliError(f"the keys of a dict of inputs are the names of arguments; got {list(given)!r}")
        return tuple((name, read(value)) for name, value in given.items())
    return tuple(map(named, _each(given)))


def _shape(given: object, least: int = 1) -> tuple[int, ...]:
    parts = re.split(r"\s*[,x×\s]\s*", ",".join(map(str, _each(given))).strip("()[], ").lower())
    if not all(re.fullmatch(r"0*[0-9]{1,12}", part) and int(part) >= least for part in parts):
        raise RfcliError(f"a shape is a list of sizes{' above 0' * least}, such as 1,3,224,224; got {given!r}")
    return tuple(map(int, parts))


@dataclass(frozen=True)
class Against:
    """A streaming version of a model, and how to build and call it."""

    model: Any
    arg: Mapping[str, object] = field(default_factory=dict)
    call_arg: Mapping[str, object] = field(default_factory=dict)
    prompt: int | None = None
    """The length of its first chunk, if that is longer than the others."""

    @classmethod
    def of(
        cls, model: Any, arg: Mapping[str, object] | None, call_arg: Mapping[str, object] | None, prompt: object = None
    ) -> "Against | None":
        if model is None and (arg or call_arg or prompt is not None):
            raise RfcliError("--against-arg, --against-call-arg and --prompt describe the model of --against")
        return None if model is None else cls(model, arg or {}, call_arg or {}, _steps(prompt, "the prompt"))


@dataclass(frozen=True)
class Zeros:
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if prod(max(1, size) for size in self.shape) > _LARGEST_STATE:
            sizes = ",".join(map(str, self.shape))
            raise RfcliError(f"--state {sizes} is too large; a state may have {_LARGEST_STATE:,} elements")


def is_onnx(target: object) -> bool:
    return isinstance(target, str) and target.lower().endswith(".onnx")
