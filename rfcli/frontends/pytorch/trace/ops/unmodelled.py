"""The operators that have no rule on purpose, each with the reason."""

from typing import Any

from rfcli.model.operators import plain_name

_BY_REASON = {
    "a grid of coordinates decides what it reads": "grid_sampler_2d grid_sampler_3d",
    "the size of its result depends on the input's values": "nonzero _unique2 unique_dim unique_consecutive",
    "a model that takes gradients as it runs is not followed": (
        "_adaptive_avg_pool2d_backward avg_pool2d_backward convolution_backward embedding_dense_backward "
        "max_pool2d_with_indices_backward native_group_norm_backward native_layer_norm_backward"
    ),
    "its offsets cut the input into bags of any size": "_embedding_bag _embedding_bag_forward_only",
    "it pairs every row with every other in one flat list": "_pdist_forward",
}
REASONS = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}


def why_no_rule(func: Any) -> str:
    return REASONS.get(plain_name(func), f"it has no rule for {func}")
