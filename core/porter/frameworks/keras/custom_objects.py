"""Replace the custom functions and classes in a config with the user's own. The file's code is never run."""

import collections
import inspect
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import tensorflow as tf

from porter.frameworks.keras import config_guard
from porter.frameworks.opening import NeedsLayers
from porter.support.errors import PorterError, unknown

_ACTIVATIONS = ("activation", "recurrent_activation")
#: The first MobileNets stored relu6 as a custom object.
_WELL_KNOWN = {"relu6": tf.nn.relu6}
_KEPT = ("name", "batch_input_shape", "arguments")
_ON_TEXT = ("StringLookup", "IntegerLookup", "TextVectorization", "Hashing", "HashedCrossing")
_REPLACEABLE = ("Lambda", "function")


def _lambda_factory(given: Any, library: ModuleType) -> type:
    """Wrap the user's function or class in a class whose `from_config` builds the replacement for a Lambda layer."""

    def from_config(config: dict[str, Any]) -> Any:
        arguments = config.pop("arguments", None) or {}
        return (
            given(**arguments, **config)
            if isinstance(given, type)
            else library.layers.Lambda(given, arguments=arguments, **config)
        )

    return type("Given", (), {"from_config": staticmethod(from_config)})


def _drop_unwanted(settings: dict[str, Any], kind: type) -> None:
    """Remove the arguments that Keras saves for every layer, if this class does not accept them."""
    parameters = inspect.signature(kind).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in {"name", "trainable", "dtype"} - set(parameters):
            settings.pop(name, None)


def _check_arguments(name: str, given: Any, arguments: Mapping[str, object]) -> None:
    try:
        if inspect.isfunction(given):
            inspect.signature(given).bind(None, **arguments)
    except TypeError as error:
        wanted = ", ".join(["x", *arguments])
        raise PorterError(f"the function for --layer {name} does not fit ({error}). It must take ({wanted}).") from None


def _bare_name(name: object) -> str:
    """Strip the package from a registered object's name, which Keras writes as `package>name`."""
    return str(name).rpartition(">")[2]


def _name_of(entry: Mapping[str, Any]) -> str:
    settings = entry.get("config")
    return str(settings.get("name", "")) if isinstance(settings, dict) else _bare_name(settings)


def substitute(
    config: dict[str, Any], given: Mapping[str, object], library: ModuleType, path: Path, own: Mapping[str, object]
) -> dict[str, object]:
    """Edit the config in place and return its custom objects. Raise one error that lists all that is missing.

    `own` are the classes that porter has put in the config itself.
    """
    objects = dict(own)
    seen: set[str] = set()
    used: set[str] = set()
    missing: dict[str, str] = {}
    for entry in config_guard.entries(config):
        kind, settings = entry["class_name"], entry.get("config")
        names = [_name_of(entry), _bare_name(kind)]
        if kind == "function" or (isinstance(settings, dict) and "name" in settings and "Policy" not in kind):
            seen.update(names)
        if name := next((name for name in names if name in given), None):
            used.add(name)
            _replace(entry, name, given[name], objects, library)
        if not isinstance(settings, dict):
            continue
        for key in _ACTIVATIONS:
            value = entry["config"].get(key)
            if (
                isinstance(value, dict)
                and value.get("class_name") == "function"
                and library.__name__ == "tf_keras"
                and _name_of(value) in given
            ):
                value = entry["config"][key] = _name_of(value)
            if isinstance(value, str) and (
                _bare_name(value) in given or not hasattr(library.activations, value.removesuffix("_v2"))
            ):
                seen.add(_bare_name(value))
                if function := {**_WELL_KNOWN, **given}.get(_bare_name(value)):
                    objects[value] = function
                elif not hasattr(library.layers, value):
                    missing[_bare_name(value)] = (
                        f"{_bare_name(value)}: an activation that {library.__name__} does not have"
                    )
    if unused := [name for name in given if name not in seen | used]:
        raise unknown(f"layer in {path}:", unused[0], sorted(filter(None, seen)))
    _refuse_missing(config, objects, missing, library, path)
    return objects


def _replace(entry: dict[str, Any], name: str, given: object, objects: dict[str, object], library: ModuleType) -> None:
    key = f"given_{len(objects)}"
    if not callable(given) or (isinstance(given, type) and not issubclass(given, library.layers.Layer)):
        raise PorterError(
            f"--layer {name} must name a function or, for this file, a subclass of {library.__name__}.layers.Layer."
        )
    if entry["class_name"] == "function":
        entry["config"], objects[key] = key, given
    elif isinstance(given, type) and entry["class_name"] != "Lambda":
        entry["class_name"], objects[key] = key, given
        _drop_unwanted(entry["config"], given)
    else:
        entry["config"] = {name: entry["config"][name] for name in _KEPT if entry["config"].get(name)}
        entry["class_name"], objects[key] = key, _lambda_factory(given, library)
        _check_arguments(name, given, entry["config"].get("arguments", {}))
    if "module" in entry:
        entry["module"], entry["registered_name"] = None, key


def _refuse_missing(
    config: dict[str, Any], objects: Mapping[str, object], missing: dict[str, str], library: ModuleType, path: Path
) -> None:
    hazards = list(config_guard.hazards(config, library, objects))
    instances = collections.Counter(entry["class_name"] for entry, _ in hazards)
    others = [
        f"{_name_of(entry)} ({entry['class_name']}) has no translator"
        for entry in config_guard.entries(config)
        if entry["class_name"] in _ON_TEXT
    ]
    originals = {name: name for name in missing}
    for entry, reason in hazards:
        kind, name = entry["class_name"], _name_of(entry)
        # Ask once for a class that several layers use.
        name = _bare_name(kind) if instances[kind] > 1 and kind not in _REPLACEABLE else name
        if name:
            originals[name] = name if kind in _REPLACEABLE else _bare_name(kind)
            missing[name] = f"{missing[name]}; {reason}" if name in missing and reason not in missing[name] else reason
        else:
            others.append(reason)
    if missing or others:
        lines = "".join(f"\n  {line}" for line in [*missing.values(), *others])
        advice = "\nSave the model without the layers that have no translator; run those yourself." if others else ""
        raise NeedsLayers(
            f"cannot translate {path}, since porter runs no code from a file:{lines}{advice}"
            if missing
            else f"cannot translate {path}:{lines}{advice}",
            originals,
        )
