"""What convolutions and pools share: a window, and how the input is padded for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from porter.jobs.translate.identifiers import Expression, call, literal
from porter.jobs.translate.values import Length

Pads = Sequence[tuple[int, int]]


def channel_axis(settings: Mapping[str, Any]) -> int:
    return 1 if settings.get("data_format") == "channels_first" else -1


def padded(x: object, pads: Sequence[Sequence[Length]], value: object = None) -> str:
    """Write an `F.pad` call. `pads` has a (before, after) pair for each of the last axes."""
    flat = [side for pair in reversed(pads) for side in pair]
    while flat[-2:] == [0, 0]:
        del flat[-2:]
    return call("F.pad", Expression(x), flat, value=value) if flat else str(x)


@dataclass(frozen=True)
class Window:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    #: valid, same or causal, or how much goes before and after each axis.
    padding: str | Pads

    @classmethod
    def of(cls, settings: Mapping[str, Any], size: Sequence[int]) -> "Window":
        def each(value: Any) -> tuple[int, ...]:
            return tuple(int(item) for item in np.broadcast_to(value, len(size)))

        strides, dilation = settings.get("strides") or size, settings.get("dilation_rate", 1)
        return cls(each(size), each(strides), each(dilation), settings["padding"])

    @property
    def reach(self) -> tuple[int, ...]:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation, strict=True))

    @property
    def pads(self) -> Pads | None:
        """The padding before and after each axis, or None if it depends on the input's size."""
        if self.padding == "valid":
            return [(0, 0)] * len(self.size)
        if self.padding == "causal":
            return [(reach - 1, 0) for reach in self.reach]
        if not isinstance(self.padding, str):
            return self.padding
        if any(stride > 1 and reach > 1 for stride, reach in zip(self.stride, self.reach, strict=True)):
            return None
        return [((reach - 1) // 2, reach // 2) for reach in self.reach]

    @property
    def even_pads(self) -> tuple[int, ...] | None:
        """The value for torch's `padding` argument, or None unless the padding is fixed and symmetric."""
        pads = self.pads
        return tuple(before for before, _ in pads) if pads and all(before == after for before, after in pads) else None

    def padded(self, x: object, value: float | None = None) -> str:
        if self.pads is not None:
            return padded(x, self.pads, value)
        filling = "" if value is None else f", {literal(value)}"
        return f"pad_same({x}, {literal(self.reach)}, {literal(self.stride)}{filling})"
