"""Where torch does not compute on a GPU what it computes on the CPU."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from porter.frameworks.torch import running
from porter.running.calling import into_model

_INDICES = {"index", "indices", "target"}
#: Their kernels assert on values that are no indices, such as probabilities.
_ASSERTING = {"multinomial", "bernoulli", "binary_cross_entropy", "repeat_interleave", "_assert_async"}


def turn_off_shortcuts(stack: ExitStack) -> None:
    """Until the stack closes."""
    _without_tf32(stack)
    # Besides using TF32, cuDNN approximates the gates of recurrent layers.
    stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
    torch.backends.cudnn.enabled = False
    # On a GPU, the fused transformer layer approximates GELU.
    if torch.cuda.is_initialized():
        running.without_fused_transformer(stack)


def _without_tf32(stack: ExitStack) -> None:
    """torch has an old switch and new ones, and raises an error if the two kinds are mixed."""
    try:
        old = torch.get_float32_matmul_precision()
    except RuntimeError:
        old = "highest"
    has_new = hasattr(torch.backends, "fp32_precision")
    for switch in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul) if has_new else ():
        if old != "highest" or switch.fp32_precision in ("tf32", "bf16"):
            stack.callback(_restore, switch, switch.fp32_precision)
            switch.fp32_precision = "ieee"
    if old != "highest":
        stack.callback(torch.set_float32_matmul_precision, old)
        torch.set_float32_matmul_precision("highest")


def _restore(switch: Any, value: str) -> None:
    """A switch that followed torch's general one goes on following it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != value:
        switch.fp32_precision = value


class _CheckingOnCpu(TorchDispatchMode):
    """An operation whose kernel asserts runs on the CPU first, where a bad value raises an ordinary error."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, function: Any, _: object, positional: Any = (), named: Any = None) -> object:
        named = named or {}
        if any(torch.is_tensor(value) and value.is_cuda for value in tree_leaves((positional, named))):
            _try_on_cpu(function, positional, named)
        return into_model(function, *positional, **named)


def _try_on_cpu(function: Any, positional: Any, named: Mapping[str, Any]) -> None:
    has_indices = any(one.name in _INDICES and "Tensor" in str(one.type) for one in function._schema.arguments)
    asserts_on_floats = function.overloadpacket.__name__ in _ASSERTING
    if not has_indices and not asserts_on_floats:
        return

    def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
        # Only the shape of an indexed table matters, and it may be large.
        if tensor.is_floating_point() and not asserts_on_floats:
            return torch.empty_like(tensor, device="cpu")
        return tensor.to("cpu", copy=True)

    positional, named = tree_map_only(torch.Tensor, on_cpu, (positional, named))
    without_generator = {name: value for name, value in named.items() if name != "generator"}
    with suppress(NotImplementedError):
        into_model(function, *positional, **without_generator)


@contextmanager
def checking_as_on_cpu() -> Iterator[None]:
    """The next run draws the same random numbers as one within this context."""
    with torch.random.fork_rng(range(torch.cuda.device_count())), ExitStack() as stack:
        running.run_eagerly(stack)
        stack.enter_context(_CheckingOnCpu())
        yield


def _with_bias(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    of_input: torch.Tensor,
    of_hidden: torch.Tensor,
    cell: torch.Tensor,
    input_bias: torch.Tensor | None = None,
    hidden_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    gates = _with_bias(of_input, input_bias) + _with_bias(of_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    of_input: torch.Tensor,
    of_hidden: torch.Tensor,
    hidden: torch.Tensor,
    input_bias: torch.Tensor | None = None,
    hidden_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    input_reset, input_update, input_new = _with_bias(of_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _with_bias(of_hidden, hidden_bias).chunk(3, 1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return (hidden - new) * update + new, hidden.new_empty(0)


#: No switch turns these kernels off, and each hides the steps that the CPU shows. Their last result is for gradients.
UNFUSED: Mapping[str, Callable[..., tuple[torch.Tensor, ...]]] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
