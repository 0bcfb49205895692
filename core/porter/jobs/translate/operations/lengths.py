"""Arithmetic on shapes, which the generated code does with Python's integers."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import Expression
from porter.jobs.translate.values import Length, Value
from porter.network.steps import Step
from porter.network.translator import Translator
from porter.support.arrays import Array

_ARITHMETIC: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "tf.Add": ("({} + {})", operator.add), "tf.AddV2": ("({} + {})", operator.add),
    "tf.Sub": ("({} - {})", operator.sub), "tf.Mul": ("({} * {})", operator.mul),
    "tf.FloorDiv": ("({} // {})", operator.floordiv), "tf.FloorMod": ("({} % {})", operator.mod),
    "tf.Maximum": ("max({}, {})", max), "tf.Minimum": ("min({}, {})", min),
}  # fmt: skip


def are_lengths(values: Sequence[Value]) -> bool:
    """Whether they are integers that are known, or can be read from shapes."""
    return all(value.known is not None and "int" in value.dtype for value in values)


def items(value: Value) -> Array:
    assert value.known is not None
    return value.known.astype(object)


def moved(code: Code, result: object) -> Value:
    """Wrap the result of a numpy operation on `items` as the current step's output."""
    array = np.empty((), object)
    array[()] = result
    return code.lengths(result if isinstance(result, np.ndarray) else array, code.step.outputs[0].dtype)


def combined(kind: str, first: Length, second: Length) -> Length:
    template, compute = _ARITHMETIC[kind]
    if not isinstance(first, Expression) and not isinstance(second, Expression):
        return int(compute(first, second))
    if kind == "tf.Mul" and 1 in (first, second):
        return second if first == 1 else first
    if kind == "tf.Sub" and first == 0:
        return Expression(f"(-{second})")
    return Expression(template.format(first, second))


def product(lengths: Sequence[Length]) -> Length:
    total: Length = 1
    for length in lengths:
        total = combined("tf.Mul", total, length)
    return total


def arithmetic(code: Code, step: Step, inputs: Sequence[Value]) -> Value | None:
    if step.kind not in _ARITHMETIC or not are_lengths(inputs):
        return None
    return moved(code, np.frompyfunc(functools.partial(combined, step.kind), 2, 1)(*map(items, inputs)))


def negated(code: Code, x: Value) -> Value:
    return moved(code, np.frompyfunc(functools.partial(combined, "tf.Sub", 0), 1, 1)(items(x)))


def _shape(code: Code, _: Step, x: Value) -> Value:
    return moved(code, np.array([x.length(axis) for axis in range(x.rank)], object))


def _size(code: Code, _: Step, x: Value) -> Value:
    return moved(code, Expression(f"{code.tensor(x)}.numel()"))


TRANSLATORS = [Translator("tf.Shape", _shape, any_layout=True), Translator("tf.Size", _size, any_layout=True)]
