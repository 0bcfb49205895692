"""Compute one recorded operation again, on other values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from porter.support.arrays import Array

#: A framework's function for one operation. It takes the arguments by name, with numpy arrays for the tensors.
Kernel = Callable[[Mapping[str, object]], Sequence[Array]]


@dataclass(frozen=True)
class LiveOperand:
    """Stands for an argument that depends on the model's input."""

    #: Its place among the call's inputs.
    position: int


def _as_it_is(values: Array) -> Array:
    return values


@dataclass(frozen=True)
class Redo:
    kernel: Kernel
    #: Each tensor among them is a `LiveOperand`, or else an array.
    arguments: Mapping[str, object]

    def __call__(
        self,
        inputs: Sequence[Array],
        constants: Callable[[Array], Array] = _as_it_is,
        changed: Mapping[str, object] | None = None,
    ) -> list[Array]:
        """`constants` changes each array that does not depend on the input. `changed` replaces arguments by name."""

        def filled(value: object) -> object:
            if isinstance(value, list | tuple):
                return [filled(item) for item in value]
            if isinstance(value, LiveOperand):
                return np.asarray(inputs[value.position], order="C")
            return constants(value) if isinstance(value, np.ndarray) else value

        arguments = {name: filled(value) for name, value in self.arguments.items()}
        for name, value in (changed or {}).items():
            before = arguments.get(name)
            is_scalar_tensor = isinstance(before, np.ndarray) and not isinstance(value, np.ndarray)
            arguments[name] = np.full_like(before, value) if is_scalar_tensor else value
        with np.errstate(all="ignore"):
            return list(self.kernel(arguments))

    def weights(self) -> dict[str, Array]:
        """The float arrays among the arguments, by the arguments' names."""
        arrays = {name: value for name, value in self.arguments.items() if isinstance(value, np.ndarray)}
        return {name: values for name, values in arrays.items() if values.dtype.kind == "f" and values.size > 1}
