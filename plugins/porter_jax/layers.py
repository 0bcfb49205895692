"""Which of porter's kinds of layer each of Flax's modules is, and how it lays out its weights."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from porter.plugin import Call, Slot, gate_roles

_KINDS = {
    "Conv": "conv", "ConvTranspose": "conv_transpose", "Embed": "embedding", "BatchNorm": "batch_norm",
    "LayerNorm": "layer_norm", "RMSNorm": "layer_norm", "GroupNorm": "group_norm", "InstanceNorm": "group_norm",
    "PReLU": "prelu",
}  # fmt: skip
_CELLS = {"LSTMCell": "lstm", "OptimizedLSTMCell": "lstm", "GRUCell": "gru"}
_GATES = {"lstm": "ifgo", "gru": "rzn"}
_NORM_ROLES = {"scale": "gamma", "bias": "beta", "mean": "mean", "var": "variance"}
#: What a dense layer may do besides its product.
_PLUMBING = {"transpose", "reshape", "broadcast_in_dim", "convert_element_type", "add", "squeeze"}
Array = np.ndarray[Any, Any]


class Description(NamedTuple):
    label: str
    kind: str
    config: Mapping[str, object]


def _flax_class(module: object) -> str:
    return next((kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("flax.")), "")


def describe(module: Any) -> Description:
    """A dense layer is not told by its class, but by its equations."""
    own, config = _flax_class(module), dict[str, object]()
    kind = _KINDS.get(own, "other")
    if own == "RNN" and _flax_class(module.cell) in _CELLS:
        kind, config["functions"] = _CELLS[_flax_class(module.cell)], ("tanh", "sigmoid")
    if kind == "conv_transpose":
        config["is_flipped"] = not module.transpose_kernel
    for name in ("epsilon", "eps"):
        if isinstance(getattr(module, name, None), float):
            config["epsilon"] = getattr(module, name)
    return Description(type(module).__name__, kind, config)


def config_of(kind: str, equations: Iterable[Any]) -> dict[str, object]:
    by_name = {equation.primitive.name: equation.params for equation in equations}
    if kind == "conv":
        options = by_name["conv_general_dilated"]
        stated = {"stride": "window_strides", "dilation": "rhs_dilation", "groups": "feature_group_count"}
        return {name: options[own] for name, own in stated.items()}
    if kind == "batch_norm":
        return {"training": "reduce_sum" in by_name}
    return {"draws": True} if "random_bits" in by_name else {}


class Product(NamedTuple):
    """How a dense layer uses the axes of its kernel."""

    shape: tuple[int, ...]
    summed: tuple[int, ...]

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.summed]

    def flat(self, values: Array, axes: Iterable[int]) -> Array:
        """Join the last axes of an input or a result, if they are these axes of the kernel."""
        sizes = tuple(self.shape[axis] for axis in axes)
        return values.reshape(*values.shape[: -len(sizes)], -1) if values.shape[-len(sizes) :] == sizes else values


def product_in(equations: Iterable[Any], weights: Mapping[str, Array]) -> Product | None:
    """If the equations only multiply by a kernel, and perhaps add a bias, say how."""
    others = [equation for equation in equations if equation.primitive.name not in _PLUMBING]
    if len(others) != 1 or others[0].primitive.name != "dot_general" or not 0 < len(weights) <= 2:
        return None
    kernel, *biases = sorted(weights.values(), key=lambda values: -values.size)
    summed, batched = others[0].params["dimension_numbers"]
    shapes = [atom.aval.shape for atom in others[0].invars]
    if kernel.shape not in shapes or any(batched) or kernel.ndim < 2:
        return None
    side = 1 if shapes[1] == kernel.shape else 0
    # The summed axes go in the order in which the input has them.
    product = Product(kernel.shape, tuple(own for _, own in sorted(zip(summed[1 - side], summed[side], strict=True))))
    width = np.prod([kernel.shape[axis] for axis in product.kept])
    return product if product.summed and product.kept and all(bias.size == width for bias in biases) else None


def _dense_slot(call: Call, name: str, product: Product) -> Slot:
    shape = call.weights[name].shape
    axes = {f"a{axis}": size for axis, size in enumerate(shape)}
    if shape != product.shape:
        return Slot(name, ("bias",), f"({' '.join(axes)}) -> {' '.join(axes)}", axes)
    kept, summed = (" ".join(f"a{axis}" for axis in side) for side in (product.kept, product.summed))
    if len(shape) == 2:
        return Slot(name, ("weight",), "o i -> i o" if product.summed == (0,) else "")
    return Slot(name, ("weight",), f"({kept}) ({summed}) -> {' '.join(axes)}", axes)


def _recurrent_slot(call: Call, name: str) -> Slot | None:
    """A cell has one matrix for all gates or one for each. An LSTM's only bias counts as that of its input."""
    found = re.search(r"(?:dense_([ih])|([ih])([a-z])_?)\.(kernel|bias)$", name)
    if not found:
        return None
    side, gates, is_bias = found[1] or found[2], found[3] or _GATES[call.kind], found[4] == "bias"
    part = f"bias_{'i' if call.kind == 'lstm' else side}h" if is_bias else f"weight_{side}h"
    stack, merged = ("g ", "(g o)") if len(gates) > 1 else ("", "o")
    layout = f"{stack}o -> {merged}" if is_bias else f"{stack}o i -> i {merged}"
    return Slot(name, gate_roles((part,), gates, backward=False), layout)


def find_slot(call: Call, name: str) -> Slot | None:
    short, rank = name.rpartition(".")[2], call.weights[name].ndim
    window = " ".join(f"w{axis}" for axis in range(rank - 2))
    if call.kind == "dense":
        return _dense_slot(call, name, call.handle.product)
    if call.kind in _GATES:
        return _recurrent_slot(call, name)
    if call.kind.endswith("_norm"):
        return Slot(name, (_NORM_ROLES[short],)) if short in _NORM_ROLES else None
    if call.config.get("is_flipped") and short == "kernel":
        return Slot(name, ("weight",), f"i o {window} -> {window} i o", flipped=tuple(range(rank - 2)))
    if call.kind.startswith("conv") and short == "kernel":
        return Slot(name, ("weight",), f"o i {window} -> {window} i o")
    if call.kind == "prelu":
        return Slot(name, ("weight",), "1 -> ") if not rank else Slot(name, ("weight",))
    role = {"embedding": "weight", "bias": "bias"}.get(short)
    return Slot(name, (role,)) if role and call.kind not in ("other", "op") else None
