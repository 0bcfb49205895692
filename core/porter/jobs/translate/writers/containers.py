"""Code for nested models, loops and branches, each of whose bodies becomes a class."""

from dataclasses import replace

from porter.jobs.translate import methods
from porter.jobs.translate.code import Code, Writers
from porter.jobs.translate.values import Value, without
from porter.network.operators.control import Conditional, Nested, Scan, While
from porter.network.operators.layers import LibraryClass


def _joined(values: list[Value]) -> str:
    return ", ".join(map(str, values))


def _nested(code: Code, _: Nested, *inputs: Value) -> list[Value]:
    given = [code.tensor(value) for value in inputs]
    layer, results = methods.submodule(code, code.step.bodies[0], given, Code.tensor)
    names = code.unpack(", ".join(["{}"] * len(results)), f"{layer}({_joined(given)})", leads=True)
    return [replace(value, code=name, known=None) for value, name in zip(results, names, strict=True)]


def _library_class(code: Code, backbone: LibraryClass, images: Value) -> Value:
    images = code.channels_first(images, -1)
    code.attempt.preamble.append(backbone.code)
    layer = code.module("_backbone()", backbone.tensors)
    code.attempt.members[layer].is_borrowed = True
    for what in backbone.left_behind:
        code.leave_behind(what)
    call = f"_features({layer}, {images})"
    return (
        code.like(images, call, leads=True)
        if code.step.outputs[0].rank == images.rank
        else code.result(call, leads=True)
    )


def _conditional(code: Code, _: Conditional, condition: Value, *inputs: Value) -> list[str]:
    given, calls = [code.tensor(code.unshuffled(value)) for value in inputs], []
    for body in code.step.bodies:
        own, given = given[: len(body.inputs)], given[len(body.inputs) :]
        calls.append(f"{methods.submodule(code, body, own, Code.arranged, part=body.name)[0]}({_joined(own)})")
    return code.unpack(
        ", ".join(["{}"] * len(code.step.outputs)), f"{calls[0]} if {condition} else {calls[1]}", leads=True
    )


def _element(sequence: Value) -> Value:
    element = Value("", sequence.shape[1:], sequence.dtype, without(sequence.order, {0}))
    return replace(element, channels=sequence.channels and sequence.channels - 1)


def _loop(code: Code, loop: Scan | While, *inputs: Value) -> list[Value]:
    step, count = code.step, loop.sequences if isinstance(loop, Scan) else 0
    if isinstance(loop, Scan) and loop.may_end_early:
        code.attempt.assumptions.append(
            f"the loop at {step.name} may run to the end of its sequences, which the source's may not"
        )
    code.attempt.moves += sum(0 not in x.order[:2] for x in inputs[:count])
    sequences = [code.arranged(x, (0, *(axis for axis in code.whole(x).order if axis))) for x in inputs[:count]]
    elements = list(map(_element, sequences))
    # A state has the layout of the frames that it is made from.
    layouts = {element.rank: element.order for element in elements}
    states = [code.arranged(x, layouts.get(x.rank)) for x in inputs[count : count + loop.states]]
    others = [code.tensor(code.unshuffled(x)) for x in inputs[count + loop.states :]]

    def ending(inner: Code, value: Value) -> Value:
        return inner.arranged(value, layouts.get(value.rank))

    cell, results = methods.submodule(code, step.bodies[0], [*elements, *states, *others], ending)
    groups = [f"[{_joined(group)}]" for group in ([sequences] * bool(count) + [states])]
    text = f"{'unroll' if count else 'repeat_while'}({', '.join([cell, *groups, *map(str, others)])})"
    names = code.unpack("{}, " * len(step.outputs), text, leads=True)
    orders = [value.order for value in results[: loop.states]]
    orders += [(0, *(axis + 1 for axis in value.order)) for value in results[loop.states :]]
    return [
        code.result(name, order, place=place) for place, (name, order) in enumerate(zip(names, orders, strict=True))
    ]


WRITERS: Writers = {Nested: _nested, LibraryClass: _library_class, Conditional: _conditional, Scan: _loop, While: _loop}
