"""ONNX as a flavour: another flavour's model, exported, with each probe under its own name."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.layers import Settings
from porter.declare.model import Model
from porter.declare.probes import Tap

NAME = "onnx"


@dataclass(frozen=True)
class Exported(Flavour):
    #: An edit has made a channels-first graph take its input with channels last.
    input_last: bool = False

    @property
    def runner(self) -> str:
        return "onnx"


def _taps(architecture: Architecture, origin: Flavour, settings: Settings) -> Iterator[Tap]:
    taps = Model(architecture, origin, settings).taps()
    outputs = [probe for probe, tap in taps.items() if tap.output is not None]
    yield from (Tap(probe, probe, output=outputs.index(probe) if probe in outputs else None) for probe in taps)


def exported(model: Model, *, input_last: bool = False) -> Model:
    """It takes the input of the flavour that it was exported from."""
    given: dict[str, Any] = {field.name: getattr(model.flavour, field.name) for field in fields(Flavour)}
    changes: dict[str, Any] = {
        "name": NAME,
        "graph": False,
        "requires": {},
        "taps": partial(_taps, model.architecture, model.flavour),
    }
    return Model(model.architecture, Exported(**given | changes, input_last=input_last), model.settings)


def uncalled_parts(model: Model) -> tuple[str, ...]:
    """The optional parts that inference does not call, and an export therefore lacks."""
    parts = {probe.name: probe.part for probe in model.probes()}
    return tuple({part: None for probe, tap in model.taps().items() if tap.feed and (part := parts[probe])})
