"""Run and tap a torch module."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from porter.declare.probes import Tap
from porter.frameworks.torch import CONVENTIONS, decoding, expansion, library, running, tapping, tracing
from porter.running import nudging
from porter.running.calling import into_model
from porter.running.exporting import Blueprint, WrittenGraph
from porter.running.operations import Made, SinkMaker
from porter.running.outputs import pick
from porter.running.rounding import Expansion, Precision
from porter.running.runner import LowRank, Runner, Variable, Weights
from porter.running.survey import Operation
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, copied
from porter.support.errors import PorterError


class TorchRunner(Runner):
    conventions = CONVENTIONS
    #: Whether its first run finds out which weights each tap depends on.
    follows_weights = True

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._origins: tapping.Origins | None = None
        self._is_widened = False

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        return tracing.trace(self._model, inputs, weights, inner)

    def trace_second_call(self, first: Inputs, inputs: Inputs, *, inner: bool = True) -> Trace:
        return tracing.trace(self._model, inputs, None, inner, first)

    def watch_operations(self, inputs: Inputs, make_sink: SinkMaker[Made], *, fused: bool) -> Made:
        from porter.frameworks.torch import operations

        return operations.watch(self._model, inputs, make_sink, fused=fused)

    def outputs_without(self, inputs: Inputs, skipped: Collection[Operation]) -> Trace:
        from porter.frameworks.torch import operations

        return operations.outputs_without(self._model, inputs, skipped)

    def entry_point(self) -> Callable[..., object]:
        forward: Callable[..., object] = running.uncompiled(self._model).forward
        return forward

    def has_cache(self) -> bool:
        return not isinstance(self._model, torch.jit.ScriptModule) and decoding.has_cache(self._model)

    def stepping(self) -> AbstractContextManager[None]:
        return decoding.stepping(self._model) if self.has_cache() else nullcontext()

    @contextmanager
    def amplified(self, names: Collection[str], gain: float) -> Iterator[None]:
        tensors = self._tensors()
        with ExitStack() as stack:
            for tensor in {id(tensors[name]): tensors[name] for name in names}.values():
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data * gain
            yield

    def restoring_state(self) -> AbstractContextManager[None]:
        return running.undisturbed(self._model)

    @contextmanager
    def widened(self, bits: int = 32) -> Iterator[bool]:
        def widen(values: torch.Tensor) -> torch.Tensor | None:
            return values.to(getattr(torch, f"float{bits}")) if 16 <= 8 * values.itemsize < bits else None

        was_widened = self._is_widened
        with running.replaced_values(self._model, widen) as is_changed:
            self._is_widened = was_widened or is_changed
            try:
                yield is_changed
            finally:
                self._is_widened = was_widened

    def expansion(self, stated: Precision | None) -> Expansion | None:
        return expansion.of(self._model, stated, self.trace)

    def stored_floats(self) -> Mapping[str, Array]:
        tensors = expansion.named_tensors(self._model).items()
        return {name: tracing.uncopied(tensor) for name, tensor in tensors if tensor.is_floating_point()}

    def nudged(self, seed: int) -> AbstractContextManager[Any]:
        generator = np.random.default_rng(seed)

        def nudge(values: torch.Tensor) -> torch.Tensor | None:
            if values.itemsize < 4:
                return None
            return torch.from_numpy(nudging.nudged(generator, values.cpu().numpy())).to(values.device)

        return running.replaced_values(self._model, nudge)

    def rerun(self, call: Call, weights: Weights | None = None, **config: object) -> list[Array]:
        if call.handle is None:
            return super().rerun(call, weights, **config)
        return tracing.rerun(call, weights, config)

    def adapt(self, updates: Mapping[str, LowRank]) -> None:
        for name, update in updates.items():
            layer = self._model.get_submodule(name.removesuffix(".weight"))
            layer.register_forward_hook(partial(running.with_update, update))

    def gradients(self, inputs: Sequence[Array], slopes: Sequence[Array]) -> tuple[list[Array], dict[str, Array]]:
        return running.gradients(self._model, inputs, slopes)

    def tap(self, inputs: Inputs, taps: Sequence[Tap]) -> dict[str, Array]:
        values: dict[str, Array] = {}
        feeds: dict[str, torch.Tensor] = {}
        feeding = {tap.feed for tap in taps}
        # Following the weights is slow, so only the first run does.
        origins = None if self._origins or not self.follows_weights else tapping.Origins(self._model)
        self._origins = self._origins or origins

        def keep(tap: Tap, value: object) -> None:
            tensor = next(tapping.tensors_in(value), None)
            if tensor is None or tap.probe in values:
                return
            values[tap.probe] = copied(tensor[:, -tap._last :] if tap._last else tensor)
            if origins:
                origins.reach(tensor)
            if tap.probe in feeding:
                feeds[tap.probe] = tensor.clone()

        modules = dict(self._model.named_modules(remove_duplicate=False))
        with ExitStack() as stack, torch.no_grad():
            if origins:
                stack.enter_context(origins)
            tapping.hook(self._model, taps, keep, stack)
            outputs = running.call(self._model, running.as_tensors(self._model, inputs, cast=self._is_widened))
            for tap in taps:
                if tap.output is not None:
                    keep(tap, pick(outputs, tap.output))
                elif tap.feed in feeds and tap.at in modules and tap.probe not in values:
                    into_model(modules[tap.at], feeds[tap.feed].clone())
        return values

    def unexercised(self) -> list[str]:
        return self._origins.unreached() if self._origins else []

    def places(self) -> list[str]:
        return [name for name, _ in self._model.named_modules(remove_duplicate=False)]

    def _tensors(self) -> dict[str, torch.Tensor]:
        state = self._model.state_dict(keep_vars=True)
        return {name: value for name, value in state.items() if torch.is_tensor(value)}

    def weights(self) -> dict[str, Array]:
        return {name: copied(tensor) for name, tensor in self._tensors().items()}

    def assign(self, weights: Weights) -> None:
        tensors = self._tensors()
        if hollow := [name for name in weights if tensors[name].is_meta]:
            raise PorterError(f"the model's {hollow[0]} is on the meta device. Call model.to_empty(device=...) first.")
        with torch.no_grad():
            for name, values in weights.items():
                tensors[name].copy_(torch.tensor(values.copy()))

    def variables(self) -> dict[str, Variable]:
        first_names: dict[int, str] = {}
        found = {}
        for name, tensor in self._tensors().items():
            first = first_names.setdefault(id(tensor), name)
            dtype = str(tensor.dtype).removeprefix("torch.")
            found[name] = Variable(tuple(tensor.shape), dtype, tied_to=None if first == name else first)
        return found

    def state(self) -> Mapping[str, object]:
        return dict(self._model.state_dict())

    @contextmanager
    def in_inference(self) -> Iterator[bool]:
        training = [module for module in self._model.modules() if getattr(module, "training", False)]
        for module in training:
            module.training = False
        try:
            yield bool(training)
        finally:
            for module in training:
                module.training = True

    def folder(self) -> Path | None:
        return library.folder_of(self._model)

    def inputs_from_config(self) -> Inputs | None:
        return library.made_inputs(self._model)

    def completed_inputs(self, given: Inputs) -> Inputs:
        return library.completed(self._model, given)

    def could_take(self, inputs: Inputs) -> bool:
        return running.could_take(self._model, inputs)

    def embed_sentences(self, folder: Path) -> None:
        from porter.frameworks.torch import sentences

        sentences.attach(self._model, folder)

    def export(self, blueprint: Blueprint, path: Path) -> WrittenGraph:
        from porter.frameworks.torch.export import export

        return export(self._model, blueprint, path)
