"""Everything that users' programs may rely on, one promise a line: python tests/surface.py"""

import dataclasses
import importlib
import inspect

import pydantic

from porter.cli.app import app

MODULES = ["porter", "porter.plugin", "porter.onnx", "porter.testing"]
RESULTS = [
    "porter.jobs.port.job:Port",
    "porter.jobs.translate.output:Translation",
    "porter.jobs.match.match:Match",
    "porter.jobs.port.load_into:Loaded",
    "porter.verdict.report:ProbeResult",
    "porter.verdict.report:Cause",
]
# Of these classes, only what docs/plugins.md describes is public.
PARTLY_PUBLIC = {
    "porter.plugin.Framework": ["conventions", "requires", "writes", "owns", "runner", "fill"],
    "porter.plugin.Runner": ["conventions", "trace", "rerun", "weights", "assign"],
    "porter.plugin.Recorder": ["inputs", "begin", "end", "finish"],
    "porter.plugin.Tokens": [],
    "porter.plugin.Fields": ["positive", "count", "choice", "invalid"],
}


def parameters(name, function):
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        if not one.name.startswith("_") and one.name != "self":
            place = "" if one.kind == one.KEYWORD_ONLY else f" at {position}"
            default = "" if one.default is one.empty else f" = {one.default!r}"
            yield f"{name}({one.name}{default}){place}"


def of_object(name, thing):
    yield name
    if name.rpartition(".")[2].isupper():
        for member in (member for member in dir(type(thing)) if not member.startswith("_")):
            if inspect.isfunction(method := getattr(type(thing), member)):
                yield from of_object(f"{name}.{member}", method)
    elif name in PARTLY_PUBLIC:
        yield from parameters(name, thing) if dataclasses.is_dataclass(thing) else ()
        for member in PARTLY_PUBLIC[name]:
            assert hasattr(thing, member) or member in thing.__annotations__
            yield from of_object(f"{name}.{member}", getattr(thing, member, None))
    elif inspect.isfunction(thing):
        yield from parameters(name, thing)
    elif inspect.isclass(thing) and issubclass(thing, pydantic.BaseModel):
        yield from (f"{name}.{field}" for field in thing.model_fields)
    elif inspect.isclass(thing):
        fields = dataclasses.is_dataclass(thing)
        yield from parameters(name, thing) if fields and name.startswith("porter.plugin") else ()
        inherited = [name for base in thing.__mro__[1:] if base.__name__ == "Outcome" for name in vars(base)]
        members = {*vars(thing), *inherited, *([one.name for one in dataclasses.fields(thing)] if fields else [])}
        if name.startswith("porter.plugin") and fields:
            members -= {one.name for one in dataclasses.fields(thing)}
        yield from (f"{name}.{member}" for member in sorted(members) if not member.startswith("_"))


def of_command(name, command):
    yield name
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    yield from (f"{name} argument {n}" + " (optional)" * (not one.required) for n, one in enumerate(arguments, 1))
    flags = [one for one in command.params if one not in arguments]
    yield from (f"{name} {flag}" for one in flags for flag in (*one.opts, *one.secondary_opts))
    for child, subcommand in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {child}", subcommand)


def promises():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from of_object(f"{module.__name__}.{name}", getattr(module, name))
    for module, name in (one.split(":") for one in RESULTS):
        yield from of_object(f"result {name}", getattr(importlib.import_module(module), name))
    yield from of_command("$ porter", app)


if __name__ == "__main__":
    print("\n".join(promises()))
