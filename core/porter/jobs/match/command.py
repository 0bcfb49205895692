"""`porter match`: build both models, match them, and write what was found."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from porter.catalogue import files, models, scaffold
from porter.catalogue.registry import Registry
from porter.declare.inputs import reading
from porter.frameworks.framework import Opening
from porter.jobs.delivery import Output, delivery, hand_over
from porter.jobs.match.match import Match, match
from porter.jobs.match.plugin import writer
from porter.support import progress, reads
from porter.support.errors import PorterError, WrongCommand

KEY_MAP_VERSION = 1


class _MatchedWeights(Output):
    """The target's weights, and the key map beside them."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.key_map = path.with_name(f"{path.name}.keymap.json")

    def is_from_earlier_run(self, path: Path) -> bool:
        return path == self.key_map


def _built(registry: Registry, factory: str) -> object:
    # A plugin builds each model in a fresh process.
    for framework in registry.frameworks.values():
        framework.forget_names()
    return models.named(factory)


def plugin_name(folder: Path) -> str:
    words = re.sub(r"[^a-z0-9]+", "_", folder.resolve().name.lower()).strip("_")
    return scaffold.checked_name(words.removeprefix("porter_"))


@reads.command()
def run(
    factories: tuple[str, str],
    inputs: Path,
    target_inputs: Path | None,
    hints: Mapping[str, str],
    tolerance: float | None,
    out: Path,
    plugin: Path | None,
    force: bool,
    only_given_inputs: bool,
    budget: float,
    opening: Opening,
) -> tuple[Match, dict[str, Path | None]]:
    """Weights are written only if they are proven. The map is kept whenever they were all placed."""
    registry = Registry()
    if not models.is_factory(factories[1]):
        raise WrongCommand(
            f"match fills a model that is built in code. Give MODULE:FACTORY in place of {factories[1]}."
        )
    if not models.is_factory(factories[0]):
        describable = (framework for framework in registry.frameworks.values() if framework.from_config)
        if plugin and not any(framework.holds_model(Path(factories[0]).expanduser()) for framework in describable):
            raise PorterError(
                f"a plugin holds the code of both models, and would need {factories[0]} to build this one. "
                "Leave out --plugin, or give the source as MODULE:FACTORY."
            )
    saver = next((framework for framework in registry.frameworks.values() if framework.saves_as(out)), None)
    if saver is None:
        files.format_for(registry, out)
    name = plugin_name(plugin) if plugin else ""
    output = _MatchedWeights(out)
    key_map = output.key_map
    weights = [opening.weights] if opening.weights else []
    models.protect(*factories)
    will_read = [*reading.files_of(inputs, target_inputs), *weights]
    with delivery(output, will_read=will_read, force=force) as stage:
        if plugin:
            scaffold.check(plugin, name, force=force)
        progress.say("Building the models")
        (source,) = models.opened(registry, [_built(registry, factories[0])], opening)
        target = _built(registry, factories[1])
        source_framework = registry.framework_for(source, "source")
        target_framework = registry.framework_for(target, "target")
        if saver and saver is not target_framework:
            usual = " or ".join(dict.fromkeys([*target_framework.writes, ".safetensors"]))
            raise PorterError(f"cannot write {out} for a {target_framework.name} model. End its name in {usual}.")
        found = match(
            source,
            target,
            models.with_tokenizers(inputs, *factories),
            target_inputs=models.with_tokenizers(target_inputs, *factories),
            hints=hints,
            tolerance=tolerance,
            only_given_inputs=only_given_inputs,
            budget=budget,
        )
        if not found.placed:
            return found, {"output": None, "key_map_file": None, "plugin": None}
        runner, package = target_framework.runner(found.model), None
        if plugin:
            package = writer.package(found, factories, (source_framework, target_framework), name)
        document = {"version": KEY_MAP_VERSION, "key_map": found.key_map, "plan": found.to_json()["plan"]}
        (stage.folder / key_map.name).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
        if found.passed and saver:
            runner.save(stage.folder / out.name, "{}")
        elif found.passed:
            files.save(runner.state(), stage.folder / out.name)
        if plugin and package:
            scaffold.write(plugin, package, force=force)
        hand_over(output, stage)
    return found, {"output": out if found.passed else None, "key_map_file": key_map, "plugin": plugin}
