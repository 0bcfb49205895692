"""Every place in an ONNX model where numbers are stored."""

import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from porter.formats.faults import MAX_NESTING, Damaged, OverLimit
from porter.formats.wire import Message

_INT64, _LONGEST_SHAPE = 7, 8
_STANDARD_DOMAINS = (b"", b"ai.onnx")


class Form(Enum):
    TENSOR = auto()
    SPARSE = auto()
    #: An attribute with one number, or a list of them.
    NUMBERS = auto()
    #: A model that a runtime compiled, with its weights.
    COMPILED = auto()


class StoredTensor(NamedTuple):
    #: Not always unique: nodes may share a name.
    name: str
    form: Form
    message: Message
    is_initializer: bool = False

    @property
    def is_shape(self) -> bool:
        """Whether this is a small integer constant, such as a shape, axes or paddings, and not a weight."""
        if self.is_initializer or self.form in (Form.SPARSE, Form.COMPILED):
            return False
        if self.form is Form.NUMBERS:
            return not is_float(self.message) and self.message.integers(8).size <= _LONGEST_SHAPE
        sizes = self.message.integers(1).tolist()
        return self.message.number(2) == _INT64 and len(sizes) < 2 and math.prod(sizes) <= _LONGEST_SHAPE


def is_float(attribute: Message) -> bool:
    return attribute.number(20) in (1, 6) or 2 in attribute.fields or 7 in attribute.fields


def in_model(model: Message) -> Iterator[StoredTensor]:
    yield from _in_graph(model.child(7), "", 0)
    for function in model.children(25):
        scope = ".".join(filter(None, [function.text(10), function.text(1), function.text(13)])) + "/"
        for default in function.children(11):
            yield from _in_attribute(default, scope + default.text(1), numbers=_is_table(default, standard=False))
        yield from _in_nodes(function.children(7), scope, 0)
    for training in model.children(20):
        yield from _in_graph(training.child(1), "training/initialization/", 0)
        yield from _in_graph(training.child(2), "training/algorithm/", 0)


def _in_graph(graph: Message, scope: str, depth: int) -> Iterator[StoredTensor]:
    if depth > MAX_NESTING:
        raise OverLimit(f"its graphs are nested more than {MAX_NESTING} deep")
    seen = set()
    for tensor in graph.children(5):
        if (name := scope + tensor.text(8)) in seen:
            raise Damaged(f"it has two initializers named {name}")
        seen.add(name)
        yield StoredTensor(name, Form.TENSOR, tensor, is_initializer=True)
    for sparse in graph.children(15):
        yield StoredTensor(scope + sparse.child(1).text(8), Form.SPARSE, sparse, is_initializer=True)
    yield from _in_nodes(graph.children(1), scope, depth)


def _in_nodes(nodes: Iterator[Message], scope: str, depth: int) -> Iterator[StoredTensor]:
    for position, node in enumerate(nodes):
        operator, standard = node.raw(4), node.raw(7) in _STANDARD_DOMAINS
        for attribute in node.children(5):
            if 21 in attribute.fields:
                continue  # the value is the caller's, and is listed there
            name = f"{scope}{node.text(3) or position}/{attribute.text(1)}"
            if standard and operator == b"Constant":
                numbers = attribute.raw(1).startswith((b"value_float", b"value_int"))
                yield from _in_attribute(attribute, scope + node.text(2), numbers=numbers)
            elif attribute.raw(1) == b"ep_cache_context":
                yield StoredTensor(name, Form.COMPILED, attribute)
            elif not (standard and operator == b"ConstantOfShape"):
                yield from _in_attribute(attribute, name, numbers=_is_table(attribute, standard=standard))
            for body in [*attribute.children(6), *attribute.children(11)]:
                yield from _in_graph(body, f"{name}/", depth + 1)


def _is_table(attribute: Message, *, standard: bool) -> bool:
    """Check if a list attribute could be learned, like a linear model's coefficients.

    Among the standard operators, only TF-IDF has one.
    """
    if standard:
        return 7 in attribute.fields and attribute.raw(1) == b"weights"
    return 7 in attribute.fields or 8 in attribute.fields


def _in_attribute(attribute: Message, name: str, *, numbers: bool) -> Iterator[StoredTensor]:
    if numbers:
        yield StoredTensor(name, Form.NUMBERS, attribute)
    for form, single, repeated in ((Form.TENSOR, 5, 10), (Form.SPARSE, 22, 23)):
        if single in attribute.fields:
            yield StoredTensor(name, form, attribute.child(single))
        for position, message in enumerate(attribute.children(repeated)):
            yield StoredTensor(f"{name}/{position}", form, message)
