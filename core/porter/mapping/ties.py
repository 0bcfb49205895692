"""Check the values of tied tensors, which names and shapes alone cannot do."""

from collections.abc import Callable, Mapping

import numpy as np

from porter.declare.model import Model
from porter.mapping.table import Table
from porter.support.arrays import Array
from porter.support.errors import PorterError


def same_bits(first: Array, second: Array) -> bool:
    """Compare bit for bit. Unlike ==, this tells 0 from -0 and finds a NaN equal to itself."""
    if first.dtype != second.dtype:
        first, second = first.astype(np.float64), second.astype(np.float64)
    bits = f"u{first.itemsize}"
    return np.array_equal(first.view(bits), second.view(bits))


def check_ties(model: Model, table: Table, read: Callable[[str], Array], labels: Mapping[str, str]) -> None:
    """Raise if a file contradicts its model's tied weights. `labels` maps the flavour's names to the file's."""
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
