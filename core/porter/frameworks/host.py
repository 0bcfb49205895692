"""What a worker does: build models from a loader, and hold their runners."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from porter.declare.inputs.batch import CallOrder
from porter.declare.layers import Settings
from porter.declare.probes import Tap
from porter.frameworks.framework import Framework, Opening, Sketch
from porter.running.imported import ImportWatcher, Testimony
from porter.running.proxy import Runners
from porter.running.runner import LowRank, Weights
from porter.running.streams import StoredWeights, Streams
from porter.support import reads
from porter.support.arrays import Array, Inputs, Shape
from porter.support.errors import PluginError, PorterError
from porter.support.modules import Parcel, build_from, execute, failure

#: The model under proof, and an experiment on it.
MAIN, VARIANT = "main", "variant"
_OWN = "the file's own"


@dataclass(frozen=True)
class Outline:
    """The shapes of the weights in the user's own class, and the names of its modules."""

    shapes: dict[str, Shape]
    places: list[str]
    #: The files that the user's code read.
    read: list[Path]


class Host(Runners):
    def __init__(self) -> None:
        super().__init__()
        self._weights: dict[str, Array] = {}
        self._built: object = None
        self._streams: Streams | None = None
        self._widening = ExitStack()
        self._is_widened = False
        self._updates: Mapping[str, LowRank] = {}

    def prepare(self, loader: Path, framework: Parcel[Framework], author: str | None) -> None:
        """Import the loader. `author` names the plugin to blame for its model code, unless that is the user's."""
        self._author = author
        # A framework's import makes a million objects and no garbage.
        gc.disable()
        try:
            self._framework = framework.unpack()
            with self._blamed("has model code that does not run"):
                self._loader = execute(loader)
        finally:
            gc.freeze()
            gc.enable()

    @contextmanager
    def _blamed(self, mistake: str) -> Iterator[None]:
        try:
            yield
        except (PorterError, ImportError, MemoryError):
            raise
        except Exception as error:
            if not self._author:
                raise
            raise PluginError(f"{self._author} {mistake}: {failure(error)}\nCorrect the plugin.") from None

    def put(self, name: str, values: Array) -> None:
        self._weights[name] = values

    def build(self) -> None:
        """Build the model from the weights that were `put`."""
        weights, self._weights = self._weights, {}
        with self._blamed("has model code that does not run"):
            model = self._loader.build(self._loader.SETTINGS)
        with self._blamed("has a key map that does not fit its model"):
            model = self._loader._fill(model, weights)
        self._built = model
        self.runners[MAIN] = self._framework.runner(model)

    def stream(self, stored: StoredWeights, folder: Path | None, title: str) -> None:
        """Build the model with its weights left in their file, from the config in `folder` if it can."""
        self._streams = Streams(stored.open(), title)
        build = partial(self._loader.build, self._loader.SETTINGS)
        if folder and hasattr(self._loader, "from_config"):
            build = partial(self._loader.from_config, folder, self._loader.SETTINGS)
        self.runners[MAIN] = self._framework.streamed_runner(build, self._streams)

    def adapt(self, updates: Mapping[str, LowRank]) -> None:
        self._updates = updates
        self.runners[MAIN].adapt(updates)

    def open_own(self, opener: Parcel[Framework], path: Path) -> tuple[Sketch, Sketch]:
        """Open the model that a file holds, beside the one that was built from its weights. Describe both."""
        framework = opener.unpack()
        model = framework.open_model(path, Opening())
        self.runners[_OWN] = framework.runner(model)
        return framework.sketch(model), self._framework.sketch(self._built)

    def run_own(self, inputs: Inputs, steps: int) -> dict[str, Array]:
        """Run the file's own model. Give its outputs, or the results of its last `steps` calls."""
        trace = self.run(_OWN, "trace", (inputs,), {"inner": steps > 0})
        if steps:
            return {str(place): call.outputs[0] for place, call in enumerate(trace.calls[-steps:]) if call.outputs}
        return {name: call.outputs[0] for name, call in trace.outputs.items()}

    def close_own(self) -> None:
        self.runners.pop(_OWN, None)

    def load(self) -> None:
        """Load the model as the user will, through the loader."""
        self.runners.clear()
        self._built = None
        with self._blamed("has a key map or model code with which its own port does not load"):
            model = self._loader.load()
        self.runners[MAIN] = self._framework.loaded_runner(model)

    def open(self, path: Path) -> None:
        """Open a file that holds its own graph."""
        self.runners[MAIN] = self._framework.runner(path)

    def vary(self, settings: Settings, replaced: Weights) -> None:
        """Build the same model again with other settings, or some other weights."""
        self.runners.pop(VARIANT, None)
        if self._streams:
            build = partial(self._loader.build, settings)
            self.runners[VARIANT] = self._framework.streamed_runner(build, self._streams.replacing(replaced))
        else:
            weights = self.runners[MAIN].weights()
            for name, values in replaced.items():
                weights[self._framework.weight_name(name)] = values
            model = self._loader._fill(self._loader.build(settings), weights)
            self.runners[VARIANT] = self._framework.runner(model)
        if self._updates:
            self.runners[VARIANT].adapt(self._updates)

    def outline(self, factory: str) -> Outline:
        with reads.apart():
            model, read = build_from(factory), reads.files_of_code()
        if not self._framework.owns(model):
            raise PorterError(f"{factory} gives no {self._framework.name} model. Name its flavour with --to.")
        self._look_outside_the_stage()
        runner = self._framework.runner(model)
        return Outline({name: variable.shape for name, variable in runner.variables().items()}, runner.places(), read)

    def _look_outside_the_stage(self) -> None:
        """The loader is still one folder below the place from which it finds the user's module."""
        stage = Path(str(self._loader.__file__)).resolve().parent
        build_own = self._loader._build_own

        def build_unstaged(folder: Path, module: str, name: str) -> object:
            if folder.is_relative_to(stage):
                folder = stage.parent / folder.relative_to(stage)
            return build_own(folder, module, name)

        vars(self._loader)["_build_own"] = build_unstaged

    def tap_raw(
        self, raw: Array, taps: Sequence[Tap], nudge: int, order: CallOrder, plain_taps: Sequence[Tap]
    ) -> dict[str, Array]:
        """Feed the model through the loader's own `preprocess`, which is part of what is proven."""
        inputs = np.asarray(self._loader.preprocess(raw))
        values: dict[str, Array] = self.run(MAIN, "tap_batch", (inputs, taps, nudge, order, plain_taps), {})
        return values

    def widen(self, bits: int) -> None:
        """From now on, compute in floats of at least this size. With 0, compute in the model's own."""
        self._widening.close()
        self._is_widened = bool(bits) and self._widening.enter_context(self.runners[MAIN].widened(bits))

    def is_widened(self) -> bool:
        return self._is_widened

    def watch_imports(self) -> None:
        self._imports = ImportWatcher()

    def testimony(self) -> Testimony:
        return self._imports.testimony(but=str(self._loader.__file__))
