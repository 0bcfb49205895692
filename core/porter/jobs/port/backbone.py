"""Find a known network among a Keras model's steps, and put the library's class in its place."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from glob import escape

from porter.catalogue import identifying
from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.model import Model
from porter.declare.source_code import literal, with_what_it_uses
from porter.formats.checkpoint import Checkpoint, Tensor
from porter.frameworks.compose import model_code
from porter.jobs.port import recognition
from porter.jobs.port.options import Options
from porter.jobs.port.source import Source
from porter.mapping.plan import retarget
from porter.network.operators.arithmetic import Pointwise
from porter.network.operators.arrangement import Concatenate, Pad
from porter.network.operators.layers import BatchNorm, Convolution, LibraryClass, Pool, Window
from porter.network.steps import Edge, Network, Owner, Step, free_edges, needed, users
from porter.support.errors import PorterError, some

#: The steps without weights in which a backbone may end.
_JOINING = tuple(map(Pointwise, ("add", "multiply", "divide", "relu6")))
_ACTIVATING = tuple(map(Pointwise, ("relu", "silu", "gelu", "hard_swish")))
_IMAGE_RANK = 4


class NotAlone(PorterError):
    """The backbone cannot be cut out of the model as one piece."""


def _weights(step: Step) -> list[Edge]:
    own = [*step.weights.values(), *(edge for edge in step.operands if edge.is_weight)]
    return [original for edge in own for original in edge.originals()]


def _home(weighted: Sequence[Step]) -> Sequence[Owner]:
    """The nested models that the backbone lies in, the outermost first."""
    return min((step.owners for step in weighted), key=len)


@dataclass
class Graft:
    """Call it with a network. Afterwards it has the `target` that took the backbone's place."""

    architecture: Architecture
    flavour: Flavour
    label: str
    #: Its config states the backbone's traits.
    file: Checkpoint
    options: Options
    target: Model | None = None

    def __call__(self, network: Network) -> Network:
        source = self._source(network)
        own = set(source.stored.values())
        weighted = [step for step in network.steps if any(edge.name in own for edge in _weights(step))]
        inside = _between(network, weighted)
        given, result = self._ends(network, inside)
        model = source.model
        if "pooling" in model.settings and len(result.shape) == _IMAGE_RANK:
            model = model.changed(pooling="none")
        plan = replace(source, model=model).plan(retarget(model, self.flavour))
        self.target = plan.target
        operator = LibraryClass(_code(plan.target), {name: plan.tensor(name) for name in plan.shapes()}, [])
        step = Step(operator, "backbone", [given], [result])
        operator.left_behind.extend(_carry_training(step, weighted))
        result.label = "features"
        kept = [other for other in network.steps if other not in inside]
        # `.backbone` lies in the outermost class, so the models that held it are opened up.
        home = _home(weighted)
        for other in kept:
            other.owners = tuple(owner for owner in other.owners if owner not in home)
        return replace(network, steps=needed([*kept, step], network.outputs))

    def _source(self, network: Network) -> Source:
        """The live model's weights, so that Keras itself has said which layer has which. A top is the user's own."""
        edges = [edge for step in network.steps for edge in _weights(step) if edge.values is not None]
        checkpoint = Checkpoint({edge.name: Tensor.of(edge.values) for edge in edges if edge.values is not None})
        checkpoint.config, checkpoint.path = self.file.config, self.file.path
        held = [
            likeness.found
            for likeness in identifying.of_architecture(self.architecture, checkpoint)
            if likeness.found.has_body
        ]
        if not held:
            raise NotAlone(f"not all of {self.architecture.name}'s layers reach its outputs")
        best = held[0]
        leave = [escape(name) for name in (*best.optional, *best.unused)]
        choices = replace(self.options.choices, prefix=best.prefix, leave=("*", *leave))
        options = replace(self.options, choices=choices)
        return recognition.recognised(self.architecture, checkpoint, self.label, best.model.flavour.name, options)

    def _ends(self, network: Network, inside: Collection[Step]) -> tuple[Edge, Edge]:
        outside = [step for step in network.steps if step not in inside]
        wanted = {*network.outputs, *(edge for step in outside for edge in step.sources)}
        given = free_edges([step for step in network.steps if step in inside])
        results = [edge for step in network.steps if step in inside for edge in step.outputs if edge in wanted]
        if len(given) != 1:
            raise NotAlone(f"its {self.architecture.name} is called more than once")
        if len(results) != 1:
            names = some([edge.label or edge.name for edge in results], 3)
            raise NotAlone(f"it takes several of its {self.architecture.name}'s maps ({names})")
        return given[0], results[0]


