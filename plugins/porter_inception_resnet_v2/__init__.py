"""Inception-ResNet-v2 in Keras and timm."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from porter.plugin import (
    KERAS,
    Architecture,
    Preprocess,
    Settings,
    Twin,
    Unit,
    adapted,
    family,
    hookimpl,
    keras_application,
    timm_arguments,
)

#: Convolutions in a row, each a width and the kernel's height and width. None is a pooling before them.
Branch = Sequence[tuple[int, int, int] | None]

_STEM = {"1a": (32, 3, 3), "2a": (32, 3, 3), "2b": (64, 3, 3), "3b": (80, 1, 1), "4a": (192, 3, 3)}
_BRANCHES: dict[str, list[Branch]] = {
    "mixed_5b": [[(96, 1, 1)], [(48, 1, 1), (64, 5, 5)], [(64, 1, 1), (96, 3, 3), (96, 3, 3)], [None, (64, 1, 1)]],
    "block35": [[(32, 1, 1)], [(32, 1, 1), (32, 3, 3)], [(32, 1, 1), (48, 3, 3), (64, 3, 3)]],
    "mixed_6a": [[(384, 3, 3)], [(256, 1, 1), (256, 3, 3), (384, 3, 3)]],
    "block17": [[(192, 1, 1)], [(128, 1, 1), (160, 1, 7), (192, 7, 1)]],
    "mixed_7a": [[(256, 1, 1), (384, 3, 3)], [(256, 1, 1), (288, 3, 3)], [(256, 1, 1), (288, 3, 3), (320, 3, 3)]],
    "block8": [[(192, 1, 1)], [(192, 1, 1), (224, 1, 3), (256, 3, 1)]],
}
#: Each mixed block, the width after it, and the residual blocks that follow under their names in timm.
_STAGES = (
    ("mixed_5b", 320, "block35", [f"repeat.{number}" for number in range(10)]),
    ("mixed_6a", 1088, "block17", [f"repeat_1.{number}" for number in range(20)]),
    ("mixed_7a", 2080, "block8", [*(f"repeat_2.{number}" for number in range(9)), "block8"]),
)


def _unit(number: int, timm: str, channels: int, step: tuple[int, int, int]) -> Unit:
    keras = " ".join(KERAS.numbered(kind, number) for kind in ("conv2d", "batch_normalization"))
    return Unit("conv", (step[0], channels, *step[1:]), keras, f"{timm}.conv {timm}.bn", gamma=False)


def _branches(kind: str, timm: str, given: int, numbers: Iterator[int]) -> list[Unit]:
    """List a block's units in Keras's order: numbered branch by branch, but furthest from the concatenation first."""
    by_depth = []
    for branch, steps in enumerate(_BRANCHES[kind]):
        channels = given
        for place, step in enumerate(steps):
            if step:
                at = f"{timm}.branch{branch}" + (f".{place}" if len(steps) > 1 else "")
                by_depth.append((place - len(steps), _unit(next(numbers), at, channels, step)))
                channels = step[0]
    return [unit for _, unit in sorted(by_depth, key=lambda pair: pair[0])]


def _units(_: Settings) -> Iterator[Unit]:
    channels, numbers = 3, itertools.count()
    for name, step in _STEM.items():
        yield _unit(next(numbers), f"conv2d_{name}", channels, step)
        channels = step[0]
    for mixed, width, kind, blocks in _STAGES:
        yield from _branches(mixed, mixed, channels, numbers)
        channels, joined = width, sum(step[0] for *_, step in _BRANCHES[kind] if step)
        for number, timm in enumerate(blocks, 1):
            yield from _branches(kind, timm, channels, numbers)
            yield Unit("conv", (width, joined, 1, 1), f"{kind}_{number}_conv", f"{timm}.conv2d", bias=True, probe=True)
    yield Unit(
        "conv", (1536, channels, 1, 1), "conv_7b conv_7b_bn", "conv2d_7b.conv conv2d_7b.bn", probe=True, gamma=False
    )
    yield Unit("dense", ("classes", 1536), "predictions", "classif", bias=True, top=True)


def _keras(settings: Settings) -> Any:
    return keras_application("InceptionResNetV2", settings)


def _timm(settings: Settings) -> Any:
    import timm

    return adapted(timm.create_model("inception_resnet_v2", **timm_arguments(settings)), settings)


inception_resnet_v2 = family(
    "inception_resnet_v2",
    "Inception-ResNet-v2",
    _units,
    keras=Twin(_keras, {"epsilon": 1e-3}, Preprocess.PLUS_MINUS_ONE),
    timm=Twin(_timm, {"epsilon": 1e-3}, Preprocess.PLUS_MINUS_ONE),
    timm_models="(ens_adv_)?inception_resnet_v2",
    min_side=75,
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [inception_resnet_v2]
