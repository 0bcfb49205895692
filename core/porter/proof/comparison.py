"""What a proof compares: an oracle, a target, and the rule that pairs their values."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from porter.declare.inputs.batch import Batch, Drive
from porter.declare.inputs.space import InputSpace
from porter.proof.hunt import blank, timeline
from porter.proof.hunt.lead import Lead
from porter.running.rounding import Precision
from porter.running.runner import Runner
from porter.running.survey import Operation, Survey
from porter.running.worker import Pending
from porter.support.arrays import Inputs
from porter.verdict.loss import LayerLoss, Loss
from porter.verdict.pair import Pair
from porter.verdict.report import Report

if TYPE_CHECKING:
    from porter.proof.driver import Proof

Seen = TypeVar("Seen", covariant=True)
Expected = TypeVar("Expected")
Actual = TypeVar("Actual")

#: Gives the batches of a proof from the start, each time that it is called.
Batches = Callable[[], Iterator[Batch]]


class Look(Enum):
    """How much of a run is observed."""

    #: A plain run, as the user will make it.
    OUTPUTS = auto()
    #: The inner probes too. The target's outputs still come from a plain run.
    INSIDE = auto()


class Side(Generic[Seen]):
    """A model, or a recording of one, as one side of a proof."""

    #: Whether it can answer for any input. A recording answers only for those that it holds.
    is_live = True

    def start(self, batch: Batch, look: Look) -> Pending[Seen]:
        """Begin a run. Call the result to wait for it."""
        raise NotImplementedError

    def widened(self, bits: int) -> AbstractContextManager[Pending[bool]]:
        """Within this context, compute in floats of at least this size. The result tells whether that is a change."""
        return nullcontext(lambda: False)

    def survey(self, batch: Batch, *, in_depth: bool = False) -> Survey:
        """What a run shows of how the model could behave on other inputs. Empty if nothing can be seen."""
        return Survey()

    def longest_sum(self, batch: Batch) -> int:
        """The most terms that it adds one after the other for this batch. Their rounding is no fault."""
        return 1

    def kernel_rounding(self, batch: Batch) -> float | None:
        """As `Runner.kernel_rounding`. None for a runtime whose rounding the noise shows by itself."""
        return None

    def declares(self, batch: Batch) -> bool:
        """Whether the model declares that it takes inputs of these shapes."""
        return False


class Oracle(Side[Seen]):
    """The side that a target is judged against. It also brings the inputs."""

    #: What it is, for the verdict. None where the user named it.
    description: str | None = None
    notes: Sequence[str] = ()

    def batches(self) -> Iterator[Batch]:
        """The given inputs, from the start."""
        raise NotImplementedError

    @property
    def is_starting(self) -> bool:
        """Whether it is still starting in another process, so that the target has time to run ahead."""
        return False

    def get_ready(self) -> None:
        """Finish starting, and raise an error if it turns out to be unfit as an oracle."""

    def input_space(self) -> InputSpace:
        return InputSpace()


class Comparison(Generic[Expected, Actual]):
    """Each command says in a subclass how its two sides pair up. The driver does the rest."""

    #: Whether every batch is compared inside. Otherwise the first is, and any whose outputs differ.
    always_inside = True
    #: Whether the target has time to spare for runs that may not be needed.
    may_run_ahead = False
    #: Whether the outputs cannot be judged without the inner values, on derived inputs too.
    judges_inside = False
    #: Whether a run may keep the values of all its operations, in memory or on a disk. The hunt's inputs stay smaller.
    keeps_values = False
    #: That of a side which is meant to be lossy.
    precision: Precision | None = None
    #: Whether a target whose weights and structure are right passes however much it loses.
    may_lose_all = False

    def __init__(self, oracle: Oracle[Expected], target: Side[Actual]) -> None:
        self.oracle = oracle
        self.target = target

    def pairs(self, expected: Expected, actual: Actual, look: Look) -> list[Pair]:
        """Pair the values of one run of each side, in the order of execution."""
        raise NotImplementedError

    def keep(self, expected: Expected, actual: Actual) -> None:
        """Hear of the runs that later checks should study: those of the earliest failure, or else the first."""

    def with_samples_first(self, batch: Batch) -> Batch:
        """The batch as the hunt varies it: with the samples along the first axis of every array."""
        return timeline.samples_first(batch)

    def as_given(self, variant: Batch, given: Batch) -> Batch | None:
        """Reverse `with_samples_first` for a variant of the given batch. None if the models are not meant for it."""
        return timeline.as_given(variant, given)

    def required_leads(self, batch: Batch) -> Iterable[Lead]:
        """What the result itself claims, and so must be tried whatever the budget. The batch is as it was given."""
        return ()

    def leads(self, batch: Batch) -> Iterable[Lead]:
        """What the hunt should try besides its own leads."""
        return ()

    def drives(self, in_source: bool, operation: Operation) -> Iterable[tuple[str, Drive]]:
        """The layers before an operation that can be amplified in both models, by the target's names."""
        return ()

    def varied(self, batch: Batch) -> Iterable[Batch]:
        """Inputs that can show what a constant or grey batch cannot."""
        return [blank.varied(batch)] if batch.target_inputs is None else []

    def plan_ahead(self, batches: Sequence[Batch], thread: ThreadPoolExecutor) -> None:
        """Queue any runs that the command will want after the proof, while the oracle is still starting."""

    def differs_apart_from_sampling(self, batch: Batch) -> bool:
        """For two models that both draw random numbers: whether they differ in a way that those do not explain."""
        return False

    def why_unreal(self, batch: Batch) -> str | None:
        """Why real use could not bring this derived batch, on which the models differ."""
        return None

    def layer_losses(self, proof: "Proof[Any]") -> list[LayerLoss]:
        """What the lossy side loses in each layer, on the first batch."""
        return []

    def check_loss(self, proof: "Proof[Any]", loss: Loss) -> None:
        """Tell the tally if the loss has a cause that is no rounding. It is called after `layer_losses`."""

    def check(self, proof: "Proof[Any]") -> None:
        """Tell the tally of anything else that the verdict depends on. It is called after the last batch."""

    def described(self, report: Report) -> Report:
        """Give the report back, with what this comparison did not cover."""
        return report


@dataclass(frozen=True)
class Witness:
    """A model that computes what the target should, and what it is fed."""

    runner: Runner
    inputs: Inputs