def _between(network: Network, weighted: Sequence[Step]) -> set[Step]:
    """The steps from the backbone's first padding to its last map."""
    readers, own = users(network.steps), set(weighted)
    upstream = needed(network.steps, [edge for step in weighted for edge in step.outputs])
    inside: set[Step] = set()
    made: set[Edge] = set()
    for step in upstream:
        if step in own or not made.isdisjoint(step.sources):
            inside.add(step)
            made.update(step.outputs)
    first = next(step for step in upstream if step in own)
    if not isinstance(first.operator, Convolution) or first.operator.window == Window.of(
        first.operator.window.size, first.operator.window.stride
    ):
        for step in upstream:
            if isinstance(step.operator, Pad) and first.inputs[0] in step.outputs and step.owners == first.owners:
                inside.add(step)
    # What follows the last weights belongs to it as long as it only joins and activates what the backbone made.
    activated: set[Edge] = set()
    home = _home(weighted)
    for step in network.steps:
        taken = [edge for edge in step.sources if edge.values is None]
        if step in inside or not taken or not made.issuperset(taken) or step.owners[: len(home)] != home:
            continue
        if any(len(edge.shape) != _IMAGE_RANK for edge in taken) or _weights(step):
            continue
        is_activation = step.operator in _ACTIVATING and activated.isdisjoint(taken)
        # VGG has no norms, and ends in a pooling.
        is_pooling = isinstance(weighted[-1].operator, Convolution) and _pools_so(step, inside)
        is_joining = step.operator in _JOINING or isinstance(step.operator, Concatenate)
        if (is_activation or is_pooling or is_joining) and _is_last(taken, readers, inside):
            inside.add(step)
            made.update(step.outputs)
            activated.update(step.outputs if is_activation else ())
        if is_pooling:
            break
    return inside


def _pools_so(step: Step, inside: Collection[Step]) -> bool:
    is_max = isinstance(step.operator, Pool) and step.operator.is_max
    return is_max and any(other.operator == step.operator for other in inside)


def _is_last(taken: Sequence[Edge], readers: Mapping[Edge, list[Step]], inside: Collection[Step]) -> bool:
    """A step that only reads maps which the backbone goes on from is a side branch of the user's."""
    return any(all(reader not in inside or not _weights(reader) for reader in readers[edge]) for edge in taken)


def _carry_training(step: Step, weighted: Sequence[Step]) -> list[str]:
    """Carry over which layers are frozen, and list what cannot be carried over."""
    frozen = {not any(edge.trainable for edge in _weights(layer)) for layer in weighted}
    held = {layer.never_trains for layer in weighted if isinstance(layer.operator, BatchNorm)}
    step.is_frozen, step.never_trains = frozen == {True}, held == {True}
    return ["freezing only some of the backbone's layers"] if len(frozen) > 1 or len(held) > 1 else []


def _code(target: Model) -> str:
    assert target.flavour.feature_map and target.flavour.model
    settings = {name: value for name, value in target.settings.items() if name != "preprocess"}
    features = with_what_it_uses(target.flavour.feature_map, "_features")
    backbone = f'def _backbone():\n    """{target.flavour.name}\'s own class."""\n    return build(SETTINGS)'
    return "\n\n\n".join([model_code(target.flavour.model), f"SETTINGS = {literal(settings)}", *features, backbone])
