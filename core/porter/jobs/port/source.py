"""A checkpoint that has been recognised as one model."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from porter.catalogue import record as records
from porter.catalogue.files import PathLike
from porter.declare.flavour import Flavour, stock_traits
from porter.declare.inputs import text
from porter.declare.inputs.images import in_words
from porter.declare.model import Model
from porter.declare.spellings import spelled
from porter.formats import hashes
from porter.formats.checkpoint import Array, Checkpoint, Tensor
from porter.frameworks.builtin import FRAMEWORKS
from porter.frameworks.framework import Framework, framework_of
from porter.jobs.port import stock
from porter.mapping.plan import Plan, retarget
from porter.mapping.table import expand
from porter.mapping.ties import check_ties
from porter.support.errors import NeedsArguments, PorterError

if TYPE_CHECKING:
    from porter.jobs.port.adapter import Adapter
    from porter.proof.hosted import Hosted


class OtherNetwork(PorterError):
    """The file has a flavour's tensors, but its own model computes something else."""


class NotWhole(NeedsArguments):
    """The file's own model computes more than the flavour's, or may do so and cannot be run."""


@dataclass
class Source:
    """A checkpoint that a plugin's model code can run."""

    #: Whether what it computes is worth keeping in the cache.
    is_cacheable: ClassVar[bool] = True

    label: str
    checkpoint: Checkpoint
    model: Model
    #: The file's own name for each of the flavour's tensors.
    stored: dict[str, str]
    dropped: dict[str, str] = field(default_factory=dict)
    #: The settings that nothing stated, `preprocess` among them.
    assumed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    record: records.Record | None = None
    untrained: bool = False
    #: What was assumed besides the settings.
    guesses: list[str] = field(default_factory=list)
    #: The user chose among the file's tensors, so its own model may compute with others.
    is_part: bool = False
    #: The traits that an option or a record gave otherwise than the file's config implies.
    overruled: list[str] = field(default_factory=list)
    #: The axis along which the shards of each tensor were joined.
    axes: Mapping[str, int] = field(default_factory=dict)
    #: The assumed traits that the user must state, since users choose them freely.
    unstated: list[str] = field(default_factory=list)
    #: A LoRA adapter, which is merged into `checkpoint`.
    adapter: "Adapter | None" = None
    #: The globs of what the user named to leave behind.
    leaves: tuple[str, ...] = ()
    #: That of a sentence encoder whose port is to give its embedding.
    sentence_folder: Path | None = None

    def with_tokenizer(self, inputs: PathLike | None) -> PathLike | None:
        """If the inputs are a text file, tell it where these weights lie."""
        return text.file_of(inputs, *(file.parent for file in self.checkpoint.files[:1])) or inputs

    def read(self, name: str) -> Array:
        return self.checkpoint[self.stored[name]]

    def weights(self) -> Iterator[tuple[str, Array]]:
        """The tensors as the flavour's own model takes them. They do not pass through its key map."""
        table = expand(self.model)
        check_ties(self.model, table, self.read, self.stored)
        for name, first in ({name: name for name in table.rows} | table.aliases).items():
            shape = table.rows[first].shapes(self.model)[0]
            yield name, self.read(first).astype(np.float32, copy=False).reshape(shape)
        yield from ((name, np.zeros((), np.int64)) for name in table.counters)
        yield from table.derived_values(self.model.settings).items()

    def plan(self, target: Model) -> Plan:
        return Plan(self.model, target, self.read, self.stored, self.dropped)

    def plan_if_possible(self, flavour: Flavour, *, trim: bool) -> Plan | None:
        """A checkpoint that was ported by hand need not be one that porter could have made."""
        try:
            return self.plan(retarget(self.model, flavour, trim=trim))
        except PorterError:
            return None

    def fill(self, hosted: "Hosted") -> None:
        """Give a worker these weights, or tell it where to find them."""
        from porter.jobs.port import streaming

        adapter = self.adapter
        # To prove a merge, the source runs with its adapter beside the weights, as it was trained.
        unmerged = replace(self, checkpoint=adapter.base) if adapter else self
        if streaming.is_wanted(self.model, self.checkpoint.format) and not (adapter and adapter.replaces_tensors):
            hosted.stream(streaming.of_source(unmerged), streaming.own_folder(self))
        else:
            hosted.build(unmerged.weights())
        if adapter:
            hosted.adapt({name: adapter.updates[own] for name, own in self.stored.items() if own in adapter.updates})

    def require_stated(self) -> None:
        """Ask for what would otherwise be guessed. A wrong guess would be wrong on both sides of the proof."""
        if not self.unstated:
            return
        traits = [trait for trait in self.model.architecture.traits if trait.name in self.unstated]
        options = [("--option", f"{trait.name}={spelled(self.model.settings[trait.name])}") for trait in traits]
        listed = "".join(f"\n  {trait.name}: {trait.help}" for trait in traits)
        raise NeedsArguments(
            f"neither the tensors of {self.label} nor a config beside it state these, which change its outputs:{listed}"
            "\nCopy its config beside it, or state them. If these likeliest values are right",
            [word for option in options for word in option],
        )

    def own_model(self) -> tuple[Framework, Path] | None:
        """If the file holds a whole model besides the weights: the framework that opens it, and the path to open."""
        if not self.checkpoint.files:
            return None
        own, path = framework_of(self.model.flavour), self.checkpoint.path
        relatives = [
            other for other in FRAMEWORKS if own.family and other.family == own.family and other.name != own.name
        ]
        # A SavedModel's weights lie in a folder of their own.
        paths = [path, path.parent.parent] if path.parent.name == "variables" else [path]
        found = ((framework, path) for framework in [own, *relatives] for path in paths if framework.holds_model(path))
        return next(found, None)

    def code(self) -> str:
        """Whose code runs these weights, for the verdict."""
        flavour = self.model.flavour
        framework = framework_of(flavour)
        if flavour.rewritten:
            return f"{flavour.name}'s model as the plugin rewrote it in {framework.title or framework.name}"
        return f"{flavour.name}'s own class, built by the plugin"

    def description(self) -> str:
        """What a port is judged against when no model of the file's own is run."""
        if self.adapter:
            return f"{self.code()}, running the adapter beside the base weights"
        return f"{self.code()}, since the source holds only weights"

    def stated_preprocessing(self) -> Mapping[str, Any] | None:
        """How its config, its record or the user says that images are fed. None if that is only assumed."""
        return None if "preprocess" in self.assumed else self.model.settings["preprocess"]

    def how_it_ran(self) -> str:
        """Say in which class a verification runs this checkpoint."""
        flavour, settings = self.model.flavour, self.model.settings
        if flavour.configured and not stock.departures(self.model).patches:
            return f"{self.label} ran in the {flavour.name} class, with the settings that its config states."
        if self.record:
            record = self.record.path.name
            return f"{self.label} ran in the {flavour.name} class, with the settings in its record, {record}."
        changed = [name for name in flavour.traits if settings[name] != stock_traits(flavour, settings)[name]]
        but = f", except for {' and '.join(changed)} as its config or --option states" if changed else ""
        return f"{self.label} has no record, so it ran in the {flavour.name} class with its default settings{but}."

    @cached_property
    def sha256(self) -> str:
        return hashes.of_checkpoint(self.checkpoint)

    def assumptions(self, confirmed: Collection[str] = ()) -> list[str]:
        """What was assumed, in words, leaving out the traits that a reference has `confirmed`."""
        settings, found = self.model.settings, []
        for trait in self.model.architecture.traits:
            if trait.name in self.assumed and trait.name not in confirmed:
                others = [spelled(choice) for choice in trait.choices if choice != settings[trait.name]]
                change = f"--option {trait.name}={'|'.join(others) or 'NUMBER'}"
                found.append(f"{trait.name}={spelled(settings[trait.name])} ({trait.help}); if not, give {change}")
        found += self.guesses
        if "preprocess" in self.assumed:
            preprocess = settings["preprocess"]
            as_options = " ".join(f"--option {key}={spelled(preprocess[key])}" for key in ("channels", "mean", "std"))
            found.append(f"trained on {in_words(preprocess)}; if not, change the values in {as_options}")
        return found


class GgufSource(Source):
    """A model that llama.cpp builds from the keys of its own file."""

    # llama.cpp is no Python code, so the cache would not notice an upgrade.
    is_cacheable = False

    def fill(self, hosted: "Hosted") -> None:
        if self.checkpoint.stands_alone:
            hosted.open(self.checkpoint.path)
            return
        from porter.frameworks.llama_cpp import writing

        tensors = {name: Tensor.of(values) for name, values in self.weights() if name not in expand(self.model).aliases}
        writing.write(hosted.scratch / "source.gguf", self.model, tensors)
        hosted.open(hosted.scratch / "source.gguf")

    def own_model(self) -> None:
        return None

    def description(self) -> str:
        return "the GGUF file itself, in llama.cpp and in float32"


def note_for(model: Model, assumed: list[str]) -> str:
    """What goes inside the weights file, so that its traits outlive the record."""
    names = {"architecture": model.architecture.name, "flavour": model.flavour.name}
    return json.dumps({"version": records.VERSION, **names, "settings": model.settings, "assumed": assumed})
