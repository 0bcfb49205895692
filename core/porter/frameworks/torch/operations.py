"""Record the single operations of a torch module, at the dispatcher. That takes no hooks, and sees scripts too."""

import collections
import os
import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from porter.frameworks.torch import CONVENTIONS, cuda, running
from porter.running.calling import into_model
from porter.running.operations import Made, OperationSink, SinkMaker, call_model, model_frames, source_line
from porter.running.recorder import Recorder, leaves
from porter.running.survey import Operation
from porter.running.trace import Trace
from porter.support.arrays import Array, Inputs, copied

_LIBRARY = (f"{Path(torch.__file__).parent}{os.sep}",)
# They read a tensor's shape or type, not its values.
_NO_DATAFLOW = ("new_", "_like")
_NO_MEANING = (
    "device",
    "layout",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "half_to_float",
    "benchmark",
    "deterministic",
    "cudnn_enabled",
    "allow_tf32",
)


def _view(tensor: Any) -> Array | None:
    if not torch.is_tensor(tensor):
        return copied(tensor)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return None
    is_plain = tensor.dtype in (torch.float32, torch.int64) and tensor.device.type == "cpu"
    return tensor.detach().numpy() if is_plain else copied(tensor)


class _SharedValues:
    """Gives tensors' values without a copy, and makes the copies only if their memory is about to be overwritten."""

    def __init__(self, model: nn.Module) -> None:
        # A run's changes to the buffers are undone when nothing watches any more.
        self._unsafe = {_storage_of(buffer) for buffer in model.buffers()}
        self._views: dict[int, list[Array]] = collections.defaultdict(list)
        self._copies: dict[int, tuple[Array, Array]] = {}

    def view(self, tensor: Any) -> Array | None:
        values = _view(tensor)
        if values is None or not torch.is_tensor(tensor):
            return values
        if _storage_of(tensor) in self._unsafe:
            return values.copy()
        self._views[_storage_of(tensor)].append(values)
        return values

    def before_write(self, tensor: torch.Tensor) -> None:
        self._copies |= {id(values): (values, values.copy()) for values in self._views.pop(_storage_of(tensor), ())}

    def settle(self, trace: Trace) -> None:
        """Put the copies in place of the views that were overwritten."""
        for call in trace.calls:
            for arrays in (call.inputs, call.outputs):
                arrays[:] = [self._copies[id(values)][1] if id(values) in self._copies else values for values in arrays]


def _storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout == torch.strided else 0


class _DispatchWatcher(TorchDispatchMode):
    """It knows which module and which line of the model's code an operation comes from."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names: dict[int, str] = {id(module): name for name, module in model.named_modules()}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled while it watches, and importing the compiler only to disable it takes a second."""
        return False

    def _located(self, label: str) -> Operation:
        frames = (frame for frame in model_frames() if frame.f_code.co_varnames[:1] == ("self",))
        owners = (id(frame.f_locals.get("self")) for frame in frames)
        scope = next((self._names[owner] for owner in owners if owner in self._names), "")
        return Operation(scope, label, source_line(_LIBRARY))


class _Recording(_DispatchWatcher):
    def __init__(self, model: nn.Module, sink: OperationSink[Any], shared: _SharedValues) -> None:
        super().__init__(model)
        self._sink, self._shared = sink, shared

    def _before_writing(self, function: Any, positional: Any, named: Mapping[str, Any]) -> dict[str, Array]:
        """Give the arguments that the operation will overwrite, and that no earlier call holds."""
        parameters, constants = function._schema.arguments, {}
        given = dict(zip((parameter.name for parameter in parameters), positional, strict=False)) | dict(named)
        for parameter in parameters:
            for _, tensor in (
                leaves(given.get(parameter.name)) if parameter.alias_info and parameter.alias_info.is_write else ()
            ):
                self._shared.before_write(tensor)
                if tensor is given[parameter.name] and not self._sink.depends_on_input(tensor):
                    constants[parameter.name] = copied(tensor)
        return constants

    def __torch_dispatch__(self, function: Any, _: object, positional: Any = (), named: Any = None) -> object:
        if in_steps := cuda.UNFUSED.get(function.overloadpacket.__name__):
            with self:
                return in_steps(*positional, **(named or {}))
        may_overwrite = self._sink.is_replayable and function._schema.is_mutable
        overwritten = self._before_writing(function, positional, named or {}) if may_overwrite else {}
        result = into_model(function, *positional, **(named or {}))
        name, parameters = function.overloadpacket.__name__, function._schema.arguments
        if any(word in name for word in _NO_DATAFLOW):
            return result
        given = {parameter.name: value for parameter, value in zip(parameters, positional, strict=False)}
        arguments = {name: value for name, value in (given | (named or {})).items() if name not in _NO_MEANING}
        written = positional[0] if positional and result is positional[0] else None
        label = name.strip("_")
        operation = self._located(label) if self._sink.needs_place(label) else Operation("", label)
        others = {name: value for name, value in (given | (named or {})).items() if name in _NO_MEANING}
        device = next((tensor.device for _, tensor in leaves(result) if torch.is_tensor(tensor)), None)
        kernel = partial(_compute, function, others, device)
        self._sink.record(operation, arguments | overwritten, result, in_place=written is not None, kernel=kernel)
        # Writing into a view changes the tensor that it is part of.
        if written is not None and written._base is not None:
            update = Operation(operation.scope, "update")
            kernel = partial(_update, written.stride(), written.storage_offset() - written._base.storage_offset())
            self._sink.record(update, {"whole": written._base, "part": written}, written._base, kernel=kernel)
        return result


