"""Record the single operations of a torch module, at the dispatcher. That takes no hooks, and sees scripts too."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from porter.frameworks.torch import CONVENTIONS, running
from porter.running.calling import into_model
from porter.running.operations import Operations, call_model, model_frames, source_line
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


def _view(tensor: Any) -> Array:
    is_plain = torch.is_tensor(tensor) and tensor.dtype == torch.float32 and tensor.device.type == "cpu"
    return tensor.detach().numpy() if is_plain else copied(tensor)


class _DispatchWatcher(TorchDispatchMode):
    def __init__(self, model: nn.Module, recorder: Operations) -> None:
        super().__init__()
        self._recorder = recorder
        self._names: dict[int, str] = {id(module): name for name, module in model.named_modules()}

    def _scope(self) -> str:
        for frame in model_frames():
            if frame.f_code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in self._names:
                return self._names[id(frame.f_locals["self"])]
        return ""

    def __torch_dispatch__(self, function: Any, _: object, positional: Any = (), named: Any = None) -> object:
        result = into_model(function, *positional, **(named or {}))
        label, parameters = function.overloadpacket.__name__, function._schema.arguments
        if any(word in label for word in _NO_DATAFLOW):
            return result
        given = {parameter.name: value for parameter, value in zip(parameters, positional, strict=False)}
        arguments = {name: value for name, value in (given | (named or {})).items() if name not in _NO_MEANING}
        written = positional[0] if positional and result is positional[0] else None
        scope = self._scope()
        if call := self._recorder.record(scope, label.strip("_"), arguments, result):
            call.line, call.in_place = source_line(_LIBRARY), written is not None
        # Writing into a view changes the tensor that it is part of.
        if written is not None and written._base is not None:
            self._recorder.record(scope, "update", {"whole": written._base, "part": written}, written._base)
        return result


def operations(model: nn.Module, inputs: Inputs, *, fused: bool) -> Trace:
    model = running.uncompiled(model)
    recorder = Operations(CONVENTIONS, _view)
    for name, tensor in running.state_of(model).items():
        recorder.weight(tensor, name, _view(tensor))
    tensors = running.as_tensors(model, inputs)
    recorder.inputs(tensors if isinstance(inputs, Mapping | tuple) else next(iter(tensors)))
    with running.undisturbed(model), ExitStack() as stack:
        if not fused:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        with _DispatchWatcher(model, recorder):
            result = call_model(lambda: running.call(model, tensors))
    return recorder.finish(result)
