"""LSTM, GRU and simple RNNs. Where torch's own layer cannot compute one, a cell is stepped through time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import Expression, call, unless
from porter.jobs.translate.layers.activations import FUNCTIONS
from porter.jobs.translate.values import Value
from porter.network.steps import Step
from porter.network.translator import Translator
from porter.support.arrays import Array


@dataclass(frozen=True)
class _Kind:
    name: str
    #: For each of torch's gates, its position in Keras's weights.
    gates: tuple[int, ...]
    states: int


_KINDS = {"LSTM": _Kind("LSTM", (0, 1, 2, 3), 2), "GRU": _Kind("GRU", (1, 0, 2), 1), "SimpleRNN": _Kind("RNN", (0,), 1)}
_MERGES = {"sum": "{} + {}", "mul": "{} * {}", "ave": "({} + {}) / 2", "concat": "torch.cat([{}, {}], dim=-1)"}


def _has_torch_cell(settings: Mapping[str, Any]) -> bool:
    if "recurrent_activation" not in settings:
        return settings["activation"] in ("tanh", "relu")
    is_usual = (settings["activation"], settings["recurrent_activation"]) == ("tanh", "sigmoid")
    return is_usual and bool(settings.get("reset_after", True))


def _tensors(kind: _Kind, weights: Mapping[str, Array], prefix: str, ending: str) -> tuple[dict[str, Array], list[str]]:
    """Return torch's weights, and the names of those to freeze.

    Where Keras has one bias, torch's second is frozen at zero. Training both would double the bias's updates.
    """

    def reordered(values: Array) -> Array:
        parts = np.split(values, len(kind.gates), axis=-1)
        return np.concatenate([parts[gate] for gate in kind.gates], axis=-1).T

    tensors = {"weight_ih": weights[f"{prefix}kernel"], "weight_hh": weights[f"{prefix}recurrent_kernel"]}
    bias, fixed = weights.get(f"{prefix}bias"), []
    if bias is not None and bias.ndim == 2:
        tensors |= {"bias_ih": bias[0], "bias_hh": bias[1]}
    elif bias is not None:
        tensors |= {"bias_ih": bias, "bias_hh": np.zeros_like(bias)}
        fixed = [f"bias_hh{ending}"]
    return {name + ending: reordered(values) for name, values in tensors.items()}, fixed


def _constructor(kind: str, settings: Mapping[str, Any], tensors: Mapping[str, Array], **options: object) -> Expression:
    sizes = [values.shape[1] for values in list(tensors.values())[:2]]
    has_bias = any(name.startswith("bias") for name in tensors)
    nonlinearity = "relu" if kind.startswith("nn.RNN") and settings["activation"] == "relu" else None
    return call(kind, *sizes, bias=unless(has_bias, True), nonlinearity=nonlinearity, **options)


def _cell(kind: _Kind, settings: Mapping[str, Any], tensors: Mapping[str, Array]) -> Expression:
    if _has_torch_cell(settings):
        return _constructor(f"nn.{kind.name}Cell", settings, tensors)
    gate = settings.get("recurrent_activation")
    return _constructor(
        f"{kind.name}Cell",
        settings,
        tensors,
        activation=Expression(FUNCTIONS[settings["activation"]]),
        gate=Expression(FUNCTIONS[gate]) if gate else None,
        reset_after=bool(settings["reset_after"]) if "reset_after" in settings else None,
    )


def _initial_states(code: Code, others: tuple[Value, ...]) -> list[Value]:
    return [*others, *(value for name, value in code.extras.items() if name.startswith("initial_state"))]


def _note_dropout(code: Code, settings: Mapping[str, Any]) -> None:
    if settings.get("dropout"):
        code.leave_behind("dropout on a recurrent layer's input")
    if settings.get("recurrent_dropout"):
        code.leave_behind("recurrent dropout")


def _pattern(kind: _Kind) -> str:
    return "{}, ({}, {})" if kind.states == 2 else "{}, {}"


def _recurrent(code: Code, step: Step, x: Value, *others: Value) -> list[str]:
    settings, kind, mask = step.settings, _KINDS[step.kind], code.extras.get("mask")
    _note_dropout(code, settings)
    is_torch_layer = mask is None and _has_torch_cell(settings)
    tensors, fixed = _tensors(kind, code.weights(), "", "_l0" if is_torch_layer else "")
    state_shape = [kind.states, x.shape[0], list(tensors.values())[1].shape[1]]
    if is_torch_layer:
        constructor, path = _constructor(f"nn.{kind.name}", settings, tensors, batch_first=True), ""
        state_shape.insert(1, 1)
    else:
        zero_masked = True if mask and settings.get("zero_output_for_mask") else None
        constructor, path = call("Recurrent", _cell(kind, settings, tensors), zero_masked=zero_masked), "cell."
    if settings.get("stateful"):
        constructor, path = call("Stateful", constructor, state_shape), f"rnn.{path}"
    tensors = {path + name: values for name, values in tensors.items()}
    layer = code.module(constructor, tensors, fixed=[path + name for name in fixed])

    turned = ".flip(1)" if settings.get("go_backwards") else ""
    arguments = [f"{x}{turned}"]
    if initial := [f"{state}[None]" if is_torch_layer else str(state) for state in _initial_states(code, others)]:
        arguments.append(f"({', '.join(initial)})")
    if mask:
        arguments.append(f"mask={mask}{turned}")
    outputs, *states = code.unpack(_pattern(kind), f"{layer}({', '.join(arguments)})", leads=True)
    results = [outputs if settings["return_sequences"] else f"{outputs}[:, -1]"]
    results += [f"{state}[0]" if is_torch_layer else state for state in states]
    return results[: len(step.outputs)]


def _has_listed_cell(step: Step) -> bool:
    settings = step.settings
    functions = {str(settings["activation"]), str(settings.get("recurrent_activation", "linear"))}
    has_own_start = len(step.inputs) > 1 or any(name.startswith("initial_state") for name in step.extras)
    is_odd = settings.get("time_major") or (settings.get("stateful") and has_own_start)
    return functions <= set(FUNCTIONS) and not is_odd and len(step.inputs[0].shape) == 3


def _bidirectional(code: Code, step: Step, x: Value) -> str:
    settings, kind, weights = step.settings["forward"], _KINDS[step.settings["kind"]], code.weights()
    _note_dropout(code, settings)
    forward, fixed = _tensors(kind, weights, "forward/", "_l0")
    backward, also_fixed = _tensors(kind, weights, "backward/", "_l0_reverse")
    constructor = _constructor(f"nn.{kind.name}", settings, forward, batch_first=True, bidirectional=True)
    layer = code.module(constructor, forward | backward, fixed=fixed + also_fixed)
    outputs, hidden, *_ = code.unpack(_pattern(kind), f"{layer}({x})", leads=True)
    mode = step.settings["merge_mode"]
    if not settings["return_sequences"]:
        return _MERGES[mode].format(f"{hidden}[0]", f"{hidden}[1]")
    return outputs if mode == "concat" else _MERGES[mode].format(*code.unpack("{}, {}", f"{outputs}.chunk(2, dim=-1)"))


def _is_torch_bidirectional(step: Step) -> bool:
    """Whether torch's `bidirectional=True` fits. If not, the two directions are translated as separate layers."""
    if step.settings["kind"] not in _KINDS or step.extras or len(step.inputs) > 1 or len(step.outputs) > 1:
        return False
    forward, backward = step.settings["forward"], step.settings["backward"]
    same = ("units", "activation", "recurrent_activation", "use_bias", "reset_after")
    is_odd = any(forward.get(name) for name in ("go_backwards", "stateful", "time_major"))
    return _has_torch_cell(forward) and not is_odd and all(forward.get(name) == backward.get(name) for name in same)


TRANSLATORS = [
    *(Translator(name, _recurrent, _has_listed_cell) for name in _KINDS),
    Translator("Bidirectional", _bidirectional, _is_torch_bidirectional),
]