def _as_tensors(value: object, device: torch.device | None, *, may_share: bool) -> object:
    if isinstance(value, list):
        return [_as_tensors(item, device, may_share=may_share) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    is_plain = value.flags.writeable and min(value.strides, default=0) >= 0
    return torch.from_numpy(value if may_share and is_plain else value.copy()).to(device)


def _compute(
    function: Any, others: Mapping[str, object], device: torch.device | None, arguments: Mapping[str, object]
) -> list[Array]:
    """Compute one operation again where it ran, since some kernels exist only on a GPU."""
    may_share = not function._schema.is_mutable
    named = {name: _as_tensors(value, device, may_share=may_share) for name, value in {**others, **arguments}.items()}
    with torch.no_grad():
        return [copied(tensor) for _, tensor in leaves(into_model(function, **named))]


def _update(strides: tuple[int, ...], offset: int, arguments: Mapping[str, object]) -> list[Array]:
    whole, part = (torch.from_numpy(np.array(arguments[name], order="C")) for name in ("whole", "part"))
    into_model(whole.as_strided, part.shape, strides, offset).copy_(part)
    return [whole.numpy()]


class _Skipping(_DispatchWatcher):
    """It has some operations pass their first operand on unchanged, in whichever module they run."""

    def __init__(self, model: nn.Module, skipped: Collection[Operation]) -> None:
        super().__init__(model)
        self._skipped = {_in_any_block(operation) for operation in skipped}
        self._labels = {operation.label for operation in skipped}

    def __torch_dispatch__(self, function: Any, _: object, positional: Any = (), named: Any = None) -> object:
        label = function.overloadpacket.__name__.strip("_")
        if label in self._labels and _in_any_block(self._located(label)) in self._skipped:
            return positional[0] if function._schema.is_mutable else into_model(positional[0].clone)
        return into_model(function, *positional, **(named or {}))


def _in_any_block(operation: Operation) -> Operation:
    return operation._replace(scope=re.sub(r"\d+", "", operation.scope))


def _unfused(stack: ExitStack) -> None:
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    running.without_fused_transformer(stack)


def watch(model: nn.Module, inputs: Inputs, make_sink: SinkMaker[Made], *, fused: bool) -> Made:
    running.rehearse(model, inputs)
    model = running.uncompiled(model)
    shared = _SharedValues(model)
    sink: OperationSink[Made] = make_sink(lambda tensor: shared.view(tensor) if sink.is_replayable else _view(tensor))
    for name, tensor in running.state_of(model).items():
        sink.weight(tensor, name)
    tensors = running.as_tensors(model, inputs)
    sink.inputs(tensors if isinstance(inputs, Mapping | tuple) else next(iter(tensors)))
    with running.undisturbed(model), ExitStack() as stack:
        running.run_eagerly(stack)
        if not fused:
            _unfused(stack)
        # The fused kernel would round only its result, where a runtime rounds each gate of each step.
        if sink.is_replayable and any(isinstance(module, nn.LSTM) for module in model.modules()):
            stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
            torch.backends.mkldnn.enabled = False
        with _Recording(model, sink, shared):
            result = call_model(lambda: running.call(model, tensors))
    made = sink.finish(result)
    if isinstance(made, Trace):
        shared.settle(made)
    return made


def outputs_without(model: nn.Module, inputs: Inputs, skipped: Collection[Operation]) -> Trace:
    model = running.uncompiled(model)
    tensors = running.as_tensors(model, inputs)
    with running.undisturbed(model), ExitStack() as stack:
        running.run_eagerly(stack)
        _unfused(stack)
        with _Skipping(model, skipped):
            result = call_model(lambda: running.call(model, tensors))
    return Recorder(CONVENTIONS).finish(result)
