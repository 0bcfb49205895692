"""The generated nn.Module classes: their attributes, their tensors and their source text."""

import itertools
import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from porter.jobs.translate import arguments
from porter.jobs.translate.identifiers import MODULE_ATTRIBUTES, Names, class_identifier, identifier, literal
from porter.network.steps import Edge, ModulePath
from porter.support.arrays import Array

_MOST_WRITTEN_OUT = 16
_SHORTEST_RUN = 3
#: The names that no part of a path may have, since a module or a container has them.
_RESERVED = MODULE_ATTRIBUTES | {*keyword.kwlist, "clear", "items", "keys", "pop", "update", "values"}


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
    #: The weights that its tensors were made from, by role.
    weights: Mapping[str, Edge] = field(default_factory=dict)
    nested: "Class | None" = None
    #: Whether it is a library's class. Its tensors then come from a plugin's plan, which may have folded some.
    is_borrowed: bool = False
    #: Whether it is one side of a conditional.
    is_branch: bool = False
    #: Whether it is a constant that the author's state dict does not have.
    is_extra: bool = False
    #: Where it should go within its class, if not under its `hint`.
    path: ModulePath = ()
    #: Where it went. It is set when a method first uses it.
    place: ModulePath = ()


def reference(path: ModulePath) -> str:
    return "self" + "".join(f"[{name}]" if name.isdigit() else f".{name}" for name in path)


class Class:
    def __init__(self, hint: str, path: ModulePath = (), *, is_block: bool = False) -> None:
        """`path` is where its author had it."""
        self.hint, self.path, self.is_block = hint, path, is_block
        #: The members that the methods use, in order.
        self.members: list[Member] = []
        #: The names of the methods' variables.
        self.variables: list[str] = []
        self._names = Names(MODULE_ATTRIBUTES)
        self._methods: dict[str, str] = {}
        #: For each place that holds others, torch's class for it. Members' own places have an empty text.
        self._containers: dict[ModulePath, str] = {}
        #: For each list that is called as a whole, its activations by their numbers.
        self._activations: dict[ModulePath, dict[int, str]] = {}

    def adopt(self, members: Sequence[Member]) -> None:
        """Give each new member a place. Those with weights come first, so that they get their author's."""
        new = [member for member in members if not member.place]
        for member in sorted(new, key=lambda member: not (member.path and (member.weights or member.nested))):
            path = ("layers", *member.path) if member.path and member.path[0].isdigit() else member.path
            if not path or not self._is_free(path, member):
                path = (self._names.new(identifier("_".join(path) or member.hint, "layer")),)
            self._names.reserve(path[0])
            self._containers = _containers_for(path, member) | self._containers
            member.place = path
        self.members += new

    def _is_free(self, path: ModulePath, member: Member) -> bool:
        are_plain = all(re.fullmatch(r"0|[1-9]\d{0,3}|_?[A-Za-z]\w*", name, re.ASCII) for name in path)
        if not are_plain or not _RESERVED.isdisjoint(path) or any(re.fullmatch(r"_[vm]\d+_?", name) for name in path):
            return False
        if path in self._containers or (member.role is Role.BUFFER and len(path) > 1) or path[0] == "forward":
            return False
        wanted = _containers_for(path, member).items()
        return all(
            self._containers.get(place, kind) == kind and place not in self._activations for place, kind in wanted
        )

    def numbers_in(self, path: ModulePath) -> list[int]:
        return sorted(int(place[-1]) for place in self._containers if place[:-1] == path)

    def call_as_whole(self, path: ModulePath, activations: dict[int, str], *, is_sequential: bool) -> bool:
        """Settle that a list holds just these activations besides its members. Say whether it can."""
        if self._activations.setdefault(path, activations) != activations:
            return False
        self._containers[path] = "Sequential" if is_sequential else self._containers[path]
        return True

    def method(self, text: str) -> str:
        """Add a method and return its name. `text` is its source after the name; equal texts share one method."""
        if text not in self._methods:
            self._methods[text] = self._names.new("forward") if self._methods else "forward"
        return self._methods[text]

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Member]]:
        for member in self.members:
            path = prefix + ".".join(member.place)
            yield path, member
            if member.nested:
                yield from member.nested.walk(f"{path}.")

    def tensors(self) -> Iterator[tuple[str, Member, str]]:
        """Yield each name in the state dict, with its member and its path inside that member."""
        for path, member in self.walk():
            for inner in () if _is_unsaved(member) else member.tensors:
                yield f"{path}.{inner}" if inner else path, member, inner

    def ties(self) -> Iterator[str]:
        """Yield the assignments that tie the layers and weights that nested models share."""
        first: dict[object, str] = {}
        for path, member in self.walk():
            if member.role is not Role.BUFFER and member.tensors and first.setdefault(member.key, path) != path:
                yield " = ".join(reference(tuple(name.split("."))) for name in (path, first[member.key]))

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
        members = {member.place: member for member in self.members}
        setup = []
        for name in dict.fromkeys(place[0] for place in members):
            member = members.get((name,))
            is_buffer = member and member.role is Role.BUFFER
            made = self._constructor((name,), members, constructors)
            unsaved = ", persistent=False" if member and _is_unsaved(member) else ""
            setup.append(
                f"self.register_buffer({literal(name)}, {made}{unsaved})" if is_buffer else f"self.{name} = {made}"
            )
        lines = [*setup, *of_root, *self._freezing()]
        parts = ["def __init__(self):\n" + _indented(["super().__init__()", *lines])] if lines else []
        parts += self._train()
        parts += [f"def {name}{text}" for text, name in self._methods.items()]
        return _indented("\n\n".join(parts).split("\n"))

    def _constructor(
        self, path: ModulePath, members: Mapping[ModulePath, Member], constructors: Mapping["Class", str]
    ) -> str:
        if path in members:
            return _creation(members[path], constructors)
        kind = self._containers[path]
        names = dict.fromkeys(place[len(path)] for place in members if place[: len(path)] == path)
        made = {name: self._constructor((*path, name), members, constructors) for name in names}
        if kind.endswith("Dict"):
            return f"nn.{kind}({{{', '.join(f'{literal(name)}: {text}' for name, text in made.items())}}})"
        numbered = {int(name): text for name, text in made.items()} | self._activations.get(path, {})
        items = []
        # The numbers are part of the weights' names, so a gap keeps its place.
        for text, run in itertools.groupby(
            numbered.get(number, "nn.Identity()") for number in range(max(numbered) + 1)
        ):
            count = len(list(run))
            items += [text] * count if count < _SHORTEST_RUN else [f"*({text} for _ in range({count}))"]
        calls = [re.fullmatch(r"(\w+)\((\d+)\)", text) for text in items]
        if len(items) > _SHORTEST_RUN and len({found and found[1] for found in calls}) == 1 and calls[0]:
            items = [f"*({calls[0][1]}(width) for width in ({', '.join(found[2] for found in calls if found)}))"]
        if kind == "Sequential":
            return f"nn.Sequential({', '.join(items)})"
        return (
            f"nn.{kind}{items[0][1:]}"
            if len(items) == 1 and items[0].startswith("*")
            else f"nn.{kind}([{', '.join(items)}])"
        )

    def _freezing(self) -> list[str]:
        modules = [member for member in self.members if member.role is Role.MODULE and member.tensors]
        frozen = [reference(member.place) for member in modules if member.frozen]
        fixed = [
            f"{reference(member.place)}.{path}" for member in modules if not member.frozen for path in member.fixed
        ]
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
        held = [reference(member.place) for member in self.members if member.never_trains]
        if not held:
            return []
        lines = [
            '"""As in the source, some layers stay in inference mode."""',
            "super().train(mode)",
            *_for_each(held, "layer", ".eval()"),
            "return self",
        ]
        return ["def train(self, mode=True):\n" + _indented(lines)]


