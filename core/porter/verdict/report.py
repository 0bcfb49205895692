"""The result of comparing two models."""

import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from porter.support.arrays import Array
from porter.verdict.loss import Loss
from porter.verdict.standard import Standard, WithinNoise

#: The kind of cause for a proof that could not have seen a fault.
INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class ProbeResult:
    name: str
    #: Each side's own name for the probe.
    source: str
    target: str
    case: str
    #: The relative L2 error, or None if it is not finite.
    error: float | None
    passed: bool
    #: What the error alone does not say.
    note: str = ""
    #: The error divided by the noise, in the worst slice. None where the noise was not needed.
    noise_ratio: float | None = None
    #: The largest error that the standard would have passed here, if the error had grown evenly.
    limit: float | None = None

    @property
    def badness(self) -> float:
        return math.inf if self.error is None else self.error


@dataclass(frozen=True)
class Cause:
    kind: str
    message: str


@dataclass(frozen=True, repr=False)
class Report:
    """Whether two models agree, where they first do not, and why."""

    #: None if nothing was checked. Only the tally sets it.
    passed: bool | None = None
    probes: list[ProbeResult] = field(default_factory=list)
    #: The target's name for the first module that disagrees.
    first_divergence: str | None = None
    cause: Cause | None = None
    assumptions: list[str] = field(default_factory=list)
    #: The weights on which no compared value depends.
    unproven: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: `count`, `top1_agreement` and the `worst` samples, by their error at the outputs.
    samples: dict[str, Any] | None = None
    #: What the target was judged against, where there was a choice.
    oracle: str | None = None
    #: The inputs that porter made from the given ones, and judged. Only one that fails is among the probes.
    derived: list[str] = field(default_factory=list)
    #: The inputs that porter made but could not judge, each with the reason.
    skipped: list[str] = field(default_factory=list)
    #: What the derived inputs exercised, in one line.
    exercised: str = ""
    #: What could make the models part, and no input reached.
    asleep: list[str] = field(default_factory=list)
    #: What a target loses that is meant to be lossy. None unless it was found to be right with its rounding taken out.
    loss: Loss | None = None
    standard: Standard = field(default_factory=WithinNoise)
    #: The two sides of the first divergence, with channels first, for the picture on the page.
    _evidence: tuple[Array, Array] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        """It is the verdict, since that is what a failed assertion or a prompt should show."""
        from porter.verdict import text

        return "\n".join(text.of_report(self, "the target gives the same outputs as the source"))

    def _repr_html_(self) -> str:
        from porter.reports import page

        return page.for_notebook(self)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write the page that `--report` writes. An existing page is replaced."""
        from porter.reports import page

        page.write(Path(path).expanduser(), self, str(self).partition("\n")[0])

    def __bool__(self) -> bool:
        """Only a pass is true, so that `assert report` fails for models that differ."""
        return bool(self.passed)

    @property
    def tolerance(self) -> float:
        return self.standard.tolerance

    @property
    def worst(self) -> ProbeResult | None:
        return max(self.probes, key=lambda probe: probe.badness, default=None)

    @property
    def is_inconclusive(self) -> bool:
        return self.cause is not None and self.cause.kind == INCONCLUSIVE

    @property
    def derived_input_note(self) -> str | None:
        """What to tell the user if the models first differ on an input that porter made."""
        case = next((probe.case for probe in self.probes if not probe.passed), None)
        if case not in self.derived:
            return None
        return (
            f"The models agree on the given inputs, but differ on a derived one: {case}. "
            "If no such input can occur, pass --only-given-inputs."
        )

    def explained(self, cause: Cause, at: str | None = None) -> Self:
        """Give the same verdict with a sharper cause, and perhaps a sharper place."""
        assert self.passed is False and not self.is_inconclusive and cause.kind != INCONCLUSIVE
        return replace(self, cause=cause, first_divergence=at or self.first_divergence)

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "standard": self.standard.name,
            "tolerance": self.tolerance,
            "first_divergence": self.first_divergence,
            "cause": asdict(self.cause) if self.cause else None,
            "assumptions": self.assumptions,
            "unproven": self.unproven,
            "notes": self.notes,
            "samples": self.samples,
            "oracle": self.oracle,
            "derived": self.derived,
            "skipped": self.skipped,
            "exercised": self.exercised,
            "asleep": self.asleep,
            "loss": self.loss.to_json() if self.loss else None,
            "probes": [vars(probe) for probe in self.probes],
        }
