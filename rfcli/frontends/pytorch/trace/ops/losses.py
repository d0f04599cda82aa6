"""Losses. The rest of them PyTorch writes with other operators."""

from rfcli.frontends.pytorch.trace.flow.shadow import Shadow, combined
from rfcli.frontends.pytorch.trace.ops.call import Call, rule


def _finished(call: Call, each: Shadow) -> Shadow:
    """Gives the loss of each element, or else their mean or sum."""
    return call.layer(each.reduced(range(each.rank)).reshaped(()) if call["reduction"] else each)


@rule("mse_loss smooth_l1_loss huber_loss soft_margin_loss", harmless="beta delta")
@rule("binary_cross_entropy binary_cross_entropy_with_logits")
def by_element(call: Call) -> Shadow:
    operands = [call.shadow(call.get(name)) for name in ("self", "target", "weight", "pos_weight")]
    return _finished(call, combined(operands, max((operand.shape for operand in operands[:2]), key=len)))


@rule("nll_loss_forward nll_loss2d_forward", harmless="weight ignore_index")
def by_class(call: Call) -> list[Shadow]:
    scores, target = call.shadow(call["self"]), call.shadow(call["target"])
    per_target = scores.reduced([min(1, scores.rank - 1)]).reshaped(target.shape)
    total_weight = target.reduced(range(target.rank)).reshaped(())
    return [_finished(call, combined([per_target, target], target.shape)), total_weight]
