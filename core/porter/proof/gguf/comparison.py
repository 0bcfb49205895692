"""Compare a source's logits with those of a GGUF file. The file runs in float32, with its weights unrounded."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from porter.declare.inputs.batch import Batch, CallOrder
from porter.declare.inputs.space import InputSpace
from porter.declare.layers import Settings
from porter.formats.gguf_blocks import Encoded
from porter.frameworks.llama_cpp.copies import Copy, position_norms
from porter.frameworks.llama_cpp.runner import LlamaCppRunner
from porter.proof.comparison import Batches, Comparison, Look, Oracle, Side
from porter.proof.driver import Proof
from porter.proof.observation import Observation
from porter.running.calling import CANNOT_RUN
from porter.running.rounding import Precision
from porter.running.survey import Limit, Survey, Work, input_key
from porter.running.worker import Pending
from porter.support.arrays import Array, only
from porter.verdict.loss import Loss
from porter.verdict.pair import Pair
from porter.verdict.report import Cause
from porter.verdict.standard import Standard

LOGITS = "logits"
#: Of more logits than this, only some tokens' are judged. The head's weights are checked by themselves.
_MOST_JUDGED = 1 << 23
#: With the usual budget, no input has more logits than this: 256 MiB of float32.
_MOST_LOGITS = 1 << 26
#: llama.cpp runs each sample by itself, so more of them show nothing new.
_MOST_SAMPLES = 2
# Starting llama.cpp costs this many times what reading its weights from memory does.
_STARTING = 10
#: Rounding tips far fewer choices of experts than one in so many tokens.
_TOKENS_FOR_A_TIE = 32


@dataclass(frozen=True)
class SourceLogits:
    """The source's logits, and the batch that it gave them for."""

    batch: Batch
    logits: Observation


class LogitsOracle(Oracle[SourceLogits]):
    """Any source, as far as its logits go."""

    def __init__(
        self, side: Side[Any], pick: Callable[[Any], Observation], batches: Batches, limits: set[Limit]
    ) -> None:
        self._side = side
        self._pick = pick
        self._batches = batches
        self.limits = limits
        self.is_live = side.is_live
        self._latest: SourceLogits | None = None

    def batches(self) -> Iterator[Batch]:
        return self._batches()

    def with_batches(self, batches: Batches) -> "LogitsOracle":
        return LogitsOracle(self._side, self._pick, batches, self.limits)

    def get_ready(self) -> None:
        if isinstance(self._side, Oracle):
            self._side.get_ready()
            self.description, self.notes = self._side.description, self._side.notes

    def input_space(self) -> InputSpace:
        return InputSpace([(None, None)])

    def survey(self, batch: Batch, *, in_depth: bool = False) -> Survey:
        return Survey(limits=self.limits)

    def kernel_rounding(self, batch: Batch) -> float | None:
        return self._side.kernel_rounding(batch)

    def start(self, batch: Batch, look: Look) -> Pending[SourceLogits]:
        if (latest := self._latest) and latest.batch is batch:
            return lambda: latest
        run = self._side.start(batch, Look.OUTPUTS)

        def answer() -> SourceLogits:
            found = SourceLogits(batch, self._pick(run()))
            self._latest = self._latest if batch.nudge else found
            return found

        return answer


class InLlamaCpp(Side[Array]):
    """Widened, it runs the exact copy. Otherwise it runs the file's own tensors, if those are rounded."""

    def __init__(self, exact: Copy, as_it_is: Copy | None = None) -> None:
        self.exact = LlamaCppRunner(exact)
        self._as_it_is = LlamaCppRunner(as_it_is) if as_it_is else self.exact
        self.is_widened = False

    def start(self, batch: Batch, look: Look) -> Pending[Array]:
        runner = self.exact if self.is_widened else self._as_it_is
        # Now, while the source runs in its own process.
        logits = runner.logits(only(batch.inputs))
        return lambda: logits

    @contextmanager
    def widened(self, bits: int) -> Iterator[Pending[bool]]:
        before, self.is_widened = self.is_widened, True
        try:
            yield lambda: not before and self._as_it_is is not self.exact
        finally:
            self.is_widened = before

    def kernel_rounding(self, batch: Batch) -> float | None:
        return self.exact.kernel_rounding(batch.inputs) if self.is_widened else None

    def survey(self, batch: Batch, *, in_depth: bool = False) -> Survey:
        copy, ids = self.exact.copy, only(batch.inputs)
        weights = sum(math.prod(tensor.shape) for tensor in copy.file.tensors.values())
        scores = int(np.max(copy.own("attention.head_count", 1))) * ids.size * ids.shape[-1]
        work = Work(0, weights * ids.size, 0, _STARTING * weights, copy.vocabulary * ids.size, scores)
        return Survey(work, tables={input_key(ids): copy.vocabulary}, positions=ids.shape[-1])


