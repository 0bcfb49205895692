"""A result beside its past: what is new, what changed, and what creeps."""

from dataclasses import dataclass, field
from typing import Any

from porter.catalogue.entry import Baseline
from porter.zoo.blame import changed_versions
from porter.zoo.history import Past
from porter.zoo.result import STATUSES, Result

RECENT = 20
_CREEP_FACTOR = 2
# Below this share of the tolerance, errors differ from one processor to the next.
_CREEP_FLOOR = 0.05


@dataclass(frozen=True)
class Outcome:
    result: Result
    newly_broken: bool = False
    newly_fixed: bool = False
    #: Since the case last passed: (then, now) for each library.
    changed_versions: dict[str, tuple[str, str]] = field(default_factory=dict)
    #: If its error is creeping upward, the lowest that it once had.
    crept_from: float | None = None
    recent: Past = field(default_factory=list)

    def remarks(self) -> list[str]:
        remarks = [self.result.message] * bool(self.result.message)
        if self.crept_from is not None:
            remarks.append(f"the error has crept from {self.crept_from:.1e} to {self.result.error:.1e}")
        if self.changed_versions and (self.result.broken or self.crept_from is not None):
            changes = [f"{name} {then} -> {now}" for name, (then, now) in self.changed_versions.items()]
            remarks.append(f"changed since the last pass: {', '.join(changes)}")
        return remarks

    def flags(self) -> list[str]:
        flags = {"newly broken": self.newly_broken, "fixed": self.newly_fixed, "creeping": self.crept_from is not None}
        return [name for name, raised in flags.items() if raised]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.result.name,
            **{key: value for key, value in vars(self.result).items() if key != "made"},
            "error": self.result.error,
            "newly_broken": self.newly_broken,
            "newly_fixed": self.newly_fixed,
            "creeping": self.crept_from is not None,
            "changed_versions": self.changed_versions,
            "recent": [{"started": when, "status": one.status, "error": one.error} for when, one in self.recent],
        }


def last_pass(past: Past, reference_sha256: str, stored: Baseline | None) -> Baseline | None:
    """From the history, or else from the entry."""
    passes = _passes(past, reference_sha256)
    return passes[-1].baseline() if passes else stored


def _passes(past: Past, reference_sha256: str) -> list[Result]:
    return [one for _, one in past if one.status == "passed" and one.reference_sha256 == reference_sha256]


def assessed(result: Result, past: Past, baseline: Baseline | None) -> Outcome:
    was_broken = past[-1][1].broken if past else baseline is None
    errors = [one.error for one in _passes(past, result.reference_sha256) if one.error is not None]
    creeps = (
        result.status == "passed"
        and bool(errors)
        and (result.error or 0) > max(_CREEP_FACTOR * min(errors), _CREEP_FLOOR * (result.tolerance or 0))
    )
    source_unchecked = bool(past) and past[-1][1].kind == "source-drift" and result.source_error is None
    return Outcome(
        result,
        newly_broken=result.broken and not was_broken,
        newly_fixed=result.status == "passed" and bool(past) and was_broken and not source_unchecked,
        changed_versions=changed_versions(baseline.versions if baseline else {}, result.versions),
        crept_from=min(errors) if creeps else None,
        recent=past[-RECENT:],
    )


@dataclass
class Run:
    started: str
    outcomes: list[Outcome] = field(default_factory=list)
    #: The entries that are marked as not verified.
    left_out: list[str] = field(default_factory=list)
    seconds: float = 0
    interrupted: bool = False

    def counts(self) -> dict[str, int]:
        return {status: sum(one.result.status == status for one in self.outcomes) for status in STATUSES}

    @property
    def passed(self) -> bool:
        counts = self.counts()
        return bool(counts["passed"]) and not (counts["failed"] or counts["error"] or self.interrupted)

    def mistakes(self) -> list[str]:
        """If no entry could even be read: what is wrong with each."""
        unread = [one.result.message for one in self.outcomes if one.result.status == "error" and not one.result.target]
        return unread if len(unread) == len(self.outcomes) else []

    def headline(self) -> str:
        counts = self.counts()
        checked = any(counts[status] for status in ("passed", "failed", "error"))
        state = "Interrupted" if self.interrupted else "Passed" if self.passed else "Broken" if checked else ""
        listed = ", ".join(f"{count} {status}" for status, count in counts.items() if count) or "no case"
        return f"{state or 'Nothing was checked'}: {listed}, in {self.seconds:.0f} s"

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "started": self.started,
            "seconds": round(self.seconds, 1),
            "counts": self.counts(),
            "cases": [one.to_json() for one in self.outcomes],
            "left_out": self.left_out,
        }
