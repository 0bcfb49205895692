"""What a plugin declares: an architecture, and the flavours that implement it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from porter.errors import PorterError, unknown
from porter.mapping.rules import Declared, Rule

#: One model, in JSON values: its size, its optional parts, its dimensions, its traits and `preprocess`.
Settings = Mapping[str, Any]
View = Literal["", "relu", "softmax"]
FRAMEWORKS = ("tf", "torch")


@dataclass(frozen=True)
class Layer(Declared):
    name: str
    kind: str
    #: The canonical shape of each role. A string is a dimension that is read from the checkpoint.
    tensors: Mapping[str, tuple[int | str, ...]]
    #: The optional part that the layer belongs to. The setting of that name says whether it is present.
    part: str | None = None


@dataclass(frozen=True)
class Probe(Declared):
    """A point at which two running models must agree. Maps are compared with channels first."""

    name: str
    #: A reference must hold it, and it must depend on the input.
    output: bool = False
    part: str | None = None
    #: For one vector per sample, which some flavours keep as a 1×1 map: the name of its dimension.
    vector: str | None = None
    #: For an output with no weights of its own: the probe that a reference may hold instead.
    stand_in: str | None = None


@dataclass(frozen=True)
class Tap(Declared):
    """Where one flavour's model computes a probe."""

    probe: str
    #: A torch module, a Keras layer, or a TensorFlow operation or collection of one tensor.
    at: str
    #: The keys under which a reference may hold it, and what the library applies to it first.
    names: Mapping[str, View] = field(default_factory=dict)
    #: Take it from the model's outputs, at this position or key.
    output: int | str | None = None
    #: Take what `at` is given, not what it returns.
    before: bool = False
    #: For a module that inference skips: call `at` on the value of this probe.
    feed: str | None = None
    #: Tap this child of the torch module `at` instead.
    inside: str = ""
    #: For a fused layer: (which, of how many) equal parts of the last axis to take.
    chunk: tuple[int, int] | None = None

    @property
    def keys(self) -> Mapping[str, View]:
        return self.names or {self.at: ""}


@dataclass(frozen=True)
class Case(Declared):
    """An input on which ports are proven: images of a size, or whatever `make(random)` returns."""

    name: str
    size: tuple[int, int] | Callable[[Settings], tuple[int, int]] | None = None
    make: Callable[[Any], Any] | None = None

    def size_for(self, settings: Settings) -> tuple[int, int] | None:
        return self.size(settings) if callable(self.size) else self.size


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


@dataclass(frozen=True)
class Trim(Declared):
    """`--option OPTION=drop` removes the first entry along each of `dimensions` that has `length` entries."""

    option: str
    dimensions: tuple[str, ...]
    length: int
    help: str


@dataclass(frozen=True)
class Preprocess(Declared):
    """From pixels of 0..255: put the channels in this order, subtract `mean`, divide by `std`."""

    channels: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)

    def setting(self) -> dict[str, Any]:
        return {"channels": self.channels, "mean": list(self.mean), "std": list(self.std)}

    @staticmethod
    def stated(mean: Sequence[float] | None, std: Sequence[float] | None, scale: float = 255) -> dict[str, Any]:
        """What a config states by a mean and std for pixels of 0..1, ready to join other stated traits."""
        if mean is None or std is None:
            return {}
        mean, std = ([round(float(value) * scale, 6) for value in values] for values in (mean, std))
        return {"preprocess": {"channels": "rgb", "mean": mean, "std": std}}

    @staticmethod
    def of_processor(config: Mapping[str, Any] | None) -> dict[str, Any]:
        """The same, from the hub's preprocessor_config.json."""
        if not config:
            return {}
        scale = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        if not config.get("do_normalize", True):
            return Preprocess.stated([0] * 3, [1] * 3, scale)
        return Preprocess.stated(config.get("image_mean"), config.get("image_std"), scale)

    @staticmethod
    def to_processor(preprocess: Mapping[str, Any]) -> dict[str, Any] | None:
        """The keys for a preprocessor_config.json. None for BGR, which that file cannot express."""
        if preprocess["channels"] != "rgb":
            return None
        return {f"image_{key}": [round(value / 255, 9) for value in preprocess[key]] for key in ("mean", "std")}


@dataclass(frozen=True)
class Listing:
    """What a plugin's hooks may know about a checkpoint."""

    #: By the names that the model itself uses, where the file has them.
    shapes: Mapping[str, tuple[int, ...]]
    config: Mapping[str, Any] = field(default_factory=dict)
    #: What the user or a port record has stated.
    given: Mapping[str, Any] = field(default_factory=dict)
    #: Reads a tensor, for the few that state a trait.
    read: Callable[[str], Any] | None = None

    def keras_layers(self) -> dict[str, Mapping[str, Any]]:
        """Each layer's config by name, nested models' too. Empty unless the file stores a Keras config."""
        found, pending = dict[str, Mapping[str, Any]](), [self.config]
        while pending:
            config = pending.pop().get("config")
            inner = config.get("layers") if isinstance(config, dict) else config
            if isinstance(inner, list):
                pending += reversed(inner)
            elif isinstance(config, dict) and "name" in config:
                found[config["name"]] = config
        return found


