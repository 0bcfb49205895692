"""Infer the number of repeated layers, such as a transformer's depth, from a checkpoint's tensor names.

A plugin may name its layers in any way, so no name is parsed: tables are expanded and compared with the names.
"""

import math
from collections.abc import Callable, Collection
from functools import cache

from porter.declare.architecture import Architecture
from porter.declare.model import Model
from porter.mapping.table import Table, expand, whole
from porter.support.errors import PorterError

_FEW = 6


def check_counts(architecture: Architecture) -> None:
    for name in architecture.counts:
        if not all(isinstance(size.get(name), int) for size in architecture.sizes):
            raise PorterError(f"{architecture.name} counts {name}, so each of its `sizes` must give a number for it.")


def shallowest(model: Model) -> Model:
    return whole(model.changed(**dict.fromkeys(model.architecture.counts, 1)))


def counted(model: Model, names: Collection[str]) -> tuple[Model, Table]:
    """Give each count the smallest value that covers as many of `names` as possible.

    A layer that the file skips is included, and is later reported as missing.
    """
    model = shallowest(model)
    for setting in model.architecture.counts:
        model, table = _with_count(model, setting, names)
    return model, table


def _with_count(model: Model, setting: str, names: Collection[str]) -> tuple[Model, Table]:
    def resized(count: int) -> Model:
        return whole(model.changed(**{setting: count}))

    @cache
    def table(count: int) -> Table:
        return expand(resized(count))

    def present(count: int) -> int:
        return sum(name in names for name in table(count).rows)

    if present(_FEW) <= present(1):
        return model, table(1)  # most files hold another architecture, and should cost little
    per_layer = max(len(table(2).rows) - len(table(1).rows), 1)
    # More than the file has tensors for, to see past a gap. No number in a name can make it larger.
    ceiling = math.ceil(1.25 * (len(names) - present(1)) / per_layer) + _FEW
    while len(table(ceiling).rows) <= len(names) and ceiling < len(names):
        ceiling *= 2  # the second layer was larger than most
    most = present(ceiling)
    guess = 1 + math.ceil((most - present(1)) / per_layer)
    count = _smallest_count(lambda count: present(count) >= most, ceiling, guess)
    return resized(count), table(count)


def _smallest_count(enough: Callable[[int], bool], ceiling: int, guess: int) -> int:
    """Bisect for the smallest count up to `ceiling` that is `enough`. `guess` is usually right, so it goes first."""
    low, high = 0, ceiling
    guesses = [guess, guess - 1]
    while high - low > 1:
        guesses = [count for count in guesses if low < count < high]
        count = guesses.pop(0) if guesses else (low + high) // 2
        if enough(count):
            high = count
        else:
            low = count
    return high