def _containers_for(path: ModulePath, member: Member) -> dict[ModulePath, str]:
    found = {path: ""}
    for length in range(1, len(path)):
        content = "Parameter" if member.role is Role.PARAMETER and length == len(path) - 1 else "Module"
        found[path[:length]] = content + ("List" if path[length].isdigit() else "Dict")
    return found


def _is_unsaved(member: Member) -> bool:
    return member.is_extra and _written_out(member.tensors[""], "") is not None


def _creation(member: Member, constructors: Mapping[Class, str]) -> str:
    if member.nested:
        return constructors[member.nested]
    if member.role is Role.MODULE:
        return member.constructor
    values = member.tensors[""]
    dtype = "" if values.dtype == "float32" else f", dtype=torch.{values.dtype.name}"
    zeros = f"torch.zeros({', '.join(map(str, values.shape)) or '()'}{dtype})"
    if member.role is Role.BUFFER:
        return _written_out(values, dtype) or zeros
    return f"nn.Parameter({zeros})"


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


def _height(owner: Class, heights: dict[Class, int]) -> int:
    """Count the levels of classes within a class, and add them all to `heights`."""
    heights[owner] = max((1 + _height(member.nested, heights) for member in owner.members if member.nested), default=0)
    return heights[owner]


def _without_names(owner: Class, pieces: Sequence[str]) -> str:
    """Give a class's text with numbers for its variables, so that their names do not tell two classes apart."""
    numbers = {name: f"<{number}>" for number, name in enumerate(dict.fromkeys(owner.variables))}
    return re.sub(r"(?<![\w.\"])\w+\b(?![=(])", lambda found: numbers.get(found[0], found[0]), "?".join(pieces))


def definitions(root: Class, names: Names, docstring: str) -> tuple[list[str], str]:
    """Return the source of each class, with like ones written once, and the root class's name."""
    root_name = names.new(class_identifier(root.hint))
    constructors: dict[Class, str] = {}
    heights: dict[Class, int] = {}
    texts = []
    for height in range(_height(root, heights)):
        alike: dict[str, dict[Class, arguments.Template]] = {}
        for owner in (owner for owner in heights if heights[owner] == height):
            template = arguments.template(owner.body(constructors))
            alike.setdefault(_without_names(owner, template.pieces), {})[owner] = template
        groups = list(alike.values())
        for group in groups:
            merged = arguments.merged(list(group.values()))
            if merged is None:
                distinct = dict.fromkeys(template.numbers for template in group.values())
                groups += [
                    {owner: own for owner, own in group.items() if own.numbers == numbers} for numbers in distinct
                ]
                continue
            name = names.new(class_identifier(next(iter(group)).hint))
            texts.append(f"class {name}(nn.Module):\n{merged[0]}")
            constructors |= {owner: f"{name}({given})" for owner, given in zip(group, merged[1], strict=True)}
    head = _indented(f'"""{docstring}"""'.split("\n"))
    body = root.body(constructors, [*root.ties(), *root.long_constants()])
    texts.append(f"class {root_name}(nn.Module):\n{head}\n\n{body}")
    return list(map(arguments.without_defaults, texts)), root_name
