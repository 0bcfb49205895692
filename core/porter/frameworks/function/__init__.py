"""Plain functions."""

from typing import Any

from porter.declare.conventions import Conventions
from porter.frameworks.framework import Framework
from porter.running.runner import Runner

CONVENTIONS = Conventions("function", channels_last=True, either_order=True, shows_layers=False)


class Function(Framework):
    conventions = CONVENTIONS
    writes_weights = None

    def owns(self, model: object) -> bool:
        return callable(model) and not isinstance(model, type)

    def runner(self, model: Any) -> Runner:
        from porter.frameworks.function.runner import FunctionRunner

        return FunctionRunner(model)
