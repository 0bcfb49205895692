"""Write a found key map as a plugin package."""

import importlib.util
import json
from pathlib import Path

import numpy as np

from porter.catalogue import scaffold
from porter.matching import loops
from porter.matching.declarations import Declared, declare
from porter.matching.match import Match
from porter.running.protocol import Inputs, Trace
from porter.support.errors import PorterError
from porter.support.modules import split_factory

_FRAMEWORKS = {"keras": "tf", "torch": "torch"}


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


def _case(fed: Inputs, style: str) -> str:
    values = np.moveaxis(fed, -1, 1) if style == "keras" and fed.ndim > 3 else fed
    shape = (2, *values.shape[1:])
    if values.dtype.kind == "f":
        return f"random.normal({values.mean():.3g}, {values.std() or 1:.3g}, {shape}).astype('float32')"
    return f"random.randint({values.min()}, {values.max() + 1}, {shape})"


def _model_module(factory: str, trace: Trace, fed: Inputs) -> str:
    """The user's own file if it is a local one, so that the plugin stands alone; else an import."""
    where, name = split_factory(factory)
    path = Path(where if where.endswith(".py") else getattr(importlib.util.find_spec(where), "origin", None) or "")
    if where.endswith(".py") or path.resolve().parent == Path.cwd().resolve():
        head = f"{path.read_text(encoding='utf-8-sig').rstrip()}\n\n\n_factory = {name}"
    else:
        head = f"import {where}\n\n_factory = {where}.{name}"
    body = "    return _factory()"
    if trace.calls[0].style == "keras":
        body = (
            "    import keras\n    import numpy\n\n"
            "    keras.backend.clear_session()  # so that unnamed layers get the same names each time\n"
            "    model = _factory()\n"
            "    if not model.built:\n"
            f"        model(numpy.zeros({fed.shape}, {fed.dtype.name!r}))\n"
            "    return model"
        )
    return f"{head}\n\n\ndef build(settings):\n{body}\n"


def package(match: Match, factories: tuple[str, str], name: str) -> dict[str, str]:
    """The files, by their paths."""
    layers, ((source, fed), (target, target_fed)) = declare(match), match._runs
    styles = source.calls[0].style, target.calls[0].style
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
        "CASE": _case(fed, styles[0]),
    }
    for side, word in enumerate(("SOURCE", "TARGET")):
        keras = '\n    writes={".weights.h5": "keras-h5"},' * (styles[side] == "keras")
        values |= {
            f"{word}_NAME": flavours[side],
            f"{word}_FRAMEWORK": _FRAMEWORKS[styles[side]],
            f"{word}_RULES": _rules(layers, side),
            f"{word}_WRITES": keras,
        }
    code = {"__init__.py": scaffold.template("matched.py", name, values)}
    for flavour, factory, (trace, inputs) in zip(flavours, factories, match._runs, strict=True):
        code[f"{flavour}_model.py"] = _model_module(factory, trace, inputs)
    return scaffold.package(name, code)
