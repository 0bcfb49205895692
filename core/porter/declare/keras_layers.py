"""Keras's spelling, and the names that its files give to layers that nobody named."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from porter.declare.listing import Listing
from porter.declare.usual_rules import TF_LAYOUTS, TF_NORM_NAMES, Spelling

#: For each kind of layer, as "conv2d", the names of those layers in the order of `model.layers`.
Order = Mapping[str, Sequence[str]]

_BY_POSITION = re.compile(r"(.*/)?#(\w+?)(?:_(\d+))?(/\w+)?")


class _Numbered(NamedTuple):
    """A tensor of a layer that has only a number. A reference's keys have no role."""

    name: str
    number: int
    role: str


class KerasSpelling(Spelling):
    @staticmethod
    def numbered(kind: str, number: int) -> str:
        """What a fresh process calls its layers of a kind: conv2d, conv2d_1, conv2d_2."""
        return f"{kind}_{number}" if number else kind

    def standardise(
        self,
        listing: Listing,
        *,
        channels: Mapping[str, Sequence[int]] | None = None,
        orders: Iterable[Order] = (),
        head: str = "predictions",
    ) -> dict[str, str]:
        """New names for the tensors that an older Keras, or another process, named otherwise.

        `channels` is for layers that Keras numbers: for each kind, the length of each layer's last axis, in the
        order of creation. `orders` is for files that have positions in place of names: one for each size.
        `head` is the name there of a single dense layer beyond those in the order.
        """
        renamed = _from_positions(listing, orders, head)
        if channels:
            renamed |= _renumbered(listing, channels)
        for name in listing.shapes:
            # Keras 3 keeps this role only for separable convolutions.
            layer, _, role = name.rpartition("/")
            if role == "depthwise_kernel" and f"{layer}/pointwise_kernel" not in listing.shapes:
                renamed[name] = renamed.get(name, name).removesuffix(role) + "kernel"
        return renamed


def _grouped(listing: Listing, pattern: re.Pattern[str]) -> dict[str, dict[str, list[_Numbered]]]:
    """By scope, which is that of a nested model, and then by kind."""
    scopes: dict[str, dict[str, list[_Numbered]]] = collections.defaultdict(dict)
    for name in listing.shapes:
        if found := pattern.fullmatch(name):
            scope, kind, number, role = found.groups("")
            scopes[scope].setdefault(kind, []).append(_Numbered(name, int(number or 0), role))
    return scopes


def _from_positions(listing: Listing, orders: Iterable[Order], head: str) -> dict[str, str]:
    """Keras 2's .weights.h5 names no layer, and porter lists the fourth convolution as `#conv2d_3`."""
    scopes = _grouped(listing, _BY_POSITION)
    if not scopes:
        return {}
    largest_first = sorted(orders, key=lambda order: sum(map(len, order.values())), reverse=True)
    renamed = {}
    for scope, kinds in scopes.items():
        counts = collections.Counter({kind: len({tensor.number for tensor in kinds[kind]}) for kind in kinds})
        order = _fitting(largest_first, counts)
        for kind, tensors in kinds.items():
            layers = list(order.get(kind, ()))
            # Of several dense layers on top, none is the library's own head.
            if order and kind == "dense" and counts[kind] == len(layers) + 1:
                layers.append(head)
            for name, number, role in tensors:
                if number < len(layers):
                    renamed[name] = scope + layers[number] + role
    return renamed


def _fitting(largest_first: Sequence[Order], counts: Mapping[str, int]) -> Order:
    """The largest that the file has layers enough for. Else the smallest, so that what is missing can be named."""
    for order in largest_first:
        if all(len(layers) <= counts[kind] for kind, layers in order.items()):
            return order
    return largest_first[-1] if largest_first else {}


def _renumbered(listing: Listing, channels: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Keras numbers layers from a counter that the whole process shares. Undo that."""
    pattern = re.compile(rf"(.*/)?({'|'.join(map(re.escape, channels))})(?:_(\d+))?(/\w+)?")
    renamed = {}
    for scope, kinds in _grouped(listing, pattern).items():
        for kind, tensors in kinds.items():
            actual = {number: listing.shapes[name][-1] for name, number, _ in tensors if listing.shapes[name]}
            first = _first_number(channels[kind], actual)
            for name, number, role in tensors:
                if 0 <= number - first < len(channels[kind]):
                    renamed[name] = scope + KERAS.numbered(kind, number - first) + role
                else:
                    # The user's own layer must not keep a name that one of the network's now has.
                    renamed[name] = f"{scope}own_{kind}_{number}{role}"
    return renamed


def _first_number(expected: Sequence[int], actual: Mapping[int, int]) -> int:
    """The number of the network's first layer of a kind: the one from which the channel counts fit best."""

    def fit(first: int) -> int:
        return sum(actual.get(first + offset) == count for offset, count in enumerate(expected))

    return max(sorted({0, 1, *actual}), key=fit)


KERAS = KerasSpelling(
    "/", {"weight": "kernel", "depthwise weight": "kernel", "bias": "bias", **TF_NORM_NAMES}, TF_LAYOUTS
)
