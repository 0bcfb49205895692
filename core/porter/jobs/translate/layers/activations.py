"""Translators for activations. Those not listed here are translated operation by operation."""

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import call
from porter.jobs.translate.values import Value, completed, second
from porter.network.steps import Step
from porter.network.translator import Translator

FUNCTIONS = {
    "relu": "F.relu", "relu6": "F.relu6", "elu": "F.elu", "selu": "F.selu", "gelu": "F.gelu", "silu": "F.silu",
    "swish": "F.silu", "mish": "F.mish", "sigmoid": "torch.sigmoid", "tanh": "torch.tanh", "softplus": "F.softplus",
    "softsign": "F.softsign", "exponential": "torch.exp", "log_sigmoid": "F.logsigmoid", "hard_tanh": "F.hardtanh",
    "hard_sigmoid": "F.hardsigmoid", "hard_silu": "F.hardswish", "hard_swish": "F.hardswish",
    "keras_2_hard_sigmoid": "hard_sigmoid", "linear": "nn.Identity()",
}  # fmt: skip
_OVER_FEATURES = {"softmax": "F.softmax", "log_softmax": "F.log_softmax"}


def along_last_axis(code: Code, function: str, x: Value) -> Value:
    x = code.arranged(x, completed(x.order, {x.rank - 1}))
    dim = x.dim(-1)
    return code.like(x, f"{function}({x}, dim={-1 if dim == len(x.order) - 1 else dim})")


def _activation(code: Code, step: Step, x: Value) -> Value:
    name = step.settings["activation"]
    if name in _OVER_FEATURES:
        return along_last_axis(code, _OVER_FEATURES[name], x)
    return x if name == "linear" else code.like(x, f"{FUNCTIONS[name]}({code.tensor(x)})")


def _is_listed(step: Step) -> bool:
    return str(step.settings["activation"]) in FUNCTIONS | _OVER_FEATURES


def _slope_axes(step: Step) -> list[int]:
    """List the input's axes along which the slope varies."""
    shape = step.weights["alpha"].shape
    return [axis for axis, size in enumerate(shape, len(step.inputs[0].shape) - len(shape)) if size != 1]


def _prelu(code: Code, step: Step, x: Value) -> Value:
    for axis in _slope_axes(step):
        x = code.arranged(x, second(x.rank, axis))
    slopes = code.weights()["alpha"].reshape(-1)
    return code.like(x, f"{code.module(call('nn.PReLU', len(slopes)), {'weight': slopes})}({x})")


TRANSLATORS = [
    Translator("Activation", _activation, _is_listed, any_layout=True),
    Translator("PReLU", _prelu, lambda step: len(_slope_axes(step)) <= 1, any_layout=True),
]
