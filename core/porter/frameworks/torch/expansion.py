"""Expand a torch module in place: its 16-bit tensors, its casts, and the layers of `quantize_dynamic`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from porter.running.calling import NotSupported, into_model
from porter.running.rounding import Expansion, Precision, RoundedWeight, by_same_calls, coarsest, sixteen_bits_of
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, copied

_NARROW = {torch.float16: Precision.FLOAT16, torch.bfloat16: Precision.BFLOAT16}


class _WithoutNarrowing(TorchDispatchMode):
    """Whatever the model or autocast would make in 16 bits is made in float32."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, function: Any, _: object, positional: Any = (), named: Any = None) -> object:
        named = dict(named or {})
        if named.get("dtype") in _NARROW:
            named["dtype"] = torch.float32
        elif function.overloadpacket is torch.ops.aten.to:
            positional = [
                torch.float32 if isinstance(item, torch.dtype) and item in _NARROW else item for item in positional
            ]
        return into_model(function, *positional, **named)


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Each parameter and buffer once, also those that a state dict leaves out."""
    return {**dict(model.named_buffers()), **dict(model.named_parameters())}


def _is_dynamic_linear(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.ao.nn.quantized.dynamic") and type(module).__name__ == "Linear"


def _quantized_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Raises NotSupported for weights whose real values only the model's own code knows."""
    layers = {name: module for name, module in model.named_modules() if name and _is_dynamic_linear(module)}
    for name, module in model.named_modules():
        is_quantized = ".quantized." in type(module).__module__
        if is_quantized and name not in layers and name.rpartition(".")[0] not in layers:
            raise NotSupported(f"porter cannot expand {name or 'the model'}")
    for name, tensor in named_tensors(model).items():
        is_packed = tensor.ndim > 1 and tensor.element_size() == 1 and tensor.dtype != torch.bool and tensor.max() != 1
        if is_packed or type(tensor.data) is not torch.Tensor:
            raise NotSupported(f"porter cannot expand {name}")
    return layers


def of(model: nn.Module, stated: Precision | None, trace: Callable[[Inputs], Trace]) -> Expansion | None:
    """A float32 model may round in its code, so it is expanded whenever a precision is `stated`."""
    layers = _quantized_layers(model)
    tensors = {name: tensor for name, tensor in named_tensors(model).items() if tensor.is_floating_point()}
    precisions = {name: _precision_of(tensor) for name, tensor in tensors.items()}
    of_layers = [Precision.QUANTIZED if layer.weight().is_quantized else Precision.FLOAT16 for layer in layers.values()]
    precision = coarsest([*precisions.values(), *of_layers])
    if stated is Precision.QUANTIZED and not layers:
        precisions = {name: stated if tensors[name].ndim > 1 else found for name, found in precisions.items()}
    # Small tensors have too few values to show that they were rounded like the others.
    usual = coarsest(found for found in precisions.values() if found is not Precision.QUANTIZED)
    rounded = {
        name: (tensor, found)
        for name, tensor in tensors.items()
        if (found := precisions[name] or _if_it_fits(tensor, usual))
    }
    # Weights that were quantized may be stored in 16 bits.
    meant = stated if stated is Precision.QUANTIZED or not precision else precision
    if meant is None:
        return None
    expansion = _TorchExpansion(model, meant, rounded, layers, trace)
    expansion.is_evident = bool(layers) or any(tensor.dtype in _NARROW for tensor in tensors.values())
    return expansion


def _precision_of(tensor: torch.Tensor) -> Precision | None:
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided or tensor.is_meta:
        return _NARROW.get(tensor.dtype)
    return sixteen_bits_of(tensor.detach().cpu().numpy())


def _if_it_fits(tensor: torch.Tensor, precision: Precision | None) -> Precision | None:
    return (
        precision if precision and torch.equal(tensor, tensor.to(getattr(torch, precision.value)).to(tensor)) else None
    )


def _of_quantized(name: str, at: str, weight: torch.Tensor) -> RoundedWeight:
    if not weight.is_quantized:
        return RoundedWeight.of_floats(name, at, copied(weight), "float16")
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scale, zero = np.asarray(weight.q_scale()), np.asarray(weight.q_zero_point())
    else:
        scale, zero = (
            copied(weight.q_per_channel_scales())[:, None],
            copied(weight.q_per_channel_zero_points())[:, None],
        )
    return RoundedWeight.of_levels(name, at, copied(weight.int_repr()), scale.astype(np.float32), zero)


class _TorchExpansion(Expansion):
    def __init__(
        self,
        model: nn.Module,
        precision: Precision,
        rounded: dict[str, tuple[torch.Tensor, Precision]],
        layers: dict[str, nn.Module],
        trace: Callable[[Inputs], Trace],
    ) -> None:
        self.precision = precision
        self._model, self._rounded, self._layers, self._trace = model, rounded, layers, trace
        self._exact: dict[str, torch.Tensor] = {}

    def weights(self) -> Iterator[RoundedWeight]:
        for name, (tensor, precision) in self._rounded.items():
            at, values = name.rpartition(".")[0] or name, copied(tensor)
            if precision is Precision.QUANTIZED:
                yield RoundedWeight.of_grid(name, at, values)
            else:
                yield RoundedWeight.of_floats(name, at, values, precision.value)
        for name, layer in self._layers.items():
            yield _of_quantized(f"{name}.weight", name, layer.weight())

    def put(self, name: str, values: Array) -> None:
        self._exact[name] = torch.from_numpy(np.array(values, np.float32, order="C"))

    def _as_float_layer(self, name: str, layer: nn.Module) -> nn.Module:
        plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta").eval()
        stored = layer.weight().dequantize()
        plain.weight = nn.Parameter(self._exact.get(f"{name}.weight", stored), requires_grad=False)
        plain.bias = None if layer.bias() is None else nn.Parameter(layer.bias().detach().clone(), requires_grad=False)
        return plain

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, (tensor, _) in self._rounded.items():
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = self._exact.get(name, tensor.data).to(tensor.device, torch.float32)
            for name, layer in self._layers.items():
                parent, _, own_name = name.rpartition(".")
                replace = partial(setattr, self._model.get_submodule(parent), own_name)
                stack.callback(replace, layer)
                replace(self._as_float_layer(name, layer))
            with _WithoutNarrowing():
                yield

    def rounded_outputs(self, inputs: Inputs, expanded: Trace) -> dict[Call, Array]:
        return by_same_calls(expanded, self._trace(inputs))
