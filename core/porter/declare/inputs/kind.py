"""The base class of the kinds of input, and the kind for plain arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from porter.declare.cases import Case
from porter.declare.inputs.batch import Batch
from porter.declare.inputs.reading import Samples, regrouped
from porter.declare.inputs.space import InputSpace
from porter.support.arrays import Array, Inputs, each, listed
from porter.support.errors import PorterError, some

if TYPE_CHECKING:
    from porter.declare.model import Model

#: Every probe of a batch is held in memory.
BATCH_SIZE = 4
#: A reference's key for a model's only input.
ONLY_INPUT = "input"


@dataclass(frozen=True)
class Preprocessing:
    """A loader's `preprocess` function."""

    #: What the examples call its argument.
    argument: str
    #: What it takes, for the loader's docstring.
    takes: str
    summary: str
    #: An expression in `images` that gives an array.
    expression: str
    #: The code that the expression needs.
    helpers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Packed:
    """A case as a zoo entry's reference stores it."""

    batch: Batch
    arrays: Mapping[str, Array]
    #: If the arrays are only a tile: the size to repeat it to.
    size: tuple[int, int] | None = None


class InputKind:
    """It makes cases, takes the user's inputs, knows their layout, and writes `preprocess`."""

    def names(self, model: "Model") -> tuple[str, ...]:
        """The architecture's names for its inputs. Empty if it has only one."""
        return ()

    def own_names(self, model: "Model") -> tuple[str, ...]:
        return tuple(model.flavour.input_names.get(name, name) for name in self.names(model))

    def only_name(self) -> str:
        """What a reference may also call a model's only input."""
        return ONLY_INPUT

    def can_make(self, case: Case) -> bool:
        return True

    def case(self, model: "Model", case: Case, seed: int = 0) -> Batch:
        assert case.make
        made = case.make(np.random.RandomState(seed))
        if isinstance(made, Mapping):
            return Batch(case.name, {name: np.asarray(values) for name, values in made.items()})
        return Batch(case.name, np.asarray(made))

    def batches(self, model: "Model", given: Iterable[Samples]) -> Iterator[Batch]:
        """Group the user's inputs, which are in the layout of the flavour's model, into canonical batches."""
        for samples in regrouped(given, lambda _: BATCH_SIZE):
            if samples.are_images:
                raise PorterError(f"{model} takes no images, and {samples.label} is one. Give a .npy or .npz file.")
            yield Batch("input", self.from_fed(model, samples.inputs, samples.label), samples.names)

    def space(self, model: "Model") -> InputSpace | None:
        """Which canonical shapes the architecture takes, or None if only its model can tell."""
        return None

    def carried_over(self, source: "Model", target: "Model", inputs: Inputs) -> Inputs:
        """What the target's preprocessing makes of the data from which the source's made these inputs."""
        return inputs

    def to_fed(self, model: "Model", inputs: Inputs) -> Inputs:
        """Turn canonical inputs into those that the flavour's model takes."""
        fed = each(lambda values: np.asarray(model.in_own_layout(values), order="C"), inputs)
        if isinstance(fed, Mapping):
            return {model.flavour.input_names.get(name, name): values for name, values in fed.items()}
        return fed

    def fits(self, model: "Model", shape: tuple[int, ...]) -> bool:
        """Whether an input of this shape is in the flavour's layout."""
        return True

    def from_fed(self, model: "Model", fed: Inputs, label: str) -> Inputs:
        """Reverse `to_fed` for inputs that come from a file, and check them."""
        fed = self._by_name(model, fed, label)
        for values in listed(fed):
            if not values.size:
                raise PorterError(f"{label} has the shape {values.shape}, and so holds no sample.")
            if not np.isfinite(values).all():
                raise PorterError(f"{label} holds NaN or infinity. Give finite values.")
        return each(lambda values: model.in_canonical_layout(_narrowed(values)), fed)

    def _by_name(self, model: "Model", fed: Inputs, label: str) -> Inputs:
        names, own_names = self.names(model), self.own_names(model)
        if not names:
            if isinstance(fed, np.ndarray):
                return fed
            held = some(list(fed)) if isinstance(fed, Mapping) else f"{len(fed)} arrays"
            raise PorterError(f"{label} holds {held}. Save one array, or name the one to use `{ONLY_INPUT}`.")
        if isinstance(fed, Mapping):
            for spelling in (own_names, names):
                if all(name in fed for name in spelling):
                    return {name: fed[key] for name, key in zip(names, spelling, strict=True)}
        elif len(listed(fed)) == len(names):
            return dict(zip(names, listed(fed), strict=True))
        raise PorterError(f"{model} takes {', '.join(own_names)}. Save each under its name in {label}, with np.savez.")

    def pack(self, model: "Model", case: Case, number: int) -> Packed:
        batch = self.case(model, case, seed=number)
        if isinstance(batch.inputs, Mapping):
            return Packed(batch, {f"input{number}.{name}": values for name, values in batch.inputs.items()})
        return Packed(batch, {f"input{number}": listed(batch.inputs)[0]})

    def unpack(
        self, model: "Model", name: str, number: int, size: tuple[int, int] | None, arrays: Mapping[str, Array]
    ) -> Batch:
        if names := self.names(model):
            return Batch(name, {key: arrays[f"input{number}.{key}"] for key in names})
        return Batch(name, arrays[f"input{number}"])

    def slips(self) -> list[tuple[str, Callable[[Array], Array]]]:
        """The usual mistakes in feeding it: what to say if a change to the canonical input mends a port."""
        return []

    def preprocessing(self, model: "Model") -> Preprocessing | None:
        """Describe the loader's `preprocess`, or give None if it has none."""
        return None

    def described(self, model: "Model") -> str | None:
        """What `preprocess` does, for the verdict."""
        return None


def _narrowed(values: Array) -> Array:
    return values.astype(np.float32) if values.dtype.kind == "f" else values


class Arrays(InputKind):
    def names(self, model: "Model") -> tuple[str, ...]:
        inputs = self.case(model, model.architecture.cases[0]).inputs
        return tuple(inputs) if isinstance(inputs, Mapping) else ()

    def can_make(self, case: Case) -> bool:
        return case.make is not None

    def preprocessing(self, model: "Model") -> Preprocessing | None:
        if self.names(model):
            return None
        summary = "The plugin declares no preprocessing, so the input passes unchanged."
        return Preprocessing("x", "in this model's own layout and scale", summary, "np.asarray(images)")
