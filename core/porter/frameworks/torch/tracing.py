"""Record every layer of a torch module, and every operation between them."""

import copy
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from porter.frameworks.torch import CONVENTIONS, recurrent, running
from porter.frameworks.torch.recurrent import Handle
from porter.frameworks.torch.running import state_of, undisturbed
from porter.running.calling import into_model
from porter.running.recorder import Recorder, leaves, usual_slot
from porter.running.runner import Weights
from porter.running.slots import RECURRENT, Slot, gate_roles, short_name
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, copied

_GATES = {"lstm": "ifgo", "gru": "rzn", "rnn": "h"}


def find_slot(call: Call, name: str) -> Slot | None:
    if call.kind in RECURRENT:
        return _recurrent(call, name)
    if call.kind == "attention":
        return _attention(call, name)
    return usual_slot(call, name)


def _input_axis(values: Array) -> str:
    return " i" if values.ndim > 1 else ""


def _recurrent(call: Call, name: str) -> Slot | None:
    found = re.fullmatch(r"((?:weight|bias)_[ih]h)_l\d+(_reverse)?", short_name(name))
    if not found:
        return None
    gates, rest = _GATES[call.kind], _input_axis(call.weights[name])
    roles = gate_roles((found[1],), gates, backward=bool(found[2]))
    return Slot(name, roles, f"g o{rest} -> (g o){rest}" if len(gates) > 1 else f"o{rest} -> o{rest}")


def _attention(call: Call, name: str) -> Slot | None:
    short = short_name(name)
    role = "bias" if "bias" in short else "weight"
    if short.startswith("in_proj"):
        rest = _input_axis(call.weights[name])
        return Slot(name, tuple(f"{part}_{role}" for part in "qkv"), f"n o{rest} -> (n o){rest}")
    if "out_proj" in name:
        return Slot(name, (f"out_{role}",))
    if short.endswith("_proj_weight"):
        return Slot(name, (f"{short[0]}_{role}",))
    return None


