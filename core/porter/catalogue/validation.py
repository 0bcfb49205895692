"""Check what a plugin declares, so that its mistakes show when it loads."""

import math
import re
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.rules import Map
from porter.mapping.layout import parse
from porter.mapping.sample import sample_model
from porter.mapping.table import expand

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]*")
#: The options that porter itself takes, which no trait may be named after.
RESERVED = ("prefix", "leave", "ema", "channels", "mean", "std", "preprocess")


def described(error: ValidationError) -> str:
    """pydantic's complaints, each on the field that it concerns."""
    faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
    # A value that fits no member of a union is reported once for each of them.
    specific = [fault for fault in faults if "should be a dictionary or an instance" not in fault]
    return "; ".join((specific or faults)[:3])


@cache
def _adapter() -> TypeAdapter[Architecture]:
    return TypeAdapter(Architecture)


def validate(architecture: Architecture) -> None:
    """Raises an error that says what is wrong."""
    try:
        _adapter().validate_python(architecture)
    except ValidationError as error:
        raise ValueError(described(error)) from None
    flavours = [flavour.name for flavour in architecture.flavours]
    _require(all(map(_NAME.fullmatch, [architecture.name, *flavours])), "names must be lower-case words")
    _require(flavours and len(set(flavours)) == len(flavours), "it needs flavours with distinct names")
    _require(architecture.cases and architecture.sizes, "it needs at least one case and one size")
    _require(all(bool(case.size) != bool(case.make) for case in architecture.cases), "a case needs `size` or `make`")
    tolerance = architecture.tolerance
    _require(tolerance is None or 0 < tolerance < math.inf, "its tolerance must be a positive number")
    _require(not any(trait.name in RESERVED for trait in architecture.traits), f"no trait may be named {RESERVED}")
    for flavour in architecture.flavours:
        _validate_flavour(architecture, flavour)


def _validate_flavour(architecture: Architecture, flavour: Flavour) -> None:
    name, traits = flavour.name, {trait.name for trait in architecture.traits}
    _require(set(flavour.traits) == traits, f"{name} must give a value to exactly these traits: {sorted(traits)}")
    _require(
        traits >= {*(patch.partition("=")[0] for patch in flavour.patches), *flavour.released},
        f"{name} names a trait that is not declared",
    )
    _require(flavour.model is not None or flavour.gguf, f"{name} needs a `model`")
    _require(not isinstance(flavour.model, Path) or flavour.model.is_file(), f"{flavour.model} does not exist")
    for rule in flavour.rules:
        if isinstance(rule, Map):
            parse(rule.layout)
    model = sample_model(architecture, flavour)
    for case in architecture.cases:
        _require(model.input_kind.can_make(case), f"{name} needs `preprocess`, or the architecture needs `inputs`")
    strays = set(flavour.input_names) - set(model.input_kind.names(model)) if flavour.input_names else set()
    _require(not strays, f"{name} renames inputs that the architecture lacks: {sorted(strays)}")
    for row in expand(model).rows.values():
        squeezed = {tuple(size for size in shape if size != 1) for shape in row.shapes(model)}
        _require(len(squeezed) == 1, f"the layouts of {row.stored} may differ only in axes of size one")
    outputs = [probe.name for probe in model.probes() if probe.output]
    _require(outputs, "it needs a probe with `output=True`")
    _require(set(outputs) <= set(model.taps()), f"{name} must tap every output: {', '.join(outputs)}")


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)
