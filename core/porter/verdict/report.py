"""The result of comparing two models."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from porter.support.arrays import Array
from porter.verdict.measure import TOLERANCE

#: The kind of cause for a proof that could not have seen a fault.
INCONCLUSIVE = "inconclusive"
#: How the note starts that says so.
ONLY_DERIVED = "The models agree on the given inputs, and part only on a derived one"


@dataclass(frozen=True)
class ProbeResult:
    name: str
    #: Each side's own name for the point.
    source: str
    target: str
    case: str
    #: The relative L2 error, or None if it is not finite.
    error: float | None
    passed: bool
    #: What the error alone does not say.
    note: str = ""
    #: The error over the noise, in the worst slice. None where the noise was not needed.
    noise_ratio: float | None = None

    @property
    def badness(self) -> float:
        return math.inf if self.error is None else self.error


@dataclass(frozen=True)
class Cause:
    kind: str
    message: str


@dataclass
class Report:
    """Whether two models agree, where they first do not, and why."""

    #: None if nothing was checked.
    passed: bool | None = None
    probes: list[ProbeResult] = field(default_factory=list)
    #: The target's name for the first module that disagrees.
    first_divergence: str | None = None
    cause: Cause | None = None
    assumptions: list[str] = field(default_factory=list)
    #: The tensors that no compared probe exercises.
    unproven: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tolerance: float = TOLERANCE
    #: `count`, `top1_agreement` and the `worst` samples, by their error at the outputs.
    samples: dict[str, Any] | None = None
    #: The two sides of the first divergence, for the report's picture.
    _evidence: tuple[Array, Array] | None = field(default=None, repr=False, compare=False)
    #: What the target was judged against, where there was a choice.
    oracle: str | None = None
    #: The cases that porter made from the given inputs. Only one that fails is among the probes.
    derived: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        from porter.verdict import text

        return "\n".join(text.of_report(self, "the target equals the source"))

    def __bool__(self) -> bool:
        """So that `assert report` cannot pass on models that differ."""
        return bool(self.passed)

    @property
    def worst(self) -> ProbeResult | None:
        return max(self.probes, key=lambda probe: probe.badness, default=None)

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "tolerance": self.tolerance,
            "first_divergence": self.first_divergence,
            "cause": asdict(self.cause) if self.cause else None,
            "assumptions": self.assumptions,
            "unproven": self.unproven,
            "notes": self.notes,
            "samples": self.samples,
            "oracle": self.oracle,
            "derived": self.derived,
            "probes": [vars(probe) for probe in self.probes],
        }
