"""Operations on each element, with broadcasting."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from porter.jobs.translate.code import Code, wide_dtype
from porter.jobs.translate.identifiers import Expression, call
from porter.jobs.translate.operations import lengths
from porter.jobs.translate.values import Untranslatable, Value
from porter.network.steps import Step
from porter.network.translator import Translator

_SAME_NAME = (
    "Abs", "Acos", "Acosh", "Angle", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Conj", "Cos", "Cosh", "Digamma", "Erf",
    "Erfc", "Erfinv", "Exp", "Expm1", "Floor", "Imag", "IsFinite", "IsInf", "IsNan", "Lgamma", "Log", "Log1p", "Real",
    "Reciprocal", "Round", "Rsqrt", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Square", "Tan", "Tanh",
)  # fmt: skip
_UNARY = {
    **{name: f"torch.{name.lower()}({{0}})" for name in _SAME_NAME},
    **{name: f"F.{name.lower()}({{0}})" for name in ("Elu", "Relu", "Relu6", "Selu", "Softplus", "Softsign")},
    "Neg": "-{0}", "LogicalNot": "~{0}", "Inv": "torch.reciprocal({0})", "Rint": "torch.round({0})",
    "ComplexAbs": "torch.abs({0})", "ZerosLike": "torch.zeros_like({0})", "OnesLike": "torch.ones_like({0})",
    "StopGradient": "{0}.detach()",
}  # fmt: skip
# These take a Python number on either side.
_OPERATORS = {
    "Add": "{0} + {1}", "AddV2": "{0} + {1}", "Sub": "{0} - {1}", "Mul": "{0} * {1}", "RealDiv": "{0} / {1}",
    "FloorDiv": "{0} // {1}", "FloorMod": "{0} % {1}", "Pow": "{0} ** {1}", "SquaredDifference": "({0} - {1}) ** 2",
    "Equal": "{0} == {1}", "NotEqual": "{0} != {1}", "Less": "{0} < {1}", "LessEqual": "{0} <= {1}",
    "Greater": "{0} > {1}", "GreaterEqual": "{0} >= {1}", "LogicalAnd": "{0} & {1}", "LogicalOr": "{0} | {1}",
    "BitwiseAnd": "{0} & {1}", "BitwiseOr": "{0} | {1}", "BitwiseXor": "{0} ^ {1}",
}  # fmt: skip
_FUNCTIONS = {
    "Atan2": "torch.atan2({0}, {1})", "Complex": "torch.complex({0}, {1})", "Mod": "torch.fmod({0}, {1})",
    "TruncateDiv": "torch.div({0}, {1}, rounding_mode='trunc')", "Xlogy": "torch.xlogy({0}, {1})",
    "Maximum": "torch.maximum({0}, {1})", "Minimum": "torch.minimum({0}, {1})",
    "DivNoNan": "torch.where({1} == 0, 0, {0} / torch.where({1} == 0, 1, {1}))",
    "MulNoNan": "torch.where({1} == 0, 0, {0} * {1})",
}  # fmt: skip
_CASTS = {
    "float32": "{}.float()", "float64": "{}.double()", "float16": "{}.half()", "bfloat16": "{}.bfloat16()",
    "bool": "{}.bool()", "uint8": "{}.byte()", "int8": "{}.char()", "int16": "{}.short()", "int32": "{}.long()",
    "int64": "{}.long()", "complex64": "{}.cfloat()", "complex128": "{}.cdouble()",
}  # fmt: skip


def _name(step: Step) -> str:
    return step.kind.removeprefix("tf.")


def _unary(code: Code, step: Step, x: Value) -> Value:
    if step.kind == "tf.Neg" and lengths.are_lengths([x]):
        return lengths.negated(code, x)
    return code.like(x, _UNARY[_name(step)].format(code.tensor(x)))


def _leaky_relu(code: Code, step: Step, x: Value) -> Value:
    return code.like(x, call("F.leaky_relu", Expression(code.tensor(x)), step.settings["alpha"]))


def _binary(code: Code, step: Step, *inputs: Value) -> Value:
    if result := lengths.arithmetic(code, step, inputs):
        return result
    name = _name(step)
    if name == "Div":
        name = "RealDiv" if inputs[0].is_float else "TruncateDiv"
    (first, second), layout = code.broadcast(inputs)
    # A number divided by a tensor is computed through the reciprocal, which rounds twice.
    if first.is_number and (second.is_number or name == "FloorDiv"):
        first = code.tensor(first)
    if name == "FloorDiv" and inputs[0].is_float:
        # torch's // uses the exact remainder, so 0.5 // 0.1 is 4. TensorFlow rounds the quotient first, and gives 5.
        return code.like(layout, f"torch.floor({first} / {second})")
    if name in _OPERATORS:
        return code.like(layout, _OPERATORS[name].format(first, second))
    if name in ("Maximum", "Minimum") and (first.is_number or second.is_number):
        number, tensor = (first, second) if first.is_number else (second, first)
        return code.like(layout, f"{tensor}.clamp({'min' if name == 'Maximum' else 'max'}={number})")
    return code.like(layout, _FUNCTIONS[name].format(code.tensor(first), code.tensor(second)))


def _add_bias(code: Code, step: Step, x: Value, bias: Value) -> Value:
    if step.settings["data_format"] == "NCHW":
        bias = code.arranged(bias).renumbered({0: 0}, (*bias.shape, *[1] * (x.rank - 2)))
    operands, layout = code.broadcast([x, bias])
    return code.like(layout, "{} + {}".format(*operands))


def _add_all(code: Code, _: Step, *inputs: Value) -> Value:
    operands, layout = code.broadcast(inputs)
    return code.like(layout, " + ".join(map(str, operands)))


def _clip(code: Code, _: Step, *inputs: Value) -> Value:
    (x, low, high), layout = code.broadcast(inputs)
    if low.is_number != high.is_number:
        low, high = code.tensor(low), code.tensor(high)
    return code.like(layout, f"{code.tensor(x)}.clamp({low}, {high})")


def _select(code: Code, step: Step, condition: Value, *choices: Value) -> Value:
    if step.kind == "tf.Select" and condition.rank == 1 and choices[0].rank > 1:
        # Unlike SelectV2, Select takes a vector that chooses whole rows.
        condition = code.arranged(condition).renumbered({0: 0}, (*condition.shape, *[1] * (choices[0].rank - 1)))
    (condition, *operands), layout = code.broadcast([condition, *choices])
    if wide_dtype(choices[0].dtype):
        operands = list(map(code.tensor, operands))
    return code.like(layout, "torch.where({}, {}, {})".format(code.tensor(condition), *operands))


def _cast(code: Code, step: Step, x: Value) -> Value:
    dtype = step.outputs[0].dtype
    if dtype not in _CASTS:
        raise Untranslatable(f"torch does not compute in {dtype}")
    if _CASTS.get(x.dtype) == _CASTS[dtype]:
        return replace(x, dtype=dtype)
    return code.like(x, _CASTS[dtype].format(code.tensor(x)))


def _bucketize(code: Code, step: Step, x: Value) -> Value:
    edges = code.arranged(code.constant(np.array(step.settings["boundaries"], np.float32), f"{step.name}_boundaries"))
    return code.like(x, f"torch.bucketize({code.tensor(x)}.contiguous(), {edges}, right=True)")


def _random(code: Code, step: Step, shape: Value) -> str:
    function = "torch.rand" if "Uniform" in step.kind else "torch.randn"
    return call(function, code.integers(shape), dtype=wide_dtype(step.outputs[0].dtype), device=code.device)


_WRITERS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys([*_OPERATORS, *_FUNCTIONS, "Div"], _binary),
    "LeakyRelu": _leaky_relu, "BiasAdd": _add_bias, "AddN": _add_all,
    "ClipByValue": _clip, "Select": _select, "SelectV2": _select, "Cast": _cast, "Bucketize": _bucketize,
    "RandomUniform": _random, "RandomStandardNormal": _random,
}  # fmt: skip
TRANSLATORS = [Translator(f"tf.{name}", write, any_layout=True) for name, write in _WRITERS.items()]
