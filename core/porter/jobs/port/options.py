"""`--option KEY=VALUE`: which tensors to take, and the traits that they cannot tell."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from porter.declare.architecture import Architecture, Trait
from porter.declare.spellings import spelled
from porter.mapping.recognise import Choices
from porter.support.errors import PorterError, unknown

_SWITCH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
GENERAL = {
    "prefix": "which of several models in the file to take",
    "leave": "globs, separated by commas, of tensors, unknown config fields or files to leave behind",
    "ema": "true takes the exponential moving averages of the weights",
    "weights_only": "true ports the network's weights alone, whatever else the file's own model computes",
    "channels": "rgb or bgr: the order that the weights were trained on",
    "mean": "what is subtracted from pixels of 0..255; one number or three",
    "std": "what they are then divided by; one number or three",
}


@dataclass(frozen=True)
class Options:
    choices: Choices = field(default_factory=Choices)
    traits: dict[str, Any] = field(default_factory=dict)
    preprocess: dict[str, Any] = field(default_factory=dict)
    trim: bool = False
    weights_only: bool = False
    #: The port is an ONNX graph, which can also hold what a sentence encoder does after its network.
    for_graph: bool = False


def parse(architecture: Architecture, given: Mapping[str, Any] | None) -> Options:
    texts = {
        key: ",".join(map(str, value)) if isinstance(value, list | tuple) else spelled(value).strip()
        for key, value in (given or {}).items()
    }
    traits, trim = {trait.name: trait for trait in architecture.traits}, architecture.trim
    known = [*traits, *([trim.option] if trim else []), *GENERAL]
    for key in texts:
        if key not in known:
            raise unknown(f"{architecture.name} option", key, known)
    preprocess: dict[str, Any] = {key: _three(key, texts[key]) for key in ("mean", "std") if key in texts}
    if "channels" in texts:
        preprocess["channels"] = _choice("channels", texts["channels"], ("rgb", "bgr"))
    leave = tuple(glob.strip(" '\"") for glob in texts.get("leave", "").split(",") if glob.strip())
    return Options(
        Choices(texts.get("prefix"), leave, _choice("ema", texts.get("ema", "false"), (True, False))),
        {name: trait_value(trait, texts[name]) for name, trait in traits.items() if name in texts},
        preprocess,
        bool(trim and _choice(trim.option, texts.get(trim.option, "keep"), ("keep", "drop")) == "drop"),
        _choice("weights_only", texts.get("weights_only", "false"), (True, False)),
    )


def trait_value(trait: Trait, text: str) -> Any:
    if trait.choices:
        return _choice(trait.name, text, trait.choices)
    numbers = _numbers(text)
    if len(numbers) != 1 or numbers[0] < 0 or (numbers[0] == 0 and not trait.may_be_zero):
        wanted = "0 or a positive number" if trait.may_be_zero else "a positive number"
        raise PorterError(f"the option {trait.name} takes {wanted}, not {text!r}.")
    # Counts are often typed as 8e3 or 4.0.
    return int(numbers[0]) if numbers[0].is_integer() else numbers[0]


def _choice(key: str, text: str, choices: tuple[Any, ...]) -> Any:
    for choice in choices:
        if text.lower() == spelled(choice).lower() or _SWITCH.get(text.lower()) is choice:
            return choice
    raise PorterError(f"the option {key} takes {' or '.join(map(spelled, choices))}, not {text!r}.")


def _numbers(text: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _three(key: str, text: str) -> list[float]:
    numbers = _numbers(text)
    if len(numbers) not in (1, 3) or (key == "std" and 0 in numbers):
        raise PorterError(f"the option {key} takes one number or three, such as 58.4,57.1,57.4, not {text!r}.")
    return numbers * (3 // len(numbers))
