"""The canonical BERT: an encoder, and the heads that may sit on it."""

from collections.abc import Iterator

from porter.plugin import Layer, Probe, Settings

Tensors = dict[str, tuple[int | str, ...]]

STEPS = ("q", "k", "v", "proj", "norm1", "fc1", "fc2", "norm2")
HEADS = ("masked_lm", "next_sentence", "classifier", "span")
_TABLES = {"words": "vocabulary", "positions": "positions", "segments": "segments"}


def _dense(outputs: int | str = "width", inputs: str = "width", name: str = "") -> Tensors:
    return {f"{name}weight": (outputs, inputs), f"{name}bias": (outputs,)}


def _norm(name: str) -> Tensors:
    return {f"{name}gamma": ("width",), f"{name}beta": ("width",)}


def layers(settings: Settings) -> Iterator[Layer]:
    tables: Tensors = {role: (rows, "width") for role, rows in _TABLES.items()}
    yield Layer("embed", "embedding", tables | _norm("norm."), looked_up=tuple(tables))
    block = _norm("norm1.") | _norm("norm2.") | _dense("hidden", name="fc1.") | _dense("width", "hidden", "fc2.")
    for step in ("q", "k", "v", "proj"):
        block |= _dense(name=f"{step}.")
    for number in range(settings["depth"]):
        yield Layer(f"blocks.{number}", "block", block)
    masked_lm = (
        _dense(name="dense.") | _norm("norm.") | _dense("vocabulary", name="decoder.") | {"bias": ("vocabulary",)}
    )
    parts = {"pooler": _dense(), "masked_lm": masked_lm, "next_sentence": _dense(2), "classifier": _dense("classes")}
    for part, tensors in {**parts, "span": _dense(2)}.items():
        yield Layer(part, part, tensors, part=part)


def probes(settings: Settings) -> Iterator[Probe]:
    yield Probe("embed")
    for number in range(settings["depth"]):
        yield from (Probe(f"blocks.{number}.{step}", last=4) for step in STEPS)
    is_bare = not any(settings[head] for head in HEADS)
    yield Probe("sequence", output=is_bare)
    yield Probe("pooler", output=is_bare, part="pooler")
    yield from (Probe(head, output=True, part=head) for head in HEADS[:3])
    yield from (Probe(f"span.{end}", output=True, part="span") for end in ("start", "end"))


def other_heads(settings: Settings) -> list[str]:
    """Name the heads that this model's task does not use. Fine-tuning may leave them in the file."""
    if settings["classifier"]:
        return ["masked_lm", "next_sentence", "span"]
    return ["masked_lm", "next_sentence"] if settings["span"] else []


def usual(settings: Settings) -> Settings:
    """Return the default traits. Every released BERT has attention heads that are 64 wide."""
    heads = max(settings["width"] // 64, 1)
    return {"heads": heads, "classifies": "sequences" if settings["pooler"] or not settings["classifier"] else "tokens"}


def check(settings: Settings) -> str | None:
    if not isinstance(settings["heads"], int) or settings["width"] % settings["heads"]:
        return f"is {settings['width']} wide, which {settings['heads']} heads do not divide. Give --option heads=NUMBER"
    pools = settings["next_sentence"] or (settings["classifier"] and settings["classifies"] == "sequences")
    if pools and not settings["pooler"]:
        return "has a head for whole sequences, but no pooler. If it labels tokens, give --option classifies=tokens"
    return None
