"""The batches of a proof: an architecture's own cases, or the user's inputs."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from porter.declare.inputs import reading, text
from porter.declare.inputs.batch import Batch
from porter.declare.inputs.reading import Samples
from porter.declare.model import Model
from porter.proof import input_forms
from porter.proof.comparison import Batches
from porter.running.runner import Runner
from porter.support.arrays import listed, rows
from porter.support.errors import PorterError

_FILES_IN_A_BATCH = 8
# Up to this size, inputs run as they were given. Their first axis need not even be the batch.
_WHOLE_BYTES = 8 << 20


def for_flavour(model: Model, path: str | os.PathLike[str] | None) -> Iterator[Batch]:
    """The batches for a plugin's model. The first is read at once, to refuse a bad input before a framework starts."""
    kind = model.input_kind
    if path is None:
        return (kind.case(model, case, seed) for seed, case in enumerate(model.architecture.cases))
    batches = kind.batches(model, reading.read(path, kind.own_names(model)))
    return itertools.chain([next(batches)], batches)


def restartable(model: Model, path: str | os.PathLike[str] | None) -> Batches:
    """The same batches, as often as a proof asks for them. A bad input is refused at once."""
    for_flavour(model, path)
    return partial(for_flavour, model, path)


def for_runners(
    source: Runner, target: Runner, inputs: object, target_inputs: object = None, *, may_split: bool = True
) -> Iterator[Batch]:
    """The batches for two models that have no plugin."""
    if lines := text_for(inputs, source, target if target_inputs is None else source):
        inputs = lines if may_split else replace(lines, lines_in_batch=None)
    target_inputs = text_for(target_inputs, target, target) or target_inputs
    # A function may do its own batching, which is then part of what is compared.
    may_split = may_split and source.conventions.shows_layers and target.conventions.shows_layers
    theirs = _batched(inputs, source, may_split, None if target_inputs is not None else target)
    if target_inputs is None:
        yield from (Batch("input", samples.inputs, samples.names) for samples in theirs)
        return
    for samples, own in itertools.zip_longest(theirs, _batched(target_inputs, target, may_split, None)):
        if samples is None or own is None:
            raise PorterError(
                "the source's and the target's inputs have different numbers of samples. Give the same ones."
            )
        yield Batch("input", samples.inputs, samples.names, target_inputs=own.inputs)


def text_for(given: object, source: Runner, target: Runner) -> text.TextFile | None:
    """If the argument names a text file, fit it to the inputs that both models take."""
    lines = text.file_of(given, *filter(None, (source.folder(), target.folder())))
    if lines is None:
        return None
    lengths = (shape[1] for runner in (source, target) for shape in runner.input_shapes() if len(shape) == 2)
    lines = replace(lines, length=next(filter(None, lengths), None))
    return lines.for_models(source.input_names(), target.input_names())


def _batched(given: object, runner: Runner, may_split: bool, other: Runner | None) -> Iterator[Samples]:
    """`other` is a second model that gets the same samples, perhaps in another layout."""

    def most(samples: Samples) -> int:
        if samples.from_folder:
            return _FILES_IN_A_BATCH
        count, size = len(samples.names), sum(values.nbytes for values in listed(samples.inputs))
        if not may_split or size <= _WHOLE_BYTES:
            return count
        return max(2, _WHOLE_BYTES // 2 * count // size)

    every = input_forms.fitted(reading.read(given), runner)
    return _last_file_alone(_in_their_dtype(reading.regrouped(every, most), runner, other))


def _in_their_dtype(batches: Iterator[Samples], runner: Runner, other: Runner | None) -> Iterator[Samples]:
    """Feed the dtype that the user gave, unless a model runs only on floats."""
    is_taken = None
    for samples in batches:
        if not input_forms.has_telling_dtype(samples):
            yield input_forms.as_floats(samples)
            continue
        if is_taken is None:
            is_taken = input_forms.takes_as_given(samples, runner, in_any_layout=False) and (
                other is None or input_forms.takes_as_given(samples, other, in_any_layout=True)
            )
        yield input_forms.as_floats(samples, keeps_telling=is_taken)


def _last_file_alone(batches: Iterator[Samples]) -> Iterator[Samples]:
    """Give a folder's last file a batch of its own, as the end of a data set may have."""
    last = next(batches)
    for following in batches:
        yield last
        last = following
    count = len(last.names)
    if last.from_folder and count > 1:
        yield replace(last, inputs=rows(last.inputs, 0, count - 1), names=last.names[:-1])
        last = replace(last, inputs=rows(last.inputs, count - 1, count), names=last.names[-1:])
    yield last
