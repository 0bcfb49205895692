"""Run and tap a torch module."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from porter.mapping.architecture import Tap
from porter.parity.measure import Array
from porter.runners.outputs import pick


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def copied(tensor: Any) -> Array:
    """A copy, since an in-place ReLU may overwrite the tensor next."""
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().to("cpu", torch.float32 if narrow else tensor.dtype, copy=True).numpy()  # type: ignore[no-any-return]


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
        return {name: copied(tensor) for name, tensor in self.model.state_dict().items()}
