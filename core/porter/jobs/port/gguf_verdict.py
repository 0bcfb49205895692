"""Run a GGUF file's proof, and reach its verdict from the logits and from what the other checks found."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.declare.layers import Settings
from porter.diagnosis import explain
from porter.diagnosis import gguf as diagnosis
from porter.diagnosis.gguf import Suspect, WrongTensors
from porter.formats.checkpoint import Tensor
from porter.formats.gguf_blocks import BF16, F16, F32
from porter.formats.gguf_files import Gguf
from porter.frameworks.llama_cpp.copies import EMBEDDING, Copy
from porter.proof.driver import Proof, prove
from porter.proof.gguf.comparison import GgufComparison, InLlamaCpp, LogitsOracle, Sides, Variation
from porter.proof.gguf.weights import Fidelity
from porter.running.calling import RunFailed
from porter.running.rounding import Precision, coarsest
from porter.support import progress
from porter.support.arrays import only
from porter.support.errors import some
from porter.verdict.report import Cause, Report
from porter.verdict.standard import Standard
from porter.verdict.tally import refuted

#: What takes the place of the limits, from the nearest on, and the length of the input that goes past them all.
_SHORT_LIMITS, _PAST_SHORT_LIMITS = (12, 20, 28, 36), 64


def first_rows(tensor: Tensor, count: int) -> Tensor:
    return Tensor((count, *tensor.shape[1:]), tensor.dtype, lambda: tensor.read()[:count])


@dataclass
class Findings:
    """What is known about a file before it runs."""

    #: How each tensor fits that is not wrong.
    fits: Mapping[str, Fidelity] = field(default_factory=dict)
    wrong: WrongTensors | None = None
    #: Its keys that differ from those that the source calls for. Many such differences are harmless.
    keys: list[Suspect] = field(default_factory=list)
    #: What llama.cpp is known to compute otherwise than the source.
    departures: list[Suspect] = field(default_factory=list)
    #: Faults that need no run, each with its place.
    objections: list[tuple[Cause, str]] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class GgufProof:
    source: LogitsOracle
    file: Gguf
    #: The file in float32, with the source's values for each tensor that is their rounding.
    exact: Copy
    findings: Findings
    _: KW_ONLY
    standard: Standard
    budget: float
    context: float
    vary_source: Callable[[Settings], LogitsOracle] | None = None
    limits_after: Callable[[Settings], Mapping[str, int]] = lambda _: {}
    without_choices: Variation | None = None

    @cached_property
    def _precision(self) -> Precision | None:
        floats = {F32: None, F16: Precision.FLOAT16, BF16: Precision.BFLOAT16}
        stored = coarsest(floats.get(tensor.kind, Precision.QUANTIZED) for tensor in self.file.tensors.values())
        # A float32 file may have been made from one in 16 bits.
        return stored or (Precision.BFLOAT16 if Fidelity.ROUNDED in self.findings.fits.values() else None)

    @cached_property
    def _sides(self) -> Sides:
        target = InLlamaCpp(self.exact, Copy(self.file, is_exact=False) if self._precision else None)
        return Sides(self.source, target, self.standard, self.vary_source, self.limits_after)

    @cached_property
    def _wrong_tensors(self) -> list[Suspect]:
        return [self.findings.wrong.suspect()] if self.findings.wrong else []

    def report(self) -> Report:
        comparison = GgufComparison(
            self._sides,
            context=self.context,
            precision=self._precision,
            without_choices=self.without_choices,
            budget=self.budget,
            further_checks=[self._check_the_rest],
        )
        try:
            with prove(comparison, self.standard, budget=self.budget) as proof:
                report = self._explained(proof)
        except RunFailed as error:
            report = self._refused(error)
        causes = [report.cause.message] if report.cause else []
        others = [f"Also, {cause.message}" for cause, _ in self.findings.objections if cause.message not in causes]
        oracle = (
            report.oracle and f"{report.oracle}; the file ran in llama.cpp, in float32 and with its weights unrounded"
        )
        return replace(report, oracle=oracle, notes=[*others, *self._on_weights(), *self.findings.notes, *report.notes])

    def _refused(self, error: RunFailed) -> Report:
        """The verdict on a file that llama.cpp does not run."""
        self.source.get_ready()
        mend = diagnosis.smallest_mend(self._sides, self._suspects(), next(self.source.batches()), np.inf)
        refusal = f"llama.cpp does not run the file: {error}"
        if not mend:
            return refuted(self.standard, Cause("does-not-run", refusal))
        return refuted(
            self.standard, Cause("does-not-run", f"{diagnosis.cause_of(mend).message}\n{refusal}"), mend[0].at
        )

    def _suspects(self) -> list[Suspect]:
        return [*self._wrong_tensors, *self.findings.keys, *(self.findings.departures if self.vary_source else [])]

    def _explained(self, proof: Proof[GgufComparison]) -> Report:
        report, failure = proof.report(), proof.tally.first_failure
        if failure is None or report.is_inconclusive:
            return report
        progress.say("Looking for the cause")
        if mend := diagnosis.smallest_mend(
            proof.comparison.sides, self._suspects(), proof.kept[0].batch, failure.error
        ):
            return report.explained(diagnosis.cause_of(mend), mend[0].at)
        if self._wrong_tensors:
            wrong = self._wrong_tensors[0]
            return report.explained(Cause(wrong.kind, f"{wrong.finding}."), wrong.at)
        if self.findings.fits:
            report.notes.append(
                "The logits also differ with the keys that porter would write, so llama.cpp may be the cause."
            )
        report.notes.extend(f"Note that {departure.finding}." for departure in self.findings.departures)
        return explain.by_length(proof, report)

    def _check_the_rest(self, proof: Proof[Any]) -> None:
        """Tell the tally of all that the logits of the usual inputs cannot show."""
        tally, findings = proof.tally, self.findings
        if not tally.is_refuted:
            self._check_wrong_tensors(proof)
        if not tally.is_refuted and self.exact.has_gelu_table:
            suspect = diagnosis.hidden_by_rounding(self._sides, findings.keys, proof.kept[-1].batch)
            if suspect:
                message = (
                    f"{suspect.finding}. That changes the logits, though llama.cpp's own rounding nearly hides it."
                )
                tally.refute(Cause(suspect.kind, message), suspect.at)
        if not tally.is_refuted:
            self._check_limits(proof)
        for cause, at in findings.objections:
            tally.refute(cause, at)
        if unclear := [name for name, fit in findings.fits.items() if fit is Fidelity.UNCLEAR]:
            tally.doubt(
                f"{some(unclear, 3)} lie near the source's, but some of their values are not those that the source's "
                "round to. So the file was made from another checkpoint, such as a fine-tuned one, or quantized twice. "
                "Verify it against the file that it was made from."
            )
        for doubt in findings.doubts:
            tally.doubt(doubt)

    def _check_wrong_tensors(self, proof: Proof[Any]) -> None:
        """The logits agree. Whole tensors may then be an equivalent form, but single rows are only out of reach."""
        wrong = self.findings.wrong
        if wrong is None:
            return
        unseen = []
        for name in (name for name in wrong.names if name in wrong.checked):
            checked, shape = wrong.checked[name], wrong.expected[name].shape
            is_other_form = checked.error > self.standard.gross and len(checked.wrong_rows) > np.prod(shape[:-1]) / 2
            if checked.error > self.standard.negligible and (not is_other_form or name == EMBEDDING or len(shape) > 2):
                unseen.append(name)
        if unseen:
            suspect = replace(wrong, names=unseen).suspect()
            proof.tally.refute(
                Cause(suspect.kind, f"{suspect.finding}. No input that was tried shows that."), suspect.at
            )
        else:
            proof.tally.notes.append(f"These tensors differ, but the logits do not: {some(list(wrong.names), 3)}.")

    def _check_limits(self, proof: Proof[Any]) -> None:
        """A window of thousands of tokens is out of reach, so both models are tried with a short one in its place."""
        theirs = set(self.limits_after({}).values())
        ours = {steps for steps in self.exact.limits().values() if steps < self.context}
        if not self.budget:
            proof.tally.notes += [f"Note that {departure.finding}." for departure in self.findings.departures]
        elif self.vary_source is None:
            longest = max(only(batch.inputs).shape[1] for batch in [*self.source.batches(), *proof.derived_batches])
            if unreached := [steps for steps in theirs ^ ours if steps >= longest]:
                whose = "source" if min(unreached) in theirs else "file"
                proof.tally.doubt(
                    f"only the {whose} has a limit at {min(unreached):,} tokens, and no input was that long."
                )
            elif self.findings.departures:
                proof.tally.doubt(f"{self.findings.departures[0].finding}. No input was long enough to show that.")
        elif theirs or ours:
            self._prove_shortened(proof, dict(zip(sorted(theirs | ours), _SHORT_LIMITS, strict=False)))

    def _prove_shortened(self, proof: Proof[Any], shortened: Mapping[int, int]) -> None:
        progress.say("Running both sides with shorter windows")
        words = " and ".join(f"{steps:,} to {short}" for steps, short in shortened.items())
        ids = np.random.default_rng(0).integers(self.exact.vocabulary, size=(1, _PAST_SHORT_LIMITS))
        batch = Batch(f"an input past the limits, which were cut from {words} tokens in both models", ids)
        sides = replace(self._sides, shortened=shortened)
        comparison = GgufComparison(sides, without_choices=self.without_choices, batches=partial(iter, [batch]))
        with prove(comparison, self.standard, budget=0) as short_proof:
            if not short_proof.tally.first_failure:
                proof.tally.notes.append(f"The models also agree on {batch.case}.")
                return
            report = self._explained(short_proof)
        assert report.cause
        proof.tally.refute(
            replace(report.cause, message=f"{report.cause.message}\nThat shows on {batch.case}."),
            report.first_divergence,
        )

    def _on_weights(self) -> Iterator[str]:
        counts = Counter(self.findings.fits.values())
        if not counts or self.findings.wrong or Fidelity.UNCLEAR in counts:
            return
        kinds = Counter(self.file.tensors[name].kind.name for name in self.findings.fits)
        types = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        if near := counts[Fidelity.NEAR]:
            yield (
                f"The tensors ({types}) are the source's, but {near} of them only within their rounding. "
                "In those, a slightly different checkpoint would not show."
            )
        else:
            yield f"The tensors ({types}) are exactly the source's{', rounded' if counts[Fidelity.ROUNDED] else ''}."
