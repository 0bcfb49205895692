"""Run the translators over a network, and make a method of what they wrote."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from porter.jobs.translate import helpers, known_settings, lines
from porter.jobs.translate.classes import Class, Member, Role
from porter.jobs.translate.code import Attempt, Code
from porter.jobs.translate.identifiers import GLOBALS, Expression
from porter.jobs.translate.values import Untranslatable, Value
from porter.network.steps import Edge, Network, Step, users

#: A function that puts an output in the layout in which it is returned.
Ending = Callable[[Code, Value], Value]
_CONTROL_FLOW = ("tf.If", "tf.StatelessIf", "tf.Switch", "tf.While", "tf.StatelessWhile", "tf.Exit")


def method(
    attempt: Attempt, owner: Class, network: Network, given: Sequence[Value], ending: Ending, *, is_root: bool = False
) -> tuple[str, list[str], list[Value]]:
    """Write a network as a method of `owner`. Return its name, its arguments' names and its results."""
    code = Code(attempt, owner)
    arguments = [replace(value, code=code.variable(), known=None) for value in given]
    if arguments:
        code.device = Expression(f"{arguments[0]}.device")
    values = dict(zip(network.inputs, arguments, strict=True))

    for edge, readers in users(network.steps).items():
        if is_root and edge in values and edge.dtype == "float64" and any(step.kind != "tf.Cast" for step in readers):
            # The caller may well pass float32.
            values[edge] = replace(values[edge], code=code.let(f"{values[edge]}.double()"))

    def value_of(edge: Edge) -> Value:
        return values[edge] if edge in values else code.stored(edge)

    for step in network.steps:
        code.step = step
        code.extras = {name: value_of(edge) for name, edge in step.extras.items()}
        values.update(zip(step.outputs, _translate(code, step, [value_of(edge) for edge in step.inputs]), strict=False))
    code.step = Step("", "outputs", [], [])
    results = [ending(code, value_of(edge)) for edge in network.outputs]

    statements = lines.live(code.lines, ", ".join(map(str, results)))
    spelled = lines.with_members(statements, lambda handle: owner.adopt(attempt.members[handle]))
    for across_steps in (False, True):
        statements = lines.joined(statements, spelled, across_steps=across_steps)
    hints = {value.code: edge.label for edge, value in zip(network.inputs, arguments, strict=True)}
    names, body = lines.written(statements, hints, spelled, GLOBALS | helpers.names())
    text = f"({', '.join(['self', *names])}):\n" + "\n".join(f"    {statement}" for statement in body)
    return owner.method(text), names, results


def _translate(code: Code, step: Step, inputs: list[Value]) -> Sequence[Value]:
    """Translate one step. If that fails, return placeholders, so that one pass finds all such steps."""
    try:
        translator, vague = code.attempt.translator_for(step), code.attempt.vague
        follows_vague = not step.body and not vague.isdisjoint(step.sources)
        if step.unreadable or follows_vague:
            vague.update(step.outputs)
        if translator is None and (unread := known_settings.unread(step)):
            raise Untranslatable(f"it has no translator that reads its {' and '.join(unread)}")
        if translator is None:
            raise Untranslatable(step.unreadable if step.kind in _CONTROL_FLOW else "it has no translator")
        if follows_vague:
            return _stand_ins(code, step)
        if step.unreadable:
            raise Untranslatable(step.unreadable)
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


def submodule(code: Code, step: Step, given: Sequence[Value], ending: Ending) -> tuple[str, list[Value]]:
    """Write a class for the step's body. Return the code that calls it, and its results."""
    assert step.body
    handle = code.handle(Member(Role.MODULE, step.key, step.name, nested=Class(step.body.name)))
    owner = code.attempt.members[handle].nested
    assert owner
    name, _, results = method(code.attempt, owner, step.body, given, ending)
    return handle if name == "forward" else f"{handle}.{name}", results
