"""Run a torch module's own `forward` while only the module that is running holds its weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from porter.declare.probes import Tap
from porter.frameworks.torch.runner import TorchRunner
from porter.running.calling import NotSupported
from porter.running.runner import Weights
from porter.running.streams import Streams
from porter.running.trace import Trace
from porter.support.arrays import Array, Inputs
from porter.support.errors import some


def _without_values(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter:
    """One that is already so is being tied, and must stay the same object."""
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


def _placeholder(like: torch.Tensor) -> nn.Parameter:
    """It takes no memory, and a module that uses another's weight gives NaN, which is never a pass."""
    return nn.Parameter(torch.full((), torch.nan).expand(like.shape), requires_grad=False)


class StreamedRunner(TorchRunner):
    follows_weights = False
    # Every run has the hooks that fetch the weights.
    taps_can_change_outputs = False

    def __init__(self, build: Callable[[], nn.Module], streams: Streams) -> None:
        # Not on the meta device as a whole, since buffers such as the rotary frequencies need their values.
        with register_module_parameter_registration_hook(_without_values):
            model = build().eval()
        super().__init__(model)
        self._streams = streams
        self._stored_as = self._matched()
        self._unused = set(self._stored_as.values())
        buffers = dict(model.named_buffers(remove_duplicate=False))
        for name in buffers.keys() & self._stored_as.keys():
            buffers[name].copy_(torch.from_numpy(streams[name]))
            self._unused.discard(name)
        for path, module in model.named_modules():
            own = {role: f"{path}.{role}".lstrip(".") for role, _ in module.named_parameters(recurse=False)}
            if own:
                self._release(own, module)
                module.register_forward_pre_hook(partial(self._fetch, own))
                module.register_forward_hook(partial(self._release, own), always_call=True)

    def _matched(self) -> dict[str, str]:
        """Strictly, but a tied tensor needs only one of its names in the file."""
        state = self._tensors()
        in_file = {id(tensor): name for name, tensor in state.items() if name in self._streams}
        found = {name: name if name in self._streams else in_file.get(id(state[name]), "") for name in state}
        unfit = [name for name in self._streams if name not in state]
        for name, stored in found.items():
            if not stored or self._streams.tensors[stored].shape != tuple(state[name].shape):
                unfit.append(name)
        if unfit:
            raise KeyError(f"the model and the weights differ in {some(unfit)}")
        return found

    def _fetch(self, own: dict[str, str], module: nn.Module, *_: object) -> None:
        for role, name in own.items():
            stored = self._stored_as[name]
            self._unused.discard(stored)
            module._parameters[role] = nn.Parameter(torch.from_numpy(self._streams[stored]), requires_grad=False)

    def _release(self, own: dict[str, str], module: nn.Module, *_: object) -> None:
        for role in own:
            module._parameters[role] = _placeholder(module._parameters[role])

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        self._streams.begin_run()
        return super().tap(inputs, taps)

    @contextmanager
    def widened(self, bits: int = 32) -> Iterator[bool]:
        """It always computes in float32. Widening its placeholders would take the memory that streaming saves."""
        yield False

    def nudged(self, seed: int) -> AbstractContextManager[None]:
        return self._streams.nudged(seed)

    def unexercised(self) -> list[str]:
        return sorted(self._unused)

    def weights_named(self, names: Sequence[str]) -> dict[str, Array]:
        return {name: self._streams[self._stored_as[name]] for name in names}

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        raise NotSupported("a trace would hold all the weights")

    def weights(self) -> dict[str, Array]:
        raise NotSupported("a streamed model does not hold its weights")

    def assign(self, weights: Weights) -> None:
        raise NotSupported("a streamed model does not hold its weights")
