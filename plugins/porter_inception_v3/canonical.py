"""The canonical InceptionV3. A unit is a convolution and its norm, under torchvision's name."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from porter.plugin import Layer, Probe, Settings


class Unit(NamedTuple):
    name: str
    #: Its scope in slim, within its block.
    scope: str
    shape: tuple[int, int, int, int]


def _branch(number: int, channels: int, *steps: tuple[str, str, int, int, int]) -> Iterator[Unit]:
    """Each step is (name, slim's scope, channels out, height, width), and feeds the next."""
    for name, scope, out, height, width in steps:
        yield Unit(name, f"Branch_{number}/Conv2d_{scope}", (out, channels, height, width))
        channels = out


def _a(channels: int, pooled: int) -> Iterator[Unit]:
    yield from _branch(0, channels, ("branch1x1", "0a_1x1", 64, 1, 1))
    yield from _branch(1, channels, ("branch5x5_1", "0a_1x1", 48, 1, 1), ("branch5x5_2", "0b_5x5", 64, 5, 5))
    yield from _branch(
        2, channels,
        ("branch3x3dbl_1", "0a_1x1", 64, 1, 1), ("branch3x3dbl_2", "0b_3x3", 96, 3, 3),
        ("branch3x3dbl_3", "0c_3x3", 96, 3, 3),
    )  # fmt: skip
    yield from _branch(3, channels, ("branch_pool", "0b_1x1", pooled, 1, 1))


def _b() -> Iterator[Unit]:
    yield from _branch(0, 288, ("branch3x3", "1a_1x1", 384, 3, 3))
    yield from _branch(
        1, 288,
        ("branch3x3dbl_1", "0a_1x1", 64, 1, 1), ("branch3x3dbl_2", "0b_3x3", 96, 3, 3),
        ("branch3x3dbl_3", "1a_1x1", 96, 3, 3),
    )  # fmt: skip


def _c(inner: int) -> Iterator[Unit]:
    yield from _branch(0, 768, ("branch1x1", "0a_1x1", 192, 1, 1))
    yield from _branch(
        1, 768,
        ("branch7x7_1", "0a_1x1", inner, 1, 1), ("branch7x7_2", "0b_1x7", inner, 1, 7),
        ("branch7x7_3", "0c_7x1", 192, 7, 1),
    )  # fmt: skip
    yield from _branch(
        2, 768,
        ("branch7x7dbl_1", "0a_1x1", inner, 1, 1), ("branch7x7dbl_2", "0b_7x1", inner, 7, 1),
        ("branch7x7dbl_3", "0c_1x7", inner, 1, 7), ("branch7x7dbl_4", "0d_7x1", inner, 7, 1),
        ("branch7x7dbl_5", "0e_1x7", 192, 1, 7),
    )  # fmt: skip
    yield from _branch(3, 768, ("branch_pool", "0b_1x1", 192, 1, 1))


def _d() -> Iterator[Unit]:
    yield from _branch(0, 768, ("branch3x3_1", "0a_1x1", 192, 1, 1), ("branch3x3_2", "1a_3x3", 320, 3, 3))
    yield from _branch(
        1, 768,
        ("branch7x7x3_1", "0a_1x1", 192, 1, 1), ("branch7x7x3_2", "0b_1x7", 192, 1, 7),
        ("branch7x7x3_3", "0c_7x1", 192, 7, 1), ("branch7x7x3_4", "1a_3x3", 192, 3, 3),
    )  # fmt: skip


def _e(channels: int, tall: str) -> Iterator[Unit]:
    yield from _branch(0, channels, ("branch1x1", "0a_1x1", 320, 1, 1))
    yield from _branch(
        1, channels,
        ("branch3x3_1", "0a_1x1", 384, 1, 1), ("branch3x3_2a", "0b_1x3", 384, 1, 3), ("branch3x3_2b", tall, 384, 3, 1),
    )  # fmt: skip
    yield from _branch(
        2, channels,
        ("branch3x3dbl_1", "0a_1x1", 448, 1, 1), ("branch3x3dbl_2", "0b_3x3", 384, 3, 3),
        ("branch3x3dbl_3a", "0c_1x3", 384, 1, 3), ("branch3x3dbl_3b", "0d_3x1", 384, 3, 1),
    )  # fmt: skip
    yield from _branch(3, channels, ("branch_pool", "0b_1x1", 192, 1, 1))


_STEM = {
    "Conv2d_1a_3x3": (32, 3, 3, 3), "Conv2d_2a_3x3": (32, 32, 3, 3), "Conv2d_2b_3x3": (64, 32, 3, 3),
    "Conv2d_3b_1x1": (80, 64, 1, 1), "Conv2d_4a_3x3": (192, 80, 3, 3),
}  # fmt: skip
#: The pool that follows a unit of the stem, under slim's name.
POOLS = {"Conv2d_2b_3x3": "MaxPool_3a_3x3", "Conv2d_4a_3x3": "MaxPool_5a_3x3"}
BLOCKS = {
    "Mixed_5b": list(_a(192, 32)), "Mixed_5c": list(_a(256, 64)), "Mixed_5d": list(_a(288, 64)), "Mixed_6a": list(_b()),
    "Mixed_6b": list(_c(128)), "Mixed_6c": list(_c(160)), "Mixed_6d": list(_c(160)), "Mixed_6e": list(_c(192)),
    "Mixed_7a": list(_d()), "Mixed_7b": list(_e(1280, "0b_3x1")), "Mixed_7c": list(_e(2048, "0c_3x1")),
}  # fmt: skip
_ODD_SCOPES = {"Mixed_5c.branch5x5_1": "Branch_1/Conv2d_0b_1x1", "Mixed_5c.branch5x5_2": "Branch_1/Conv_1_0c_5x5"}
AUX_UNITS = [
    Unit("AuxLogits.conv0", "AuxLogits/Conv2d_1b_1x1", (128, 768, 1, 1)),
    Unit("AuxLogits.conv1", "AuxLogits/Conv2d_2a_5x5", (768, 128, 5, 5)),
]


@cache
def units() -> list[Unit]:
    """List the 94 units with their full names, in the order in which Keras creates and numbers them."""
    found = [Unit(name, name, shape) for name, shape in _STEM.items()]
    for block, members in BLOCKS.items():
        for unit in members:
            name = f"{block}.{unit.name}"
            found.append(Unit(name, f"{block}/{_ODD_SCOPES.get(name, unit.scope)}", unit.shape))
    return found


def layers(_: Settings) -> Iterator[Layer]:
    for unit in [*units(), *AUX_UNITS]:
        vectors = dict.fromkeys(("gamma", "beta", "mean", "variance"), unit.shape[:1])
        yield Layer(unit.name, "unit", {"weight": unit.shape, **vectors}, "aux" if unit in AUX_UNITS else None)
    # Fine-tuning often replaces the classifier and leaves the auxiliary one as it was.
    yield Layer("AuxLogits.fc", "dense", {"weight": ("aux_classes", 768), "bias": ("aux_classes",)}, "aux")
    yield Layer("fc", "dense", {"weight": ("classes", 2048), "bias": ("classes",)}, "top")


def probes(settings: Settings) -> Iterator[Probe]:
    for name in _STEM:
        yield Probe(name)
        if name in POOLS:
            yield Probe(POOLS[name])
    for block, members in BLOCKS.items():
        yield from (Probe(f"{block}.{unit.name}") for unit in members)
        yield Probe(block)
    yield Probe("features", output=not settings["top"], vector="features", stand_in="Mixed_7c")
    yield Probe("logits", output=True, part="top", vector="classes")
    yield from (Probe(unit.name, part="aux") for unit in AUX_UNITS)
    yield Probe("aux_logits", part="aux", vector="aux_classes")
