"""Call a torch module on numpy inputs, and leave it as it was."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TypeAlias

import numpy as np
import torch
from torch import nn

from porter.frameworks import gpus
from porter.running.calling import call_with, into_model
from porter.running.recorder import leaves
from porter.running.runner import LowRank, Weights
from porter.support.arrays import Array, Inputs, listed, needs_float64

Tensors: TypeAlias = dict[str, torch.Tensor] | tuple[torch.Tensor, ...]

_OF_FAKE_TENSORS = re.compile(r"(?i)fake|meta|subclass|numpy|data.dependent|storage")


def state_of(module: nn.Module, prefix: str = "") -> dict[str, torch.Tensor]:
    """The float tensors of a state dict, themselves and not copies."""
    state = module.state_dict(prefix=prefix, keep_vars=True)
    return {name: value for name, value in state.items() if torch.is_tensor(value) and value.is_floating_point()}


def as_tensors(model: nn.Module, inputs: Inputs, *, cast: bool = True) -> Tensors:
    """On the model's own device, and with `cast`, in its own float type."""
    floats = (tensor for tensor in [*model.parameters(), *model.buffers()] if tensor.is_floating_point())
    like = next(floats, torch.empty(0))
    dtypes = {"f": like.dtype if cast else None, "i": torch.int64}

    def convert(values: Array) -> torch.Tensor:
        dtype = None if needs_float64(values) else dtypes.get(values.dtype.kind)
        return into_model(torch.tensor, np.asarray(values, order="C"), dtype=dtype, device=like.device)

    if isinstance(inputs, Mapping):
        return {name: convert(values) for name, values in inputs.items()}
    return tuple(convert(values) for values in listed(inputs))


def call(model: nn.Module, tensors: Tensors) -> object:
    return call_with(model, uncompiled(model).forward, tensors)


@contextmanager
def quietly() -> Iterator[None]:
    """When torch traces a model, it warns of things that a proof settles, and prints whole graphs if it fails."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield


def could_take(model: nn.Module, inputs: Inputs) -> bool:
    """Run on tensors that have only shapes. An error of those tensors themselves says nothing about the model."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    tensors = as_tensors(model, inputs)
    try:
        with quietly(), undisturbed(model), FakeTensorMode(allow_non_fake_inputs=True):
            call(model, tensors)
    except Exception as error:
        return type(error).__module__.startswith("torch") or bool(_OF_FAKE_TENSORS.search(str(error)))
    return True


def with_update(update: LowRank, _: nn.Module, inputs: Sequence[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    """A forward hook that runs a LoRA adapter beside its layer."""
    down, up = output.new_tensor(update.down), output.new_tensor(update.up)
    return output + inputs[0] @ down.T @ up.T * update.scale


def uncompiled(model: nn.Module) -> nn.Module:
    """What `torch.compile` was given."""
    return getattr(model, "_orig_mod", model)


def run_eagerly(stack: ExitStack) -> None:
    """Until the stack closes. Compiled parts would take porter's hooks into their graphs."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        stack.enter_context(torch.compiler.set_stance("force_eager"))


def without_fused_transformer(stack: ExitStack) -> None:
    """Until the stack closes."""
    stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)


def _keep_attributes(module: nn.Module, stack: ExitStack) -> None:
    """Until the stack closes. A module may keep a state or a cache from call to call."""
    if isinstance(module, torch.jit.ScriptModule | nn.modules.lazy.LazyModuleMixin):
        return
    attributes, buffers, parts = dict(vars(module)), dict(module._buffers), {*module._modules, *module._parameters}

    def restore() -> None:
        # One that builds itself in its first call stays built.
        if parts == {*module._modules, *module._parameters}:
            for now, before in ((vars(module), attributes), (module._buffers, buffers)):
                now.clear()
                now.update(before)

    stack.callback(restore)


@contextmanager
def replaced_values(model: nn.Module, change: Callable[[torch.Tensor], torch.Tensor | None]) -> Iterator[bool]:
    """Other values for some float tensors, whose own memory is not touched. Gives whether there were any."""
    with ExitStack() as stack:
        any_changed = False
        for tensor in [*model.parameters(), *model.buffers()]:
            is_dense = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and not tensor.is_meta
            if is_dense and tensor.is_floating_point() and (values := change(tensor.data)) is not None:
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = values
                any_changed = True
        yield any_changed


@contextmanager
def undisturbed(model: nn.Module, weights: Weights | None = None) -> Iterator[None]:
    """Run without gradients, and undo what the run does to the buffers and attributes."""
    weights = weights or {}
    state = state_of(model) if weights else {}
    changing = [*model.buffers(), *(state[name] for name in weights)]
    kept = [(tensor, tensor.detach().clone()) for tensor in changing]
    # All are copied before any is written, since they may be a trace's views of these same tensors.
    given = {name: torch.tensor(np.asarray(values, order="C")) for name, values in weights.items()}
    with torch.no_grad(), ExitStack() as stack:
        for module in model.modules():
            _keep_attributes(module, stack)
        try:
            for name in weights:
                state[name].copy_(given.pop(name))
            yield
        finally:
            for tensor, before in kept:
                if not torch.equal(tensor, before):
                    tensor.copy_(before)


def rehearse(model: nn.Module, inputs: Inputs, weights: Weights | None = None, first: Inputs | None = None) -> None:
    """Raise the error that the CPU would, before a model on a GPU runs on these inputs, after those in `first`."""

    def run() -> None:
        with undisturbed(model, weights):
            for given in [inputs] if first is None else [first, inputs]:
                call(model, as_tensors(model, given))

    gpus.rehearse(run)


def gradients(
    model: nn.Module, inputs: Sequence[Array], slopes: Sequence[Array]
) -> tuple[list[Array], dict[str, Array]]:
    """Zeros for what is frozen or has no effect."""
    tensors = tuple(tensor for _, tensor in leaves(as_tensors(model, tuple(inputs))))
    for tensor in tensors:
        tensor.requires_grad_(tensor.is_floating_point())
    parameters = dict(model.named_parameters(remove_duplicate=False))
    every = [*tensors, *parameters.values()]
    free = [tensor for tensor in every if tensor.requires_grad]
    found = {}
    with undisturbed(model), torch.enable_grad(), ExitStack() as stack:
        # oneDNN can end the process on the gradient of a strided 1x1 kernel.
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False
        outputs = zip(leaves(call(model, tensors)), slopes, strict=True)
        terms = [(output * output.new_tensor(slope)).sum() for (_, output), slope in outputs if output.requires_grad]
        if terms:
            results = torch.autograd.grad(sum(terms), free, materialize_grads=True)
            found = {id(tensor): result.detach().cpu().numpy() for tensor, result in zip(free, results, strict=True)}
    arrays = [found.get(id(tensor), np.broadcast_to(np.float32(0), tensor.shape)) for tensor in every]
    return arrays[: len(tensors)], dict(zip(parameters, arrays[len(tensors) :], strict=True))
