"""Try a plugin's model as its users will get it: in a fresh process, out of reach of its author's files."""

import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from porter.declare.model import Model
from porter.frameworks.compose import compose
from porter.frameworks.host import MAIN, Host
from porter.jobs.match.plugin.bundle import is_installed
from porter.jobs.match.plugin.model_modules import ModelModule
from porter.mapping.table import expand
from porter.running.runner import Runner
from porter.running.worker import Worker
from porter.support.arrays import Array, Inputs
from porter.support.errors import PorterError, some
from porter.support.modules import Parcel
from porter.verdict.measure import relative_error
from porter.verdict.standard import Standard


def _outputs(runner: Runner, inputs: Inputs) -> list[Array]:
    with runner.in_inference():
        return [call.outputs[0] for call in runner.trace(inputs, inner=False).outputs.values()]


class Elsewhere(Host):
    def leave(self, folders: Sequence[Path], empty: Path) -> None:
        """Work in an empty folder, and fail to open the author's files, as another machine would."""
        self._folders = [folder.resolve() for folder in folders if folder.resolve().parent != folder.resolve()]
        self._empty = empty.resolve()
        sys.path[:] = [entry for entry in sys.path if is_installed(Path(entry, "porter"))]
        os.chdir(empty)
        tempfile.tempdir = str(empty)
        sys.addaudithook(self._guard)

    def _guard(self, event: str, arguments: Any) -> None:
        if event != "open" or not isinstance(arguments[0], str | Path) or "-packages" in str(arguments[0]):
            return
        path = Path(arguments[0]).resolve()
        if path.is_relative_to(self._empty) or is_installed(path):
            return
        for folder in self._folders:
            # Libraries keep their caches in hidden folders of the home, which may be the working folder.
            if path.is_relative_to(folder) and not str(path.relative_to(folder)).startswith(".") and path.is_file():
                raise FileNotFoundError(f"{path} is one of the author's files")

    def outputs(self, inputs: Inputs) -> list[Array]:
        return _outputs(self.runners[MAIN], inputs)


def _fault(model: Model, module: ModelModule, code: str) -> str | None:
    """Why this code does not give the model that was matched."""
    framework, table = module.framework, expand(model)
    weights = module.runner.weights()
    weights = {name: weights[name] for name in [*table.rows, *table.aliases]}
    weights |= {name: np.zeros((), np.int64) for name in table.counters}
    with (
        tempfile.TemporaryDirectory(prefix="porter-") as folder,
        Worker(module.given, Elsewhere, environment=framework.environment) as worker,
    ):
        source, loader = Path(folder, "model.py"), Path(folder, "loader.py")
        source.write_text(code, encoding="utf-8")
        flavour = replace(model.flavour, model=source)
        loader.write_text(compose(replace(model, flavour=flavour)), encoding="utf-8")
        try:
            worker.tell(Elsewhere.leave, module.folders, Path(folder))
            worker.call(Elsewhere.prepare, loader, Parcel(framework), None)
            for name, values in weights.items():
                worker.tell(Elsewhere.put, name, values)
            worker.call(Elsewhere.build)
            found = worker.call(Elsewhere.outputs, module.fed)
        except PorterError as error:
            return str(error)
    expected = _outputs(module.runner, module.fed)
    if len(found) == len(expected) and all(map(_agree, expected, found)):
        return None
    return "with the same weights, it gives other outputs"


def _agree(expected: Array, found: Array) -> bool:
    return np.array_equal(expected, found, equal_nan=True) or relative_error(expected, found) <= Standard.same_values


def proven_code(model: Model, module: ModelModule) -> str:
    """The first version of the module that builds the model away from its author's folder."""
    faults = []
    for code in module.versions():
        fault = _fault(model, module, code)
        if fault is None:
            return code
        faults.append(fault)
    needed = some([str(file) for file in module.reads]) if module.reads else "its author's folder"
    reason = f"\nTried elsewhere, {faults[0]}" if faults else ""
    raise PorterError(
        f"the plugin would need {needed} to build {module.given}, so nothing was written.{reason}\n"
        "Give a factory that builds the model in code and then loads its weights, or leave --plugin out."
    )
