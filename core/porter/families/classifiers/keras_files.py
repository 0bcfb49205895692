"""The ways in which Keras has named an application's layers, and what a stored config says about it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from porter.declare.keras_layers import KERAS, Order
from porter.declare.layers import Settings
from porter.declare.listing import Listing
from porter.families.classifiers.sizes import Sizes
from porter.families.classifiers.units import Unit, has_norm, name_of
from porter.frameworks.keras import ends

_CLASSES = {
    "conv": "conv2d", "depthwise": "depthwise_conv2d", "separable": "separable_conv2d", "dense": "dense",
    "batch_norm": "batch_normalization", "layer_norm": "layer_normalization", "scale": "layer_scale",
}  # fmt: skip
_NUMBERED = re.compile(r"(conv2d|batch_normalization)(?:_(\d+))?")
#: The most parts that Keras 2 gave a layer's name: expanded_conv/squeeze_excite/Conv.
_MOST_PARTS = 3
_STRIDE = 32


def plain(name: str) -> str:
    """Normalise a layer's name, so that Keras 2's `Conv/BatchNorm` equals Keras 3's `conv_bn`."""
    return name.replace("/BatchNorm", "/bn").replace("/", "_").lower()


def _layers(unit: Unit) -> Iterator[tuple[str, str, int | str]]:
    """Yield the class, the name and the output channels of each Keras layer in the unit."""
    is_conv = unit.layouts and len(unit.layouts[0].partition("->")[2].split()) == 4 and "(" not in unit.layouts[0]
    kind = _CLASSES["conv" if is_conv else "dense" if unit.layouts else unit.form]
    yield kind, name_of(unit), unit.shape[0]
    if has_norm(unit):
        yield _CLASSES["batch_norm"], unit.keras.split()[1], unit.shape[0]


class KerasFiles:
    def __init__(self, sizes: Sizes, renames: Mapping[str, str]) -> None:
        self._sizes = sizes
        self._renames = renames

    @cached_property
    def _own_names(self) -> dict[str, str]:
        units = (unit for size in self._sizes.sizes for unit in self._sizes.units(size).values())
        return {plain(name): name for unit in units for name in unit.keras.split()}

    @cached_property
    def _channels(self) -> dict[str, list[int]]:
        """The output channels of the automatically numbered layers, by kind and in order of creation."""
        numbered: dict[str, dict[int, int]] = {}
        for unit in self._sizes.units(self._sizes.sizes[0]).values():
            for _, name, channels in _layers(unit):
                if found := _NUMBERED.fullmatch(name):
                    numbered.setdefault(found[1], {})[int(found[2] or 0)] = int(channels)
        return {kind: [layers[number] for number in sorted(layers)] for kind, layers in numbered.items()}

    def _orders(self) -> Iterator[Order]:
        for size in self._sizes.sizes:
            for with_top in (True, False):
                order: dict[str, list[str]] = {}
                for unit in self._sizes.units(size).values():
                    if "/" in unit.keras or (unit.top and not with_top):
                        continue
                    for kind, name, _ in _layers(unit):
                        order.setdefault(kind, []).append(name)
                yield order

    def _respelled(self, name: str) -> str:
        *parts, role = name.split("/")
        for count in range(min(len(parts), _MOST_PARTS), 0, -1):
            if own := self._own_names.get(plain("/".join(parts[-count:]))):
                return "/".join([*parts[:-count], own, role])
        return name

    def standardise(self, listing: Listing) -> dict[str, str]:
        """Implement `Flavour.standardise`: map the file's names to those of the current Keras application."""
        first = {name: renamed(name, self._renames) for name in listing.shapes}
        shapes = {first[name]: shape for name, shape in listing.shapes.items()}
        second = KERAS.standardise(replace(listing, shapes=shapes), channels=self._channels, orders=self._orders())
        return {name: self._respelled(second.get(new, new)) for name, new in first.items()}

    def stated(self, listing: Listing, settings: Settings) -> dict[str, Any]:
        """Read the traits and the preprocessing from a saved model's config."""
        if "class_name" not in listing.config:
            return {}
        found: dict[str, Any] = {}
        own = [name for unit in self._sizes.units(settings).values() if not unit.top for name in unit.keras.split()]
        norms = Counter(config["epsilon"] for config in listing.keras_layers("BatchNormalization").values())
        if norms and "epsilon" in settings:
            found["epsilon"] = float(f"{norms.most_common(1)[0][0]:.6g}")
        if "padding" in settings:
            found["padding"] = _padding(listing)
        if pooling := self._pooling(listing, set(own)):
            found["pooling"] = pooling
        if preprocess := ends.stated_preprocessing(listing):
            found["preprocess"] = preprocess
        return found

    def _pooling(self, listing: Listing, own: set[str]) -> str | None:
        """Find the global pooling after the last convolution, and so not that of a squeeze-and-excitation block."""
        kinds = ends.kinds_after_last(listing.config, lambda name: self._is_own_convolution(name, own))
        if kinds is None:
            return None
        pooling = {"GlobalAveragePooling2D": "avg", "GlobalMaxPooling2D": "max"}
        return next((pooling[kind] for kind in kinds if kind in pooling), "none")

    def _is_own_convolution(self, name: str, own: set[str]) -> bool:
        name = self._respelled(renamed(f"{name}/kernel", self._renames)).removesuffix("/kernel")
        return name in own and "norm" not in name


def renamed(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _padding(listing: Listing) -> str:
    """Infer the padding mode. Keras pads like `same` at the input size it was built for, or else only at the end."""
    layers = listing.keras_layers("ZeroPadding2D")
    sides = [side for name, config in layers.items() if "pad" in name for side in config["padding"] if any(side)]
    sizes = [config.get("batch_shape") or config.get("batch_input_shape") for config in listing.keras_layers().values()]
    lengths = [length for size in sizes if size for length in size[1:3] if length]
    if all(start == end for start, end in sides):
        return "symmetric" if sides and not lengths else "same"
    if any(start == end for start, end in sides):
        return "same"
    is_resized = any(listing.keras_layers(kind) for kind in ("Resizing", "CenterCrop", "RandomCrop", "UpSampling2D"))
    return "same" if lengths and not is_resized and not any(length % _STRIDE for length in lengths) else "end"
