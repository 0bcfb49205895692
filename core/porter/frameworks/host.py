"""What a worker does: build models from a loader, and hold their runners."""

import gc
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from porter.declare.probes import Tap
from porter.frameworks.choose import runner_for
from porter.running.imported import Testimony, Witness
from porter.support.arrays import Array
from porter.support.errors import PorterError
from porter.support.modules import build_from, execute

_RUNNERS = {
    "torch": ("torch.runner", "TorchRunner"),
    "keras": ("keras.runner", "KerasRunner"),
    "onnx": ("onnx.runner", "OnnxRunner"),
    "graph": ("tf_graph.runner", "GraphRunner"),
}


def runner_class(kind: str) -> Any:
    module, name = _RUNNERS[kind]
    return getattr(importlib.import_module(f"porter.frameworks.{module}"), name)


def _unstaged(folder: Path, loader: Path) -> Path:
    stage = loader.resolve().parent
    return stage.parent / folder.relative_to(stage) if folder.is_relative_to(stage) else folder


class Host:
    """Runners live in named slots: "main" is the model under proof, and "variant" an experiment on it."""

    def __init__(self) -> None:
        self._slots: dict[str, Any] = {}
        self._weights: dict[str, Array] = {}

    def prepare(self, loader: Path, kind: str) -> None:
        # A framework's import makes a million objects and no garbage.
        gc.disable()
        try:
            # The loader goes first: model code may have to set the environment before its framework starts.
            self._loader: Any = execute(loader)
            self._wrap = runner_class(kind)
        finally:
            gc.freeze()
            gc.enable()

    def put(self, name: str, values: Array) -> None:
        self._weights[name] = values

    def build(self) -> None:
        """The model, with the weights that were `put`."""
        weights, self._weights = self._weights, {}
        self._slots["main"] = self._wrap(self._loader._fill(self._loader.build(self._loader.SETTINGS), weights))

    def load(self) -> None:
        """The model, as the user gets it."""
        self._slots.clear()
        model = self._loader.load()
        self._slots["main"] = self._wrap(model.path if self._wrap.style == "onnx" else model)

    def open(self, path: Path) -> None:
        """An ONNX file, which is its own model."""
        self._slots["main"] = self._wrap(path)

    def vary(self, settings: Mapping[str, Any], replaced: Mapping[str, Array] | None = None) -> None:
        """The same model with other settings, or some other weights."""
        self._slots.pop("variant", None)
        given = {name.removesuffix(":0"): values for name, values in (replaced or {}).items()}
        weights = self._slots["main"].weights() | given
        self._slots["variant"] = self._wrap(self._loader._fill(self._loader.build(settings), weights))

    def describe(self, factory: str) -> tuple[dict[str, tuple[int, ...]], list[str]]:
        """The tensors and modules of the user's own class."""
        runner: Any = runner_for(build_from(factory), f"result of {factory}")
        if not isinstance(runner, self._wrap):
            raise PorterError(f"{factory} gives no {self._wrap.style} model. Name its flavour with --to.")
        # The loader is still on the stage, one folder below the place from which it finds the user's module.
        own = self._loader._build_own
        self._loader._build_own = lambda folder, *rest: own(_unstaged(folder, Path(self._loader.__file__)), *rest)
        return runner.shapes(), runner.modules()

    def explain(self, loader: Path, batch: Array, tolerance: float) -> Any:
        """Compare the main model with another loader's, which gets the weights that were `put`."""
        from porter.diagnosis.comparison import Comparison, Feed

        other = execute(loader)
        model = other._fill(other.build(other.SETTINGS), self._weights)
        return Comparison(self._wrap(model), self._slots["main"], tolerance).run([Feed(batch, batch)])

    def tap_images(self, images: Array, taps: Sequence[Tap]) -> Any:
        """Through the loader's own `preprocess`, which is part of what is proven."""
        return self._slots["main"].tap(np.asarray(self._loader.preprocess(images)), taps)

    def witness(self) -> None:
        self._witness = Witness()

    def testimony(self) -> Testimony:
        return self._witness.testimony(but=self._loader.__file__)

    def ask(self, slot: str, method: str, *arguments: Any) -> Any:
        return getattr(self._slots[slot], method)(*arguments)
