"""What the jobs that hand over a model give back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from porter.verdict.report import Cause, Report


@dataclass
class Outcome:
    """`output`, `loader` and `record` are None if nothing was written."""

    report: Report
    output: Path | None = field(default=None, kw_only=True)
    loader: Path | None = field(default=None, kw_only=True)
    record: Path | None = field(default=None, kw_only=True)
    #: What was done to fit the target.
    adaptations: list[str] = field(default_factory=list, kw_only=True)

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
        return False

    def __bool__(self) -> bool:
        return self.passed is not False

    def __str__(self) -> str:
        return str(self.report)

    def to_json(self) -> dict[str, Any]:
        paths = {"output": self.output, "loader": self.loader, "record": self.record}
        return {
            **{key: path and str(path) for key, path in paths.items()},
            "needs_patch": self.needs_patch,
            "adaptations": self.adaptations,
            **self.report.to_json(),
        }
