"""Choose the layouts, write the network, and put the file together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from porter.jobs.translate import classes, helpers, methods
from porter.jobs.translate.classes import Class
from porter.jobs.translate.code import Attempt, Code
from porter.jobs.translate.identifiers import GLOBALS, Names
from porter.jobs.translate.values import Order, Value, plain, second
from porter.network import nesting
from porter.network.steps import Edge, Network, Step
from porter.network.translator import Translator
from porter.support import tidying
from porter.support.arrays import Array

_IMAGE_RANK = 4
_HEADER = '''"""Translated by porter, which it does not need. `load()` gives the model, with its weights."""

from pathlib import Path
{imports}

WEIGHTS = Path(__file__).with_name({weights})'''
_LOAD = """def load(path=WEIGHTS):
    model = {name}()
    model.load_state_dict(torch.load(path, weights_only=True))
    return model.eval()"""


@dataclass(frozen=True)
class Draft:
    root: Class
    attempt: Attempt
    arguments: Sequence[str]
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    def tensors(self) -> dict[str, Array]:
        return {name: member.tensors[path] for name, member, path in self.root.tensors()}

    def signature(self) -> tuple[list[str], list[str]]:
        """Describe the shape of each input and each output of the generated model."""
        inputs = [f"{name}: {_shape(value)}" for name, value in zip(self.arguments, self.inputs, strict=True)]
        return inputs, [_shape(value) for value in self.outputs]

    def text(self, weights: str) -> tuple[str, str]:
        """Return the generated file's text, and the name of its model class."""
        inputs, outputs = self.signature()
        lines = ["Args:", *(f"    {line}" for line in inputs), "", "Returns:", *(f"    {line}" for line in outputs)]
        docstring = "\n" + "\n".join(lines) + "\n"
        texts, name = classes.definitions(self.root, Names(GLOBALS | helpers.names(), ""), docstring)
        header = _HEADER.format(imports=helpers.imports(), weights=tidying.text(weights))
        if self.attempt.preamble:  # it has the plugin's annotations, but not their imports
            header = header.replace("\n", "\n\nfrom __future__ import annotations\n", 1)
        parts = [header, *self.attempt.preamble, *helpers.used_by("\n".join(texts)), *texts, _LOAD.format(name=name)]
        return tidying.tidied("\n\n\n".join(parts) + "\n"), name


def _shape(value: Value) -> str:
    sizes = [value.shape[axis] for axis in value.order]
    words = [str(size) if size is not None else "any" if dim else "batch" for dim, size in enumerate(sizes)]
    kind = "" if value.is_float else ", booleans" if value.dtype == "bool" else ", integers"
    layout = ", channels first" if value.order != plain(value.rank) else ""
    return f"({', '.join(words)}{',' * (len(words) == 1 and words != ['batch'])}){kind}{layout}"


class Drafter:
    def __init__(
        self, network: Network, translator_for: Callable[[Step], Translator | None], keep_layout: bool
    ) -> None:
        self._network = nesting.outlined(network)
        self._translator_for = translator_for
        self._keep_layout = keep_layout
        self._orders = [self._layouts(edge)[0] for edge in network.inputs]
        self._unshuffled: set[Step] = set()

    def _layouts(self, edge: Edge) -> list[Order]:
        """List an input's candidate layouts: for channels-last images, channels-last video and channels first."""
        rank = len(edge.shape)
        if self._keep_layout or rank < _IMAGE_RANK:
            return [plain(rank)]
        frames = [(0, 1, rank - 1, *range(2, rank - 1))] if rank > _IMAGE_RANK else []
        return [second(rank, rank - 1), *frames, plain(rank)]

    def draft(self) -> Draft:
        """Translate the network, choosing for each image input the layout that needs the fewest permutes."""
        best = self._stable_pass()
        for place, edge in enumerate(self._network.inputs):
            if not best.attempt.moves:
                break
            for order in self._layouts(edge)[1:]:
                before = self._orders[place], self._unshuffled
                self._orders[place], self._unshuffled = order, set()
                other = self._stable_pass()
                if other.attempt.moves < best.attempt.moves:
                    best = other
                else:
                    self._orders[place], self._unshuffled = before
        return best

    def rearranged(self, others: Mapping[str, Array]) -> dict[str, Array]:
        """Convert arrays that are shaped like the source's weights, such as gradients, to the new state dict's layout.

        Missing ones count as zeros.
        """

        def read(edge: Edge) -> Array:
            if edge.derivation:
                return edge.derivation.function(*map(read, edge.derivation.parents))
            return others.get(edge.name, np.broadcast_to(np.float32(0), edge.stored().shape))

        found = {}
        for name, member, path in self._pass(read).root.tensors():
            if not member.is_borrowed and all(edge.has_gradient for edge in member.weights.values()):
                found[name] = np.zeros_like(member.tensors[path]) if path in member.fixed else member.tensors[path]
        return found

    def _stable_pass(self) -> Draft:
        while True:
            count = len(self._unshuffled)
            draft = self._pass(Edge.stored)
            if len(self._unshuffled) == count:
                return draft

    def _pass(self, read: Callable[[Edge], Array]) -> Draft:
        attempt, root = (
            Attempt(self._translator_for, self._unshuffled, read, self._network.has_paths),
            Class(self._network.name),
        )
        inputs = []
        for edge, order in zip(self._network.inputs, self._orders, strict=True):
            is_image = len(order) >= _IMAGE_RANK and not self._keep_layout
            channels = (1 if order == plain(len(order)) else len(order) - 1) if is_image else None
            inputs.append(Value("", edge.shape, edge.dtype, order, channels))
        is_first_in_source = any(value.channels == 1 for value in inputs)

        def ending(code: Code, value: Value) -> Value:
            if self._keep_layout or value.rank < _IMAGE_RANK:
                return code.arranged(value)
            usual = 1 if is_first_in_source else value.rank - 1
            channels = usual if value.channels is None else value.channels
            is_frames = value.rank > _IMAGE_RANK and value.order[:3] == (0, 1, channels)
            return code.whole(value) if is_frames else code.arranged(value, second(value.rank, channels))

        _, arguments, outputs = methods.method(attempt, root, self._network, inputs, ending, is_root=True)
        return Draft(root, attempt, arguments, inputs, outputs)
