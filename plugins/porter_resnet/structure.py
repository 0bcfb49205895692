"""ResNet's blocks, and where each family puts its strides."""

from collections.abc import Iterator
from typing import Any

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


def blocks(depth: int) -> Iterator[tuple[int, int]]:
    """(stage from 1, position from 0)"""
    return ((stage, position) for stage, count in enumerate(BLOCKS[depth], 1) for position in range(count))


def strides(settings: Any, stage: int, position: int) -> tuple[int, int]:
    """Those of a block's first two convolutions. Its shortcut has their product."""
    if settings["stride"] == "last":
        halves = stage < 4 and position == BLOCKS[settings["depth"]][stage - 1] - 1
    else:
        halves = stage > 1 and position == 0
    if not halves:
        return 1, 1
    return (2, 1) if settings["stride"] == "1x1" or settings["depth"] < 50 else (1, 2)
