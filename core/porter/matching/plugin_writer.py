"""Write a found key map as a plugin package."""

import importlib.util
import json
import textwrap
from pathlib import Path

import numpy as np

from porter.catalogue import scaffold
from porter.declare.conventions import Conventions
from porter.frameworks.framework import Framework
from porter.matching import loops
from porter.matching.declarations import Declared, declare
from porter.matching.match import Match
from porter.support.arrays import Array, only
from porter.support.errors import PorterError
from porter.support.modules import split_factory


def _text(value: str) -> str:
    return json.dumps(value)


def _layer_line(layer: Declared) -> str:
    stems = ", ".join(f"[{', '.join(map(_text, side))}]" for side in layer.stems)
    shapes = ", ".join(f"{role}={shape}" for role, shape in layer.shapes.items())
    return f"yield row({_text(layer.name)}, {_text(layer.kind)}, {stems}, {layer.probe}, {shapes})"


def _rules(layers: list[Declared], side: int) -> str:
    by_kind = {layer.kind: layer.rules[side] for layer in layers}
    lines = (
        rule.replace("{KIND}", f"{{{kind}}}").replace('"KIND"', _text(kind))
        for kind, rules in by_kind.items()
        for rule in rules
    )
    return "\n".join(f"        {line}," for line in lines)


def _case(fed: Array, conventions: Conventions) -> str:
    values = np.moveaxis(fed, -1, 1) if conventions.channels_last and fed.ndim > 3 else fed
    shape = (2, *values.shape[1:])
    if values.dtype.kind == "f":
        return f"random.normal({values.mean():.3g}, {values.std() or 1:.3g}, {shape}).astype('float32')"
    return f"random.randint({values.min()}, {values.max() + 1}, {shape})"


def _model_module(factory: str, framework: Framework, fed: Array) -> str:
    """The user's own file if it is a local one, so that the plugin stands alone; else an import."""
    where, name = split_factory(factory)
    path = Path(where if where.endswith(".py") else getattr(importlib.util.find_spec(where), "origin", None) or "")
    if where.endswith(".py") or path.resolve().parent == Path.cwd().resolve():
        head = f"{path.read_text(encoding='utf-8-sig').rstrip()}\n\n\n_factory = {name}"
    else:
        head = f"import {where}\n\n_factory = {where}.{name}"
    body = textwrap.indent(framework.building(fed), "    ")
    return f"{head}\n\n\ndef build(settings):\n{body}\n"


def package(
    match: Match, factories: tuple[str, str], frameworks: tuple[Framework, Framework], name: str
) -> dict[str, str]:
    """The files, by their paths."""
    layers, ((source, fed), (target, target_fed)) = declare(match), match._runs
    fed, target_fed = only(fed), only(target_fed)
    styles = frameworks[0].name, frameworks[1].name
    if fed.ndim == 3 and not np.array_equal(fed, target_fed):
        raise PorterError(
            "a plugin moves the channel axis of images only, and these models take sequences. Leave --plugin out."
        )
    flavours = styles if styles[0] != styles[1] else ("original", "rewrite")
    outputs = [
        [call.name if trace.named else position for position, call in enumerate(trace.outputs.values())]
        for trace in (source, target)
    ]
    if source.named and target.named and set(outputs[0]) <= set(outputs[1]):
        outputs[1] = outputs[0]
    values = {
        "LAYERS": "\n".join(f"    {line}" for line in loops.folded(list(map(_layer_line, layers)))),
        "OUTPUTS": repr(list(zip(*outputs, strict=False))),
        "CASE": _case(fed, frameworks[0].conventions),
    }
    for side, word in enumerate(("SOURCE", "TARGET")):
        writes = frameworks[side].writes_weights
        values |= {
            f"{word}_NAME": flavours[side],
            f"{word}_FRAMEWORK": frameworks[side].family or styles[side],
            f"{word}_RULES": _rules(layers, side),
            f"{word}_WRITES": f"\n    writes={json.dumps(dict(writes))}," if writes else "",
        }
    code = {"__init__.py": scaffold.template("matched.py", name, values)}
    for flavour, factory, framework, inputs in zip(flavours, factories, frameworks, (fed, target_fed), strict=True):
        code[f"{flavour}_model.py"] = _model_module(factory, framework, inputs)
    return scaffold.package(name, code)
