"""One side of a proof: a flavour's model, running in a worker of its own."""

import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from porter.declare.inputs.batch import Batch, CallOrder
from porter.declare.layers import Settings
from porter.declare.model import Model
from porter.declare.probes import Probe, Tap
from porter.frameworks.compose import compose
from porter.frameworks.framework import Framework, Sketch, framework_of, needs
from porter.frameworks.host import MAIN, VARIANT, Host, Outline
from porter.proof.comparison import Look, Side
from porter.running.imported import Testimony
from porter.running.proxy import RemoteRunner
from porter.running.runner import LowRank, Runner, Weights
from porter.running.streams import StoredWeights
from porter.running.survey import Survey, Work
from porter.running.worker import Pending, Worker
from porter.support.arrays import Array, Inputs, listed
from porter.support.errors import PluginError, WorkerError, nearest
from porter.support.modules import Parcel

#: By probe, in the canonical layout.
Values = dict[str, Array]

# glibc would keep each streamed weight's place in its heap, behind the small values that are tapped after it.
_RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
# Reading a weight from its file costs this many times what reading it from memory does.
_READING = 10
_USUAL_HEADS = 32


class Hosted(Side[Values]):
    """A flavour's model in a worker. It starts importing its framework at once, and nothing waits until it must."""

    def __init__(
        self, model: Model, loader: Path | None = None, *, own_class: bool = False, watches_imports: bool = False
    ) -> None:
        """Without a `loader`, it writes one. With `own_class`, the loader builds the user's model, not the plugin's."""
        self.model = model
        self.framework = framework_of(model.flavour)
        #: Where the model is observed. A proof may take some taps away.
        self.taps: Mapping[str, Tap] = model.taps()
        #: The plugin that wrote the model code and answers for its taps. None for the user's class or an ONNX file.
        self.author: str | None = None
        if not own_class and model.flavour.model is not None:
            self.author = f"the {model.flavour.name} flavour of the plugin {model.architecture.name}"
        self._probes = {probe.name: probe for probe in model.probes()}
        #: The probes that decide. One of them may stand in for an output that the other side lacks.
        outputs = [probe for probe in model.probes() if probe.output]
        self.outputs = {name for probe in outputs for name in (probe.name, probe.stand_in) if name}
        #: The source, if that preprocesses its inputs otherwise than this model is said to.
        self.inputs_made_for: Model | None = None
        #: Whether it reads each weight only when it needs it.
        self.is_streamed = False
        self._streamed_weights = 0
        #: The probes whose values must come from a run in which nothing else is watched.
        self._from_plain_run: set[str] = set()
        #: The size of float to which the model should be widened, and to which its worker has widened it, or 0.
        self._wanted_bits = self._bits = 0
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
        if model.flavour.gguf:
            # Its worker is killed in the end, and could not remove its large copies.
            environment |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), self._scratch.name)
        self._worker = Worker(title, Host, needs(model.flavour), environment)
        self.runner = RemoteRunner(self._worker, MAIN, model.conventions)
        if watches_imports:
            self._worker.tell(Host.watch_imports)
        self._worker.tell(Host.prepare, loader.absolute(), Parcel(self.framework), self.author)

    @property
    def scratch(self) -> Path:
        """A folder that lasts as long as the worker does."""
        return Path(self._scratch.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()
        self._scratch.cleanup()

    def build(self, weights: Iterable[tuple[str, Array]]) -> None:
        """Build the model from tensors under the flavour's own names."""
        for name, values in weights:
            self._worker.tell(Host.put, name, values)
        self._worker.tell(Host.build)

    def build_in_float32(self, weights: Iterable[tuple[str, Array]]) -> None:
        self.build((name, values.astype(np.float32, copy=False)) for name, values in weights)

    def adapt(self, updates: Mapping[str, LowRank]) -> None:
        """Add an update to the output of each layer that has one of these weights."""
        self._worker.tell(Host.adapt, dict(updates))

    def load(self) -> None:
        """Load the model through the loader, as the user will."""
        self._worker.tell(Host.load)
        self._keep_surviving_taps()

    def stream(self, stored: StoredWeights, folder: Path | None) -> None:
        """Leave the weights in their file. `folder` has the config from which to build the model."""
        self.is_streamed = True
        self._streamed_weights = sum(math.prod(shape) for _, shape in stored.tensors.values())
        self._worker.tell(Host.stream, stored, folder and folder.absolute(), self._worker.title)

    def open(self, path: Path) -> None:
        """Open a file that holds its own graph."""
        self._worker.tell(Host.open, path.absolute())
        self._keep_surviving_taps()

    def _keep_surviving_taps(self) -> None:
        self.taps = self.framework.surviving_taps(self.taps, self.runner)

    def keep_taps(self, places: Collection[str]) -> None:
        """Keep the taps at the outputs, and the inner ones that are at one of these places."""
        known = set(places)
        self.taps = {probe: tap for probe, tap in self.taps.items() if tap.output is not None or _place(tap) in known}

    def become_target(self, probes: Mapping[str, Probe]) -> None:
        """Become the target of a proof that compares these probes."""
        self.outputs = {name for name, probe in probes.items() if probe.output}
        self._from_plain_run = self.outputs
        self.narrow_to(probes)

    def narrow_to(self, probes: Collection[str]) -> None:
        self.taps = {tap.probe: tap for tap in self._taps_of(probes)}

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
        return list(self.taps.values()) if look is Look.INSIDE else self._taps_of(self.outputs)

    def _taps_of(self, probes: Collection[str]) -> list[Tap]:
        """The taps of these probes, and of those that feed them."""
        feeds = {tap.feed for probe, tap in self.taps.items() if probe in probes}
        return [tap for probe, tap in self.taps.items() if probe in probes or probe in feeds]

    @contextmanager
    def widened(self, bits: int) -> Iterator[Pending[bool]]:
        # The worker hears of it with the next run, so that nothing waits for it to start.
        before, self._wanted_bits = self._wanted_bits, bits
        try:
            yield self._is_widened
        finally:
            self._wanted_bits = before

    def _apply_width(self) -> None:
        if self._bits != self._wanted_bits:
            self._bits = self._wanted_bits
            self._worker.tell(Host.widen, self._bits)

    def _is_widened(self) -> bool:
        try:
            self._apply_width()
            return self._worker.call(Host.is_widened)
        except WorkerError:
            return False  # it has no model to widen, and the run that showed that has said why

    def start(self, batch: Batch, look: Look = Look.INSIDE) -> Pending[Values]:
        self._apply_width()
        # A tap inside the model would see only the first of a decoder's steps.
        look = Look.OUTPUTS if batch.order is CallOrder.STEPPED else look
        taps, plain_taps = self.taps_for(look), self._taps_of(self._from_plain_run)
        if self._through_loader and batch.raw is not None:
            run = self._worker.submit(Host.tap_raw, batch.raw, taps, batch.nudge, batch.order, plain_taps)
        else:
            run = self.runner.begin_run(Runner.tap_batch, self.fed(batch), taps, batch.nudge, batch.order, plain_taps)
        return lambda: self.canonical(self._complete(run(), taps))

    def survey(self, batch: Batch, *, in_depth: bool = False) -> Survey:
        self._apply_width()
        if not self.is_streamed:
            return self.runner.survey(self.fed(batch), in_depth=in_depth)
        # A run reads the whole checkpoint, so its work is worked out and not watched.
        tokens, weights = listed(batch.inputs)[0], self._streamed_weights
        scores = _USUAL_HEADS * tokens.size * tokens.shape[-1]
        work = Work(multiply_adds=weights * tokens.size, weights=_READING * weights, scores=scores)
        return Survey(work, positions=tokens.shape[-1])

    def longest_sum(self, batch: Batch) -> int:
        return self.runner.longest_sum(self.fed(batch)) if self.model.conventions.sums_in_order else 1

    def kernel_rounding(self, batch: Batch) -> float | None:
        return self.runner.kernel_rounding(self.fed(batch)) if self.model.conventions.rounds_inside else None

    def declares(self, batch: Batch) -> bool:
        return self.runner.declares(self.fed(batch))

    def _complete(self, tapped: Values, taps: list[Tap]) -> Values:
        missing = [tap for tap in taps if tap.probe not in tapped and tap.probe not in self._unpaired]
        if missing and self.author:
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
class Variant(Side[Values]):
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
        run = self.runner.begin_run(Runner.tap_batch, fed, self.original.taps_for(look), batch.nudge, batch.order)
        return lambda: self.original.canonical(run())


def _place(tap: Tap) -> str:
    return f"{tap.at}.{tap.inside}" if tap.inside else tap.at
