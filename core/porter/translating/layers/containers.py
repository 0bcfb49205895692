"""Nested models, loops, and layers that are applied to each frame."""

from dataclasses import replace

from porter.declare.network import LOOP, MERGE_TIME, SPLIT_TIME, Step
from porter.declare.translator import Translator
from porter.translating import nesting, walking
from porter.translating.code import Code
from porter.translating.spelling import literal
from porter.translating.values import Value, plain


def _nested(code: Code, step: Step, *inputs: Value) -> list[Value]:
    given = [code.tensor(value) for value in inputs]
    layer, results = walking.submodule(code, step, given, Code.tensor)
    names = code.unpack(", ".join(["{}"] * len(results)), f"{layer}({', '.join(map(str, given))})", leads=True)
    return [replace(value, code=name, known=None) for value, name in zip(results, names, strict=True)]


def _loop(code: Code, step: Step, *inputs: Value) -> list[str]:
    """Its inputs are the sequences, the first states, and whatever else the body reads."""
    assert step.body
    given = [Value("", edge.shape, edge.dtype, plain(len(edge.shape))) for edge in step.body.inputs]
    cell, _ = walking.submodule(code, step, given, Code.arranged)
    names = [str(value) for value in inputs]
    first, second = step.settings["sequences"], step.settings["sequences"] + step.settings["states"]
    arguments = [cell, f"[{', '.join(names[:first])}]", f"[{', '.join(names[first:second])}]", *names[second:]]
    return code.unpack("{}, " * len(step.outputs), f"unroll({', '.join(arguments)})", leads=True)


def _merge_time(code: Code, _: Step, x: Value) -> Value:
    rest = [axis for axis in code.whole(x).order if axis > 1]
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
    Translator(LOOP, _loop),
    Translator(MERGE_TIME, _merge_time, any_layout=True),
    Translator(SPLIT_TIME, _split_time, any_layout=True),
]
