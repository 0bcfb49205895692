"""The generated nn.Module classes: their attributes, their tensors and their source text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from porter.jobs.translate.identifiers import MODULE_ATTRIBUTES, Names, class_identifier, identifier, literal
from porter.support.arrays import Array

_MOST_WRITTEN_OUT = 16


class Role(Enum):
    MODULE = auto()
    PARAMETER = auto()
    BUFFER = auto()


@dataclass(eq=False)
class Member:
    role: Role
    #: The same wherever the source uses the same layer or weight.
    key: object
    hint: str
    constructor: str = ""
    #: Its tensors, by their paths inside it. A parameter or buffer has the single path "".
    tensors: Mapping[str, Array] = field(default_factory=dict)
    #: The parameters that torch needs but the source lacks. They must not be trained.
    fixed: Sequence[str] = ()
    frozen: bool = False
    #: Whether it stays in inference mode.
    never_trains: bool = False
    #: The source's names for its weights.
    sources: Sequence[str] = ()
    nested: "Class | None" = None
    #: Whether it is a library's class. Its tensors then come from a plugin's plan, which may have folded some.
    is_borrowed: bool = False
    #: Its attribute name, which is set when a method first uses it.
    name: str = ""


class Class:
    def __init__(self, hint: str) -> None:
        self.hint = hint
        #: The members that the methods use, in order.
        self.members: list[Member] = []
        self._names = Names(MODULE_ATTRIBUTES)
        self._methods: dict[str, str] = {}

    def adopt(self, member: Member) -> str:
        if not member.name:
            member.name = self._names.new(identifier(member.hint, "layer"))
            self.members.append(member)
        return member.name

    def method(self, text: str) -> str:
        """Add a method and return its name. `text` is its source after the name; equal texts share one method."""
        if text not in self._methods:
            self._methods[text] = self._names.new("forward") if self._methods else "forward"
        return self._methods[text]

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Member]]:
        for member in self.members:
            yield prefix + member.name, member
            if member.nested:
                yield from member.nested.walk(f"{prefix}{member.name}.")

    def tensors(self) -> Iterator[tuple[str, Member, str]]:
        """Yield each name in the state dict, with its member and its path inside that member."""
        for path, member in self.walk():
            for inner in member.tensors:
                yield f"{path}.{inner}" if inner else path, member, inner

    def ties(self) -> Iterator[str]:
        """Yield the assignments that tie the layers and weights that nested models share."""
        first: dict[object, str] = {}
        for path, member in self.walk():
            if member.role is not Role.BUFFER and member.tensors and first.setdefault(member.key, path) != path:
                yield f"self.{path} = self.{first[member.key]}"

    def long_constants(self) -> list[str]:
        """Return the lines that fill the buffers which are too long to be written out."""
        buffers = [(path, member.tensors[""]) for path, member in self.walk() if member.role is Role.BUFFER]
        names = [path for path, values in buffers if values.size and not _written_out(values, "")]
        if not names:
            return []
        return [
            "# These constants are too long to write out, so a new model reads them too.",
            "if WEIGHTS.exists():",
            "    stored = torch.load(WEIGHTS, weights_only=True, mmap=True)",
            f"    for name in {literal(names)}:",
            "        self.get_buffer(name).copy_(stored[name])",
        ]

    def body(self, constructors: Mapping["Class", str], of_root: Sequence[str] = ()) -> str:
        setup = [_creation(member, constructors) for member in self.members]
        lines = [*setup, *of_root, *self._freezing()]
        parts = ["def __init__(self):\n" + _indented(["super().__init__()", *lines])] if lines else []
        parts += self._train()
        parts += [f"def {name}{text}" for text, name in self._methods.items()]
        return _indented("\n\n".join(parts).split("\n"))

    def _freezing(self) -> list[str]:
        modules = [member for member in self.members if member.role is Role.MODULE and member.tensors]
        frozen = [f"self.{member.name}" for member in modules if member.frozen]
        fixed = [f"self.{member.name}.{path}" for member in modules if not member.frozen for path in member.fixed]
        lines = []
        if frozen:
            lines.append("# Frozen in the source.")
            learning = [member for member in self.members if member.role is not Role.BUFFER and not member.frozen]
            is_whole = not any(member.tensors or member.nested for member in learning)
            lines += _for_each(["self"] if is_whole else frozen, "layer", ".requires_grad_(False)")
        if fixed:
            lines.append("# The source has no such weights, so these must keep their values.")
            lines += _for_each(fixed, "parameter", ".requires_grad_(False)")
        return lines

    def _train(self) -> list[str]:
        held = [f"self.{member.name}" for member in self.members if member.never_trains]
        if not held:
            return []
        lines = [
            '"""As in the source, some layers stay in inference mode."""',
            "super().train(mode)",
            *_for_each(held, "layer", ".eval()"),
            "return self",
        ]
        return ["def train(self, mode=True):\n" + _indented(lines)]


def _creation(member: Member, constructors: Mapping[Class, str]) -> str:
    if member.nested:
        return f"self.{member.name} = {constructors[member.nested]}()"
    if member.role is Role.MODULE:
        return f"self.{member.name} = {member.constructor}"
    values = member.tensors[""]
    dtype = "" if values.dtype == "float32" else f", dtype=torch.{values.dtype.name}"
    zeros = f"torch.zeros({', '.join(map(str, values.shape)) or '()'}{dtype})"
    if member.role is Role.BUFFER:
        return f"self.register_buffer({literal(member.name)}, {_written_out(values, dtype) or zeros})"
    return f"self.{member.name} = nn.Parameter({zeros})"


def _written_out(values: Array, dtype: str) -> str | None:
    """Write code that makes a constant, if that can be short. `dtype` is the argument for it, with its comma."""
    flat = values.reshape(-1)
    if not flat.size or values.dtype.kind not in "biuf":
        return None
    shaped = f".reshape{literal(values.shape)}" if values.ndim != 1 else ""
    if (flat == flat[0]).all():
        return f"torch.full({literal(values.shape)}, {literal(flat[0])}{dtype})"
    if np.array_equal(flat, np.arange(flat.size)):
        return f"torch.arange({flat.size}{dtype or ', dtype=torch.float32'}){shaped}"
    if flat.size <= _MOST_WRITTEN_OUT:
        return f"torch.tensor([{', '.join(map(literal, flat))}]{dtype}){shaped}"
    return None


def _for_each(things: Sequence[str], word: str, action: str) -> list[str]:
    if len(things) <= 2:
        return [thing + action for thing in things]
    return [f"for {word} in ({', '.join(things)}):", f"    {word}{action}"]


def _indented(lines: Sequence[str]) -> str:
    return "\n".join(f"    {line}" if line else "" for line in lines)


def definitions(root: Class, names: Names, docstring: str) -> tuple[list[str], str]:
    """Return the source of each class, with equal ones written once, and the root class's name."""
    root_name = names.new(class_identifier(root.hint))
    constructors: dict[Class, str] = {}
    by_body: dict[str, str] = {}

    def define(owner: Class) -> None:
        for member in owner.members:
            if member.nested:
                define(member.nested)
                body = member.nested.body(constructors)
                if body not in by_body:
                    by_body[body] = names.new(class_identifier(member.nested.hint))
                constructors[member.nested] = by_body[body]

    define(root)
    texts = [f"class {name}(nn.Module):\n{body}" for body, name in by_body.items()]
    head = _indented(f'"""{docstring}"""'.split("\n"))
    body = root.body(constructors, [*root.ties(), *root.long_constants()])
    texts.append(f"class {root_name}(nn.Module):\n{head}\n\n{body}")
    return texts, root_name
