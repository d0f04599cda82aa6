"""torchvision's and timm's models by name. Nothing is downloaded unless an argument asks for weights."""

import inspect
import warnings
from contextlib import nullcontext
from typing import Any

from rfcli.errors import RfcliError, listing, suggest
from rfcli.model.built import Built
from rfcli.model.inputs import Input
from rfcli.model.spellings import spelled_as_in
from rfcli.model.weights import without_weights

_VIDEO_FRAMES = 16
_DETECTION_SIZE = 800


def model_names() -> list[str]:
    """Returns the names of torchvision's classification, segmentation, detection and video models."""
    from torchvision import models

    families = (models, models.segmentation, models.detection, models.video)
    return sorted(name for family in families for name in models.list_models(family))


def torchvision_model(name: str, args: dict[str, Any], *, weightless: bool) -> Built:
    from torchvision import models

    from rfcli.model.detectors import DetectorHeads

    name = spelled_as_in(model_names(), name)
    if name not in model_names():
        hint = suggest(name, model_names()) or " `rfcli list` shows the names."
        raise RfcliError(f"{name!r} is neither a file nor a torchvision model.{hint}")
    builder = models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        args = {"weights_backbone": None} | args
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        try:
            with without_weights() if weightless and not args.get("weights") else nullcontext():
                model = builder(**args)
        except RuntimeError:  # SSDlite runs its backbone while it is being built.
            model = builder(**args)
    if ".detection." in builder.__module__:
        size = model.transform.fixed_size or (_DETECTION_SIZE,) * 2
        normalised = (tuple(model.transform.image_mean), tuple(model.transform.image_std))
        heads = DetectorHeads(model)
        return Built(heads, (Input((1, 3, *size), "NCHW", None, normalised),), (heads.note,), left_out=heads.left_out)
    weights_enum = models.get_model_weights(name)
    preset = (weights_enum.verify(args.get("weights")) or weights_enum.DEFAULT).transforms()
    side = getattr(model, "image_size", None) or getattr(preset, "crop_size", preset.resize_size)[0]
    if ".video." in builder.__module__:
        return Built(model, (Input((1, 3, _VIDEO_FRAMES, side, side), "NCTHW"),))
    return Built(model, (Input((1, 3, side, side), "NCHW", None, (tuple(preset.mean), tuple(preset.std))),))


def timm_model(name: str, args: dict[str, Any]) -> Built:
    try:
        import timm
    except ModuleNotFoundError:
        raise RfcliError(f"timm:{name} needs timm: pip install timm") from None
    name = name if timm.is_model(name) else spelled_as_in(timm.list_models(), name)
    if not timm.is_model(name):
        raise RfcliError(f"timm has no model {name!r}.{suggest(name, timm.list_models())}")
    model: Any = timm.create_model(name, **args)
    channels, *size = model.pretrained_cfg["input_size"]
    size = [args["img_size"]] * 2 if isinstance(args.get("img_size"), int) else args.get("img_size", size)
    normalised = (model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    return Built(model, (Input((1, args.get("in_chans", channels), *size), "NCHW", None, normalised),))


def weights_argument(target: str, name: str) -> dict[str, Any]:
    """Returns the constructor argument that loads a stock model's published weights."""
    default = name.lower() in ("default", "pretrained")
    if target.startswith("timm:"):
        if not default:
            raise RfcliError(f"--weights {name}: for timm give a file or `pretrained`; a tag goes in the model's name")
        return {"pretrained": True}
    from torchvision import models

    target = spelled_as_in(model_names(), target)
    known = models.get_model_weights(target).__members__ if target in model_names() else {"DEFAULT": None}
    member = "DEFAULT" if default else name.rpartition(".")[2].upper()
    if member not in known and target in model_names():
        raise RfcliError(f"--weights {name}: {target} has {listing(known)}")
    return {"weights": member}
