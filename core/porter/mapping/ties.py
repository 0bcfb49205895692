"""Tied tensors: what their values must satisfy, which names and shapes cannot tell."""

from collections.abc import Callable, Mapping

import numpy as np

from porter.declare.model import Model
from porter.mapping.table import Table
from porter.support.arrays import Array
from porter.support.errors import PorterError


def same_bits(first: Array, second: Array) -> bool:
    """Unlike ==, it tells 0 from -0, and finds a NaN equal to itself."""
    if first.dtype != second.dtype:
        first, second = first.astype(np.float64), second.astype(np.float64)
    bits = f"u{first.itemsize}"
    return np.array_equal(first.view(bits), second.view(bits))


def check_ties(model: Model, table: Table, read: Callable[[str], Array], labels: Mapping[str, str]) -> None:
    """Refuses a file that contradicts its model's ties. `labels` has the file's name for each tensor in it."""
    for second, first in table.aliases.items():
        if second in labels and not same_bits(read(first).reshape(-1), read(second).reshape(-1)):
            raise PorterError(
                f"{model.flavour.name} ties {labels[second]} to {labels[first]}, but the file has other values "
                "for each. Remove the one that is stale."
            )
    for name, setting in table.conditions.items():
        if name in table.rows and name not in labels:
            raise PorterError(
                f"the file lacks {name}, which only a tied model may, but {setting} is false. "
                "Correct its config, or port a file that has the tensor."
            )
