"""Keras numbers InceptionV3's layers from a counter that the whole process shares. Undo that."""

import re
from collections.abc import Mapping
from typing import Any

from porter.plugin import Listing, Settings

from . import canonical

_NUMBERED = re.compile(r"(.*/)?(#?)(conv2d|batch_normalization|activation|max_pooling2d|dense)(?:_(\d+))?(/\w+)?")
#: The units' numbers as `model.layers` has them, which is all that Keras 2's .weights.h5 says.
LAYER_ORDER = (
    0, 1, 2, 3, 4, 8, 6, 9, 5, 7, 10, 11, 15, 13, 16, 12, 14, 17, 18, 22, 20, 23, 19, 21, 24, 25, 27, 28, 26, 29,
    34, 35, 31, 36, 32, 37, 30, 33, 38, 39, 44, 45, 41, 46, 42, 47, 40, 43, 48, 49, 54, 55, 51, 56, 52, 57, 50, 53,
    58, 59, 64, 65, 61, 66, 62, 67, 60, 63, 68, 69, 72, 73, 70, 74, 71, 75, 80, 77, 81, 78, 79, 82, 83, 76, 84, 89,
    86, 90, 87, 88, 91, 92, 85, 93,
)  # fmt: skip


def numbered(kind: str, number: int) -> str:
    return f"{kind}_{number}" if number else kind


def _first(kind: str, channels: Mapping[int, int]) -> int:
    """The number of the network's first layer of this kind: the one from which the channel counts fit best."""
    expected = [64, 192, 288, 768] if kind == "max_pooling2d" else [unit.shape[0] for unit in canonical.units()]

    def fit(first: int) -> int:
        return sum(channels.get(first + offset) == count for offset, count in enumerate(expected))

    return max(sorted({0, 1, *channels}), key=fit)


def standardise(listing: Listing) -> dict[str, str]:
    """Takes the keys of a reference too, which have no role."""
    groups: dict[tuple[str, str, str], dict[str, tuple[int, str]]] = {}
    for name in listing.shapes:
        if found := _NUMBERED.fullmatch(name):
            groups.setdefault((found[1] or "", found[2], found[3]), {})[name] = (int(found[4] or 0), found[5] or "")
    renamed: dict[str, str] = {}
    for (scope, by_position, kind), members in groups.items():
        if kind == "dense":
            if by_position and all(number == 0 for number, _ in members.values()):
                renamed |= {name: f"{scope}predictions{role}" for name, (_, role) in members.items()}
            continue
        channels = {number: listing.shapes[name][-1] for name, (number, _) in members.items() if listing.shapes[name]}
        first = 0 if by_position else _first(kind, channels)
        for name, (number, role) in members.items():
            if 0 <= number - first < len(LAYER_ORDER):
                renamed[name] = scope + numbered(kind, LAYER_ORDER[number] if by_position else number - first) + role
            else:
                renamed[name] = f"{scope}own_{kind}_{number}{role}"
    return renamed


def stated(listing: Listing, _: Settings) -> Mapping[str, Any] | None:
    pools = [config for name, config in listing.keras_layers().items() if name.startswith("average_pooling2d")]
    paddings = [pool["padding"] for pool in pools if list(pool.get("pool_size", ())) == [3, 3]]
    return {"pool_padding": "ignored" if paddings[0] == "same" else "counted"} if paddings else None
