"""The canonical ResNet. A unit is a convolution and its norm, named as torchvision names the convolution."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from porter.plugin import Layer, Probe, Settings

from .structure import BLOCKS, blocks


class Place(NamedTuple):
    stage: int
    position: int
    #: 1 to 3 for a convolution, 0 for the shortcut, None for the block itself.
    unit: int | None


def block_name(stage: int, position: int) -> str:
    return f"layer{stage}.{position}"


def place(name: str) -> Place | None:
    """Parse a name into its position among the residual blocks. Return None for the stem and the head."""
    if not name.startswith("layer"):
        return None
    stage, position, *unit = name.removeprefix("layer").split(".")
    if not unit:
        return Place(int(stage), int(position), None)
    return Place(int(stage), int(position), 0 if unit == ["shortcut"] else int(unit[0].removeprefix("conv")))


def has_relu(name: str, settings: Settings) -> bool:
    at = place(name)
    return at is None or at.unit in ((1, 2) if settings["depth"] >= 50 else (1,))


def ends_stage(at: Place, settings: Settings) -> bool:
    return at.position == BLOCKS[settings["depth"]][at.stage - 1] - 1


def _unit(name: str, fan_out: int, fan_in: int, size: int) -> Layer:
    vectors = dict.fromkeys(("bias", "gamma", "beta", "mean", "variance"), (fan_out,))
    return Layer(name, "unit", {"weight": (fan_out, fan_in, size, size), **vectors})


def _blocks(depth: int) -> Iterator[tuple[str, list[Layer]]]:
    channels = 64
    for stage, position in blocks(depth):
        name, width = block_name(stage, position), 32 << stage
        out = 4 * width if depth >= 50 else width
        if depth >= 50:
            shapes = [(width, channels, 1), (width, width, 3), (out, width, 1)]
        else:
            shapes = [(width, channels, 3), (width, width, 3)]
        units = [_unit(f"{name}.conv{number}", *shape) for number, shape in enumerate(shapes, 1)]
        if channels != out:
            units.append(_unit(f"{name}.shortcut", out, channels, 1))
        yield name, units
        channels = out


def layers(settings: Settings) -> Iterator[Layer]:
    yield _unit("conv1", 64, 3, 7)
    for _, units in _blocks(settings["depth"]):
        yield from units
    features = 2048 if settings["depth"] >= 50 else 512
    yield Layer("fc", "dense", {"weight": ("classes", features), "bias": ("classes",)}, part="top")


def probes(settings: Settings) -> Iterator[Probe]:
    yield from (Probe("conv1"), Probe("pool"))
    for name, units in _blocks(settings["depth"]):
        yield from (Probe(unit.name) for unit in units)
        yield Probe(name)
    yield Probe("features", output=not settings["top"], vector="features", stand_in=name)
    yield Probe("logits", output=True, part="top", vector="classes")


def sample(layer: Layer, settings: Settings, random: Any) -> Mapping[str, ArrayLike]:
    shape = tuple(map(int, layer.tensors["weight"]))
    weight = random.uniform(-1, 1, shape) * math.sqrt(3 / math.prod(shape[1:]))
    if layer.kind == "dense":
        return {"weight": weight, "bias": random.uniform(-0.2, 0.2, shape[0])}
    # Uneven channel scales spread the variances, so that epsilon matters.
    scale = random.uniform(0.1, 1, shape[0])
    pixel_gain = settings["preprocess"]["std"][0] / 60 if layer.name == "conv1" else 1
    # Small gains at the ends of branches keep the sums near 1.
    gain = 1 if "shortcut" in layer.name else 0.25
    if has_relu(layer.name, settings):
        gain = 1.3
    return {
        "weight": weight * scale[:, None, None, None] * pixel_gain,
        "bias": random.uniform(-0.3, 0.3, shape[0]) * scale,
        "gamma": random.uniform(0.5, 1.5, shape[0]) * gain,
        "beta": random.uniform(-0.2, 0.2, shape[0]),
        "mean": random.uniform(-0.3, 0.3, shape[0]) * scale,
        "variance": random.uniform(0.7, 1.7, shape[0]) * scale**2,
    }
