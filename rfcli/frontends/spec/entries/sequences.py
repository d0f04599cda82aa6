"""Entries that reach along the whole of an axis: running sums, recurrences and attention."""

from typing import Annotated

from pydantic import Field

from rfcli.frontends.spec.axes import Axes
from rfcli.frontends.spec.entries.entry import Entry, Incoming, Lowered, Weighted
from rfcli.frontends.spec.items import Item
from rfcli.frontends.spec.torch_source import Code, SourceSite, module_call
from rfcli.frontends.spec.values import Count
from rfcli.network import SAME, TIME, Global, Scan, Step, product, total

_GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def _along_time(item: Item, axes: Axes, step: Step) -> tuple[Step, ...]:
    if len(axes.names) > 1 and TIME not in axes.names:
        raise item.error(f"{item.type} runs along the time axis, but {axes}")
    return tuple(step if name == TIME or len(axes.names) == 1 else SAME for name in axes.names)


class RunningSum(Entry):
    names = "cumsum"

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        return Lowered(_along_time(item, incoming.axes, Scan(learned=False)), incoming.channels)

    def code(self, site: SourceSite) -> Code:
        return Code(None, f"{site.x}.cumsum({2 + (site.time or 0)})")


class Recurrent(Weighted):
    names = "rnn gru lstm"
    torch_names = "RNN GRU LSTM"
    spellings = {"hidden_size": "channels", "input_size": "in_channels"}
    inert = ("batch_first", "dropout")
    num_layers: Annotated[int, Field(gt=0, le=1000)] = 1
    bidirectional: bool = False

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        steps = _along_time(
            item, incoming.axes, Global(keeps_positions=True, learned=True) if self.bidirectional else Scan()
        )
        hidden, directions = self.channels or incoming.channels, 1 + self.bidirectional
        channels = product(hidden, directions)
        units = product(_GATES[item.type], channels)
        inputs = total(incoming.channels, product(self.num_layers - 1, channels), product(self.num_layers, hidden))
        weights = product(units, inputs)
        params = total(weights, product(2 * self.bias * self.num_layers, units))
        state = product(1 + (item.type == "lstm"), self.num_layers, channels, incoming.per_step)
        return Lowered(steps, channels, params, weights, held=state)

    def code(self, site: SourceSite) -> Code:
        module = module_call(
            site.layer.type.upper(),
            site.source.channels,
            self.channels or site.source.channels,
            num_layers=(self.num_layers, 1),
            bias=(self.bias, True),
            batch_first=(True, False),
            bidirectional=(self.bidirectional, False),
        )
        if site.rank == 1:
            return Code(module, f"{site.me}({site.x}.transpose(1, 2))[0].transpose(1, 2)")
        time = 2 + (site.time or 0)
        rows = f"x = {site.x}.movedim(({time}, 1), (-2, -1))"
        run = f"{site.me}(x.flatten(0, -3))[0].unflatten(0, x.shape[:-2])"
        return Code(module, f"{run}.movedim((-2, -1), ({time}, 1))", (rows,))


class Attention(Entry):
    names = "attention"
    synonyms = {"multiheadattention": "attention"}
    torch_names = "MultiheadAttention"
    spellings = {"is_causal": "causal", "embed_dim": "in_channels"}
    inert = ("heads", "num_heads", "batch_first", "dropout")
    in_channels: Count | None = None
    causal: bool = False
    bias: bool = True

    def lower(self, item: Item, incoming: Incoming) -> Lowered:
        if self.causal and TIME not in incoming.axes.names:
            raise item.error(f"causal attention needs a time axis, but {incoming.axes}", "causal")
        steps = tuple(
            Scan() if self.causal and name == TIME else Global(keeps_positions=True, learned=True)
            for name in incoming.axes.names
        )
        width = incoming.channels
        weights = product(4, width, width)
        macs = total(weights, product(2, width, incoming.positions))
        keys_and_values = product(2, width, incoming.per_step, incoming.steps)
        return Lowered(steps, width, total(weights, product(4 * self.bias, width)), macs, held=keys_and_values)

    def code(self, site: SourceSite) -> Code:
        module = module_call(
            "MultiheadAttention", site.origin.channels, 1, bias=(self.bias, True), batch_first=(True, False)
        )
        before = [f"_tokens = {site.x}.flatten(2).transpose(1, 2)"]
        if self.causal:
            along = tuple(-1 if axis == site.time else 1 for axis in range(site.rank))
            steps = f"torch.arange({site.x}.shape[{2 + (site.time or 0)}], device=_tokens.device)"
            before += [f"_steps = {steps}" + f".view{along}.expand({site.x}.shape[2:]).flatten()" * (site.rank > 1)]
        mask = ", attn_mask=_steps[:, None] < _steps" * self.causal
        call = (
            f"{site.me}(_tokens, _tokens, _tokens, need_weights=False{mask})[0].transpose(1, 2).reshape({site.x}.shape)"
        )
        return Code(module, call, tuple(before))
