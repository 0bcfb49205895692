"""Tidy the statements, one for each step, into a method that a person would write."""

import ast
import collections
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from porter.jobs.translate.identifiers import Names, identifier

#: Placeholders for variables and attributes. No name from a file starts with an underscore.
VARIABLE, MEMBER = re.compile(r"\b_v\d+\b"), re.compile(r"\b_m\d+_?\b")
_WIDTH, _SHORT = 84, 24
_USUAL, _ITEM = "x", "block"
#: Names for the results of steps that are only called after their operation.
_NOUNS = {
    "add": "total", "add_v": "total", "sub": "difference", "subtract": "difference", "mul": "product",
    "multiply": "product", "mat_mul": "product", "div": "quotient", "divide": "quotient", "concat": "joined",
    "concatenate": "joined", "split": "part", "relu": "hidden", "if": "result",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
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
    comment: str = ""
    #: Whether it calls each module of a list in turn, on the result of the one before.
    is_loop: bool = False

    @property
    def reads(self) -> list[str]:
        return VARIABLE.findall(self.expression)

    @property
    def writes(self) -> list[str]:
        return VARIABLE.findall(self.target)

    @property
    def calls_layer(self) -> bool:
        return bool(re.search(r"\b_m\d+_?(\.forward\w+)?\(", self.expression))


def live(lines: Sequence[Line], result: str) -> list[Line]:
    """Keep the lines that the result needs, and add a last line that returns it."""
    kept = [Line("", result, "", None)]
    wanted = set(kept[0].reads)
    for line in reversed(lines):
        if wanted.intersection(line.writes):
            kept.append(line)
            wanted.update(line.reads)
    return kept[::-1]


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
            if earlier.is_loop or line.is_loop or (earlier.comment and line.comment):
                continue
            is_adjacent = name == next(reversed(done))
            only_moves = earlier.hint == line.hint and len(line.reads) == 1 and not line.calls_layer
            if earlier.calls_layer and (line.leads or not (is_adjacent or only_moves)):
                continue
            if (
                line.leads
                and line.calls_layer
                and earlier.step is not line.step
                and _width(earlier.expression, spelled) > _SHORT
            ):
                continue
            expression = _substituted(line.expression, name, earlier.expression)
            if _width(expression, spelled) <= _WIDTH or earlier.expression.isidentifier():
                comment = line.comment or earlier.comment
                line = replace(line, expression=expression, leads=line.leads or earlier.leads, comment=comment)
                del done[name]
        done[line.target] = line
    return list(done.values())


def written(
    lines: Sequence[Line], arguments: dict[str, str], spelled: Callable[[str], str], reserved: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Return each variable's name and the final statements. A value that only the next line needs is called x."""
    last_use = {name: number for number, line in enumerate(lines) for name in line.reads}
    names = Names({*reserved, _USUAL, _ITEM})
    chosen: dict[str, str] = {}
    busy_until = -1
    for variable, hint in arguments.items():
        if len(arguments) == 1 and last_use.get(variable, 0) == 0:
            chosen[variable], busy_until = _USUAL, 0
        else:
            chosen[variable] = names.new(identifier(_noun(hint), "inputs") if len(arguments) > 1 else "inputs")
    statements = []
    for number, line in enumerate(lines):
        for variable in line.writes:
            if variable not in last_use:
                chosen[variable] = "_"
            elif last_use[variable] == number + 1 and busy_until <= number and not _needs_x(line, chosen):
                chosen[variable], busy_until = _USUAL, number + 1
            else:
                chosen[variable] = names.new(identifier(_noun(line.hint), "value"))
        text = f"{line.target} = {line.expression}" if line.target else line.expression
        statement = ast.parse(spelled(VARIABLE.sub(lambda found: chosen[found[0]], text))).body[0]
        statements += [f"# {line.comment}"] if line.comment else []
        if line.is_loop:
            statements += _loop(statement)
        else:
            statements.append(
                _returning(statement.value) if isinstance(statement, ast.Expr) else ast.unparse(statement)
            )
    return chosen, statements


def _noun(hint: str) -> str:
    name = hint.rpartition("/")[2] if hint.rpartition("/")[2].lower() in _NOUNS else hint
    return _NOUNS.get(name.lower().rstrip("0123456789"), name)


def _needs_x(line: Line, chosen: dict[str, str]) -> bool:
    """Whether a loop reads x in each round, so that its own result needs another name."""
    return line.is_loop and _USUAL in [chosen[variable] for variable in line.reads[1:]]


def _loop(statement: ast.stmt) -> list[str]:
    assert isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call)
    result, modules, start, *others = map(
        ast.unparse, [*statement.targets, statement.value.func, *statement.value.args]
    )
    rounds = [f"for {_ITEM} in {modules}:", f"    {result} = {_ITEM}({', '.join([result, *others])})"]
    return rounds if start == result else [f"{result} = {start}", *rounds]


def _returning(result: ast.expr) -> str:
    return "return " + ", ".join(map(ast.unparse, result.elts if isinstance(result, ast.Tuple) else [result]))
