"""A plain function as a model. Only its outputs can be seen."""

import sys
from collections.abc import Callable

from porter.frameworks import gpus
from porter.frameworks.function import CONVENTIONS
from porter.running.calling import call_with, into_model
from porter.running.recorder import Recorder
from porter.running.runner import Runner, Weights
from porter.running.trace import Trace
from porter.support.arrays import Array, Inputs, copied, each


class FunctionRunner(Runner):
    conventions = CONVENTIONS

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        # Either makes a copy, since the function may work in place.
        self._convert: Callable[[Array], Array] = copied

    def _call(self, inputs: Inputs, convert: Callable[[Array], Array]) -> object:
        def run() -> object:
            given = each(lambda values: into_model(convert, values), inputs)
            return call_with(self._function, self._function, given if isinstance(given, dict | tuple) else (given,))

        gpus.rehearse(run)
        return run()

    def entry_point(self) -> Callable[..., object]:
        return self._function

    def trace(self, inputs: Inputs, weights: Weights | None = None, *, inner: bool = True) -> Trace:
        """The function gets numpy arrays or, if it fails on those, torch tensors."""
        try:
            result = self._call(inputs, self._convert)
        except Exception as error:
            if self._convert is not copied or "torch" not in sys.modules:
                raise
            try:
                result = self._call(inputs, sys.modules["torch"].tensor)
            except Exception:
                raise error from None
            self._convert = sys.modules["torch"].tensor
        return Recorder(CONVENTIONS).finish(result)
