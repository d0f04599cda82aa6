"""Writes a spec as the source code of a plain `nn.Module`."""

import keyword
import re
from dataclasses import replace

from rfcli.frontends.spec.build import build_network
from rfcli.frontends.spec.entries import TYPES
from rfcli.frontends.spec.entries.entry import Merge, Weighted
from rfcli.frontends.spec.items import LayerOrigin
from rfcli.frontends.spec.reader import SpecFile
from rfcli.frontends.spec.torch_source import Code, SourceSite
from rfcli.network import INPUT, TIME, Network, length_fns_after

_TAKEN = (
    "x self torch nn F input training forward apply to type float double half cpu cuda train eval modules children "
    "parameters buffers compile state_dict zero_grad shortest"
)
_SHORTEST = '''\
def shortest(*branches):
    """Crops branches whose lengths differ by a stride's remainder."""
    sizes = [min(lengths) for lengths in zip(*(branch.shape[2:] for branch in branches))]
    return [branch[(..., *map(slice, sizes))] for branch in branches]'''


def module_source(spec: SpecFile) -> str:
    network, origins = _with_channels(spec)
    names = _identifiers([layer.name for layer in network.layers])
    readers: dict[int, list[int]] = {}
    for index, layer in enumerate(network.layers):
        for edge in layer.edges:
            readers.setdefault(edge.source, []).append(index)
    ends = [output.layer for output in network.outputs]
    # A value keeps a name of its own only if something other than the next layer needs it.
    passing = {index for index in range(len(names)) if readers.get(index) == [index + 1] or [index] == ends}
    values = ["x" if index in passing else name for index, name in enumerate(names)]
    length_fns = [length_fns_after(network.layers, axis) for axis in range(len(network.axes))]
    built, run = [], [] if values[INPUT] == "x" else [f"{values[INPUT]} = x"]
    for index, layer in enumerate(network.layers[1:], 1):
        sources = [edge.source for edge in layer.edges]
        if TYPES[layer.type] is Merge:
            uneven = any(
                len({length_fn[source] for source in sources if source in length_fn}) > 1 for length_fn in length_fns
            )
            code = Code(None, _merge(layer.type, [values[source] for source in sources], uneven))
        else:
            x, me = values[sources[0]], f"self.{names[index]}"
            site = SourceSite(layer, origins[index], origins[sources[0]], network.time_axis, x, me)
            code = origins[index].item.keys.code(site)
        built += [f"self.{names[index]} = {code.module}"] if code.module else []
        run += [*code.before, f"{values[index]} = {code.call}"]
    run.append(f"return {', '.join(values[end] for end in ends)}")
    return _file(network, origins[INPUT].channels, built, run)


def _with_channels(spec: SpecFile) -> tuple[Network, list[LayerOrigin]]:
    header, channels = spec.parsed.header, channels_of(spec)
    header = header.model_copy(update={"input": header.input.model_copy(update={"channels": channels})})
    return build_network(replace(spec.parsed, header=header), spec.network.name)


def _identifiers(names: list[str]) -> list[str]:
    identifiers, taken = ["signal"], {"signal", *_TAKEN.split()}
    for name in names[1:]:
        word = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
        word = word if word[:1].isalpha() else f"layer_{word}"
        while word in taken or keyword.iskeyword(word):
            word += "_"
        taken.add(word)
        identifiers.append(word)
    return identifiers


def _merge(kind: str, values: list[str], uneven: bool) -> str:
    listed = f"shortest({', '.join(values)})" if uneven else f"[{', '.join(values)}]"
    if kind == "concat":
        return f"torch.cat({listed}, 1)"
    if uneven:
        return f"sum({listed})" if kind == "add" else f"torch.stack(torch.broadcast_tensors(*{listed})).prod(0)"
    return (" + " if kind == "add" else " * ").join(values)


def layout_of(network: Network) -> str:
    """Returns the letters for the input of a spec's module."""
    letters = iter("DHW"[3 - len(network.axes) + (TIME in network.axes) :])
    return "NC" + "".join("T" if axis == TIME else next(letters) for axis in network.axes)


def channels_of(spec: SpecFile) -> int:
    """Returns the number of input channels: the spec's own, or else the first that a layer states."""
    weighted = (item.keys for item in spec.parsed.distinct_items() if isinstance(item.keys, Weighted))
    stated = (keys.in_channels or keys.channels or getattr(keys, "groups", 1) for keys in weighted)
    return spec.parsed.header.input.channels or next((count for count in stated if count > 1), 1)


def _file(network: Network, channels: int | None, built: list[str], run: list[str]) -> str:
    shape = ",".join(str(size or "LENGTH") for size in (1, channels, *network.layers[INPUT].size))
    body = "\n".join([*built, *run])
    imports = ["import torch"] * ("torch." in body) + ["import torch.nn.functional as F"] * ("F." in body)
    title = re.sub(r'["\\\x00-\x1f\ud800-\udfff]', " ", network.name)
    lines = [
        f'"""{title}: written by `rfcli export`.',
        "",
        f"rfcli analyze FILE.py:Net --shape {shape} --layout {layout_of(network)}",
        '"""',
        "",
        *imports,
        "from torch import nn",
        *(["", "", _SHORTEST] if "shortest(" in body else []),
        "",
        "",
        "class Net(nn.Module):",
        "    def __init__(self):",
        *(f"        {line}" for line in ("super().__init__()", *built)),
        "",
        "    def forward(self, x):",
        *(f"        {line}" for line in run),
    ]
    return "\n".join(lines) + "\n"
