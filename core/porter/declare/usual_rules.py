"""The rules for the usual layers, as each library stores them.

Each method takes the layer's canonical name, as "{kind}" or "{kind}.inner" or outright, and the library's name for
it if that differs. The canonical tensors are laid out as torch has them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from porter.declare.rules import Map, NormCounter, Rule


@dataclass(frozen=True)
class Spelling:
    """One library's names and layouts for the tensors of a layer."""

    _separator: str
    #: By canonical role, and for a "depthwise weight" and a "counter".
    _names: Mapping[str, str]
    _layouts: Mapping[str, str]

    def conv(self, layer: str, stored: str = "", *, bias: bool = True) -> list[Rule]:
        """Map a convolution's `weight` of (out, in, height, width) and its `bias`."""
        return self._weighted(layer, stored, "weight", "conv", bias)

    def depthwise(self, layer: str, stored: str = "", *, bias: bool = True) -> list[Rule]:
        """Map a depthwise convolution's `weight` of (channels, 1, height, width) and its `bias`."""
        return self._weighted(layer, stored, "depthwise weight", "depthwise", bias)

    def dense(self, layer: str, stored: str = "", *, bias: bool = True, as_conv: bool = False) -> list[Rule]:
        """Map a dense layer's `weight` of (out, in) and its `bias`. `as_conv` stores it as a 1×1 convolution."""
        return self._weighted(layer, stored, "weight", "dense as conv" if as_conv else "dense", bias)

    def batch_norm(self, layer: str, stored: str = "", *, gamma: bool = True) -> list[Rule]:
        """Map `gamma`, `beta`, `mean` and `variance`, and the library's step count if it has one."""
        roles = ("gamma", "beta", "mean", "variance") if gamma else ("beta", "mean", "variance")
        rules = self._vectors(layer, stored, roles)
        if "counter" in self._names:
            rules.append(NormCounter("", self._stored(layer, stored, "counter"), beside=f"{layer}.mean"))
        return rules

    def layer_norm(self, layer: str, stored: str = "", *, beta: bool = True) -> list[Rule]:
        """Map a layer norm's `gamma` and `beta`."""
        return self._vectors(layer, stored, ("gamma", "beta") if beta else ("gamma",))

    def _weighted(self, layer: str, stored: str, name: str, layout: str, bias: bool) -> list[Rule]:
        weight = Map(f"{layer}.weight", self._stored(layer, stored, name), self._layouts.get(layout, ""))
        return [weight, *self._vectors(layer, stored, ("bias",))] if bias else [weight]

    def _vectors(self, layer: str, stored: str, roles: tuple[str, ...]) -> list[Rule]:
        return [Map(f"{layer}.{role}", self._stored(layer, stored, role)) for role in roles]

    def _stored(self, layer: str, stored: str, role: str) -> str:
        return f"{stored or layer}{self._separator}{self._names[role]}"


TF_NORM_NAMES = {"gamma": "gamma", "beta": "beta", "mean": "moving_mean", "variance": "moving_variance"}
TF_LAYOUTS = {
    "conv": "o i h w -> h w i o",
    "depthwise": "c 1 h w -> h w c 1",
    "dense": "o i -> i o",
    "dense as conv": "o i -> 1 1 i o",
}

SLIM = Spelling(
    "/", {"weight": "weights", "depthwise weight": "depthwise_weights", "bias": "biases", **TF_NORM_NAMES}, TF_LAYOUTS
)
TORCH = Spelling(
    ".",
    {
        "weight": "weight",
        "depthwise weight": "weight",
        "bias": "bias",
        "gamma": "weight",
        "beta": "bias",
        "mean": "running_mean",
        "variance": "running_var",
        "counter": "num_batches_tracked",
    },
    {"dense as conv": "o i -> o i 1 1"},
)
