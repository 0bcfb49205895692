"""Call a list of modules as a whole, where a method calls one after the other."""

import collections
import re
from collections.abc import Sequence
from dataclasses import replace

from porter.jobs.translate.classes import Class, reference
from porter.jobs.translate.lines import Line
from porter.network.steps import ModulePath

_CALL = re.compile(r"([\w.]+)\((_v\d+)((?:, [^()]+)?)\)")
_ACTIVATIONS = {
    "F.relu": "ReLU", "F.relu6": "ReLU6", "F.gelu": "GELU", "F.silu": "SiLU", "F.mish": "Mish", "F.elu": "ELU",
    "F.hardswish": "Hardswish", "F.hardsigmoid": "Hardsigmoid", "torch.sigmoid": "Sigmoid", "torch.tanh": "Tanh",
}  # fmt: skip


def _as_module(line: Line) -> str | None:
    """Give the module that does what a line does, if the line only calls an activation."""
    if found := re.fullmatch(r"F\.leaky_relu\(_v\d+, \(([\d.e-]+)\)\)", line.expression):
        return f"nn.LeakyReLU({found[1]})"
    found = _CALL.fullmatch(line.expression)
    return (found and found[1] in _ACTIVATIONS and f"nn.{_ACTIVATIONS[found[1]]}({found[3][2:]})") or None


def chained(lines: Sequence[Line], owner: Class, paths: dict[str, ModulePath]) -> list[Line]:
    """`paths` has the path for each member's placeholder. It gains one for each list that is called as a whole."""
    lists = {path[:length] for path in paths.values() for length in range(1, len(path)) if path[length].isdigit()}
    result = list(lines)
    for path in sorted(lists, key=lambda path: (-len(path), path)):
        result = _as_one_call(result, owner, paths, path) or result
    return result


def _as_one_call(lines: list[Line], owner: Class, paths: dict[str, ModulePath], path: ModulePath) -> list[Line] | None:
    readers = collections.defaultdict(list)
    for line in lines:
        for variable in line.reads:
            readers[variable].append(line)
    numbers = owner.numbers_in(path)
    items = {handle: int(own[-1]) for handle, own in paths.items() if own[:-1] == path}
    calls = {line: found for line in lines if (found := _CALL.fullmatch(line.expression)) and found[1] in items}
    chain = [line for line, found in calls.items() if items[found[1]] == numbers[0]]
    if len(chain) != 1 or len(calls) != len(numbers):
        return None
    _, start, others = calls[chain[0]].groups()
    number, remaining, activations = numbers[0], numbers[1:], dict[int, str]()
    while len(readers[chain[-1].target]) == 1:
        (line,) = readers[chain[-1].target]
        found = calls.get(line)
        if found and remaining and (items[found[1]], found[2], found[3]) == (remaining[0], chain[-1].target, others):
            number = remaining.pop(0)
        elif (
            not others
            and (module := _as_module(line))
            and (remaining[:1] > [number + 1] or not (remaining or activations.get(number)))
        ):
            number += 1
            activations[number] = module
        else:
            break
        chain.append(line)
    if remaining or len(chain[-1].writes) > 1 or (others and numbers != list(range(len(numbers)))):
        return None
    if not owner.call_as_whole(path, activations, is_sequential=not others):
        return None
    handle = f"_m{len(paths)}_"
    paths[handle] = path
    hint = reference(path).rpartition(".")[2]
    whole = replace(chain[-1], expression=f"{handle}({start}{others})", hint=hint, leads=True, is_loop=bool(others))
    return [whole if line is chain[-1] else line for line in lines if line not in chain[:-1]]
