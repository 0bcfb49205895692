"""`porter match`: build both models, match them, and write what was found."""

import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from porter.catalogue import files, scaffold
from porter.catalogue.registry import Registry
from porter.frameworks.choose import runner_for
from porter.matching import plugin_writer
from porter.matching.match import Match, match
from porter.support import progress
from porter.support.errors import PorterError
from porter.support.modules import build_from
from porter.support.staging import staged

KEY_MAP_VERSION = 1


def _built(factory: str) -> Any:
    if keras := sys.modules.get("keras"):
        # Unnamed layers get the names that they have in a fresh process, as they will in a plugin.
        keras.backend.clear_session()
    return build_from(factory)


def run(
    factories: tuple[str, str],
    inputs: Path,
    target_inputs: Path | None,
    hints: Mapping[str, str],
    tolerance: float | None,
    out: Path,
    plugin: Path | None,
    force: bool,
) -> tuple[Match, dict[str, Path | None]]:
    """Weights are written only if they are proven. The map is kept whenever they were all placed."""
    by_keras = out.name.endswith((".keras", ".h5"))
    if not by_keras:
        files.format_for(Registry(), out)
    words = re.sub(r"[^a-z0-9]+", "_", plugin.resolve().name.lower()).strip("_") if plugin else "none"
    name, key_map = scaffold.checked_name(words.removeprefix("porter_")), out.with_name(f"{out.name}.keymap.json")
    written: dict[str, Path | None] = dict.fromkeys(("output", "key_map_file", "plugin"))
    with staged(out, sources=[inputs], may_replace=lambda path: force or path == key_map) as stage:
        stage.check(out.name)
        progress.say("Building the models")
        source, target = map(_built, factories)
        runner: Any = runner_for(target, "target")
        if by_keras and runner.style != "keras":
            raise PorterError(f"cannot write {out} for a torch module. End its name in .pt or .safetensors.")
        found = match(source, target, inputs, target_inputs=target_inputs, hints=hints, tolerance=tolerance)
        if not found.placed:
            return found, written
        package = plugin_writer.package(found, factories, name) if plugin else None
        document = {"version": KEY_MAP_VERSION, "key_map": found.key_map, "plan": found.to_json()["plan"]}
        (stage.folder / key_map.name).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
        if found.passed and by_keras:
            runner.save(str(stage.folder / out.name), "{}")
        elif found.passed:
            files.save(target.state_dict() if runner.style == "torch" else runner.weights(), stage.folder / out.name)
        if plugin and package:
            scaffold.write(plugin, package, force=force)
        stage.commit()
    return found, {"output": out if found.passed else None, "key_map_file": key_map, "plugin": plugin}
