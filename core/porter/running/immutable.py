"""A base for the runners of frameworks whose arrays never change, so that a model is changed by giving it others."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from porter.formats import dtypes
from porter.running import nudging
from porter.running.runner import Runner, Variable, Weights
from porter.support.arrays import Array

_NARROW = ("float16", "bfloat16")


class ImmutableWeightsRunner(Runner):
    """A subclass defines `tensors`, `put`, `as_tensor` and `as_array`. This class does all else with the weights."""

    def __init__(self) -> None:
        #: For each part of a stacked tensor that a run has met, by its own name: that tensor's name, and the index.
        self.rows: dict[str, tuple[str, tuple[int, ...]]] = {}
        self.is_widened = False

    def tensors(self) -> dict[str, Any]:
        """The model's float tensors by name, as the framework holds them."""
        raise NotImplementedError

    def put(self, tensors: Mapping[str, Any]) -> None:
        """Give the model these tensors in place of its own."""
        raise NotImplementedError

    def as_tensor(self, values: Array) -> Any:
        raise NotImplementedError

    def as_array(self, tensor: Any) -> Array:
        """In the tensor's own dtype, and without a copy if that is possible."""
        raise NotImplementedError

    def computes_in_16_bits(self) -> bool:
        """Whether the model narrows its values, whatever its weights are."""
        return False

    def view(self, tensor: Any) -> Array:
        """The values of a tensor, with 16-bit floats as float32."""
        values = self.as_array(tensor)
        return values.astype(np.float32) if values.dtype.name in _NARROW else values

    def state(self) -> dict[str, Array]:
        return {name: self.as_array(tensor) for name, tensor in self.tensors().items()}

    def _parts(self) -> dict[str, Array]:
        whole, stacked = self.state(), {name for name, _ in self.rows.values()}
        parts = {name: values for name, values in whole.items() if name not in stacked}
        return parts | {name: whole[stack][index] for name, (stack, index) in self.rows.items()}

    def weights(self) -> dict[str, Array]:
        """They are read-only views, since nothing can change them."""
        return {
            name: values.astype(np.float32) if values.itemsize < 4 else values for name, values in self._parts().items()
        }

    def variables(self) -> dict[str, Variable]:
        return {name: Variable(values.shape, values.dtype.name) for name, values in self._parts().items()}

    def assign(self, weights: Weights) -> None:
        by_tensor: dict[str, dict[tuple[int, ...], Array]] = {}
        for name, values in weights.items():
            stack, index = self.rows.get(name, (name, ()))
            by_tensor.setdefault(stack, {})[index] = values
        # One at a time, so that no second copy of the whole model is needed.
        own = self.tensors()
        for name, parts in by_tensor.items():
            changed = self.as_array(own.pop(name)).copy()
            for index, values in parts.items():
                changed[index] = values
            self.put({name: self.as_tensor(changed)})

    @contextmanager
    def put_back(self, weights: Weights) -> Iterator[None]:
        with self.replaced():
            yield

    @contextmanager
    def nudged(self, seed: int) -> Iterator[None]:
        generator = np.random.default_rng(seed)
        with self.replaced():
            for name, values in self.state().items():
                if values.itemsize >= 4:
                    self.put({name: self.as_tensor(nudging.nudged(generator, values))})
            yield

    @contextmanager
    def replaced(self, weights: Weights | None = None) -> Iterator[None]:
        """After this context the model has the tensors that it had before, whatever a run did to them."""
        before = self.tensors()
        try:
            self.assign(weights or {})
            yield
        finally:
            self.put(before)

    @contextmanager
    def widened(self, bits: int = 32) -> Iterator[bool]:
        narrow = {name: values.dtype.name for name, values in self.state().items() if values.dtype.name in _NARROW}
        if bits != 32 or self.is_widened or not (narrow or self.computes_in_16_bits()):
            yield False
            return
        self._cast(dict.fromkeys(narrow, "float32"))
        self.is_widened = True
        try:
            yield True
        finally:
            self.is_widened = False
            self._cast(narrow)

    def _cast(self, wanted: Mapping[str, str]) -> None:
        own = self.state()
        self.put({name: self.as_tensor(own[name].astype(dtypes.named(dtype))) for name, dtype in wanted.items()})
