"""One library's implementation of an architecture."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from porter.declare import spellings
from porter.declare.conventions import Conventions
from porter.declare.layers import Layer, Settings
from porter.declare.listing import Listing
from porter.declare.preprocess import Preprocess
from porter.declare.probes import Tap
from porter.declare.rules import Declared, Rule
from porter.formats.stacks import Stack


@dataclass(frozen=True)
class Ranks(Declared):
    """How a flavour spreads each tensor over the files of a tensor-parallel checkpoint."""

    #: (the shapes in one file, the number of files) -> the axis of each split tensor. The others are in every file.
    axes: Callable[[Mapping[str, tuple[int, ...]], int], Mapping[str, int]]
    #: A number that the number of files must divide.
    most: Callable[[Settings], int]


@dataclass(frozen=True)
class GgufKeys(Declared):
    """What llama.cpp must be told about a model, and what it does not compute whatever it is told."""

    #: llama.cpp's name for the architecture.
    architecture: str
    #: The keys for a model, without that name before them.
    values: Callable[[Settings], Mapping[str, Any]]
    #: The settings that are numbers of tokens, past which the model computes something else.
    limits: Callable[[Settings], Mapping[str, int]]
    #: The traits for which llama.cpp has another value than these settings, each with that value.
    departures: Callable[[Settings], Mapping[str, Any]]
    #: The changes after which the model makes no choice that rounding could tip, such as that of its experts.
    without_choices: Callable[[Settings], Mapping[str, Any]]

    def of(self, settings: Settings) -> dict[str, Any]:
        return {f"{self.architecture}.{key}": value for key, value in self.values(settings).items()}


@dataclass(frozen=True)
class Flavour(Declared):
    """One library's implementation of an architecture."""

    name: str
    #: "tf", "torch", or the name of a framework that a plugin registers.
    framework: str
    #: A module with `build(settings)`, as ".name" or a path, or such a function that needs no globals.
    #: It is None only for an exported graph or a GGUF file, which need no code.
    model: str | Path | Callable[..., Any] | None
    rules: Sequence[Rule]
    taps: Callable[[Settings], Iterable[Tap]]
    #: The flavour's name for a layer, or several fields for the rules to use.
    names: Callable[[Layer, Settings], str | Mapping[str, str]] | None = None
    _: KW_ONLY

    # How its model runs.
    #: With `framework="tf"`: the module has `network(images, settings)`, for a TensorFlow 1 graph, not `build`.
    graph: bool = False
    #: With `framework="tf"`: the module has `network(model, ...)`, which runs eagerly on weights that it asks for.
    eager: bool = False
    #: The library cannot be imported, so the model code is the plugin's rewrite. The verdict says so.
    rewritten: bool = False
    #: The modules that the model code imports besides its framework, and the extra that installs them.
    requires: Mapping[str, str] = field(default_factory=dict)
    #: Plain values that are defined under these names before the model code.
    constants: Mapping[str, Any] = field(default_factory=dict)
    #: What its model calls each input, where that is not the architecture's name for it.
    input_names: Mapping[str, str] = field(default_factory=dict)
    #: (its model without the top, images) -> the last feature map. With it, it can be a fine-tuned model's backbone.
    feature_map: Callable[[Any, Any], Any] | None = None

    # What its class computes.
    #: What the library's class computes with default arguments.
    traits: Mapping[str, Any] = field(default_factory=dict)
    #: The stock class's traits for a model of these sizes, where they are not `traits`.
    defaults: Callable[[Settings], Mapping[str, Any]] | None = None
    #: Where its released weights differ from that.
    released: Mapping[str, Any] = field(default_factory=dict)
    #: The traits to assume for a model of these sizes where nothing states them, if they are not always `released`.
    assumes: Callable[[Settings], Mapping[str, Any]] | None = None
    #: What `build` can give only by patching the class: a trait, or one value of it as "trait=value".
    patches: tuple[str, ...] = ()
    #: How its released weights take images. None if the input is no image.
    preprocess: Preprocess | None = None
    #: The mean and std that its network applies to its own input, before the canonical one begins.
    inside: Callable[[Settings], Preprocess | None] | None = None
    #: Whether the library has this size, and the optional parts that it lacks.
    has: Callable[[Settings], bool] | None = None
    lacks: tuple[str, ...] = ()
    #: Why its library cannot compute a model with these settings, if it cannot.
    cannot: Callable[[Settings], str | None] | None = None
    #: The optional parts that its class for these settings has no place for. They are dropped.
    omits: Callable[[Settings], Iterable[str]] | None = None

    # How its files are read.
    #: New names for tensors that this library's files name in more than one way.
    standardise: Callable[[Listing], Mapping[str, str]] | None = None
    #: The traits that a file or its config states, or None if nothing says that it is of this flavour.
    stated: Callable[[Listing, Settings], Mapping[str, Any] | None] | None = None
    #: Its library's versions spell the steps without weights differently, so only running a file can check those.
    varies: bool = False
    ranks: Ranks | None = None
    #: The tensors that its class holds as one, and its folders expert by expert.
    stacks: tuple[Stack, ...] = ()

    # How its files are written.
    #: The format for each ending of an output's name, ahead of the usual ones. The first is the default.
    writes: Mapping[str, str] = field(default_factory=dict)
    #: For a library that loads folders: the text files to write beside `model.safetensors`.
    folder: Callable[[Settings], Mapping[str, str]] | None = None
    #: What the weights are called in its folder.
    saved_in: str = "model.safetensors"
    #: The name that a tensor has in such a folder, where the library's class uses another.
    saved_as: Callable[[str], str] | None = None
    #: The files that go along from the source's folder to its own, each with the names that the source may use.
    carries: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Its class is built from the config in its folder, which holds every trait but the `patches`.
    configured: bool = False

    #: For llama.cpp, which builds the model from the keys of its file.
    gguf: GgufKeys | None = None

    #: The Framework object. The registry sets it.
    _framework: Any = field(default=None, repr=False, compare=False)

    @property
    def runner(self) -> str:
        """The name under which its framework is registered."""
        if self.eager:
            return spellings.EAGER
        return spellings.REGISTERED_AS.get((self.framework, self.graph), self.framework)

    def offers(self, settings: Settings) -> bool:
        return self.has is None or self.has(settings)


def stock_traits(flavour: Flavour, settings: Settings) -> dict[str, Any]:
    """What its class computes with default arguments."""
    return {**flavour.traits, **(flavour.defaults(settings) if flavour.defaults else {})}


def patched(flavour: Flavour, traits: Settings) -> dict[str, Any]:
    """Those of these values that `build` can give only by a patch."""
    return {name: value for name, value in traits.items() if {name, f"{name}={value}"} & {*flavour.patches}}


def conventions_of(flavour: Flavour) -> Conventions:
    if flavour._framework is None:  # a key map can be expanded before its plugin is registered
        return Conventions(flavour.runner)
    conventions: Conventions = flavour._framework.conventions
    return conventions
