"""Leads that keep the size of a sample: other neighbours, magnitudes, ids, padding and calls."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from porter.declare.inputs.batch import Batch, CallOrder
from porter.proof.hunt import timeline
from porter.proof.hunt.anatomy import Anatomy, Meaning, are_shares, with_arrays, with_samples
from porter.proof.hunt.lead import Lead
from porter.running.survey import Survey
from porter.support.arrays import Array, listed, sample_count
from porter.support.errors import some

_LOUDER, _QUIETER = 4, 1e-3
_FEW_FEATURES = 256
_MASK = "attention_mask"


def other_calls(batch: Batch) -> Iterator[Lead]:
    """Leads that need to know nothing about the inputs."""
    yield Lead("a second call", [replace(batch, case="a second call", samples=(), order=CallOrder.SECOND)])
    if (sample_count(batch.inputs) or 0) > 1:
        yield Lead("other batches", [replace(with_samples(batch, [0]), case="a batch of one")])


def in_steps(batch: Batch) -> Lead:
    case = "decoding from the cache" + ("" if batch.samples else f", on {batch.case}")
    return Lead("cached decoding", [replace(batch, case=case, samples=(), order=CallOrder.STEPPED)])


def _larger(anatomy: Anatomy, batch: Batch) -> Iterator[Lead]:
    if anatomy.where(Meaning.SIGNAL):
        yield Lead("other magnitudes", [scaled(anatomy, batch, _LOUDER)])
    # Scaling all alike keeps their ratios, as of boxes to the size of their image.
    if len(signals := anatomy.where(Meaning.SIGNAL)) > 1:
        arrays = listed(batch.inputs)
        arrays[signals[0]] = listed(scaled(anatomy, batch, _LOUDER).inputs)[signals[0]]
        yield Lead("other magnitudes", [with_arrays(batch, f"the first of its inputs times {_LOUDER}", arrays)])


def other_values(anatomy: Anatomy, batch: Batch) -> Iterator[Lead]:
    arrays, signals = listed(batch.inputs), anatomy.where(Meaning.SIGNAL)
    yield from _last_rows(anatomy, batch)
    if any(_are_whole(arrays[position]) for position in signals):
        yield Lead("fractions", [_with_fractions(anatomy, batch)])
    if any(map(_is_distinct_indices, arrays)):
        yield Lead("repeated indices", [with_arrays(batch, "an index repeated", list(map(_with_repeat, arrays)))])
    names = list(batch.inputs) if isinstance(batch.inputs, Mapping) else [f"input {n}" for n in range(len(arrays))]
    for flag, name in zip(arrays, names, strict=True):
        if flag.dtype == bool and flag.size == 1:
            flipped = [np.asarray(~values) if values is flag else values for values in arrays]
            yield Lead("flags", [with_arrays(batch, f"the other value of {name}", flipped)])


def scaled(anatomy: Anatomy, batch: Batch, factor: float) -> Batch:
    arrays = listed(batch.inputs)
    for position in anatomy.where(Meaning.SIGNAL):
        arrays[position] = np.asarray(arrays[position] * factor)
    arrays[0] = _at_most(arrays[0], anatomy.ceiling)
    return with_arrays(batch, f"the input times {factor:.3g}", arrays)


def _at_most(values: Array, ceiling: float) -> Array:
    return np.minimum(values, ceiling, dtype=values.dtype) if np.isfinite(ceiling) else values


def _are_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all()) and bool(np.abs(values).max() < 2**20)


def _with_fractions(anatomy: Anatomy, batch: Batch) -> Batch:
    """Move whole numbers towards zero, so that they stay within their range. Zeros may be padding, and stay."""
    arrays, generator = listed(batch.inputs), np.random.default_rng(0)
    for position in anatomy.where(Meaning.SIGNAL):
        if _are_whole(values := arrays[position]):
            fractions = np.resize([0.3, 0.7], values.shape) + generator.uniform(-0.15, 0.15, values.shape)
            arrays[position] = np.asarray(values - np.sign(values) * fractions, values.dtype)
    return with_arrays(batch, "fractions in place of whole numbers", arrays)


def _is_distinct_indices(values: Array) -> bool:
    return values.dtype.kind in "iu" and values.ndim == 1 and np.unique(values).size == values.size > 2


def _with_repeat(values: Array) -> Array:
    """Repeat the last index but one, so that sorted indices stay sorted."""
    return np.append(values[:-1], values[-2]) if _is_distinct_indices(values) else values


def other_samples(anatomy: Anatomy, batch: Batch, count: int) -> Batch:
    """A batch of the first sample and others like the given ones, with new content."""
    given = sample_count(batch.inputs) or 1
    generator = np.random.default_rng(count)
    arrays = listed(with_samples(batch, [0, *(np.arange(count - 1) * given // max(count - 1, 1))]).inputs)
    for position in anatomy.where(Meaning.IDS):
        others = arrays[position][1:]
        ordinary = anatomy.is_ordinary(position, others)
        others[ordinary] = anatomy.drawn_ids(position, listed(batch.inputs)[position], ordinary.sum(), generator)
    for position in anatomy.where(Meaning.SIGNAL):
        arrays[position][1:] = _mixed(arrays[position][1:], generator)
    return with_arrays(batch, f"a batch of {count} other samples", arrays)


def _mixed(samples: Array, generator: np.random.Generator) -> Array:
    """New samples in the same range. Zeros may be padding, and stay."""
    if samples.min() < 0 < samples.max():
        mixed = samples.copy()
        mixed[samples != 0] = generator.permutation(samples[samples != 0])
        return mixed
    # Such values may be boxes or probabilities, which a weighted mean keeps valid.
    partners = np.roll(samples, 1, 0) if samples.ndim < 3 else np.roll(np.flip(samples, -2), 1, 0)
    shares = generator.uniform(0, 1, (len(samples),) + (1,) * (samples.ndim - 1))
    return np.where(samples == 0, 0, shares * samples + (1 - shares) * partners)


def _among_others(anatomy: Anatomy, batch: Batch, count: int) -> Batch:
    """Neighbours of other content and magnitude show a statistic that is taken over the whole batch."""
    others = other_samples(anatomy, batch, count)
    arrays = listed(others.inputs)
    for position in anatomy.where(Meaning.SIGNAL):
        arrays[position][1:2] *= _LOUDER
        arrays[position][-1:] *= _QUIETER
    if not anatomy.where(Meaning.SIGNAL):
        return others
    arrays[0] = _at_most(arrays[0], anatomy.ceiling)
    # A floor that depends on the loudest sample acts on silence.
    if len(arrays) == 1 and arrays[0].ndim > 1 and arrays[0].shape[-1] > _FEW_FEATURES:
        arrays[0][0, ..., -arrays[0].shape[-1] // 4 :] = 0
    return with_arrays(others, "a batch with louder and quieter samples", arrays)


def all_in_one(anatomy: Anatomy, batch: Batch) -> Lead | None:
    """For a costly model of one signal: a zeroed tail, larger values and a quiet neighbour, each as one sample."""
    if len(anatomy.fields) > 1 or not anatomy.where(Meaning.SIGNAL) or not sample_count(batch.inputs):
        return None
    others = other_samples(anatomy, batch, 3)
    (samples,), (given,) = listed(others.inputs), listed(batch.inputs)
    samples[1] = _at_most(given[-1] * _LOUDER, anatomy.ceiling)
    samples[2] *= _QUIETER
    variant = with_arrays(others, "a batch with zeroed, louder and quieter samples", [_with_zeroed_tail(samples)])
    return Lead("magnitudes and zeroed regions", [variant], is_guess=True, is_telling=True)


def one_by_one(anatomy: Anatomy, batch: Batch, masked: tuple[Anatomy, Batch] | None = None) -> Iterator[Lead]:
    """What `all_in_one` tries, in batches of their own. `masked` is the batch with a mask that porter added."""
    yield from _larger(anatomy, batch)
    yield from _padding(*(masked or (anatomy, batch)))
    if count := sample_count(batch.inputs):
        sizes = dict.fromkeys([3, count] if count > 1 else [3])
        yield Lead("other batches", [_among_others(anatomy, batch, size) for size in sizes], is_telling=True)


def _last_rows(anatomy: Anatomy, batch: Batch) -> Iterator[Lead]:
    arrays = [values.copy() for values in listed(batch.inputs)]
    for position in anatomy.where(Meaning.IDS):
        ids, rows = arrays[position].reshape(-1), anatomy.fields[position].rows
        if rows:
            last = np.arange(rows - 1, max(rows - 1 - ids.size, ids.min()), -1)
            last = last[anatomy.is_ordinary(position, last)]
            places = np.flatnonzero(anatomy.is_ordinary(position, ids))[::-1]
            places = places[: max(1, len(places) // 2) if last.size else 0]
            ids[places] = np.resize(last, len(places))
    if not all(map(np.array_equal, arrays, listed(batch.inputs))):
        variant = with_arrays(batch, "the last rows of its tables", arrays)
        yield Lead("the last ids", [variant], is_required=True, is_telling=True)


def _padding(anatomy: Anatomy, batch: Batch) -> Iterator[Lead]:
    arrays, count = listed(batch.inputs), sample_count(batch.inputs) or 1
    timelines = list(timeline.masked(anatomy, batch))
    # Packing wants the shortest sample last.
    samples = dict.fromkeys([count - 1, 0])
    for line in timelines:
        has_lengths = arrays[line.masks[0]].ndim == 1
        if count > 1 or not has_lengths:
            right = [line.padded(batch, "a sample padded on the right", sample, on_left=False) for sample in samples]
            yield Lead("padding on the right", right, is_telling=True)
        if not has_lengths:
            left = [line.padded(batch, "a sample padded on the left", count - 1, on_left=True)]
            yield Lead("padding on the left", left, pads_left=True)
    if timelines or not any(values.ndim > 1 and values.shape[1] > 1 for values in arrays):
        return
    if anatomy.fields[0].meaning is not Meaning.IDS or arrays[0].ndim != 2 or not sample_count(batch.inputs):
        largest = max(arrays, key=np.size)
        # A short row beside the content, such as an image's size, has no tail.
        is_short = [values is not largest and values.ndim == 2 and values.shape[1] <= 4 for values in arrays]
        zeroed = [
            values if short else _with_zeroed_tail(values) for values, short in zip(arrays, is_short, strict=True)
        ]
        if not are_shares(largest):
            yield Lead("zeroed regions", [with_arrays(batch, "the input with its tail zeroed", zeroed)])
        return
    line = timeline.along(anatomy, batch, 0, 1)
    yield Lead("padding on the right", [line.padded(batch, "a sample padded on the right", 0, on_left=False)])
    # A source that looks for the padding id makes its own mask.
    if anatomy.is_padding_tested and not is_padded_on_right(anatomy, batch):
        yield Lead("padding on the left", [line.padded(batch, "a sample padded on the left", 0, on_left=True)])


def is_padded_on_right(anatomy: Anatomy, batch: Batch) -> bool:
    """Whether the source makes its mask from ids that end in padding. Their owner's pipeline then pads that side."""
    ids = listed(batch.inputs)[0]
    makes_mask = anatomy.is_padding_tested and not anatomy.where(Meaning.MASK) and ids.ndim == 2
    return makes_mask and bool((ids[:, -1] == anatomy.padding_id).any())


