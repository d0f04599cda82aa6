"""A torchvision detector up to its dense predictions: one map for each head and level."""

from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.ssd import SSD


class DetectorHeads(nn.Module):
    """Runs a detector's backbone and heads, and returns a list of maps, one for each level, by the head's name.

    It has all of the detector's modules under their own names, so that the detector's checkpoint loads.
    """

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.kind = type(detector)
        for name, module in detector.named_children():
            self.add_module(name, module)

    @property
    def has_proposals(self) -> bool:
        return not issubclass(self.kind, RetinaNet | FCOS | SSD)

    @property
    def note(self) -> str:
        heads = "the heads of the region proposal network" if self.has_proposals else "the detector's heads"
        crops = ", the RoI heads" if self.has_proposals else ""
        return (
            f"The outputs are those of {heads}, with the finest level as [0]. "
            f"The resize of the image{crops} and the post-processing are left out."
        )

    @property
    def left_out(self) -> tuple[str, ...]:
        """Phrases for the verdict."""
        return ("without its RoI heads and post-processing" if self.has_proposals else "without its post-processing",)

    def forward(self, images: Tensor) -> dict[str, list[Tensor]]:
        levels = list(self.get_submodule("backbone")(images).values())
        if self.has_proposals:
            return dict(zip(("objectness", "bbox_deltas"), self.get_submodule("rpn.head")(levels)))
        # These heads flatten their levels and join them, so their parts are called in their place.
        classes, boxes = self.get_submodule("head.classification_head"), self.get_submodule("head.regression_head")
        if issubclass(self.kind, SSD):
            return {"cls_logits": _own_per_level(classes, levels), "bbox_regression": _own_per_level(boxes, levels)}
        maps = {"cls_logits": _shared(classes, "cls_logits", _shared(classes, "conv", levels))}
        box_features = _shared(boxes, "conv", levels)
        maps["bbox_regression"] = _shared(boxes, "bbox_reg", box_features)
        if issubclass(self.kind, FCOS):
            maps["bbox_regression"] = [distances.relu() for distances in maps["bbox_regression"]]
            maps["bbox_ctrness"] = _shared(boxes, "bbox_ctrness", box_features)
        return maps


def _shared(head: nn.Module, part: str, levels: list[Tensor]) -> list[Tensor]:
    return list(map(head.get_submodule(part), levels))


def _own_per_level(head: nn.Module, levels: list[Tensor]) -> list[Tensor]:
    return [module(level) for module, level in zip(head.get_submodule("module_list").children(), levels, strict=True)]
