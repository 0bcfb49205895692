"""Tidy the statements, one for each step, into a method that a person would write."""

import ast
import collections
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from porter.jobs.translate.identifiers import Names, identifier

#: Placeholders for variables and attributes. No name from a file starts with an underscore.
VARIABLE, MEMBER = re.compile(r"\b_v\d+\b"), re.compile(r"\b_m\d+\b")
_WIDTH, _SHORT = 84, 24
_USUAL = "x"


@dataclass(frozen=True)
class Line:
    #: A variable, or a pattern of them to unpack into.
    target: str
    expression: str
    #: The name for its variables, if they are needed beyond the next line.
    hint: str
    #: The step that it comes from. Lines of one step are joined first.
    step: object
    #: Whether it calls a main layer, which should not share a line with the layer call before it.
    leads: bool = False

    @property
    def reads(self) -> list[str]:
        return VARIABLE.findall(self.expression)

    @property
    def writes(self) -> list[str]:
        return VARIABLE.findall(self.target)

    @property
    def calls_layer(self) -> bool:
        return bool(re.search(r"\b_m\d+(\.forward\w+)?\(", self.expression))


def live(lines: Sequence[Line], result: str) -> list[Line]:
    """Keep the lines that the result needs, and add a last line that returns it."""
    kept = [Line("", result, "", None)]
    wanted = set(kept[0].reads)
    for line in reversed(lines):
        if wanted.intersection(line.writes):
            kept.append(line)
            wanted.update(line.reads)
    return kept[::-1]


def with_members(lines: Sequence[Line], name_of: Callable[[str], str]) -> Callable[[str], str]:
    """Name the attributes in order of use. Return a function that puts those names into a piece of code."""
    names = {key: f"self.{name_of(key)}" for line in lines for key in MEMBER.findall(line.expression)}
    return lambda text: MEMBER.sub(lambda found: names[found[0]], text)


def _width(expression: str, spelled: Callable[[str], str]) -> int:
    return len(ast.unparse(ast.parse(spelled(VARIABLE.sub("value", expression)))))


def _substituted(expression: str, name: str, text: str) -> str:
    return VARIABLE.sub(lambda found: f"({text})" if found[0] == name else found[0], expression)


def joined(lines: Sequence[Line], spelled: Callable[[str], str], *, across_steps: bool) -> list[Line]:
    """Inline each value that is used only once, where the line stays short."""
    uses = collections.Counter(name for line in lines for name in line.reads)
    done: dict[str, Line] = {}
    for line in lines:
        for name in reversed(line.reads):
            earlier = done.get(name)
            if earlier is None or uses[name] > 1 or not (across_steps or earlier.step is line.step):
                continue
            is_adjacent = name == next(reversed(done))
            if earlier.calls_layer and (line.leads or not is_adjacent):
                continue
            if line.leads and earlier.step is not line.step and _width(earlier.expression, spelled) > _SHORT:
                continue
            expression = _substituted(line.expression, name, earlier.expression)
            if _width(expression, spelled) <= _WIDTH or earlier.expression.isidentifier():
                line = replace(line, expression=expression, leads=line.leads or earlier.leads)
                del done[name]
        done[line.target] = line
    return list(done.values())


def written(
    lines: Sequence[Line], arguments: dict[str, str], spelled: Callable[[str], str], reserved: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the arguments' names and the final statements. A value that only the next line needs is called x."""
    last_use = {name: number for number, line in enumerate(lines) for name in line.reads}
    names = Names({*reserved, _USUAL})
    chosen: dict[str, str] = {}
    busy_until = -1
    for variable, hint in arguments.items():
        if len(arguments) == 1 and last_use.get(variable, 0) == 0:
            chosen[variable], busy_until = _USUAL, 0
        else:
            chosen[variable] = names.new(identifier(hint, "inputs") if len(arguments) > 1 else "inputs")
    statements = []
    for number, line in enumerate(lines):
        for variable in line.writes:
            if variable not in last_use:
                chosen[variable] = "_"
            elif last_use[variable] == number + 1 and busy_until <= number:
                chosen[variable], busy_until = _USUAL, number + 1
            else:
                chosen[variable] = names.new(identifier(line.hint, "value"))
        text = f"{line.target} = {line.expression}" if line.target else line.expression
        statement = ast.parse(spelled(VARIABLE.sub(lambda found: chosen[found[0]], text))).body[0]
        statements.append(_returning(statement.value) if isinstance(statement, ast.Expr) else ast.unparse(statement))
    return [chosen[variable] for variable in arguments], statements


def _returning(result: ast.expr) -> str:
    return "return " + ", ".join(map(ast.unparse, result.elts if isinstance(result, ast.Tuple) else [result]))
