"""One side of a proof: a flavour's model, running in a worker of its own."""

import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from porter.declare.inputs.batch import Batch
from porter.declare.layers import Settings
from porter.declare.model import Model
from porter.declare.probes import Probe, Tap
from porter.frameworks.compose import compose
from porter.frameworks.framework import Framework, Sketch, framework_of, needs
from porter.frameworks.host import MAIN, VARIANT, Host, Outline
from porter.proof.sides import Look
from porter.running.imported import Testimony
from porter.running.proxy import RemoteRunner
from porter.running.runner import Runner, Weights
from porter.running.streams import StoredWeights
from porter.running.worker import Pending, Worker
from porter.support.arrays import Array, Inputs
from porter.support.errors import PluginError, PorterError, nearest
from porter.support.modules import Parcel

#: By probe, in the canonical layout.
Values = dict[str, Array]

# glibc would keep each streamed weight's place in its heap, behind the small values that are tapped after it.
_RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}


class Hosted:
    """Starts importing its framework at once. Nothing waits for that until a result is needed."""

    def __init__(
        self, model: Model, loader: Path | None = None, *, own_class: bool = False, witnessed: bool = False
    ) -> None:
        """Without a `loader`, it writes one. With `own_class`, that builds the user's model, not the plugin's."""
        self.model = model
        self.framework = framework_of(model.flavour)
        #: Where it is tapped. A proof may take some away.
        self.taps = model.taps()
        #: Whether the plugin wrote the model code, so that a tap that does not fit is the plugin's mistake.
        self.by_plugin = not own_class and not self.framework.is_file
        self.author = f"the {model.flavour.name} flavour of the plugin {model.architecture.name}"
        self._probes = {probe.name: probe for probe in model.probes()}
        #: The probes that decide. One of them may stand in for an output that the other side lacks.
        self.outputs = {name for probe in model.probes() if probe.output for name in (probe.name, probe.stand_in)}
        #: The source, if that preprocesses its inputs otherwise than this model is said to.
        self.inputs_made_for: Model | None = None
        #: Whether it reads each weight only when it needs it.
        self.is_streamed = False
        self._is_target = False
        self._variant: Variant | None = None
        self._unpaired = model.unpaired_probes()
        self._through_loader = loader is not None
        self._scratch = tempfile.TemporaryDirectory(prefix="porter-")
        if loader is None:
            loader = Path(self._scratch.name, f"{model.flavour.name}_model.py")
            loader.write_text(compose(model), encoding="utf-8")
        title = f"the {model.flavour.name} model"
        environment = self.framework.environment_for(own_class=own_class)
        if model.architecture.streams:
            environment |= _RETURN_MEMORY
        self._worker = Worker(title, Host, needs(model.flavour), environment)
        self.runner = RemoteRunner(self._worker, MAIN, model.conventions)
        if witnessed:
            self._worker.tell(Host.witness)
        author = self.author if self.by_plugin else None
        self._worker.tell(Host.prepare, loader.absolute(), Parcel(self.framework), author)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()
        self._scratch.cleanup()

    def build(self, weights: Iterable[tuple[str, Array]]) -> None:
        """From tensors under the flavour's own names."""
        for name, values in weights:
            self._worker.tell(Host.put, name, values)
        self._worker.tell(Host.build)

    def load(self) -> None:
        """Through the loader, as the user will."""
        self._worker.tell(Host.load)
        self._keep_surviving_taps()

    def stream(self, stored: StoredWeights, folder: Path | None) -> None:
        """`folder` has the config from which to build it."""
        self.is_streamed = True
        self._worker.tell(Host.stream, stored, folder and folder.absolute(), self._worker.title)

    def open(self, path: Path) -> None:
        """A file that is its own model."""
        self._worker.tell(Host.open, path.absolute())
        self._keep_surviving_taps()

    def _keep_surviving_taps(self) -> None:
        if self.framework.is_file:
            self.keep_taps(self.runner.places())

    def keep_taps(self, places: Collection[str]) -> None:
        """The outputs, and the inner taps that are at one of these places."""
        known = set(places)
        self.taps = {probe: tap for probe, tap in self.taps.items() if tap.output is not None or _place(tap) in known}

    def become_target(self, probes: Mapping[str, Probe]) -> None:
        """Of a proof that compares these probes."""
        self._is_target = True
        self.outputs = {name for name, probe in probes.items() if probe.output}
        self.narrow_to(probes)

    def narrow_to(self, probes: Collection[str]) -> None:
        feeds = {tap.feed for probe, tap in self.taps.items() if probe in probes}
        self.taps = {probe: tap for probe, tap in self.taps.items() if probe in probes or probe in feeds}

    def outline(self, factory: str) -> Outline:
        return self._worker.call(Host.outline, factory)

    def open_own(self, opener: Framework, path: Path) -> tuple[Sketch, Sketch]:
        return self._worker.call(Host.open_own, Parcel(opener), path)

    def run_own(self, inputs: Inputs, steps: int) -> Values:
        return self._worker.call(Host.run_own, inputs, steps)

    def close_own(self) -> None:
        self._worker.tell(Host.close_own)

    def testimony(self) -> Testimony:
        return self._worker.call(Host.testimony)

    def fed(self, batch: Batch) -> Inputs:
        kind, inputs = self.model.input_kind, batch.inputs
        if self.inputs_made_for:
            inputs = kind.carried_over(self.inputs_made_for, self.model, inputs)
        return kind.to_fed(self.model, inputs)

    def taps_for(self, look: Look) -> list[Tap]:
        feeds = {tap.feed for probe, tap in self.taps.items() if probe in self.outputs}
        return [tap for probe, tap in self.taps.items() if look is Look.INSIDE or probe in {*self.outputs, *feeds}]

    def start(self, batch: Batch, look: Look = Look.INSIDE) -> Pending[Values]:
        taps, at_outputs = self.taps_for(look), self.taps_for(Look.OUTPUTS)
        run = self._begin(batch, taps)
        plain_run: Pending[Values] = dict
        # Hooks can send a model down another path than the one that users get.
        has_plain_run = self._is_target and not self.framework.is_file and not self.is_streamed
        if has_plain_run and look is Look.INSIDE and len(at_outputs) < len(taps):
            plain_run = self._begin(batch, at_outputs)

        def values() -> Values:
            try:
                tapped = run()
            except PorterError:
                # Left unread, it would be taken for the answer to a later question.
                with suppress(PorterError):
                    plain_run()
                raise
            return self.canonical(self._complete(tapped | plain_run(), taps))

        return values

    def _begin(self, batch: Batch, taps: list[Tap]) -> Pending[Values]:
        if self._through_loader and batch.raw is not None:
            return self._worker.submit(Host.tap_raw, batch.raw, taps, batch.nudge)
        return self.runner.begin(Runner.tap_nudged, self.fed(batch), taps, batch.nudge)

    def _complete(self, tapped: Values, taps: list[Tap]) -> Values:
        missing = [tap for tap in taps if tap.probe not in tapped and tap.probe not in self._unpaired]
        if missing and self.by_plugin:
            raise PluginError(f"{self.author} {self._why_missing(missing[0])} Correct the tap.")
        return tapped

    def _why_missing(self, tap: Tap) -> str:
        if tap.output is not None:
            return f"takes {tap.probe} from the output {tap.output!r}, which its model does not give."
        place, known = _place(tap), self.runner.places()
        if place in known:
            return f"taps {tap.probe} at {place}, which its model never runs."
        close = nearest(place, known, 1)
        hint = f" Did you mean {close[0]}?" if close else ""
        return f"taps {tap.probe} at {place}, which its model does not have.{hint}"

    def canonical(self, tapped: Values) -> Values:
        found = {}
        for probe, values in tapped.items():
            if chunk := self.taps[probe].chunk:
                which, count = chunk
                values = np.array_split(values, count, -1)[which]
            found[probe] = self.model.in_canonical_layout(values, self._probes[probe])
        return found

    def varied_runner(self, variant: "Variant") -> RemoteRunner:
        """The worker holds one variant at a time."""
        if variant is not self._variant:
            self._worker.tell(Host.vary, {**self.model.settings, **variant.settings}, variant.replaced)
            self._variant = variant
        return RemoteRunner(self._worker, VARIANT, self.model.conventions)


@dataclass(frozen=True)
class Variant:
    """A hosted model with other settings or weights, or with its input changed."""

    original: Hosted
    settings: Settings
    replaced: Weights = field(default_factory=dict)
    change: Callable[[Array], Array] | None = None

    @property
    def runner(self) -> RemoteRunner:
        return self.original.varied_runner(self)

    def start(self, batch: Batch, look: Look) -> Pending[Values]:
        fed = self.original.fed(batch.changed(self.change) if self.change else batch)
        run = self.runner.begin(Runner.tap_nudged, fed, self.original.taps_for(look), batch.nudge)
        return lambda: self.original.canonical(run())


def _place(tap: Tap) -> str:
    return f"{tap.at}.{tap.inside}" if tap.inside else tap.at