def _with_zeroed_tail(values: Array) -> Array:
    """Zero the last third of the first sample's steps, or of an image's rows."""
    if values.ndim < 2:
        return values
    changed = values.copy()
    steps = changed[0] if values.ndim < 4 else changed[0].swapaxes(0, 1)
    steps[max(1, 2 * len(steps) // 3) :] = 0
    return changed


def special_ids(anatomy: Anatomy, batch: Batch, source: Survey, target: Survey) -> Iterator[Lead]:
    """Put an id into the text that only one model looks for, such as the end of a chat's turn."""
    in_texts = (source.special_ids | target.special_ids) & (source.tested_ids ^ target.tested_ids)
    arrays = [values.copy() for values in listed(batch.inputs)]
    has_mask = bool(anatomy.where(Meaning.MASK))
    for position in anatomy.where(Meaning.IDS)[:1] if source.work and target.work else ():
        ids, rows = arrays[position].reshape(-1), anatomy.fields[position].rows or 0
        places = np.flatnonzero(anatomy.is_ordinary(position, ids))[1:]
        # Without a mask, the padding id would make a hole.
        wanted = [
            special for special in sorted(in_texts) if special < rows and (has_mask or special != anatomy.padding_id)
        ]
        if wanted and len(places) > len(wanted):
            ids[places[: len(wanted)]] = wanted
            yield Lead(
                "special ids", [with_arrays(batch, f"the id {some(list(map(str, wanted)))} inside the text", arrays)]
            )


def with_attention_mask(anatomy: Anatomy, batch: Batch, source: Survey, target: Survey) -> Batch | None:
    """Give token ids a mask of ones, if both models take one and the user gave none."""
    arrays = listed(batch.inputs)
    are_ids_alone = len(arrays) == 1 and arrays[0].ndim == 2 and anatomy.where(Meaning.IDS)
    if not are_ids_alone or not (source.parameters.get(_MASK) and target.parameters.get(_MASK)):
        return None
    mask = np.ones(arrays[0].shape, np.int64)
    theirs, ours = list(source.parameters), list(target.parameters)
    if theirs[0] == ours[0]:
        name = next(iter(batch.inputs)) if isinstance(batch.inputs, Mapping) else theirs[0]
        return replace(batch, inputs={name: arrays[0], _MASK: mask})
    return replace(batch, inputs=(arrays[0], mask)) if theirs[1] == ours[1] == _MASK else None
