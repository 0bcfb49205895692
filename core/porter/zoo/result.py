"""A case to run, and how it came out."""

from dataclasses import dataclass, field
from typing import Literal

from porter.catalogue.entry import Baseline, Entry

Status = Literal["passed", "failed", "error", "skipped"]
Kind = Literal["port-broke", "source-drift", "target-drift", "weights-changed", "could-not-run"]
STATUSES: tuple[Status, ...] = ("passed", "failed", "error", "skipped")


@dataclass(frozen=True)
class Job:
    """One entry and target to check. It carries its files, since it may run on another machine."""

    entry: Entry
    target: str
    reference: bytes = field(repr=False)
    baseline: Baseline | None = None
    plugin_files: tuple[str, ...] = ()
    timeout: float = 900
    #: The memory limit in bytes. None takes a fair share of what the machine has.
    memory: int | None = None
    #: A local source's files, by their paths from one folder, and which of them to open.
    weights: dict[str, bytes] = field(default_factory=dict, repr=False)
    weights_name: str = ""


@dataclass
class Result:
    entry: str
    target: str
    status: Status
    kind: Kind | None = None
    message: str = ""
    first_divergence: str | None = None
    #: Each side's worst probe against the reference. None if it did not run, or is not finite.
    source_error: float | None = None
    target_error: float | None = None
    tolerance: float | None = None
    seconds: float = 0
    versions: dict[str, str] = field(default_factory=dict)
    #: The hashes that make up this run's Baseline.
    made: dict[str, str] = field(default_factory=dict)
    #: The hashes of the entry's weights and reference. Only results with equal ones are compared.
    weights_sha256: str = ""
    reference_sha256: str = ""

    @property
    def name(self) -> str:
        return f"{self.entry} -> {self.target}" if self.target else self.entry

    @property
    def error(self) -> float | None:
        measured = [error for error in (self.source_error, self.target_error) if error is not None]
        return max(measured, default=None)

    @property
    def broken(self) -> bool:
        return self.status in ("failed", "error")

    def baseline(self) -> Baseline:
        return Baseline.model_validate({**self.made, "versions": self.versions})


def could_not_run(entry: str, target: str, reason: object) -> Result:
    return Result(entry, target, "error", "could-not-run", str(reason))
