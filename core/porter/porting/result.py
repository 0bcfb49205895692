"""What a port gives back."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from porter.declare.model import Model
from porter.mapping.plan import Plan
from porter.parity.report import Cause, Report
from porter.porting import stock
from porter.porting.source import Source


@dataclass
class Port:
    """What `porter.port` did. `output`, `loader` and `record` are None if nothing was written."""

    report: Report
    _source: Source = field(repr=False)
    _plan: Plan = field(repr=False)
    _target: Model = field(repr=False)
    _stock: stock.Stock = field(repr=False)
    output: Path | None = None
    loader: Path | None = None
    record: Path | None = None
    #: What was done to fit the user's own class.
    adaptations: list[str] = field(default_factory=list)
    _into: str | None = field(default=None, repr=False)

    @property
    def passed(self) -> bool | None:
        return self.report.passed

    @property
    def first_divergence(self) -> str | None:
        return self.report.first_divergence

    @property
    def cause(self) -> Cause | None:
        return self.report.cause

    @property
    def needs_patch(self) -> bool | None:
        return self._stock.needs_patch

    def __bool__(self) -> bool:
        return self.passed is not False

    def __str__(self) -> str:
        return str(self.report)

    def to_json(self) -> dict[str, Any]:
        source, target = self._plan.source, self._target
        paths = {"output": self.output, "loader": self.loader, "record": self.record}
        return {
            "architecture": source.architecture.name,
            "source": self._source.label,
            "untrained": self._source.untrained,
            "from": source.flavour.name,
            "to": target.flavour.name,
            "settings": target.settings,
            **{key: path and str(path) for key, path in paths.items()},
            "needs_patch": self.needs_patch,
            "adaptations": self.adaptations,
            "stock": asdict(self._stock),
            **self.report.to_json(),
            "plan": [vars(step) for step in self._plan.steps],
        }
