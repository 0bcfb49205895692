"""What a plugin declares: an architecture, and the flavours that implement it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from porter.declare import spellings
from porter.declare.cases import Case
from porter.declare.flavour import Flavour
from porter.declare.inputs.kind import InputKind
from porter.declare.layers import Layer, Settings
from porter.declare.listing import Listing
from porter.declare.probes import Probe
from porter.declare.rules import Declared
from porter.support.errors import PorterError, unknown


@dataclass(frozen=True)
class Trait(Declared):
    """Something that differs between flavours but is not in the weights."""

    name: str
    help: str
    #: The values that it can take. With none, it is a positive number.
    choices: tuple[str | bool | int, ...] = ()
    #: The `cause.kind` to report when two models differ in it.
    cause: str = "unknown"
    #: False if it only says how one library's class takes its input, so that other flavours ignore it.
    carried: bool = True
    #: An optional part. A model that has it leaves no choice, so the trait is then no assumption.
    without: str | None = None
    #: Users choose it freely, and no proof can see a wrong guess. If nothing states it, porter stops and asks.
    asked: bool = False
    #: For a number: 0 is allowed too, and means that the model has no such thing.
    may_be_zero: bool = False


@dataclass(frozen=True)
class Trim(Declared):
    """`--option OPTION=drop` removes the first entry along each of `dimensions` that has `length` entries."""

    option: str
    dimensions: tuple[str, ...]
    length: int
    help: str


@dataclass(frozen=True)
class Architecture(Declared):
    __pydantic_config__ = Declared.__pydantic_config__ | {"arbitrary_types_allowed": True}

    name: str
    summary: str
    #: Every layer of a size, optional ones included.
    layers: Callable[[Settings], Iterable[Layer]]
    #: Every probe of a size, in the order of execution.
    probes: Callable[[Settings], Iterable[Probe]]
    cases: Sequence[Case]
    #: The first flavour of each framework is that framework's default.
    flavours: Sequence[Flavour]
    #: The structures that a checkpoint can have. The first is that of the untrained sample.
    sizes: Sequence[Mapping[str, Any]] = field(default_factory=lambda: [{}])
    #: The dimensions of the untrained sample.
    dimensions: Mapping[str, int] = field(default_factory=dict)
    traits: Sequence[Trait] = ()
    trim: Trim | None = None
    #: The shortest side that it takes, if it takes images of any size. Otherwise they are resized.
    min_side: int | None = None
    #: (layer with its dimensions filled in, settings, numpy RandomState) -> untrained tensors by role
    sample: Callable[[Layer, Settings, Any], Mapping[str, Any]] | None = None
    #: Names a file that resembles the architecture but computes something else.
    lookalike: Callable[[Listing], str | None] | None = None
    #: The largest relative L2 error of a whole tensor. Without it, outputs must agree within float32 rounding.
    tolerance: float | None = None
    #: The settings that count repeated layers, and are read from the checkpoint. `sizes` gives the sample's.
    counts: tuple[str, ...] = ()
    #: What its models eat. Without it, images if a flavour has `preprocess`, and plain arrays if not.
    inputs: InputKind | None = None
    #: Says what is wrong with settings that do not go together, such as heads that do not divide the width.
    check: Callable[[Settings], str | None] | None = None
    #: A large model may be proven a module at a time: none uses another's weights without calling it.
    streams: bool = False
    #: (the size that the names gave, each canonical tensor's number of values) -> the size that those say it is
    measure: Callable[[Settings, Mapping[str, int]], Settings] | None = None
    #: A quick look at the names. If it says no, `inspect` and `port auto` spend no more time on the architecture.
    signs: Callable[[Listing], bool] | None = None
    #: For fields of a config such as `eos_token_id`: how that token may be spelled in a vocabulary.
    special_tokens: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def choose(self, name: str) -> list[Flavour]:
        """The flavour of this name, or those of this framework, the default first."""
        name = spellings.SYNONYMS.get(name.lower(), name.lower())
        found = [flavour for flavour in self.flavours if flavour.name == name]
        found = found or [flavour for flavour in self.flavours if flavour.framework == name]
        if found:
            return found
        names = [flavour.name for flavour in self.flavours]
        if name in spellings.FAMILIES:
            raise PorterError(f"{self.name} has no {name} flavour. Choose from: {', '.join(names)}")
        raise unknown(f"{self.name} flavour", name, dict.fromkeys([*names, *spellings.FAMILIES]))


def sample_flavour(architecture: Architecture, name: str | None) -> Flavour:
    """The flavour in which the untrained sample comes."""
    if name:
        return architecture.choose(name)[0]
    usual = [flavour for flavour in architecture.flavours if flavour.framework == spellings.FAMILIES[0]]
    return (usual or architecture.flavours)[0]


def counterparts(architecture: Architecture, source: Flavour) -> list[Flavour]:
    """Where a port goes if nobody says, the default first."""
    others = [flavour for flavour in architecture.flavours if flavour is not source]
    if source.gguf:
        return sorted(others, key=lambda flavour: flavour.rewritten) or [source]
    # A model in llama.cpp can no longer be trained or edited.
    others = [flavour for flavour in others if not flavour.gguf] or others
    return [flavour for flavour in others if flavour.framework != source.framework] or others or [source]
