"""A unit: a layer with weights and the batch norm after it, under its names in Keras, timm and torchvision."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from porter.declare.folds import fold_gamma
from porter.declare.keras_layers import KERAS
from porter.declare.layers import Layer
from porter.declare.rules import Absent, Map, Rule
from porter.declare.usual_rules import TF_LAYOUTS, TORCH

Form = Literal["conv", "depthwise", "separable", "dense", "batch_norm", "layer_norm", "scale"]
LIBRARIES = ("keras", "timm", "torchvision")
_BATCH_NORM = ("gamma", "beta", "mean", "variance")
_VECTORS = {"batch_norm": _BATCH_NORM, "layer_norm": ("gamma", "beta"), "scale": ("gamma",)}


class Unit(NamedTuple):
    form: Form
    #: The weight's shape in torch's layout. For a separable convolution it is (out, in, height, width).
    shape: tuple[int | str, ...]
    #: Each library's name for the layer and, after a space, for its norm. One name in torch stands for `.0` and `.1`.
    keras: str
    timm: str
    torchvision: str = ""
    bias: bool = False
    #: Whether it is part of the classifier head.
    top: bool = False
    #: Whether its input is compared between models. No library may have padded that input yet.
    probe: bool = False
    #: Its weight's layout in each library, where that is not the usual one.
    layouts: tuple[str, str, str] | None = None
    #: False if Keras's norm has no gamma.
    gamma: bool = True


def rounded_width(width: float) -> int:
    """To a multiple of 8, and by less than a tenth downwards, as MobileNets and EfficientNets do."""
    nearest = max(8, int(width + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * width else nearest


def name_of(unit: Unit) -> str:
    return unit.keras.partition(" ")[0]


def has_norm(unit: Unit) -> bool:
    return " " in unit.keras


def kind_of(unit: Unit) -> str:
    """Name the unit's kind. Units of one kind share their rules."""
    kind = f"{unit.form}_{unit.bias}_{has_norm(unit)}_{unit.gamma}"
    return f"{kind}_{re.sub(r'[^A-Za-z0-9]', '_', name_of(unit))}" if unit.layouts else kind


def layer_of(unit: Unit) -> Layer:
    shape, vector = unit.shape, unit.shape[:1]
    tensors = dict.fromkeys(_VECTORS[unit.form], vector) if unit.form in _VECTORS else {"weight": shape}
    if unit.form == "separable":
        tensors = {"depthwise": (shape[1], 1, *shape[2:]), "weight": (*shape[:2], 1, 1)}
    if unit.bias:
        tensors["bias"] = vector
    if has_norm(unit):
        tensors |= dict.fromkeys(_BATCH_NORM, vector)
    return Layer(name_of(unit), kind_of(unit), tensors, part="top" if unit.top else None)


def modules_of(unit: Unit, library: str) -> dict[str, str]:
    """Return the names that the unit's rules use: its `first` module, the one with the weight (`at`) and its `norm`."""
    names = getattr(unit, library).split()
    if has_norm(unit) and len(names) == 1:
        names = [f"{names[0]}.0", f"{names[0]}.1"]
    weighted = names[-2] if has_norm(unit) else names[-1]
    return {"first": names[0], "at": weighted, "norm": names[-1]}


def rules_for(unit: Unit, library: str) -> Iterator[Rule]:
    layer, is_keras = f"{{{kind_of(unit)}}}", library == LIBRARIES[0]
    spelling = KERAS if is_keras else TORCH
    if unit.form == "layer_norm":
        yield from spelling.layer_norm(layer, "{at}")
    elif unit.form == "scale":
        stored = {"keras": ("{at}/gamma", ""), "timm": ("{at}", ""), "torchvision": ("{at}", "c -> c 1 1")}
        yield Map(f"{layer}.gamma", *stored[library])
    elif unit.form != "batch_norm":
        yield from _weight_rules(unit, layer, library)
    if unit.form == "batch_norm" or has_norm(unit):
        yield from spelling.batch_norm(layer, "{norm}", gamma=unit.gamma or not is_keras)
        if is_keras and not unit.gamma:
            yield Absent(f"{layer}.gamma", 1, fold_gamma())


def _weight_rules(unit: Unit, layer: str, library: str) -> Iterator[Rule]:
    is_keras = library == LIBRARIES[0]
    layout = TF_LAYOUTS.get(unit.form, TF_LAYOUTS["conv"]) if is_keras else ""
    if unit.layouts:
        layout = unit.layouts[LIBRARIES.index(library)]
    if unit.form == "separable" and is_keras:
        yield Map(f"{layer}.depthwise", "{at}/depthwise_kernel", TF_LAYOUTS["depthwise"])
    elif unit.form == "separable":
        yield Map(f"{layer}.depthwise", "{first}.weight")
    kernel = "pointwise_kernel" if unit.form == "separable" else "kernel"
    yield Map(f"{layer}.weight", f"{{at}}/{kernel}" if is_keras else "{at}.weight", layout)
    if unit.bias:
        yield Map(f"{layer}.bias", "{at}/bias" if is_keras else "{at}.bias")
