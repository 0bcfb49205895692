"""Read image preprocessing from a config. Resizing is stored as the fields of a transformers image processor."""

import math
import re
from typing import Any

from porter.declare.configs.fields import Config, Fields
from porter.declare.listing import Listing
from porter.declare.preprocess import Preprocess

#: The setting that holds how images are resized and cropped.
SETTING = "image_processor"
_TYPE_FIELDS = ("image_processor_type", "feature_extractor_type")
_TYPE = re.compile(r"(\w+?)(ImageProcessor(Fast|Pil)?|FeatureExtractor)")
_HALVES = (0.5, 0.5)
_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_OPENAI = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
#: The processors that only resize, crop, rescale and normalise, each with its default mean and std.
_PLAIN = {
    "ViT": _HALVES, "ConvNext": _HALVES, "DeiT": _HALVES, "Beit": _HALVES, "Siglip": _HALVES, "MobileNetV2": _HALVES,
    "Bit": _OPENAI, "CLIP": _OPENAI, "Levit": _IMAGENET, "PoolFormer": _IMAGENET,
}  # fmt: skip
_RESIZING = (
    "do_resize", "size", "default_to_square", "resample", "do_center_crop", "crop_size", "crop_pct", "do_convert_rgb",
)  # fmt: skip
_FIXED = {"do_pad": False, "do_flip_channel_order": False, "rescale_offset": False}
#: These describe the caller's arrays, segmentation maps or the class itself, and not the pixel values.
_HARMLESS = (
    "data_format", "input_data_format", "device", "return_tensors", "disable_grouping", "pad_size", "image_seq_length",
    "do_reduce_labels", "reduce_labels", "processor_class", "_processor_class", "_valid_processor_keys",
)  # fmt: skip
#: Pillow's numbers.
_RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
#: From this size on, ConvNext's processor does not crop.
_CONVNEXT_LIMIT = 384


def normalisation(listing: Listing, usual: Config, plugin: str, *, strict: bool) -> dict[str, Any]:
    """Read the `preprocess` setting from an image processor's config. `usual` gives its class if it names none."""
    if not listing.config.get("preprocessor"):
        return {}
    fields = Fields(listing.config["preprocessor"], "image processor")
    if strict:
        fields.require(_FIXED, plugin)
    family = _family(fields) or _family(usual)
    mean, std = _PLAIN.get(family, (None, None))
    if family not in _PLAIN and family != _family(usual):
        fields.used.difference_update(_TYPE_FIELDS)  # its class may do anything
    else:
        fields.used.update(_TYPE_FIELDS)
    values = {
        "do_rescale": fields.get("do_rescale", True),
        "rescale_factor": fields.positive("rescale_factor", 1 / 255),
        "do_normalize": fields.get("do_normalize", True),
        "image_mean": fields.per_channel("image_mean", mean),
        "image_std": fields.per_channel("image_std", std, divisor=True),
    }
    fields.account(listing, (*_RESIZING, *_HARMLESS), strict=strict)
    return Preprocess.of_processor(values)


def resizing(listing: Listing) -> dict[str, Any]:
    """Read how images are resized from a timm or transformers config. The result is empty if it does not say."""
    config = listing.config
    if "architecture" in config:
        found = _of_timm(listing, Fields(config.get("pretrained_cfg") or config, "config"))
    else:
        processor = config.get("preprocessor") or {}
        found = {key: processor[key] for key in _RESIZING if processor.get(key) is not None}
        if _family(processor) in _PLAIN:
            found = {"image_processor_type": f"{_family(processor)}ImageProcessor", **found}
        elif _family(processor):
            found = {}  # what its fields mean is up to its class
    return {SETTING: found} if found else {}


def input_size(pretrained: Fields) -> list[int] | None:
    """Read the height and width from timm's config."""
    size = pretrained.get("input_size")
    if size is None:
        return None
    if not isinstance(size, list) or len(size) != 3 or not all(isinstance(side, int) and side > 0 for side in size):
        raise pretrained.invalid("input_size", "the channels, the height and the width")
    return size[1:]


def _of_timm(listing: Listing, pretrained: Fields) -> dict[str, Any]:
    size = input_size(pretrained)
    if size is None:
        return {}
    height, width = size
    share, mode = pretrained.positive("crop_pct", 0.875), pretrained.get("crop_mode", "center")
    resample = _RESAMPLING.get(str(pretrained.get("interpolation", "bicubic")))
    if resample is None or not (mode == "squash" or (mode == "center" and height == width)):
        stated = pretrained.spelled(key for key in ("input_size", "crop_mode", "interpolation") if key in pretrained)
        listing.note(f"No image processor resizes as its config says ({stated}), so resize images yourself.")
        return {}
    if mode == "center" and height < _CONVNEXT_LIMIT:
        sizes = {"size": {"shortest_edge": height}, "crop_pct": share}
        return {"image_processor_type": "ConvNextImageProcessor", **sizes, "resample": resample}
    larger = {"height": math.floor(height / share), "width": math.floor(width / share)}
    return {
        "image_processor_type": "BitImageProcessor",
        "size": larger if mode == "squash" else {"shortest_edge": larger["height"]},
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "resample": resample,
    }


def _family(processor: Config) -> str:
    name = next((str(processor[key]) for key in _TYPE_FIELDS if processor.get(key)), "")
    found = _TYPE.fullmatch(name)
    return found[1] if found else name
