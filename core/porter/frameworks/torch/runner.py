"""Run and tap a torch module."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from porter.declare.probes import Tap
from porter.frameworks.torch import tracing
from porter.running.arrays import copied
from porter.running.outputs import pick
from porter.running.protocol import Call, Inputs, Trace
from porter.support.arrays import Array
from porter.support.errors import PorterError


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


class Origins(TorchFunctionMode):
    """Follows which of some marked tensors each result was computed from, as a bit mask."""

    def __init__(self) -> None:
        super().__init__()
        self.masks = WeakIdKeyDictionary()

    def of(self, value: Any) -> int:
        mask = 0
        for tensor in tensors_in(value):
            mask |= self.masks.get(tensor, 0)
        return mask

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if mask := self.of((args, kwargs)):
            for tensor in tensors_in(args[0] if function is torch.Tensor.__setitem__ else result):
                self.masks[tensor] = mask
        return result


class TorchRunner:
    style = "torch"

    def __init__(self, model: Any) -> None:
        self.model = model
        self._unexercised: list[str] | None = None

    def tap(self, batch: Array, taps: Sequence[Tap]) -> dict[str, Array]:
        modules, values = dict(self.model.named_modules(remove_duplicate=False)), {}
        state = self.model.state_dict(keep_vars=True)
        origins, reached, live = Origins(), {}, {}
        for bit, tensor in enumerate(state.values()):
            origins.masks[tensor] = origins.of(tensor) | 1 << bit

        def keep(tap: Tap, value: Any) -> None:
            tensor = next(tensors_in(value), None)
            if tensor is not None and tap.probe not in values:
                values[tap.probe], reached[tap.probe] = copied(tensor), origins.of(tensor)
                if any(other.feed == tap.probe for other in taps):
                    live[tap.probe] = tensor.clone()

        with ExitStack() as stack, torch.no_grad(), origins if self._unexercised is None else nullcontext():
            for tap in taps:
                if tap.output is None and tap.at in modules:
                    module = modules[f"{tap.at}.{tap.inside}".rstrip(".")]
                    register = module.register_forward_pre_hook if tap.before else module.register_forward_hook
                    stack.enter_context(register(lambda _, *seen, tap=tap: keep(tap, seen[-1])))
            outputs = self.model(torch.tensor(batch))
            for tap in taps:
                if tap.output is not None:
                    keep(tap, pick(outputs, tap.output))
                elif tap.feed in live and tap.at in modules and tap.probe not in values:
                    modules[tap.at](live[tap.feed].clone())
        if self._unexercised is None:
            mask = 0
            for one in reached.values():
                mask |= one
            weights = [(bit, name) for bit, (name, tensor) in enumerate(state.items()) if tensor.is_floating_point()]
            self._unexercised = [name for bit, name in weights if not mask >> bit & 1]
        return values

    def unexercised(self) -> list[str]:
        return self._unexercised or []

    def weights(self) -> dict[str, Array]:
        return {name: copied(tensor) for name, tensor in self._state().items()}

    def assign(self, weights: Mapping[str, Array]) -> None:
        state = self.model.state_dict(keep_vars=True)
        if hollow := [name for name in weights if state[name].is_meta]:
            raise PorterError(f"the model's {hollow[0]} is on the meta device. Call model.to_empty(device=...) first.")
        with torch.no_grad():
            for name, values in weights.items():
                state[name].copy_(torch.tensor(values.copy()))

    def _state(self) -> dict[str, Any]:
        return {name: one for name, one in self.model.state_dict().items() if isinstance(one, torch.Tensor)}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self._state().items()}

    def dtypes(self) -> dict[str, str]:
        return {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in self._state().items()}

    def export(self, *arguments: Any) -> None:
        from porter.frameworks.torch.export import export

        export(self.model, *arguments)

    def shared(self) -> dict[str, str]:
        """The first name of each tensor that has several."""
        first: dict[int, str] = {}
        state = self.model.state_dict(keep_vars=True)
        return {name: first[id(one)] for name, one in state.items() if first.setdefault(id(one), name) != name}

    def modules(self) -> list[str]:
        return [name for name, _ in self.model.named_modules(remove_duplicate=False)]

    def trace(self, inputs: Inputs, weights: Mapping[str, Array] | None = None, *, inner: bool = True) -> Trace:
        return tracing.trace(self.model, inputs, weights, inner)

    def rerun(self, call: Call, weights: Mapping[str, Array] | None = None, **config: Any) -> list[Array]:
        return tracing.rerun(call, weights, config)
