"""Run a recurrent layer in numpy, under each convention in which libraries differ."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from porter.support.arrays import Array

FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "hard sigmoid (slope 0.2)": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "hard sigmoid (slope 1/6)": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "no activation": lambda x: x,
}
FORWARDS, BACKWARDS, REVERSED = "forwards", "backwards", "backwards, and gives the steps in that order"


class Cell(NamedTuple):
    time_axis: int = 1
    direction: str = FORWARDS
    reset_after: bool = True
    gate: str = "sigmoid"
    activation: str = "tanh"
    #: The name of a mask, whose steps are skipped.
    mask: str = ""
    zeroes_masked: bool = False


class CellStates(NamedTuple):
    #: The output at every step, with time on the same axis as in the input.
    steps: Array
    final: Array


def _step(
    kind: str, roles: Mapping[str, Array], cell: Cell, x: Array, hidden: Array, memory: Array
) -> tuple[Array, Array]:
    gate, activation = FUNCTIONS[cell.gate], FUNCTIONS[cell.activation]

    def term(part: str, name: str, values: Array) -> Array:
        return np.asarray(values @ roles[f"weight_{part}_{name}"].T + roles.get(f"bias_{part}_{name}", 0))

    def both(name: str) -> Array:
        return np.asarray(term("ih", name, x) + term("hh", name, hidden))

    if kind == "lstm":
        memory = gate(both("f")) * memory + gate(both("i")) * activation(both("g"))
        return gate(both("o")) * activation(memory), memory
    if kind == "gru":
        reset, update = gate(both("r")), gate(both("z"))
        recalled = reset * term("hh", "n", hidden) if cell.reset_after else term("hh", "n", reset * hidden)
        return update * hidden + (1 - update) * activation(term("ih", "n", x) + recalled), memory
    return activation(both("h")), memory


def _one_way(
    kind: str, roles: Mapping[str, Array], cell: Cell, x: Array, kept: Array, *, backwards: bool
) -> CellStates:
    """Run the cell in one direction over a time-major input."""
    width = len(next(values for role, values in roles.items() if role.startswith("weight_hh")))
    hidden = memory = np.zeros((x.shape[1], width))
    steps = np.zeros((len(x), *hidden.shape))
    for time in reversed(range(len(x))) if backwards else range(len(x)):
        new_hidden, new_memory = _step(kind, roles, cell, x[time], hidden, memory)
        hidden, memory = np.where(kept[time], new_hidden, hidden), np.where(kept[time], new_memory, memory)
        steps[time] = hidden * kept[time] if cell.zeroes_masked else hidden
    return CellStates(steps[::-1] if backwards and cell.direction == REVERSED else steps, hidden)


def run(kind: str, roles: Mapping[str, Array], cell: Cell, x: Array, kept: Array | None) -> CellStates:
    """Run the layer. `kept` has the first two axes of x, and is false at masked steps."""
    kept = (np.ones(x.shape[:2], bool) if kept is None else kept)[..., None]
    x, kept = (np.moveaxis(values, cell.time_axis, 0) for values in (x.astype(np.float64), kept))
    second = {role.removeprefix("reverse_"): values for role, values in roles.items() if role.startswith("reverse_")}
    if second:
        ways = [(roles, cell.direction == BACKWARDS), (second, cell.direction != BACKWARDS)]
    else:
        ways = [(roles, cell.direction != FORWARDS)]
    runs = [_one_way(kind, own, cell, x, kept, backwards=backwards) for own, backwards in ways]
    steps, final = (np.concatenate(parts, -1) for parts in zip(*runs, strict=True))
    return CellStates(np.moveaxis(steps, 0, cell.time_axis), final)
