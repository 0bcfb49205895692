"""Take the values at a plugin's taps, and find which weights they depend on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from porter.declare.probes import Tap
from porter.frameworks.torch.running import state_of
from porter.running.calling import into_model


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def hook(model: nn.Module, taps: Sequence[Tap], keep: Callable[[Tap, object], None], stack: ExitStack) -> None:
    """Until the stack closes, pass `keep` what each inner tap sees. A tap on no module sees nothing."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for tap in taps:
        module = modules.get(f"{tap.at}.{tap.inside}".rstrip("."))
        if tap.output is None and module is not None:
            register = module.register_forward_pre_hook if tap.before else module.register_forward_hook
            stack.enter_context(register(lambda _, *seen, tap=tap: keep(tap, seen[-1])))


class Origins(TorchFunctionMode):
    """Follows which of a model's weights each result was computed from, as a bit mask."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._state = state_of(model)
        self._masks = WeakIdKeyDictionary()
        self._reached = 0
        for bit, tensor in enumerate(self._state.values()):
            self._masks[tensor] = self._mask_of(tensor) | 1 << bit

    def _mask_of(self, value: object) -> int:
        mask = 0
        for tensor in tensors_in(value):
            mask |= self._masks.get(tensor, 0)
        return mask

    def __torch_function__(self, function: Any, _: object, positional: Any = (), named: Any = None) -> object:
        result = into_model(function, *positional, **(named or {}))
        if mask := self._mask_of((positional, named)):
            written = positional[0] if function is torch.Tensor.__setitem__ else result
            for tensor in tensors_in(written):
                self._masks[tensor] = mask
        return result

    def reach(self, tensor: torch.Tensor) -> None:
        self._reached |= self._mask_of(tensor)

    def unreached(self) -> list[str]:
        return [name for bit, name in enumerate(self._state) if not self._reached >> bit & 1]
