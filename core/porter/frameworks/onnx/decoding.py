"""Run a decoder's ONNX file as a generation loop does, with its cache under the names that those loops expect."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from porter.frameworks.onnx import pieces
from porter.frameworks.onnx.session import RuntimeFailed, Session, numpy_dtype
from porter.running.calling import NotSupported
from porter.running.exporting import PAST, PRESENT
from porter.running.runner import decoding_steps
from porter.support.arrays import Array


def _slots(session: Session) -> list[str]:
    return [name.removeprefix(PAST) for name in session.inputs if name.startswith(PAST)]


def has_cache(session: Session) -> bool:
    slots = _slots(session)
    return bool(slots) and "input_ids" in session.inputs and all(PRESENT + slot in session.outputs for slot in slots)


def are_of_text(given: Collection[str], declared: Collection[str]) -> bool:
    """Whether both have the names of transformers, so that inputs go by name even if only one side has some."""
    strays = {name for name in given if name not in declared}
    return "input_ids" in given and strays <= {"attention_mask", "token_type_ids", "position_ids"}


def completed(session: Session, feed: Mapping[str, Array]) -> dict[str, Array]:
    """Give token ids the mask, the positions and the empty cache that they lack."""
    shapes = {name: [size.dim_value or None for size in fed.shape.dim] for name, fed in session.inputs.items()}
    return {
        name: values if name in feed else values.astype(numpy_dtype(session.inputs[name]))
        for name, values in pieces.with_text_defaults(dict(feed), shapes).items()
    }


def in_steps(session: Session, feed: Mapping[str, Array], names: Sequence[str]) -> dict[str, Array]:
    """Give these outputs for the whole sequence. The prompt comes in two parts, as in a chat's second turn."""
    present = {PAST + slot: PRESENT + slot for slot in _slots(session)}
    if not set(names) <= set(session.outputs) - set(present.values()):
        raise RuntimeFailed("only the outputs of a decoder's steps add up to those of the whole sequence")
    length = feed["input_ids"].shape[1]
    if any(values.shape[1:] != (length,) for values in feed.values()):
        raise NotSupported("only a sequence of token ids can be decoded step by step")
    past: dict[str, Array] = {}
    steps = []
    for start, end in decoding_steps(length, splits_prompt=True):
        step = {name: values[:, 0 if name == "attention_mask" else start : end] for name, values in feed.items()}
        results = session.run(completed(session, step | past), [*names, *present.values()])
        past = {name: results[output] for name, output in present.items()}
        steps.append([results[name] for name in names])
    return {name: np.concatenate(parts, 1) for name, parts in zip(names, zip(*steps, strict=True), strict=True)}