@dataclass(frozen=True)
class Variation:
    """Other settings for the source, and other keys and tensors for the file. None removes one of those."""

    settings: Settings = field(default_factory=dict)
    keys: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Encoded | None] = field(default_factory=dict)

    def __or__(self, other: "Variation") -> "Variation":
        return Variation(
            {**self.settings, **other.settings}, {**self.keys, **other.keys}, {**self.tensors, **other.tensors}
        )


@dataclass(frozen=True)
class Sides:
    """The two models of a proof, from which experiments make variants."""

    source: LogitsOracle
    target: InLlamaCpp
    standard: Standard
    #: Gives the source with other settings, if it can have any.
    vary_source: Callable[[Settings], LogitsOracle] | None = None
    #: Gives the source's limits, by their settings, after some changes to those.
    limits_after: Callable[[Settings], Mapping[str, int]] = lambda _: {}
    #: For each limit that is too far to reach, a small one to take its place in both models.
    shortened: Mapping[int, int] = field(default_factory=dict)

    def changed(self, change: Variation) -> tuple[LogitsOracle, InLlamaCpp]:
        settings, copy = dict(change.settings), self.target.exact.copy.varied(change.keys, change.tensors)
        if self.shortened:
            settings |= _mapped(self.limits_after(settings), self.shortened)
            copy = copy.varied(_mapped(copy.limits(), self.shortened), {})
        source = self.vary_source(settings) if settings and self.vary_source else self.source
        return source, self.target if copy is self.target.exact.copy else InLlamaCpp(copy)

    def agree(self, change: Variation, batch: Batch, error_before: float = math.inf) -> bool:
        """Whether the two agree on this batch after the change, and far better than before it."""
        source, target = self.changed(change)
        try:
            with target.widened(32):
                run = source.start(batch, Look.OUTPUTS)
                pair = _pair(run().logits, target.start(batch, Look.OUTPUTS)())
                drift = self.standard.rounding_of_derived(0, only(batch.inputs).shape[-1])
                if pair.error <= min(max(self.standard.tolerance, drift), error_before / 4):
                    return True
                rounding = max(side.kernel_rounding(batch) or 0 for side in (source, target))
        except CANNOT_RUN:
            return False
        return pair.error <= min(self.standard.leeway_multiple * rounding, self.standard.gross, error_before / 2)


def _mapped(limits: Mapping[str, int], shortened: Mapping[int, int]) -> dict[str, int]:
    return {name: shortened[steps] for name, steps in limits.items() if steps in shortened}


def _pair(expected: Observation, actual: Array, *, whole: bool = False) -> Pair:
    """A file may leave out the rows that only pad the source's vocabulary."""
    theirs = expected.values
    if theirs is not None and not expected.drawn_from and theirs.shape[:-1] == actual.shape[:-1]:
        stride = 1 if whole else math.ceil(actual.size / _MOST_JUDGED)
        expected, actual = replace(expected, values=theirs[..., : actual.shape[-1] : stride]), actual[..., ::stride]
    return Pair(LOGITS, expected.name, LOGITS, *expected.beside(actual), output=True)


