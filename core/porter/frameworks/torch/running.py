"""Call a torch module on numpy inputs, and leave it as it was."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

import numpy as np
import torch
from torch import nn

from porter.running.calling import call_with
from porter.running.runner import Weights
from porter.support.arrays import Array, Inputs, listed

Tensors: TypeAlias = dict[str, torch.Tensor] | tuple[torch.Tensor, ...]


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
        return torch.tensor(np.asarray(values, order="C"), dtype=dtypes.get(values.dtype.kind), device=like.device)

    if isinstance(inputs, Mapping):
        return {name: convert(values) for name, values in inputs.items()}
    return tuple(convert(values) for values in listed(inputs))


def call(model: nn.Module, tensors: Tensors) -> object:
    return call_with(model, model.forward, tensors)


@contextmanager
def _without_tf32() -> Iterator[None]:
    with ExitStack() as stack:
        for backend in (torch.backends.cuda.matmul, torch.backends.cudnn):
            if hasattr(backend, "fp32_precision"):
                # Newer versions refuse to read the old switch once the new one has been set.
                owners = [backend, *(getattr(backend, part) for part in ("conv", "rnn") if hasattr(backend, part))]
                for owner in owners:
                    stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
                for owner in owners:
                    owner.fp32_precision = "ieee"
            else:
                stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
                backend.allow_tf32 = False
        yield


@contextmanager
def undisturbed(model: nn.Module, weights: Weights | None = None) -> Iterator[None]:
    """Run without gradients or TF32, and undo what running in training mode does to the buffers."""
    weights = weights or {}
    state = state_of(model) if weights else {}
    changing = [*model.buffers(), *(state[name] for name in weights)]
    kept = [(tensor, tensor.detach().clone()) for tensor in changing]
    with torch.no_grad(), _without_tf32():
        try:
            for name, values in weights.items():
                state[name].copy_(torch.tensor(np.asarray(values, order="C")))
            yield
        finally:
            for tensor, before in kept:
                if not torch.equal(tensor, before):
                    tensor.copy_(before)
