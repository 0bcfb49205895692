"""Find which probes of a plugin's model the outputs of a file's own model stand for, and prove that they agree."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.proof.comparison import Comparison, Look, Side
from porter.proof.driver import prove
from porter.proof.hosted import Hosted, Values
from porter.proof.recording import Recording
from porter.running.worker import Pending
from porter.support.arrays import Array, Inputs
from porter.verdict.measure import output_error, relative_error
from porter.verdict.pair import Pair
from porter.verdict.standard import WithinNoise

_STANDARD = WithinNoise()


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


#: The functions that a model may end in, and that its port leaves to the user.
_LAST_STEPS: Mapping[str, Callable[[Array], Array]] = {
    "": lambda logits: logits,
    "softmax": lambda logits: np.exp(_log_softmax(logits)),
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "log-softmax": _log_softmax,
}


@dataclass(frozen=True)
class FileOutputs:
    """What the file's own model gave, in the canonical layout."""

    values: Values
    fed: Inputs
    #: Whether it was fed pixels, and not what the plugin's model takes.
    is_raw: bool


class Correspondence(NamedTuple):
    """One of the file's outputs is a probe of the plugin's model, after some last step."""

    probe: str
    output: str
    last_step: str
    error: float


@dataclass(frozen=True)
class Agreement:
    correspondences: Sequence[Correspondence]
    is_raw: bool
    #: The file's other outputs.
    unpaired: Sequence[str] = ()


class PluginModel(Side[Values]):
    """The plugin's model on one batch. It keeps its answer, since several guesses may be proven against that."""

    def __init__(self, hosted: Hosted, batch: Batch) -> None:
        self._hosted = hosted
        self.batch = batch
        self.values = hosted.start(batch)()

    def start(self, batch: Batch, look: Look) -> Pending[Values]:
        return (lambda: self.values) if batch is self.batch else self._hosted.start(batch)


class _GuessedComparison(Comparison[Values, Values]):
    def __init__(self, file: FileOutputs, plugin: PluginModel, guess: Sequence[Correspondence]) -> None:
        super().__init__(Recording([(plugin.batch, file.values)]), plugin)
        self._guess = guess

    def pairs(self, expected: Values, actual: Values, look: Look) -> list[Pair]:
        return [
            Pair(probe, output, probe, _flat(expected[output]), _after(last_step, actual[probe]), output=True)
            for probe, output, last_step, _ in self._guess
        ]


def _is_proven(file: FileOutputs, plugin: PluginModel, guess: Sequence[Correspondence]) -> bool:
    """Whether the outputs depend on the input is left to the proof of the port itself."""
    with prove(_GuessedComparison(file, plugin, guess), _STANDARD) as proof:
        return all(result.passed for result in proof.tally.results)


def _candidates(file: FileOutputs, probe: str, values: Array, last_steps: Iterable[str]) -> list[Correspondence]:
    """The file's outputs that are close enough to the probe for noise to explain the rest, the closest first."""
    found = []
    for last_step in last_steps:
        for output, own in file.values.items():
            if _flat(own).shape == _flat(values).shape:
                error = output_error(_flat(own), _after(last_step, values))
                found.append(Correspondence(probe, output, last_step, error))
    close = [candidate for candidate in found if candidate.error <= _STANDARD.most_excused]
    return sorted(close, key=lambda candidate: candidate.error)


def at_every_output(file: FileOutputs, plugin: PluginModel, outputs: Sequence[str]) -> Agreement | None:
    """The agreement, if the file's model gives each of these probes."""
    guess, paired = [], set()
    for probe in outputs:
        values = plugin.values[probe]
        candidates = _candidates(file, probe, values, _LAST_STEPS if values.ndim > 1 else [""])
        if not candidates:
            return None
        guess.append(candidates[0])
        paired |= {candidate.output for candidate in candidates}
    if not guess or not _is_proven(file, plugin, guess):
        return None
    return Agreement(guess, file.is_raw, [output for output in file.values if output not in paired])


def at_deepest_probe(answers: Iterable[FileOutputs], plugin: PluginModel) -> Agreement | None:
    """The agreement at the last probe that any of the file's values equals."""
    for file in answers:
        for guess in _single_guesses(file, plugin):
            if _is_proven(file, plugin, [guess]):
                return Agreement([guess], file.is_raw)
    return None


def _single_guesses(file: FileOutputs, plugin: PluginModel) -> Iterator[Correspondence]:
    for probe, values in reversed(plugin.values.items()):
        yield from _candidates(file, probe, values, [""])[:1]


def least_gap(answers: Sequence[FileOutputs], plugin: PluginModel, outputs: Sequence[str]) -> float | None:
    """The relative error of the closest pair, or None if no output of the file's has the shape of any probe."""
    candidates = [_flat(values) for values in plugin.values.values()]
    for values in (plugin.values[probe] for probe in outputs):
        if values.ndim > 1:
            candidates += [_after(last_step, values) for last_step in _LAST_STEPS]
    floats = [_flat(own) for answer in answers for own in answer.values.values() if own.dtype.kind == "f"]
    gaps = [relative_error(own, values) for own in floats for values in candidates if own.shape == values.shape]
    return min(gaps, default=None)


def depends_on_batch(in_batch: Values, alone: Values) -> bool:
    """Whether the first sample gets another answer by itself, as it does in training mode."""
    pairs = [(in_batch[name][:1], values) for name, values in alone.items() if values.ndim and values.dtype.kind == "f"]
    limit = _STANDARD.unstable
    return any(first.shape == again.shape and relative_error(first, again) > limit for first, again in pairs)


def _flat(values: Array) -> Array:
    """Some libraries keep a vector as a 1×1 map."""
    return values[:, :, 0, 0] if values.shape[2:] == (1, 1) else values


def _after(last_step: str, values: Array) -> Array:
    if not last_step:
        return _flat(values)
    return _LAST_STEPS[last_step](_flat(values).astype(np.float64)).astype(np.float32)
