"""Makes up inputs for a graph whose dimensions are open."""

from collections.abc import Iterator, Sequence
from math import prod

import torch
from torch import Tensor

from rfcli.errors import Place, RfcliError
from rfcli.frontends.onnx.interface import Port

_WAVEFORM, _FRAMES, _SIDE, _VOXELS = (1920, 16000, 512), (128, 1920), (224, 256), (32,)
"""The sizes that an open dimension is tried with."""


def trial_inputs(
    ports: Sequence[Port], signal: int, shapes: dict[str, tuple[int, ...]], name: str
) -> Iterator[list[Tensor]]:
    """Yields inputs to try: with each usual size for the signal's open dimensions, and for those of the others."""
    for port in ports:
        shape = shapes.get(port.name)
        if shape is None and port.dims is None:
            raise RfcliError(
                f"it declares no shape for its input; give one, as in --shape {port.name}=1,4,128", Place(name)
            )
        if shape and not port.takes(shape):
            raise RfcliError(f"--shape {','.join(map(str, shape))} does not fit its input {port}", Place(name))
    main = ports[signal]
    dims, stretchy = main.dims or (), [dim for dim in main.open_dims if dim or len(main.dims or ()) == 1]
    features = prod(size for size in dims if isinstance(size, int))
    is_waveform = main.dtype.is_floating_point and features <= 2 and len(dims) <= 3
    sizes = {1: _WAVEFORM if is_waveform else _FRAMES, 2: _SIDE}.get(len(stretchy), _VOXELS)
    for size in (*sizes, 1) if stretchy and main.name not in shapes else sizes[:1]:
        shape = shapes.get(main.name) or tuple(
            declared if isinstance(declared, int) else size if dim in stretchy else 1
            for dim, declared in enumerate(dims)
        )
        symbols = {dim: length for dim, length in zip(dims, shape) if dim and isinstance(dim, str)}
        longest = max((shape[dim] for dim in stretchy), default=1)
        for rest in dict.fromkeys([1, longest, 0]):
            each = (shapes.get(port.name) or _filled(port, symbols, longest, rest) for port in ports)
            yield [noise_for(port, shape if port is main else filled, longest) for port, filled in zip(ports, each)]


def _filled(port: Port, symbols: dict[str, int], longest: int, rest: int) -> tuple[int, ...]:
    """Sizes a further input's open dimensions: as the signal's of the same name, and else as `rest`."""

    def size(dim: int, declared: int | str) -> int:
        is_a_length = rest == 0 and not port.dtype.is_floating_point  # A mask spans the signal and an empty past.
        return (
            declared
            if isinstance(declared, int)
            else symbols.get(declared) or (1 if dim == 0 else longest if is_a_length else rest)
        )

    return tuple(size(*dim_and_size) for dim_and_size in enumerate(port.dims or ()))


def noise_for(port: Port, shape: Sequence[int], length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    if port.dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(port.dtype)
    return torch.full(shape, length if port.tells_a_length else 1).to(port.dtype)
