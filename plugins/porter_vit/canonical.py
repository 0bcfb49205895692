"""The canonical Vision Transformer, with Q, K and V apart."""

import math
from collections.abc import Iterator

from porter.plugin import Layer, PorterError, Probe, Settings

STEPS = ("norm1", "q", "k", "v", "proj", "norm2", "fc1", "fc2")
_SIZES = {"fc1": ("hidden", "width"), "fc2": ("width", "hidden")}
#: By width, the heads of the released models in which one is not 64 wide: huge, giant and gigantic.
_WIDER_HEADS = {1280: 16, 1408: 16, 1664: 16}


def _block() -> dict[str, tuple[str, ...]]:
    tensors: dict[str, tuple[str, ...]] = {}
    for step in STEPS:
        if step.startswith("norm"):
            tensors |= {f"{step}.gamma": ("width",), f"{step}.beta": ("width",)}
        else:
            shape = _SIZES.get(step, ("width", "width"))
            tensors |= {f"{step}.weight": shape, f"{step}.bias": shape[:1]}
    return tensors


def layers(settings: Settings) -> Iterator[Layer]:
    tokens: dict[str, tuple[int | str, ...]] = {"class": (1, 1, "width"), "positions": (1, "tokens", "width")}
    yield Layer("embed", "embedding", {"weight": ("width", 3, "patch", "patch"), "bias": ("width",), **tokens})
    block = _block()
    for number in range(settings["depth"]):
        yield Layer(f"blocks.{number}", "block", block)
    yield Layer("norm", "norm", {"gamma": ("width",), "beta": ("width",)})
    yield Layer("head", "head", {"weight": ("classes", "width"), "bias": ("classes",)}, part="top")


def probes(settings: Settings) -> Iterator[Probe]:
    yield from (Probe("patches"), Probe("tokens"))
    for number in range(settings["depth"]):
        yield from (Probe(f"blocks.{number}.{step}") for step in STEPS)
        yield Probe(f"blocks.{number}")
    yield Probe("norm")
    yield Probe("logits" if settings["top"] else "features", output=True, stand_in=None if settings["top"] else "norm")


def image_size(settings: Settings) -> tuple[int, int]:
    side = math.isqrt(settings["tokens"] - 1) * settings["patch"]
    return side, side


def usual_heads(settings: Settings) -> Settings:
    width = settings["width"]
    heads = _WIDER_HEADS.get(width, max(width // 64, 1))
    while width % heads:
        heads -= 1
    return {"head_width": width // heads}


def head_width(field: str, heads: object, settings: Settings) -> int:
    """Compute the width of an attention head from the number of heads in a config."""
    width: int = settings["width"]
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise PorterError(f"has {field}={heads} in its config, which does not divide its width of {width}. Correct it.")
    return width // heads
