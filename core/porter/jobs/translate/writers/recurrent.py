"""Code for LSTMs, GRUs and simple RNNs. Where torch's own layer cannot compute one, a cell is stepped through time."""

import numpy as np

from porter.jobs.translate.code import Code, Writers
from porter.jobs.translate.identifiers import Expression, call, unless
from porter.jobs.translate.values import Value
from porter.jobs.translate.writers.arithmetic import FUNCTIONS
from porter.network.operators.layers import Recurrence
from porter.network.steps import Untranslatable
from porter.support.arrays import Array


def _tensors(code: Code, layer_number: str) -> tuple[dict[str, Array], list[str]]:
    """Return torch's weights, and the names of those to freeze.

    Where the source has one bias, torch's second is frozen at zero. Training both would double the bias's updates.
    """
    weights = code.weights()
    lacking = {
        role.replace("_ih", "_hh"): np.zeros_like(weights[role]) for role in weights if role.startswith("bias_ih")
    }
    lacking = {role: values for role, values in lacking.items() if role not in weights}

    def torch_name(role: str) -> str:
        return role.removesuffix("_reverse") + layer_number + "_reverse" * role.endswith("_reverse")

    return {torch_name(role): values for role, values in (weights | lacking).items()}, list(map(torch_name, lacking))


def _constructor(code: Code, layer: Recurrence, kind: str, **options: object) -> Expression:
    weights = code.step.weights
    sizes = [weights[role].shape[1] for role in ("weight_ih", "weight_hh")]
    nonlinearity = "relu" if kind.startswith("nn.RNN") and layer.activation == "relu" else None
    return call(kind, *sizes, bias=unless("bias_ih" in weights, True), nonlinearity=nonlinearity, **options)


def _cell(code: Code, layer: Recurrence) -> Expression:
    if layer.is_torch_cell:
        return _constructor(code, layer, f"nn.{layer.cell}Cell")
    return _constructor(
        code,
        layer,
        f"{layer.cell}Cell",
        activation=Expression(FUNCTIONS[layer.activation]),
        gate=None if layer.cell == "RNN" else Expression(FUNCTIONS[layer.gate]),
        reset_after=layer.resets_after if layer.cell == "GRU" else None,
        limit=layer.limit or None,
    )


def _recurrence(code: Code, layer: Recurrence, x: Value, *initial: Value) -> list[Value]:
    if not code.step.weights:
        raise Untranslatable("its weights depend on the input")
    x, mask = code.arranged(x), code.extras.get("mask")
    is_torch_layer = mask is None and layer.is_torch_cell
    # A cell's states have no axis for the directions.
    order, count = (0, 1, 2) if is_torch_layer else (1, 2), len(code.step.outputs) - 1
    tensors, fixed = _tensors(code, "_l0" if is_torch_layer else "")
    if is_torch_layer:
        bidirectional = "weight_ih_reverse" in code.step.weights or None
        constructor, path = (
            _constructor(code, layer, f"nn.{layer.cell}", batch_first=True, bidirectional=bidirectional),
            "",
        )
    else:
        zero_masked = True if mask and layer.zeroes_masked else None
        constructor, path = call("Recurrent", _cell(code, layer), zero_masked=zero_masked), "cell."
    if layer.is_stateful:
        shape = [count, *(code.step.outputs[1].shape[axis] for axis in order)]
        constructor, path = call("Stateful", constructor, shape), f"rnn.{path}"
    tensors = {path + name: values for name, values in tensors.items()}
    module = code.module(constructor, tensors, fixed=[path + name for name in fixed])
    arguments = [str(x)]
    if initial:
        arguments.append(f"({', '.join(str(code.arranged(state, order)) for state in initial)})")
    if mask:
        arguments.append(f"mask={code.arranged(mask)}")
    pattern = "{}, ({}, {})" if count == 2 else "{}, {}"
    outputs, *states = code.unpack(pattern, f"{module}({', '.join(arguments)})", leads=True)
    return [code.result(outputs), *(code.result(state, order, place=place) for place, state in enumerate(states, 1))]


WRITERS: Writers = {Recurrence: _recurrence}
