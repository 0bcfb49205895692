"""ONNX as a flavour: another flavour's model, exported, with each inner probe under its own name."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.layers import Settings
from porter.declare.model import Model
from porter.declare.probes import Tap
from porter.frameworks.framework import framework_of, needs
from porter.frameworks.onnx import CONVENTIONS, Onnx
from porter.mapping.sample import sample_model
from porter.running.exporting import output_name
from porter.support.errors import PorterError

NAME = CONVENTIONS.name


def is_asked_for(target: str | None) -> bool:
    return (target or "").lower() == NAME


def origin(architecture: Architecture) -> Flavour:
    """The first flavour that can be exported, without the parts that its inference skips."""
    able = [flavour for flavour in architecture.flavours if framework_of(flavour).exports_with is not None]
    if not able:
        raise PorterError(f"{architecture.name} has no torch flavour, from which ONNX is exported.")
    # A language model's users expect the names and the cache of transformers.
    able.sort(key=lambda flavour: "tokenizer.json" not in flavour.carries)
    model = sample_model(architecture, able[0])
    parts = {probe.name: probe.part for probe in model.probes()}
    uncalled = [parts[probe] for probe, tap in model.taps().items() if tap.feed]
    return replace(able[0], lacks=(*able[0].lacks, *dict.fromkeys(part for part in uncalled if part)))


def export_needs(flavour: Flavour) -> dict[str, str]:
    return needs(flavour) | dict(framework_of(flavour).exports_with or {})


def exported(model: Model, *, input_last: bool = False) -> Model:
    """The model as an ONNX file, which takes the input of the flavour that it was exported from."""
    framework = Onnx(channels_last=model.conventions.channels_last, input_last=input_last)
    taps = partial(_taps, model.architecture, model.flavour)
    flavour = replace(model.flavour, name=NAME, model=None, graph=False, requires={}, taps=taps, _framework=framework)
    return Model(model.architecture, flavour, model.settings)


def _taps(architecture: Architecture, exported_from: Flavour, settings: Settings) -> Iterator[Tap]:
    taps = Model(architecture, exported_from, settings).taps()
    outputs = [probe for probe, tap in taps.items() if tap.output is not None]
    for probe, tap in taps.items():
        yield Tap(probe, output_name(tap), output=outputs.index(probe) if probe in outputs else None)