class GgufComparison(Comparison[SourceLogits, Array]):
    oracle: LogitsOracle
    target: InLlamaCpp
    always_inside = False
    # Its weights are checked one by one, and llama.cpp's coarsest types lose nearly everything on a small model.
    may_lose_all = True

    def __init__(
        self,
        sides: Sides,
        *,
        context: float = math.inf,
        precision: Precision | None = None,
        without_choices: Variation | None = None,
        budget: float = 1,
        batches: Batches | None = None,
        further_checks: Sequence[Callable[[Proof[Any]], None]] = (),
    ) -> None:
        """No input is longer than the `context`. After the change `without_choices`, every token uses all experts."""
        super().__init__(*sides.changed(Variation()))
        if batches:
            self.oracle = self.oracle.with_batches(batches)
        self.sides = sides
        self.precision = precision
        self._longest = min(context, max(budget, 1) * _MOST_LOGITS / self.target.exact.copy.vocabulary)
        self._without_choices = without_choices
        self._further_checks = further_checks
        #: For each batch in which rounding may have tipped a choice: whether an experiment showed that.
        self._is_tipped: dict[bytes, bool] = {}
        #: By the ids of a sample, the number of its positions that agree, and whether a tipped choice follows them.
        self._agreeing: dict[bytes, tuple[int, bool]] = {}

    def pairs(self, expected: SourceLogits, actual: Array, look: Look) -> list[Pair]:
        pair = _pair(expected.logits, actual, whole=not self.target.is_widened)
        is_whole_run = (
            pair.expected is not None and pair.actual is not None and pair.expected.shape == pair.actual.shape
        )
        if self._without_choices and self.target.is_widened and is_whole_run and not expected.batch.nudge:
            return [self._up_to_tipped_choices(pair, expected.batch, self._without_choices)]
        return [pair]

    def _up_to_tipped_choices(self, pair: Pair, batch: Batch, without_choices: Variation) -> Pair:
        """Where two experts tie, the models may choose differently, and every later position then differs."""
        assert pair.expected is not None and pair.actual is not None
        ids, standard = only(batch.inputs), self.sides.standard
        limit = max(standard.tolerance, standard.rounding_of_derived(0, ids.shape[-1]))
        is_off = ~(position_norms(pair.actual - pair.expected) <= limit * position_norms(pair.expected))
        is_after = np.logical_or.accumulate(is_off, axis=1)
        # A fault in the routing itself shows in the very first token.
        if is_after.any() and not is_after[:, 0].any() and np.isfinite(pair.error):
            if ids.tobytes() not in self._is_tipped:
                self._is_tipped[ids.tobytes()] = self.sides.agree(without_choices, batch, pair.error)
            if self._is_tipped[ids.tobytes()]:
                pair = replace(pair, actual=np.where(is_after[..., None], pair.expected, pair.actual))
        for sample, after in zip(ids, is_after, strict=True):
            self._agreeing[sample.tobytes()] = (
                int((~after).sum()),
                self._is_tipped.get(ids.tobytes(), False) and after[-1],
            )
        return pair

    def as_given(self, variant: Batch, given: Batch) -> Batch | None:
        count, length = only(variant.inputs).shape
        is_new = variant is given or (count <= _MOST_SAMPLES and variant.order is CallOrder.FIRST)
        return variant if is_new and (length <= self._longest or variant is given) else None

    def with_samples_first(self, batch: Batch) -> Batch:
        return batch

    def varied(self, batch: Batch) -> Iterable[Batch]:
        vocabulary = self.target.exact.copy.vocabulary
        return [Batch("other ids", np.random.default_rng(0).integers(vocabulary, size=only(batch.inputs).shape))]

    def check(self, proof: Proof[Any]) -> None:
        if ties := sum(is_tipped for _, is_tipped in self._agreeing.values()):
            found = f"the two models choose other experts at {ties} of their tokens, and agree if every token uses all"
            if ties * _TOKENS_FOR_A_TIE > sum(count for count, _ in self._agreeing.values()):
                proof.tally.doubt(f"{found}. That is too often for rounding; are some rows of the router equal?")
            proof.tally.notes.append(f"By rounding, {found}.")
        for check in self._further_checks:
            check(proof)

    def check_loss(self, proof: Proof[Any], loss: Loss) -> None:
        if not math.isfinite(loss.error):
            message = "the file agrees in float32, but as it is, its logits are NaN or infinite. Use BF16 or Q8_0."
            proof.tally.refute(Cause("non-finite", message))
