"""What a translation asks of a framework, and what it gets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from porter.network.sizes import Free, new_length
from porter.network.steps import Network, Sizes, Step
from porter.support.arrays import Array

Example = Mapping[str, Array] | Sequence[Array] | None


@dataclass
class Reading:
    """One way to read a model as a network."""

    network: Network
    #: For each input, the shape to feed. It may fix sizes that the network leaves open.
    shapes: Sequence[Sizes]
    #: For each output, its position among those that the source's runner returns.
    places: Sequence[int]
    output_names: Sequence[str]
    #: Whether the source declares no input shapes, so that it may accept others.
    is_shapeless: bool = field(default=False, kw_only=True)
    #: For each input, what the source calls its axes. Those of one name are fed the same length.
    axis_names: Sequence[Sequence[str]] = field(default=(), kw_only=True)
    #: The least and the greatest value of the inputs that the source stores as integers, by their places.
    ranges: Mapping[int, tuple[float, float]] = field(default_factory=dict, kw_only=True)
    #: Whether the source takes its inputs by name.
    named: bool = False
    #: Takes the inputs and each output's gradient. Returns the gradients of inputs and weights, by edge name.
    #: None if the source's library takes no gradients.
    gradients: Callable[[Sequence[Array], Sequence[Array]], Mapping[str, Array] | None] | None = None
    #: If the oracle is a rebuild instead of the file's own model, the reason.
    rebuilt: str = ""
    assumptions: Sequence[str] = ()
    #: What only training uses and is not carried over, with the layers that have it.
    left_behind: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Whether the source was saved for one sample, and is read for any number. Only a proof can confirm that.
    frees_batch: bool = False
    #: Whether its images have torch's layout already, if they are images at all.
    keeps_layout: bool = False
    #: What to judge the translation by, if not the whole model: the part that was read, or a runner for it.
    oracle: Any = None
    #: For a source that rounds, the `Expansion` of the oracle's runner. The network was read from that.
    expansion: Any = None
    #: What is needed to turn the source's strings into the network's inputs, by the name of each layer that did.
    vocabularies: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Needs:
    """What a translation tells the framework that reads a model."""

    #: The kinds of step for which a plugin has a translator. Those are left in their library's terms.
    kinds: frozenset[str] = frozenset()
    accepts: Callable[[Step], bool] = lambda _: False
    #: The user's inputs, by name or by position, for a model that does not declare its own.
    example: Example = None


def for_any_batch_first(shapes: Sequence[Sizes], read: Callable[[Free | None], Reading]) -> Iterator[Reading]:
    """Read a graph as it is. If its inputs have the shapes of one sample, first read it for any number."""
    if shapes and all(len(shape) > 1 and shape[0] == 1 for shape in shapes):
        batch = new_length()
        reading = read(batch)
        if all(edge.axes[:1] == (batch,) for edge in reading.network.outputs):
            yield replace(reading, frees_batch=True)
    yield read(None)
