"""Write a found key map as a plugin package."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from porter.catalogue import models, scaffold
from porter.catalogue.registry import Registry
from porter.declare.conventions import Conventions
from porter.declare.model import Model
from porter.frameworks.framework import Framework
from porter.jobs.match.match import Match, TracedRun
from porter.jobs.match.plugin import isolated_build, loops
from porter.jobs.match.plugin.declarations import PluginDeclarations, check, declare, inexpressible
from porter.jobs.match.plugin.model_modules import ModelModule
from porter.mapping.sample import sample_model
from porter.running.calling import CANNOT_RUN
from porter.running.trace import Trace
from porter.support import progress, tidying
from porter.support.arrays import Array, Inputs, listed, only, sample_count
from porter.support.errors import PorterError, some
from porter.support.tidying import text


def _layer_line(layer: PluginDeclarations) -> str:
    """With a tab wherever it may be broken."""
    stems = [f"[{', '.join(map(text, side.stems))}]" for side in (layer.source, layer.target)]
    shapes = [f"{role}={shape}" for role, shape in layer.shapes.items()]
    arguments = ",\t".join([text(layer.name), text(layer.kind), *stems, str(layer.probe), *shapes])
    return f"yield row({arguments})"


def _layer_lines(layers: list[PluginDeclarations]) -> str:
    """ruff would give each layer a dozen lines, so it gets only those with names too long to fill lines with."""
    lines = [part for line in loops.folded(list(map(_layer_line, layers))) for part in _filled(f"    {line}")]
    if all(len(line) <= tidying.WIDTH and line.isascii() for line in lines):
        lines = ["    # fmt: off", *lines, "    # fmt: on"]
    return "\n".join(lines)


def _filled(line: str) -> list[str]:
    first, *others = line.split("\t")
    lines, indent = [first], " " * (first.find("(") + 1)
    for piece in others:
        if len(lines[-1]) + len(piece) < tidying.WIDTH:
            lines[-1] += f" {piece}"
        else:
            lines.append(indent + piece)
    return lines


def _rule_lines(rules_by_kind: Mapping[str, list[str]]) -> str:
    lines = []
    for kind, rules in rules_by_kind.items():
        for rule in rules:
            lines.append(rule.replace("'{KIND}.", f"'{{{kind}}}.").replace('Counter("KIND"', f"Counter({text(kind)}"))
    return "\n".join(f"        {line}," for line in lines)


def _case(fed: Inputs, conventions: Conventions) -> str:
    """An expression that makes random inputs like these."""
    if isinstance(fed, Mapping):
        entries = (f"{text(name)}: {_case(values, conventions)}" for name, values in fed.items())
        return f"{{{', '.join(entries)}}}"
    values = only(fed)
    if conventions.channels_last and values.ndim > 3:
        values = np.moveaxis(values, -1, 1)
    shape = (2, *values.shape[1:])
    if values.dtype.kind == "f":
        return f"random.normal({values.mean():.3g}, {values.std() or 1:.3g}, {shape}).astype('float32')"
    integers = f"random.randint({int(values.min())}, {int(values.max()) + 1}, {shape})"
    return f"{integers}.astype(bool)" if values.dtype.kind == "b" else integers


def _as_a_plugin_feeds(source: TracedRun, target: TracedRun) -> tuple[Inputs, Inputs]:
    """Each model's inputs: one array, or several under the same names on both sides."""
    if isinstance(source.inputs, np.ndarray) and len(listed(target.inputs)) == 1:
        return source.inputs, only(target.inputs)
    if len(listed(source.inputs)) != len(listed(target.inputs)) or sample_count(source.inputs) is None:
        raise PorterError("a plugin gives both models the same inputs, each with a batch axis. Leave --plugin out.")
    if isinstance(source.inputs, Mapping):
        names = list(source.inputs)
    else:
        names = [f"input_{position}" for position in range(len(source.inputs))]
    return _by_name(source, names, "source"), _by_name(target, names, "target")


