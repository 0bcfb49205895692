"""Compare a result with its history: whether it newly broke, which versions changed, and whether its error grows."""

from dataclasses import dataclass, field

from porter.catalogue.entry import Baseline
from porter.zoo.blame import changed_versions
from porter.zoo.history import Past
from porter.zoo.result import STATUSES, Result

RECENT = 20
_CREEP_FACTOR = 2
# Below this share of the tolerance, errors differ from one processor to the next.
_CREEP_FLOOR = 0.05


@dataclass(frozen=True)
class CaseOutcome:
    result: Result
    newly_broken: bool = False
    newly_fixed: bool = False
    #: The (old, new) version of each library that changed since the case last passed.
    changed_versions: dict[str, tuple[str, str]] = field(default_factory=dict)
    #: If its error is creeping upward, the lowest that it once had.
    crept_from: float | None = None
    recent: Past = field(default_factory=list)

    def remarks(self) -> list[str]:
        remarks = []
        if self.result.message:
            remarks.append(self.result.message)
        if self.crept_from is not None:
            remarks.append(f"the error has crept from {self.crept_from:.1e} to {self.result.error:.1e}")
        if self.changed_versions and (self.result.broken or self.crept_from is not None):
            changes = [f"{name} {then} -> {now}" for name, (then, now) in self.changed_versions.items()]
            remarks.append(f"changed since the last pass: {', '.join(changes)}")
        return remarks

    def flags(self) -> list[str]:
        flags = {"newly broken": self.newly_broken, "fixed": self.newly_fixed, "creeping": self.crept_from is not None}
        return [name for name, raised in flags.items() if raised]

    def to_json(self) -> dict[str, object]:
        return {
            "name": self.result.name,
            **{key: value for key, value in vars(self.result).items() if key != "made"},
            "error": self.result.error,
            "newly_broken": self.newly_broken,
            "newly_fixed": self.newly_fixed,
            "creeping": self.crept_from is not None,
            "changed_versions": self.changed_versions,
            "recent": [{"started": when, "status": past.status, "error": past.error} for when, past in self.recent],
        }


def last_pass(past: Past, reference_sha256: str, stored: Baseline | None) -> Baseline | None:
    """Return the baseline of the last passing run, or else the one that is stored in the entry."""
    passes = _passes(past, reference_sha256)
    return passes[-1].baseline() if passes else stored


def _passes(past: Past, reference_sha256: str) -> list[Result]:
    return [result for _, result in past if result.status == "passed" and result.reference_sha256 == reference_sha256]


def assessed(result: Result, past: Past, baseline: Baseline | None) -> CaseOutcome:
    if past:
        _, previous = past[-1]
        was_broken = previous.broken
        source_unchecked = previous.kind == "source-drift" and result.source_error is None
        newly_fixed = result.status == "passed" and was_broken and not source_unchecked
    else:
        was_broken = baseline is None
        newly_fixed = False
    return CaseOutcome(
        result,
        newly_broken=result.broken and not was_broken,
        newly_fixed=newly_fixed,
        changed_versions=changed_versions(baseline.versions if baseline else {}, result.versions),
        crept_from=_crept_from(result, past),
        recent=past[-RECENT:],
    )


def _crept_from(result: Result, past: Past) -> float | None:
    errors = [earlier.error for earlier in _passes(past, result.reference_sha256) if earlier.error is not None]
    if result.status != "passed" or result.error is None or not errors:
        return None
    lowest = min(errors)
    limit = max(_CREEP_FACTOR * lowest, _CREEP_FLOOR * (result.tolerance or 0))
    return lowest if result.error > limit else None


@dataclass
class ParityRun:
    started: str
    outcomes: list[CaseOutcome] = field(default_factory=list)
    #: The entries that are marked as not verified.
    left_out: list[str] = field(default_factory=list)
    seconds: float = 0
    interrupted: bool = False

    def counts(self) -> dict[str, int]:
        statuses = [outcome.result.status for outcome in self.outcomes]
        return {status: statuses.count(status) for status in STATUSES}

    @property
    def passed(self) -> bool:
        counts = self.counts()
        return bool(counts["passed"]) and not (counts["failed"] or counts["error"] or self.interrupted)

    def mistakes(self) -> list[str]:
        """If no entry could even be read, list what is wrong with each. Otherwise return nothing."""
        results = [outcome.result for outcome in self.outcomes]
        unread = [result.message for result in results if result.status == "error" and not result.target]
        return unread if len(unread) == len(self.outcomes) else []

    def headline(self) -> str:
        counts = self.counts()
        if self.interrupted:
            state = "Interrupted"
        elif self.passed:
            state = "Passed"
        elif counts["failed"] or counts["error"]:
            state = "Broken"
        else:
            state = "Nothing was checked"
        listed = ", ".join(f"{count} {status}" for status, count in counts.items() if count) or "no case"
        return f"{state}: {listed}, in {self.seconds:.0f} s"

    def to_json(self) -> dict[str, object]:
        return {
            "passed": self.passed,
            "started": self.started,
            "seconds": round(self.seconds, 1),
            "counts": self.counts(),
            "cases": [outcome.to_json() for outcome in self.outcomes],
            "left_out": self.left_out,
        }
