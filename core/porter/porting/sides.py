"""One side of a proof: a flavour's model, running in a worker of its own."""

import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from porter.declare.flavour import Flavour
from porter.declare.model import Model
from porter.declare.probes import Tap
from porter.formats.checkpoint import Array
from porter.frameworks.compose import compose
from porter.frameworks.keras import stored_config as keras_config
from porter.mapping import inputs
from porter.porting.batches import Batch
from porter.porting.source import Source
from porter.running.worker import Worker
from porter.support import requirements
from porter.support.errors import PorterError, some

Values = dict[str, Array]


def needs(flavour: Flavour) -> dict[str, str]:
    """The modules that a flavour runs on, and their extras."""
    return {**requirements.RUNNERS[flavour.runner], **flavour.requires}


def _chunk(tap: Tap, values: Array) -> Array:
    return np.array_split(values, tap.chunk[1], -1)[tap.chunk[0]] if tap.chunk else values


class Side:
    """Starts importing its framework at once. Nothing waits for that until a result is needed."""

    def __init__(self, model: Model, loader: Path | None = None, *, witnessed: bool = False) -> None:
        self.model, self.taps = model, model.taps()
        self._probes = {probe.name: probe for probe in model.probes()}
        self._through_loader = loader is not None
        self._scratch = tempfile.TemporaryDirectory(prefix="porter-")
        if loader is None:
            loader = Path(self._scratch.name, f"{model.flavour.name}_model.py")
            loader.write_text(compose(model), encoding="utf-8")
        self.worker = Worker(f"the {model.flavour.name} model", needs(model.flavour))
        if witnessed:
            self.worker.tell("witness")
        self.worker.tell("prepare", loader.absolute(), model.flavour.runner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.worker.close()
        self._scratch.cleanup()

    def load(self) -> None:
        self.worker.tell("load")
        self._keep_surviving_taps()

    def _keep_surviving_taps(self) -> None:
        if self.model.flavour.runner == "onnx":
            tensors = set(self.ask("tensors"))
            self.taps = {probe: tap for probe, tap in self.taps.items() if tap.output is not None or tap.at in tensors}

    def fill(self, source: Source) -> None:
        if self.model.flavour.runner == "onnx":
            self.worker.tell("open", source.checkpoint.path.absolute())
            self._keep_surviving_taps()
            return
        for name, values in source.weights():
            self.worker.tell("put", name, values)
        self.worker.tell("build")

    def check_config(self, source: Source) -> list[str]:
        """Refuse a Keras file whose own config describes another network than this one. Gives any notes."""
        config = source.checkpoint.config or {}
        if self.model.flavour.runner != "keras" or "class_name" not in config:
            return []
        built = self.ask("config")
        try:
            real = {name: source.checkpoint.real_names.get(stored, stored) for name, stored in source.stored.items()}
            layers = {name.rpartition("/")[0]: own.split("/")[-2] for name, own in real.items()}
            difference, before = keras_config.compare(config, built, layers)
        except (LookupError, TypeError, AttributeError):
            return [f"The config in {source.label} is in a form that porter could not check."]
        if difference:
            raise PorterError(
                f"{source.label} is not the network of {self.model}: {difference}.\n"
                "For a network of your own, use `porter match` or `porter compare`."
            )
        return [f"Not ported: {source.label} runs {some(before)} before the network. Check preprocess()."] * bool(
            before
        )

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call the runner."""
        return self.worker.call("ask", "main", method, *arguments)

    def vary(self, settings: Mapping[str, Any], replaced: Values | None = None) -> None:
        self.worker.tell("vary", {**self.model.settings, **settings}, replaced)

    def start(self, batch: Batch, probes: Collection[str], *, variant: bool = False) -> Callable[[], Values]:
        """Begin a run. Call the result to get the canonical values."""
        taps = self._taps_for(probes)
        if self._through_loader and batch.images is not None and not variant:
            answer = self.worker.submit("tap_images", batch.images, taps)
        else:
            fed = inputs.to_fed(self.model, batch.values)
            answer = self.worker.submit("ask", "variant" if variant else "main", "tap", fed, taps)
        return lambda: {
            probe: inputs.to_canonical(self.model, self._probes[probe], _chunk(self.taps[probe], values))
            for probe, values in answer().items()
        }

    def _taps_for(self, probes: Collection[str]) -> list[Tap]:
        feeds = {tap.feed for probe, tap in self.taps.items() if probe in probes}
        return [tap for probe, tap in self.taps.items() if probe in probes or probe in feeds]
