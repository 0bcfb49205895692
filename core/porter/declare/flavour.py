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


@dataclass(frozen=True)
class Ranks(Declared):
    """How a flavour spreads each tensor over the files of a tensor-parallel checkpoint."""

    #: (the shapes in one file, the number of files) -> the axis of each split tensor. The others are in every file.
    axes: Callable[[Mapping[str, tuple[int, ...]], int], Mapping[str, int]]
    #: A number that the number of files must divide.
    most: Callable[[Settings], int]


@dataclass(frozen=True)
class Flavour(Declared):
    """One library's implementation of an architecture."""

    name: str
    #: "tf", "torch", or the name of a framework that a plugin registers.
    framework: str
    #: A module with `build(settings)`, as ".name" or a path, or such a function that needs no globals.
    #: It is None only for an exported graph, which needs no code.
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
