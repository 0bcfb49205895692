"""Nested models, loops, and layers that are applied to each frame."""

from dataclasses import replace

from porter.jobs.translate import methods, nesting
from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import literal
from porter.jobs.translate.values import Value, without
from porter.network.steps import LIBRARY_CLASS, LOOP, MERGE_TIME, SPLIT_TIME, Step
from porter.network.translator import Translator


def _nested(code: Code, step: Step, *inputs: Value) -> list[Value]:
    given = [code.tensor(value) for value in inputs]
    layer, results = methods.submodule(code, step, given, Code.tensor)
    names = code.unpack(", ".join(["{}"] * len(results)), f"{layer}({', '.join(map(str, given))})", leads=True)
    return [replace(value, code=name, known=None) for value, name in zip(results, names, strict=True)]


def _library_class(code: Code, step: Step, images: Value) -> Value:
    """Call a library's backbone. The settings hold `code` that defines `_backbone` and `_features`, and `tensors`."""
    images = code.channels_first(images, -1)
    code.attempt.preamble.append(step.settings["code"])
    layer = code.module("_backbone()", step.settings["tensors"])
    code.attempt.members[layer].is_borrowed = True
    for what in step.settings["left_behind"]:
        code.leave_behind(what)
    call = f"_features({layer}, {images})"
    return (
        code.like(images, call, leads=True)
        if len(step.outputs[0].shape) == images.rank
        else code.result(call, leads=True)
    )


def _element(sequence: Value) -> Value:
    element = Value("", sequence.shape[1:], sequence.dtype, without(sequence.order, {0}))
    return replace(element, channels=sequence.channels and sequence.channels - 1)


def _loop(code: Code, step: Step, *inputs: Value) -> list[Value]:
    """Translate a loop. Its inputs are the sequences, the initial states, and whatever else the body reads."""
    count, state_count = step.settings["sequences"], step.settings["states"]
    if step.settings["may_end_early"]:
        code.attempt.assumptions.append(
            f"the loop at {step.name} may run to the end of its sequences, which the source's may not"
        )
    code.attempt.moves += sum(0 not in x.order[:2] for x in inputs[:count])
    sequences = [code.arranged(x, (0, *(axis for axis in code.whole(x).order if axis))) for x in inputs[:count]]
    elements = list(map(_element, sequences))
    # A state has the layout of the frames that it is made from.
    layouts = {element.rank: element.order for element in elements}
    states = [code.arranged(x, layouts.get(x.rank)) for x in inputs[count : count + state_count]]
    others = [code.tensor(code.unshuffled(x)) for x in inputs[count + state_count :]]

    def ending(inner: Code, value: Value) -> Value:
        return inner.arranged(value, layouts.get(value.rank))

    cell, results = methods.submodule(code, step, [*elements, *states, *others], ending)
    arguments = [cell, *(f"[{', '.join(map(str, group))}]" for group in (sequences, states)), *map(str, others)]
    names = code.unpack("{}, " * len(step.outputs), f"unroll({', '.join(arguments)})", leads=True)
    orders = [value.order for value in results[:state_count]]
    orders += [(0, *(axis + 1 for axis in value.order)) for value in results[state_count:]]
    return [
        code.result(name, order, place=place) for place, (name, order) in enumerate(zip(names, orders, strict=True))
    ]


def _merge_time(code: Code, _: Step, x: Value) -> Value:
    rest = [axis for axis in code.whole(x).order if axis > 1]
    code.attempt.moves += x.order[:2] != (0, 1)
    x = code.arranged(x, (0, 1, *rest))
    merged = code.result(f"{x}.flatten(0, 1)", (0, *(axis - 1 for axis in rest)))
    return replace(merged, channels=x.channels and x.channels - 1)


def _split_time(code: Code, _: Step, x: Value, sequence: Value) -> Value:
    rest = [axis for axis in code.whole(x).order if axis]
    x = code.arranged(x, (0, *rest))
    split = code.result(f"{x}.unflatten(0, {literal((-1, sequence.length(1)))})", (0, 1, *(axis + 1 for axis in rest)))
    return replace(split, channels=x.channels and x.channels + 1)


TRANSLATORS = [
    Translator(nesting.NESTED, _nested, any_layout=True),
    Translator(LIBRARY_CLASS, _library_class, any_layout=True),
    Translator(LOOP, _loop, any_layout=True),
    Translator(MERGE_TIME, _merge_time, any_layout=True),
    Translator(SPLIT_TIME, _split_time, any_layout=True),
]
