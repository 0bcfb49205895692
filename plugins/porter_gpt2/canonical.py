"""The canonical GPT-2, with Q, K and V apart."""

from collections.abc import Iterator

from porter.plugin import Layer, Map, Probe, Rule, Settings

#: Both libraries have these names for a block's steps.
STEPS = {
    "norm1": "ln_1", "qkv": "attn.c_attn", "proj": "attn.c_proj",
    "norm2": "ln_2", "fc1": "mlp.c_fc", "fc2": "mlp.c_proj",
}  # fmt: skip
_SQUARE = dict.fromkeys(("q", "k", "v", "proj"), ("width", "width"))
_DENSE = {**_SQUARE, "fc1": ("hidden", "width"), "fc2": ("width", "hidden")}


def layers(settings: Settings) -> Iterator[Layer]:
    tables = {"words": ("vocabulary", "width"), "positions": ("positions", "width")}
    yield Layer("embed", "embedding", tables, looked_up=tuple(tables))
    block: dict[str, tuple[str, ...]] = {f"norm{n}.{role}": ("width",) for n in (1, 2) for role in ("gamma", "beta")}
    for step, shape in _DENSE.items():
        block |= {f"{step}.weight": shape, f"{step}.bias": shape[:1]}
    for number in range(settings["depth"]):
        yield Layer(f"blocks.{number}", "block", block)
    yield Layer("norm", "norm", {"gamma": ("width",), "beta": ("width",)})
    yield Layer("head", "head", {"weight": ("vocabulary", "width")})


def probes(settings: Settings) -> Iterator[Probe]:
    yield Probe("embed")
    for number in range(settings["depth"]):
        yield from (Probe(f"blocks.{number}.{step}", last=4) for step in STEPS)
    yield from (Probe("norm"), Probe("logits", output=True))


def conv1d(step: str, weight: str, bias: str, window: str = "") -> list[Rule]:
    """Map a dense layer whose weight is stored as (in, out). The step `qkv` fuses three such layers."""
    if step != "qkv":
        return [Map(f"{{block}}.{step}.weight", weight, f"o i -> {window} i o"), Map(f"{{block}}.{step}.bias", bias)]
    weights, biases = (tuple(f"{{block}}.{part}.{role}" for part in "qkv") for role in ("weight", "bias"))
    return [Map(weights, weight, f"n o i -> {window} i (n o)"), Map(biases, bias, "n o -> (n o)")]


def usual(settings: Settings) -> Settings:
    """Return the default traits. Every released GPT-2 has attention heads that are 64 wide."""
    return {"heads": max(settings["width"] // 64, 1)}


def check(settings: Settings) -> str | None:
    if not isinstance(settings["heads"], int) or settings["width"] % settings["heads"]:
        return f"is {settings['width']} wide, which {settings['heads']} heads do not divide. Give --option heads=NUMBER"
    return None
