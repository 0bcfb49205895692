"""Find the queries, keys, values and scores around a softmax, head by head."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from porter.diagnosis.alignment import common_name, maker
from porter.proof import views
from porter.running.trace import Call, Trace
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

# Masks add -1e4 or less.
_HIDDEN = -5e3


class Habit(Enum):
    """What the steps of a decoder do that one whole attention cannot show."""

    TOP_LEFT = auto()
    CHANGES_KEYS = auto()
    SEES_EMPTY_SLOTS = auto()


@dataclass(frozen=True)
class Operand:
    call: Call
    #: The values, as (samples × heads, positions, channels).
    heads: Array


@dataclass(frozen=True)
class Core:
    softmax: Call
    mix: Call
    queries: Operand
    keys: Operand
    values: Operand
    #: The softmax's input and output, as (samples × heads, queries, keys).
    scores: Array
    shares: Array
    #: For attention that ran in steps: by query and key, whether the step had that key at all.
    held: Array | None = None
    habit: Habit | None = None

    @property
    def products(self) -> Array:
        return np.asarray(self.queries.heads @ self.keys.heads.swapaxes(1, 2))

    @property
    def hidden(self) -> Array:
        return ~(self.scores > _HIDDEN)

    @property
    def result(self) -> Array:
        return np.asarray(self.shares @ self.values.heads)


def factor(expected: Array, actual: Array) -> tuple[float, float]:
    """Fit `actual` as a multiple of `expected`. Return the factor and the relative error that remains."""
    if expected.shape != actual.shape or not expected.any():
        return 0.0, np.inf
    found = float(np.vdot(expected, actual) / np.vdot(expected, expected))
    return found, relative_error(actual, found * expected)


def _by_head(values: Array, lead: tuple[int, ...], length: int) -> Iterator[Array]:
    """Yield each way to read an operand as heads of `length` positions. A shared head is broadcast."""
    options = [values, values.swapaxes(-1, -2)]
    if values.ndim > 3:
        options.append(np.moveaxis(values, 1, -2))
    for option in options:
        if option.shape[-2] == length:
            with suppress(ValueError):
                yield (
                    np.broadcast_to(option, lead + option.shape[-2:]).reshape(-1, *option.shape[-2:]).astype(np.float64)
                )


def _is_batched_matmul(call: Call) -> bool:
    return common_name(call) == "matmul" and len(call.inputs) > 1 and call.outputs[0].ndim > 2


def _queries_and_keys(product: Call) -> tuple[Operand, Operand] | None:
    result = product.outputs[0]
    lead, (rows, columns) = result.shape[:-2], result.shape[-2:]
    # Some kernels add the mask in the same step.
    seen = (result > _HIDDEN).reshape(-1, rows, columns)
    best, least = None, 0.5 if product.constants or len(product.inputs) > 2 else 1e-3
    for first, second in itertools.permutations(product.inputs[-2:]):
        for queries, keys in itertools.product(_by_head(first, lead, rows), _by_head(second, lead, columns)):
            if queries.shape[2] != keys.shape[2]:
                continue
            _, error = factor((queries @ keys.swapaxes(1, 2))[seen], result.reshape(seen.shape)[seen])
            if error < least:
                best, least = (Operand(maker(product, first), queries), Operand(maker(product, second), keys)), error
    return best


def _value_operand(mix: Call, shares: Array, lead: tuple[int, ...]) -> Operand | None:
    for operand in mix.inputs:
        if views.same_values(operand, shares):
            continue
        for heads in _by_head(operand, lead, shares.shape[2]):
            if views.same_values(shares @ heads, mix.outputs[0], views.ROUNDING):
                return Operand(maker(mix, operand), heads)
    return None


def around(trace: Trace, softmax: Call) -> Core | None:
    scores = softmax.inputs[0]
    before = softmax.ancestors(lambda step: not _is_batched_matmul(step))
    product = next((step for step in before if _is_batched_matmul(step) and step.outputs[0].size == scores.size), None)
    mix = next(filter(_is_batched_matmul, trace.following(softmax)), None)
    if scores.ndim < 3 or not product or not mix or not (operands := _queries_and_keys(product)):
        return None
    shape = (-1, *product.outputs[0].shape[-2:])
    shares = softmax.outputs[0].reshape(shape).astype(np.float64)
    if not np.allclose(shares.sum(-1)[shares.any(-1)], 1, atol=1e-3):
        return None
    for lead in (mix.outputs[0].shape[:-2], product.outputs[0].shape[:-2]):
        if np.prod(lead) == len(shares) and (values := _value_operand(mix, shares, lead)):
            return Core(softmax, mix, *operands, values, scores.reshape(shape).astype(np.float64), shares)
    return None
