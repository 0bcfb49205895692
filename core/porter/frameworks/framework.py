"""All that porter knows about one framework, as one object."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from porter.declare.conventions import Conventions
from porter.declare.flavour import Flavour
from porter.declare.probes import Tap
from porter.declare.source_code import renamed
from porter.formats.checkpoint import Checkpoint
from porter.frameworks import pieces
from porter.mapping.allowances import Allowances
from porter.running.runner import Runner
from porter.support.arrays import Inputs

if TYPE_CHECKING:
    from porter.network.reading import Needs, Reading
    from porter.running.streams import Streams

Reader = Callable[..., object]
#: The formats that any loader can read.
READERS: Mapping[str, Reader] = {
    "safetensors": pieces.read_safetensors,
    "npz": pieces.read_npz,
    "npy": pieces.read_npy,
    "pickle": pieces.read_pickle,
    "tf-bundle": pieces.read_tf_checkpoint,
}


@dataclass(frozen=True)
class LoaderCode:
    """Part of a function in a loader, and the definitions that must stand before it."""

    body: str
    helpers: Sequence[str] = ()


@dataclass(frozen=True)
class Structure:
    """How the structure that a file stores compares with that of a built model."""

    difference: str | None = None
    #: What the file has besides the network. They hold unless its own model is run and shows otherwise.
    notes: Sequence[str] = ()
    #: The file lists its layers with their arguments, so it leaves no trait for the user to give.
    layerwise: bool = False
    #: Layer by layer, argument by argument and end to end, but for the `view`.
    identical: bool = False
    #: The softmax or sigmoid in which the stored model ends.
    view: str = ""
    #: A difference after the last weights, for when the file's own model cannot be asked.
    other_end: str | None = None


@dataclass(frozen=True)
class Sketch:
    """What can be told of a model without running it."""

    #: Of its only input, with None for a free axis. Empty if unknown.
    input_shape: tuple[int | None, ...] = ()
    #: What each layer is, in words, by its name.
    layers: Mapping[str, str] = field(default_factory=dict)
    #: It brings images to that size itself.
    resizes: bool = False


@dataclass(frozen=True)
class Opening:
    """What the user says about a saved model, besides its path."""

    #: The tensors at which to cut a graph.
    start: Sequence[str] = ()
    end: Sequence[str] = ()
    #: For a file that holds only the architecture.
    weights: Path | None = None
    #: For translation, which may also repair or rebuild the model: the user's own objects, by their names in the file.
    layers: Mapping[str, object] | None = None


class Framework:
    """A plugin's subclass gives `conventions`, `owns`, `runner` and `fill`. Its module must import no framework."""

    conventions: Conventions
    #: What a verdict calls it, if not its name.
    title = ""
    #: The modules that must be installed, each with porter's extra for it, or "".
    requires: Mapping[str, str] = MappingProxyType({})
    #: The format for each ending of an output's name. The first is the default.
    writes: Mapping[str, str] = MappingProxyType({".safetensors": "safetensors"})

    #: What `Flavour.framework` says, if not its name.
    family = ""
    #: The modules that only some of its models need.
    may_use: tuple[str, ...] = ()
    #: Set in a worker before it starts.
    environment: Mapping[str, str] = MappingProxyType({})
    #: The variables of `environment` that keep the user's values where the user's own class runs.
    left_to_user: tuple[str, ...] = ()
    readers: Mapping[str, Reader] = READERS
    #: The formats that `Runner.save` writes.
    saves: tuple[str, ...] = ()
    #: For the user's own class: the formats that hold weights alone. None if it has no classes.
    writes_weights: Mapping[str, str] | None = MappingProxyType({})
    #: Its files keep tensors under other names than its models do.
    renames_in_files = False
    #: What `Runner.export` needs installed. None if it cannot export.
    exports_with: Mapping[str, str] | None = None
    #: A function's body that builds a model from `Runner.config`, as {config}, and the user's classes, as {objects}.
    from_config = ""

    @property
    def name(self) -> str:
        return self.conventions.name

    def owns(self, model: object) -> bool:
        raise NotImplementedError

    def runner(self, model: Any) -> Runner:
        raise NotImplementedError

    def runner_with_weights(self, model: Any) -> Runner | None:
        """A runner whose weights `match` and `load_into` can pair by name, or None if the model has none such."""
        return self.runner(model)

    def surviving_taps(self, taps: Mapping[str, Tap], runner: Runner) -> Mapping[str, Tap]:
        """The taps that a loaded model still has. Only an exporter's optimiser removes any."""
        return taps

    @property
    def can_stream(self) -> bool:
        return type(self).streamed_runner is not Framework.streamed_runner

    def streamed_runner(self, build: Callable[[], Any], streams: "Streams") -> Runner:
        """Run the model that `build` gives so that it reads each weight only when it needs it."""
        raise NotImplementedError

    def holds_model(self, path: Path) -> bool:
        """Whether a file or folder holds a whole model of its own, and not only weights. Imports no framework."""
        return False

    def open_model(self, path: Path, opening: Opening) -> object:
        """Open the model that a file holds, for inference. Refuse a file whose own code would have to run."""
        raise NotImplementedError

    def readings(self, model: Any, needs: "Needs") -> Iterator["Reading"]:
        """The model as a network to translate, the most readable first. Empty if its models cannot be read."""
        return iter(())

    @staticmethod
    def fill(model: Any, weights: Any) -> Any:
        """Give a new model all its weights, and return it. Its source is copied into loaders."""
        raise NotImplementedError

    def saves_as(self, path: Path) -> bool:
        """Whether only its own library can write a file of this name."""
        return any(path.name.endswith(ending) and name in self.saves for ending, name in self.writes.items())

    def loaded_runner(self, model: Any) -> Runner:
        """The runner for what a loader's `load` returns."""
        return self.runner(model)

    def weight_name(self, stored: str) -> str:
        """What its runner calls the tensor that a key map calls `stored`."""
        return stored

    def allowances(self, model: Any) -> Allowances:
        """Where the model's own library lets a file differ from it."""
        return Allowances()

    def definitions(self) -> list[str]:
        """What each of its loaders defines after the model code."""
        return [renamed(self.fill, "_fill")]

    def definitions_for_own_class(self) -> list[str]:
        return self.definitions()

    def loading(self, format_name: str) -> LoaderCode:
        """The body of a loader's `load`, which has the weights' `path`."""
        return LoaderCode("return _fill(build(SETTINGS), _read(path))", [renamed(self.readers[format_name], "_read")])

    def returning(self, array: str) -> str:
        """The end of a loader's `preprocess`, given the expression for a numpy array."""
        return f"return {array}"

    def structure(
        self, stored: Mapping[str, object], built: Runner, real_names: Mapping[str, str], label: str
    ) -> Structure:
        """Compare a file's stored config with a built model. `real_names` gives the file's name for each tensor."""
        return Structure()

    def weighted_structure(
        self, stored: Mapping[str, object], built: Runner, real_names: Mapping[str, str]
    ) -> Structure:
        """Compare as `structure` does, but only the layers with weights."""
        return Structure()

    def sketch(self, model: Any) -> Sketch:
        return Sketch()

    def settings_in(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """What a file's own model suggests in place of a flavour's defaults. Imports no framework."""
        return {}

    def environment_for(self, *, own_class: bool) -> dict[str, str]:
        return {
            name: value for name, value in self.environment.items() if not (own_class and name in self.left_to_user)
        }

    def forget_names(self) -> None:
        """Make the next model's unnamed layers get the names that they would in a fresh process."""

    def building(self, example: Inputs) -> str:
        """The body of a plugin's `build`, around the user's `_factory`."""
        return "return _factory()"


def framework_of(flavour: Flavour) -> Framework:
    framework: Framework = flavour._framework
    return framework


def needs(flavour: Flavour) -> dict[str, str]:
    """The modules that a flavour runs on, and their extras."""
    return {**framework_of(flavour).requires, **flavour.requires}


def inherits(model: object, library: str, name: str) -> bool:
    """`isinstance`, without importing the library."""
    return any((kind.__module__.partition(".")[0], kind.__name__) == (library, name) for kind in type(model).__mro__)