_KINDS = {
    "conv_transpose": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "conv": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "dense": nn.Linear,
    "batch_norm": (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    "layer_norm": (nn.LayerNorm, nn.RMSNorm),
    "group_norm": (nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    "prelu": nn.PReLU,
    "embedding": nn.Embedding,
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn": nn.RNN,
    "attention": nn.MultiheadAttention,
}
_EPSILONS = ("eps", "epsilon", "variance_epsilon")
# Weight norm, as a hook and as a parametrization.
_NORMED = {
    ".weight_g": "length", ".weight_v": "direction",
    ".parametrizations.weight.original0": "length", ".parametrizations.weight.original1": "direction",
}  # fmt: skip
# They read a tensor's shape or type, not its values.
_NO_DATAFLOW = ("__get__", "new_", "_like")


def _kind(module: nn.Module) -> str | None:
    """None for a module that only holds others."""
    for kind, classes in _KINDS.items():
        if isinstance(module, classes):
            return kind
    return "other" if next(module.children(), None) is None else None


def _config(module: nn.Module) -> dict[str, object]:
    config = {"training": module.training, "heads": getattr(module, "num_heads", None)}
    if isinstance(module, nn.modules.conv._ConvNd):
        config |= {"stride": module.stride, "dilation": module.dilation, "groups": module.groups}
    for attribute in _EPSILONS:
        if isinstance(getattr(module, attribute, None), float):
            config["epsilon"] = getattr(module, attribute)
    if isinstance(module, nn.RNNBase):
        config["functions"] = (getattr(module, "nonlinearity", "tanh"), "sigmoid")
    return config


def _cloned(value: Any) -> Any:
    """A later layer may change these in place."""
    if isinstance(value, dict):
        return {key: _cloned(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_cloned, value))
    return value.clone() if torch.is_tensor(value) else value


class _TorchTracer(TorchFunctionMode):
    """Sees operations as a function mode, and modules through its hooks."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._scopes = [""]
        self._open_calls: list[Call] = []

    def __torch_function__(self, function: Any, _: object, positional: Any = (), named: Any = None) -> object:
        result = into_model(function, *positional, **(named or {}))
        name = getattr(function, "__name__", "operation")
        is_view = name == "__get__" and torch.is_tensor(result)
        if not self._recorder.depth and (is_view or not any(word in name for word in _NO_DATAFLOW)):
            written = positional[0] if name == "__setitem__" else result
            self._recorder.operation(self._scopes[-1], name.strip("_"), (positional, named), written)
        return result

    def before(self, name: str, module: nn.Module, positional: tuple[object, ...], named: dict[str, object]) -> None:
        recorder, kind = self._recorder, _kind(module)
        self._scopes.append(name)
        if recorder.depth:
            recorder.depth += 1
            return
        # A model of one module is all operations.
        if kind is None or (kind == "other" and not name):
            return
        recorder.depth = 1
        label = type(module).__name__
        call = recorder.begin(name or label, kind, label, (positional, named))
        call.weights = {
            key: recorder.read(tensor) for key, tensor in state_of(module, f"{name}." if name else "").items()
        }
        call.config = _config(module)
        if normed := {key: role for key in call.weights for end, role in _NORMED.items() if f".{key}".endswith(end)}:
            call.config["weight_norm"] = normed if len(normed) == 2 else {}
        if call.weights or "epsilon" in call.config:
            call.handle = Handle(module, name, _cloned(positional), _cloned(named))
        self._open_calls.append(call)

    def after(self, module: nn.Module, _: object, result: object) -> None:
        recorder = self._recorder
        self._scopes.pop()
        if recorder.depth == 1 and isinstance(module, nn.RNNBase):
            recurrent.record_levels(recorder, self._open_calls.pop(), result)
        elif recorder.depth == 1:
            recorder.end(self._open_calls.pop(), result)
        recorder.depth = max(recorder.depth - 1, 0)

    def watch(self, model: nn.Module, stack: ExitStack) -> None:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(self.before, name), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self.after, prepend=True))
        stack.enter_context(self)


def uncopied(tensor: torch.Tensor) -> Array:
    """A read-only view of a parameter, so that a trace does not hold the model again. A run may change a buffer."""
    is_plain = type(tensor) is nn.Parameter and tensor.layout == torch.strided and tensor.device.type == "cpu"
    if not is_plain or tensor.element_size() < 4:
        return copied(tensor)
    values: Array = tensor.detach().numpy()
    values.flags.writeable = False
    return values


def trace(model: nn.Module, inputs: Inputs, weights: Weights | None, inner: bool, first: Inputs | None = None) -> Trace:
    """`first` is for a call before the one that is recorded."""
    running.rehearse(model, inputs, weights, first)
    if inner:
        model = running.uncompiled(model)
    recorder = Recorder(CONVENTIONS, find_slot, copied if weights else uncopied)
    tensors = running.as_tensors(model, inputs)
    first_names: dict[int, str] = {}
    with undisturbed(model, weights), ExitStack() as stack:
        if first is not None:
            running.call(model, running.as_tensors(model, first))
        if inner and not isinstance(model, torch.jit.ScriptModule):
            running.run_eagerly(stack)
            for name, tensor in state_of(model).items():
                recorder.weight(tensor, name, tensor)
                first_names.setdefault(id(tensor), name)
                if not isinstance(tensor, nn.Parameter):
                    recorder.constants.add(name)
            recorder.inputs(tensors if isinstance(inputs, Mapping | tuple) else next(iter(tensors)))
            _TorchTracer(recorder).watch(model, stack)
        result = running.call(model, tensors)
    return recorder.finish(result, list(first_names.values()))


def _widened(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_widened, value))
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value


def rerun(call: Call, weights: Weights | None, config: Mapping[str, object]) -> list[Array]:
    handle: Handle = call.handle
    twin = into_model(copy.deepcopy, handle.module).float().eval()
    for attribute in _EPSILONS:
        if "epsilon" in config and hasattr(twin, attribute):
            setattr(twin, attribute, config["epsilon"])
    own_weights = {name.removeprefix(f"{handle.name}."): values for name, values in (weights or {}).items()}
    positional = [_widened(value) for value in handle.positional]
    with undisturbed(twin, own_weights):
        if "level" in call.config:
            result = recurrent.run_level(twin, call.config["level"], *positional)
        else:
            result = into_model(twin, *positional, **{name: _widened(value) for name, value in handle.named.items()})
    return [copied(tensor) for _, tensor in leaves(result)]
