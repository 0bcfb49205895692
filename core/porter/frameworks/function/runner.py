"""A plain function as a model. Only its outputs can be seen."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from porter.declare.probes import Tap
from porter.parity import feeding
from porter.running.arrays import copied
from porter.running.calling import call_with
from porter.running.protocol import Call, Inputs, Trace
from porter.running.recorder import Recorder
from porter.support.arrays import Array


class CallableRunner:
    style = "callable"

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._wants_torch = False

    def _call(self, inputs: Inputs) -> Any:
        # Copies, since the function may work in place.
        given = feeding.each(sys.modules["torch"].tensor if self._wants_torch else copied, inputs)
        return call_with(self._function, self._function, given if isinstance(given, dict | tuple) else (given,))

    def trace(self, inputs: Inputs, weights: Mapping[str, Array] | None = None, *, inner: bool = True) -> Trace:
        """The function gets numpy arrays or, if it fails on those, torch tensors."""
        try:
            result = self._call(inputs)
        except Exception as error:
            if self._wants_torch or "torch" not in sys.modules:
                raise
            self._wants_torch = True
            try:
                result = self._call(inputs)
            except Exception:
                self._wants_torch = False
                raise error from None
        return Recorder(self.style, copied).finish(result)

    def tap(self, batch: Array, taps: Sequence[Tap]) -> dict[str, Array]:
        return {}

    def unexercised(self) -> list[str]:
        return []

    def weights(self) -> dict[str, Array]:
        return {}

    def assign(self, weights: Mapping[str, Array]) -> None:
        raise TypeError("a function has no weights")

    def rerun(self, call: Call, weights: Mapping[str, Array] | None = None, **config: Any) -> list[Array]:
        raise TypeError("a function has no layers")