@dataclass(frozen=True)
class Flavour(Declared):
    """One library's implementation of an architecture."""

    name: str
    framework: Literal["tf", "torch"]
    #: A module with `build(settings)`, as ".name" or a path, or such a function that needs no globals.
    model: str | Path | Callable[..., Any]
    rules: Sequence[Rule]
    taps: Callable[[Settings], Iterable[Tap]]
    #: The flavour's name for a layer, or several fields for the rules to use.
    names: Callable[[Layer, Settings], str | Mapping[str, str]] | None = None
    #: With `framework="tf"`: the module has `network(images, settings)`, for a TensorFlow 1 graph, not `build`.
    graph: bool = False
    #: The library cannot be imported, so the model code is the plugin's rewrite. The verdict says so.
    rewritten: bool = False
    #: The modules that the model code imports besides its framework, and the extra that installs them.
    requires: Mapping[str, str] = field(default_factory=dict)
    #: What the library's class computes with default arguments.
    traits: Mapping[str, Any] = field(default_factory=dict)
    #: Where its released weights differ from that.
    released: Mapping[str, Any] = field(default_factory=dict)
    #: What `build` can give only by patching the class: a trait, or one value of it as "trait=value".
    patches: tuple[str, ...] = ()
    #: How its released weights take images. None if the input is no image.
    preprocess: Preprocess | None = None
    #: The mean and std that its network applies to its own input, before the canonical one begins.
    inside: Callable[[Settings], Preprocess | None] | None = None
    #: Whether the library has this size, and the optional parts that it lacks.
    has: Callable[[Settings], bool] | None = None
    lacks: tuple[str, ...] = ()
    #: The format for each ending of an output's name, ahead of the usual ones. The first is the default.
    writes: Mapping[str, str] = field(default_factory=dict)
    #: For a library that loads folders: the text files to write beside `model.safetensors`.
    folder: Callable[[Settings], Mapping[str, str]] | None = None
    #: The name that a tensor has in such a folder, where the library's class uses another.
    saved_as: Callable[[str], str] | None = None
    #: New names for tensors that this library's files name in more than one way.
    standardise: Callable[[Listing], Mapping[str, str]] | None = None
    #: The traits that a file or its config states, or None if nothing says that it is of this flavour.
    stated: Callable[[Listing, Settings], Mapping[str, Any] | None] | None = None

    @property
    def runner(self) -> str:
        return "torch" if self.framework == "torch" else "graph" if self.graph else "keras"

    def offers(self, settings: Settings) -> bool:
        return self.has is None or self.has(settings)


@dataclass(frozen=True)
class Architecture(Declared):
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
    tolerance: float = 1e-4

    def choose(self, name: str) -> list[Flavour]:
        """The flavour of this name, or those of this framework, the default first."""
        name = {"tensorflow": "tf", "pytorch": "torch"}.get(name.lower(), name.lower())
        found = [flavour for flavour in self.flavours if flavour.name == name]
        found = found or [flavour for flavour in self.flavours if flavour.framework == name]
        if found:
            return found
        names = [flavour.name for flavour in self.flavours]
        if name in FRAMEWORKS:
            raise PorterError(f"{self.name} has no {name} flavour. Choose from: {', '.join(names)}")
        raise unknown(f"{self.name} flavour", name, dict.fromkeys([*names, *FRAMEWORKS]))


def sample_flavour(architecture: Architecture, name: str | None) -> Flavour:
    """The flavour in which the untrained sample comes."""
    in_tf = [one for one in architecture.flavours if one.framework == "tf"]
    return (architecture.choose(name) if name else in_tf or architecture.flavours)[0]


def counterparts(architecture: Architecture, source: Flavour) -> list[Flavour]:
    """Where a port goes if nobody says, the default first."""
    others = [flavour for flavour in architecture.flavours if flavour is not source]
    return [flavour for flavour in others if flavour.framework != source.framework] or others or [source]


@dataclass(frozen=True)
class Model:
    """One flavour of an architecture, with every setting decided."""

    architecture: Architecture
    flavour: Flavour
    settings: Settings

    def _has(self, part: str | None) -> bool:
        return part is None or bool(self.settings.get(part))

    def layers(self) -> list[Layer]:
        return [layer for layer in self.architecture.layers(self.settings) if self._has(layer.part)]

    def probes(self) -> list[Probe]:
        return [probe for probe in self.architecture.probes(self.settings) if self._has(probe.part)]

    def taps(self) -> dict[str, Tap]:
        taps = {tap.probe: tap for tap in self.flavour.taps(self.settings)}
        return {probe.name: taps[probe.name] for probe in self.probes() if probe.name in taps}

    def shape(self, sizes: tuple[int | str, ...]) -> tuple[int, ...]:
        return tuple(self.settings[size] if isinstance(size, str) else size for size in sizes)

    def changed(self, **settings: Any) -> "Model":
        return Model(self.architecture, self.flavour, {**self.settings, **settings})

    def __str__(self) -> str:
        size = [f"{key} {self.settings[key]}" for key in self.architecture.sizes[0]]
        return ", ".join([self.architecture.name, *size, self.flavour.name])
