"""Run the translators over a network, and make a method of what they wrote."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from porter.jobs.translate import helpers, lines, lists
from porter.jobs.translate.classes import Class, Member, Role, reference
from porter.jobs.translate.code import Attempt, Code
from porter.jobs.translate.identifiers import GLOBALS, Expression
from porter.jobs.translate.values import Value
from porter.network.operators.arithmetic import Cast
from porter.network.operators.control import Conditional
from porter.network.steps import Edge, Network, Operator, Step, Untranslatable, users

#: A function that puts an output in the layout in which it is returned.
Ending = Callable[[Code, Value], Value]


def method(
    attempt: Attempt, owner: Class, network: Network, given: Sequence[Value], ending: Ending, *, is_root: bool = False
) -> tuple[str, list[str], list[Value]]:
    """Write a network as a method of `owner`. Return its name, its arguments' names and its results."""
    code = Code(attempt, owner)
    arguments = [
        replace(value, code=code.variable(), known=None, shape=edge.shape)
        for value, edge in zip(given, network.inputs, strict=True)
    ]
    if arguments:
        code.device = Expression(f"{arguments[0]}.device")
    values = dict(zip(network.inputs, arguments, strict=True))

    for edge, readers in users(network.steps).items():
        if (
            is_root
            and edge in values
            and edge.dtype == "float64"
            and not all(isinstance(step.operator, Cast) for step in readers)
        ):
            # The caller may well pass float32.
            values[edge] = replace(values[edge], code=code.let(f"{values[edge]}.double()"))

    def value_of(edge: Edge) -> Value:
        return values[edge] if edge in values else code.stored(edge)

    for step in network.steps:
        code.step = step
        code.measured = {edge: values[edge] for edge in step.sources if edge in values}
        code.extras = {name: value_of(edge) for name, edge in step.extras.items()}
        values.update(zip(step.outputs, _translate(code, step, [value_of(edge) for edge in step.inputs]), strict=False))
    code.step = Step(Operator(), "outputs", [], [])
    results = [ending(code, value_of(edge)) for edge in network.outputs]

    statements = lines.live(code.lines, ", ".join(map(str, results)))
    handles = dict.fromkeys(handle for line in statements for handle in lines.MEMBER.findall(line.expression))
    owner.adopt([attempt.members[handle] for handle in handles])
    paths = {handle: attempt.members[handle].place for handle in handles}
    statements = lists.chained(statements, owner, paths)

    def spelled(text: str) -> str:
        return lines.MEMBER.sub(lambda found: reference(paths[found[0]]), text)

    for across_steps in (False, True):
        statements = lines.joined(statements, spelled, across_steps=across_steps)
    hints = {value.code: edge.label for edge, value in zip(network.inputs, arguments, strict=True)}
    if not is_root and len(hints) > 1 and owner.is_block:
        hints[arguments[0].code] = "inputs"
    variables, body = lines.written(statements, hints, spelled, GLOBALS | helpers.names())
    names = [variables[variable] for variable in hints]
    text = f"({', '.join(['self', *names])}):\n" + "\n".join(f"    {statement}" for statement in body)
    owner.variables += variables.values()
    return owner.method(text), names, results


def _translate(code: Code, step: Step, inputs: list[Value]) -> Sequence[Value]:
    """Translate one step. If that fails, return placeholders, so that one pass finds all such steps."""
    try:
        translator = code.attempt.translator_for(step)
        if translator is None:
            raise Untranslatable("it has no translator")
        if not translator.any_layout:
            inputs = [code.arranged(value) for value in inputs]
            code.extras = {name: code.arranged(value) for name, value in code.extras.items()}
        result = translator.write(code, step, *inputs)
    except Untranslatable as refusal:
        code.attempt.refused[step] = str(refusal)
        return _stand_ins(code, step)
    results = [result] if isinstance(result, str | Value) else result
    return [code.result(item, place=place) if isinstance(item, str) else item for place, item in enumerate(results)]


def _stand_ins(code: Code, step: Step) -> list[Value]:
    return [code.result("None", place=place) for place in range(len(step.outputs))]


def submodule(
    code: Code, body: Network, given: Sequence[Value], ending: Ending, *, part: str = ""
) -> tuple[str, list[Value]]:
    """Write a class for one of the current step's bodies. Return the code that calls it, and its results."""
    step = code.step
    nested = Class(body.name, step.path if code.attempt.has_paths else (), is_block=bool(step.path))
    member = Member(
        Role.MODULE, (step.key, part), part or step.name, nested=nested, path=() if part else code.inside(step.path)
    )
    member.is_branch = isinstance(step.operator, Conditional)
    handle = code.handle(member)
    owner = code.attempt.members[handle].nested
    assert owner
    name, _, results = method(code.attempt, owner, body, given, ending)
    return handle if name == "forward" else f"{handle}.{name}", results
