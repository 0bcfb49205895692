"""Run a lossy model as it is on the given inputs, and measure what it loses."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from porter.proof.comparison import Look
from porter.proof.judge import Answered, Judge
from porter.running.calling import CANNOT_RUN
from porter.running.rounding import Precision
from porter.verdict.loss import Loss, LossMeter
from porter.verdict.pair import Pair
from porter.verdict.report import Cause
from porter.verdict.text import percent

if TYPE_CHECKING:
    from porter.proof.driver import Proof


def report_loss(proof: "Proof[Any]", judge: Judge, precision: Precision) -> None:
    comparison, tally, meter = proof.comparison, proof.tally, LossMeter()

    def measured_batches() -> Iterator[tuple[Sequence[Pair], Sequence[str]]]:
        for batch in comparison.oracle.batches():
            answered = Answered(batch, comparison.oracle.start(batch, Look.OUTPUTS)())
            actual = comparison.target.start(batch, Look.OUTPUTS)()
            judged, _ = judge.amended(
                answered, comparison.target, actual, Look.OUTPUTS, is_derived=False, only_padding=True
            )
            meter.add(judged.pairs)
            yield judged.pairs, batch.samples

    try:
        tally.measure_samples_again(measured_batches())
        tally.loss = meter.loss(precision, comparison.layer_losses(proof))
    except CANNOT_RUN as error:
        tally.doubt(
            f"the models agree with the rounding taken out, but the lossy one does not run here as it is: {error}"
        )
        return
    comparison.check_loss(proof, tally.loss)
    if not tally.is_refuted and not comparison.may_lose_all and tally.loss.error > proof.standard.broken:
        tally.refute(*_breakdown(tally.loss))


def _breakdown(loss: Loss) -> tuple[Cause, str | None]:
    worst = next((layer.name for layer in loss.worst_layers(1)), None)
    advice = f"Most is lost in {worst}; keep that in float32." if worst else "Use a finer precision."
    message = f"the models agree with the rounding taken out, but as it is the target loses {percent(loss.error)}."
    return Cause("precision", f"{message}\n{advice}"), worst
