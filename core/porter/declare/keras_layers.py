"""Keras's tensor names and layouts, and the names that it gives to unnamed layers."""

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
    """A tensor of an automatically numbered layer. `role` is empty for the keys of a reference."""

    name: str
    number: int
    role: str


class KerasSpelling(Spelling):
    @staticmethod
    def numbered(kind: str, number: int) -> str:
        """Return the name that Keras gives a layer in a fresh process: conv2d, conv2d_1, conv2d_2."""
        return f"{kind}_{number}" if number else kind

    def standardise(
        self,
        listing: Listing,
        *,
        channels: Mapping[str, Sequence[int]] | None = None,
        orders: Iterable[Order] = (),
        head: str = "predictions",
    ) -> dict[str, str]:
        """Map the names that an older Keras or another process gave the tensors to the current ones.

        `channels` is for layers that Keras numbers: for each kind, the length of each layer's last axis, in the order
        of creation. `orders` is for files that have positions in place of names: one for each size. `head` is the name
        there of a single dense layer beyond those in the order.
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
    """Group the matching tensors by the scope of their nested model, and then by kind of layer."""
    scopes: dict[str, dict[str, list[_Numbered]]] = collections.defaultdict(dict)
    for name in listing.shapes:
        if found := pattern.fullmatch(name):
            scope, kind, number, role = found.groups("")
            scopes[scope].setdefault(kind, []).append(_Numbered(name, int(number or 0), role))
    return scopes


def _from_positions(listing: Listing, orders: Iterable[Order], head: str) -> dict[str, str]:
    """Name the layers of a Keras 2 .weights.h5, which has only positions: `#conv2d_3` is the fourth convolution."""
    scopes = _grouped(listing, _BY_POSITION)
    if not scopes:
        return {}
    largest_first = sorted(orders, key=lambda order: sum(map(len, order.values())), reverse=True)
    renamed = {}
    for scope, kinds in scopes.items():
        counts = collections.Counter({kind: len({tensor.number for tensor in kinds[kind]}) for kind in kinds})
        order = _best_order(largest_first, counts)
        for kind, tensors in kinds.items():
            layers = list(order.get(kind, ()))
            # Of several dense layers on top, none is the library's own head.
            if order and kind == "dense" and counts[kind] == len(layers) + 1:
                layers.append(head)
            for name, number, role in tensors:
                if number < len(layers):
                    renamed[name] = scope + layers[number] + role
    return renamed


def _best_order(largest_first: Sequence[Order], counts: Mapping[str, int]) -> Order:
    """Pick the largest order for which the file has enough layers, or else the smallest, to report what is missing."""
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
    """Find the number of the network's first layer of a kind, as the offset at which channel counts fit best."""

    def fit(first: int) -> int:
        return sum(actual.get(first + offset) == count for offset, count in enumerate(expected))

    return max(sorted({0, 1, *actual}), key=fit)


KERAS = KerasSpelling(
    "/", {"weight": "kernel", "depthwise weight": "kernel", "bias": "bias", **TF_NORM_NAMES}, TF_LAYOUTS
)