def _by_name(run: TracedRun, names: list[str], side: str) -> Mapping[str, Array]:
    if isinstance(run.inputs, Mapping) and run.inputs.keys() == set(names):
        return {name: run.inputs[name] for name in names}
    named = dict(zip(names, listed(run.inputs), strict=True))
    # Only some models take their inputs in order when they do not know the names.
    try:
        with run.runner.in_inference():
            run.runner.checked_trace(named, side, inner=False)
    except CANNOT_RUN as error:
        raise PorterError(
            f"a plugin gives several inputs by name, and the {side} does not take {some(names)}. "
            "Save them with np.savez under names that both models take, or leave --plugin out."
        ) from error
    return named


def _output_keys(trace: Trace) -> list[str | int]:
    return [name if trace.named else position for position, name in enumerate(trace.outputs)]


def _paired_outputs(source: Trace, target: Trace) -> list[tuple[str | int, str | int]]:
    theirs, ours = _output_keys(source), _output_keys(target)
    if source.named and target.named and set(theirs) <= set(ours):
        ours = theirs
    return list(zip(theirs, ours, strict=False))


def _flavour_values(word: str, flavour: str, framework: Framework, rules: Mapping[str, list[str]]) -> dict[str, str]:
    writes = framework.writes_weights
    return {
        f"{word}_NAME": flavour,
        f"{word}_FRAMEWORK": framework.family or framework.name,
        f"{word}_RULES": _rule_lines(rules),
        f"{word}_WRITES": f"\n    writes={json.dumps(dict(writes))}," if writes else "",
    }


def package(match: Match, given: tuple[str, str], frameworks: tuple[Framework, Framework], name: str) -> dict[str, str]:
    """The files, by their paths. `given` names the two models as the command line did."""
    source, target = match._runs
    fed, target_fed = _as_a_plugin_feeds(source, target)
    for theirs, ours in zip(listed(fed), listed(target_fed), strict=True):
        if theirs.ndim == 3 and not np.array_equal(theirs, ours):
            raise PorterError(
                "a plugin moves the channel axis of images only, and these models take sequences. Leave --plugin out."
            )
    source_framework, target_framework = frameworks
    flavours = source_framework.name, target_framework.name
    if source_framework.name == target_framework.name:
        flavours = "original", "rewrite"
    source_flavour, target_flavour = flavours
    layers = declare(match)
    source_rules = {layer.kind: layer.source.rules for layer in layers}
    target_rules = {layer.kind: layer.target.rules for layer in layers}
    values = {
        "LAYERS": _layer_lines(layers),
        "OUTPUTS": repr(_paired_outputs(source.trace, target.trace)),
        "CASE": _case(fed, source_framework.conventions),
        **_flavour_values("SOURCE", source_flavour, source_framework, source_rules),
        **_flavour_values("TARGET", target_flavour, target_framework, target_rules),
    }
    code = {"__init__.py": tidying.tidied(scaffold.template("matched.py", name, values))}
    built = _models(code["__init__.py"], name, flavours)
    check(match, *built)
    sides = zip(built, given, frameworks, match._runs, (fed, target_fed), strict=True)
    for model, word, framework, run, inputs in sides:
        progress.say(f"Building {word} away from its folder")
        module = ModelModule(word, models.is_factory(word), framework, run.runner, inputs)
        code[f"{model.flavour.name}_model.py"] = isolated_build.proven_code(model, module)
    files = scaffold.package(name, code)
    files["pyproject.toml"] += tidying.SETTINGS
    return files


def _models(declarations: str, name: str, flavours: tuple[str, str]) -> list[Model]:
    """Each flavour, as porter reads it from the text that was written."""
    with tempfile.TemporaryDirectory(prefix="porter-") as folder:
        path = Path(folder, "__init__.py")
        path.write_text(declarations, encoding="utf-8")
        for flavour in flavours:
            path.with_name(f"{flavour}_model.py").touch()
        try:
            architecture = Registry([path]).architecture(name)
        except PorterError as error:
            raise inexpressible(f"these models: {str(error).removeprefix(f'the plugin {path} ')}") from None
    return [sample_model(architecture, flavour) for flavour in architecture.flavours]
