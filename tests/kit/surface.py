"""The documented names that users' programs may rely on, one promise a line: python tests/kit/surface.py"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pydantic

from porter.cli.app import app

ROOT = Path(__file__).parents[2]
DOCS = "\n".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
CODE_IN_DOCS = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", DOCS))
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
    "porter.plugin.ImmutableWeightsRunner": ["tensors", "put", "as_tensor", "as_array", "replaced"],
    "porter.plugin.Tokens": [],
    "porter.plugin.Fields": ["positive", "count", "choice", "invalid"],
}


# A plugin is handed these, and never makes one.
MADE_BY_PORTER = ["porter.plugin.Call", "porter.plugin.Trace"]


def signature_in_docs(name):
    """The bare names inside any call of it that the docs show."""
    calls = re.findall(rf"\b{name.rpartition('.')[2]}\(([^()`]*)\)`", CODE_IN_DOCS)
    return {word.partition("=")[0].strip() for call in calls for word in call.split(",")}


def parameters(name, function):
    for position, item in enumerate(inspect.signature(function).parameters.values()):
        if not item.name.startswith("_") and item.name != "self":
            # The docs give most optional fields in a table, which promises their names and not their order.
            has_place = item.default is item.empty or item.name in signature_in_docs(name)
            place = f" at {position}" if has_place and item.kind != item.KEYWORD_ONLY else ""
            default = "" if item.default is item.empty else f" = {item.default!r}"
            yield f"{name}({item.name}{default}){place}"


def of_object(name, thing):
    yield name
    if name in MADE_BY_PORTER:
        return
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
        inherited = [
            name for base in thing.__mro__[1:] if base.__name__ in ("Outcome", "JobResult") for name in vars(base)
        ]
        members = {*vars(thing), *inherited, *([item.name for item in dataclasses.fields(thing)] if fields else [])}
        if name.startswith("porter.plugin") and fields:
            members -= {item.name for item in dataclasses.fields(thing)}
        yield from (f"{name}.{member}" for member in sorted(members) if not member.startswith("_"))


def of_command(name, command):
    yield name
    arguments = [item for item in command.params if item.param_type_name == "argument"]
    for number, item in enumerate(arguments, 1):
        yield f"{name} argument {number}"
        if not item.required:
            yield f"{name} argument {number} (optional)"
    flags = [item for item in command.params if item not in arguments]
    yield from (f"{name} {flag}" for item in flags for flag in (*item.opts, *item.secondary_opts))
    for child, subcommand in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {child}", subcommand)


def every_name():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from of_object(f"{module.__name__}.{name}", getattr(module, name))
    for module, name in (item.split(":") for item in RESULTS):
        yield from of_object(f"result {name}", getattr(importlib.import_module(module), name))
    yield from of_command("$ porter", app)


def promises():
    """The names that the docs show. Commands and flags count too, since `--help` shows them."""
    documented = set(re.findall(r"\w+", CODE_IN_DOCS))
    for line in every_name():
        last_name = re.findall(r"\w+", re.split(r" = |\)", line)[0])[-1]
        is_exported = line.rpartition(".")[0] in MODULES or line.startswith("porter.onnx.edit(")
        if line.startswith("$") or is_exported or last_name in documented:
            yield line


if __name__ == "__main__":
    print("\n".join(promises()))
