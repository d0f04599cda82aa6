"""Reading and writing at indices. Fixed indices move elements; others could point anywhere."""

import torch

from rfcli.frontends.pytorch.trace.flow.shadow import Shadow, combined
from rfcli.frontends.pytorch.trace.ops.call import Call, Unmodelled, rule
from rfcli.frontends.pytorch.trace.ops.movement import regridded, rerun

_ARBITRARY = "its indices depend on the input, on weights or on chance"


def _indices(call: Call) -> list[torch.Tensor]:
    given = call["indices"] if "indices" in call else [call["index"]]
    return [index for index in given if index is not None]


def _are_fixed(call: Call) -> bool:
    return all(map(call.ledger.is_fixed, _indices(call)))


@rule("embedding one_hot", harmless="weight padding_idx scale_grad_by_freq sparse")
def embedding(call: Call) -> Shadow:
    if call.get("num_classes", 0) < 0:
        raise Unmodelled("without `num_classes`, its width depends on the largest value in the whole input")
    tokens = call["indices"] if "indices" in call else call["self"]
    return call.layer(call.shadow(tokens).unsqueezed(-1).broadcast(call.shape))


@rule("index _unsafe_index index_select", type="index")
def index(call: Call) -> Shadow:
    table = call.shadow(call.first)
    if _are_fixed(call):
        return regridded(call, rerun(call, table, "self"))
    chosen, *more = _indices(call)
    if more or chosen.dtype in (torch.bool, torch.uint8):
        raise Unmodelled(_ARBITRARY)
    dim = call["dim"] % table.rank if "dim" in call else [i is not None for i in call["indices"]].index(True)
    if table.varies_along(dim):
        raise Unmodelled(_ARBITRARY)
    before, after = call.shape[:dim], table.shape[dim + 1 :]
    middle = (1,) * (len(call.shape) - len(before) - len(after))
    rows = table.reduced([dim]).reshaped((*before, *middle, *after))
    lookups = call.shadow(chosen).reshaped((*chosen.shape, *(1,) * len(after)))
    return call.layer(combined([rows, lookups], call.shape))


@rule("gather", harmless="sparse_grad")
def gather(call: Call) -> Shadow:
    source = call.shadow(call.first)
    if _are_fixed(call):
        return regridded(call, rerun(call, source, "self"))
    anywhere = source.reduced([call["dim"]])
    if source.varies_along(call["dim"]) or any(n not in (1, m) for n, m in zip(anywhere.shape, call.shape)):
        raise Unmodelled(_ARBITRARY)
    return call.layer(combined([anywhere, call.shadow(call["index"])], call.shape))


def _written_over(call: Call, values_name: str) -> Shadow:
    """Gives the elements of `self` that stay, and the new ones where they land."""

    def blank(name: str) -> object:
        given = call[name]
        return torch.zeros(given.shape, dtype=torch.float64) if isinstance(given, torch.Tensor) else 0

    staying = rerun(call, call.shadow(call.first), "self", **{values_name: blank(values_name)})
    landing = rerun(call, call.shadow(call[values_name]), values_name, self=blank("self"))
    return regridded(call, combined([staying, landing], call.shape))


@rule("slice_scatter select_scatter")
def scatter_view(call: Call) -> Shadow:
    return _written_over(call, "src")


@rule("index_put _index_put_impl", type="index_put", harmless="unsafe")
def index_put(call: Call) -> Shadow:
    if not call["accumulate"] and _are_fixed(call):
        return _written_over(call, "values")
    mask, *more = call["indices"]
    if more or mask.dtype != torch.bool or call["values"].numel() != 1:
        raise Unmodelled(_ARBITRARY)
    trailing = (1,) * (len(call.shape) - mask.dim())
    where = call.shadow(mask).reshaped((*mask.shape, *trailing))
    return call.layer(combined([call.shadow(call.first), where, call.shadow(call["values"]).reshaped(())], call.shape))


@rule("scatter scatter_add scatter_reduce index_copy index_add index_fill", harmless="reduce include_self alpha")
def scatter(call: Call) -> Shadow:
    name = next(name for name in ("src", "source", "value") if name in call)
    accumulates = "reduce" in call or "add" in call.func.overloadpacket.__name__
    if _are_fixed(call) and not accumulates:
        return _written_over(call, name)
    dim = call["dim"]
    moved = [shadow for shadow in (call.shadow(call[name]), call.shadow(call["index"])) if shadow.terms]
    if any(shadow.rank != len(call.shape) or shadow.varies_along(dim) for shadow in moved):
        raise Unmodelled(_ARBITRARY)
    anywhere = [shadow.reduced([dim]) for shadow in moved]
    if any(n not in (1, m) for shadow in anywhere for n, m in zip(shadow.shape, call.shape)):
        raise Unmodelled(_ARBITRARY)
    return call.layer(combined([call.shadow(call.first), *anywhere], call.shape))
