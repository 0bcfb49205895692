"""What a translation gives back."""

from dataclasses import dataclass, field
from typing import Any

from porter.jobs.delivery import Outcome
from porter.mapping.plan import PlanStep


@dataclass
class Translation(Outcome):
    """What `porter.translate` did. Its `adaptations` list what only training uses, and was not carried over."""

    _source: str = field(repr=False)
    _framework: str = field(repr=False)
    _class_name: str = field(default="", repr=False)
    #: The shapes that the new model takes and gives, in words.
    _inputs: list[str] = field(default_factory=list, repr=False)
    _outputs: list[str] = field(default_factory=list, repr=False)
    _arguments: list[str] = field(default_factory=list, repr=False)
    _steps: list[PlanStep] = field(default_factory=list, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "architecture": self._class_name,
            "source": self._source,
            "untrained": False,
            "from": self._framework,
            "to": "torch",
            "settings": {"inputs": self._inputs, "outputs": self._outputs},
            "stock": {},
            **super().to_json(),
            "plan": [vars(step) for step in self._steps],
        }
