"""What a port gives back."""

from dataclasses import asdict, dataclass, field
from typing import Any

from porter.declare.model import Model
from porter.jobs.delivery import Outcome
from porter.jobs.port import stock
from porter.jobs.port.source import Source
from porter.mapping.plan import Plan


@dataclass
class Port(Outcome):
    """What `porter.port` did."""

    _source: Source = field(repr=False)
    _plan: Plan = field(repr=False)
    _target: Model = field(repr=False)
    _stock: stock.Stock = field(repr=False)
    _into: str | None = field(default=None, repr=False)

    @property
    def needs_patch(self) -> bool | None:
        return self._stock.needs_patch

    def to_json(self) -> dict[str, Any]:
        source, target = self._plan.source, self._target
        return {
            "architecture": source.architecture.name,
            "source": self._source.label,
            "untrained": self._source.untrained,
            "from": source.flavour.name,
            "to": target.flavour.name,
            "settings": target.settings,
            "stock": asdict(self._stock),
            **super().to_json(),
            "plan": [vars(step) for step in self._plan.steps],
        }
