"""An unproven translation in memory. `match` pairs its layers in place of those of an ONNX or Lite file."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from porter.catalogue.registry import Registry
from porter.jobs.translate import output, samples
from porter.jobs.translate.draft import Draft, Drafter
from porter.jobs.translate.translators import Translators
from porter.network import finder
from porter.network.reading import Reading
from porter.running.runner import Runner
from porter.support import modules
from porter.support.arrays import Inputs


@dataclass(frozen=True)
class StandIn:
    runner: Runner
    reading: Reading
    draft: Draft

    def fed(self, inputs: Inputs) -> Inputs:
        """Arrange the file's inputs for it."""
        both = zip(samples.in_order(self.reading.network, inputs, None), self.draft.inputs, strict=True)
        return tuple(values.transpose(value.order) if values.ndim == value.rank else values for values, value in both)

    def names_in_file(self) -> dict[str, str]:
        return {step.target: step.source for step in output.plan(self.draft) if step.target and step.source}


def of(registry: Registry, model: object) -> StandIn | None:
    """Give None if the model cannot be translated."""
    translators = Translators(registry)
    for reading in registry.framework_for(model, "source").readings(model, translators.needs(None)):
        if any(step.unreadable for step in reading.network.every_step()):
            continue
        network = finder.with_layers(reading.network, finder.Formulas.ALL)
        draft = Drafter(network, translators.find, reading.keeps_layout).draft()
        if draft.attempt.refused:
            continue
        with tempfile.TemporaryDirectory(prefix="porter-") as folder:
            loader = Path(folder, "stand_in.py")
            loader.write_text(draft.text("stand_in.pt")[0], encoding="utf-8")
            output.write_weights(registry, draft, loader.with_suffix(".pt"))
            return StandIn(registry.runner_for(modules.execute(loader).load()), reading, draft)
    return None
