"""The canonical Llama. Within a head, RoPE turns the first half of the rows against the second."""

from collections.abc import Iterator

from porter.plugin import Layer, Probe, Settings

#: Q and K are not compared, since the flavours order their rows differently.
STEPS = ("norm1", "v", "proj", "norm2", "gate", "up", "down")
_BLOCK: dict[str, tuple[str, ...]] = {
    "norm1": ("width",), "q": ("queries", "width"), "k": ("keys", "width"), "v": ("keys", "width"),
    "proj": ("width", "queries"), "norm2": ("width",), "gate": ("hidden", "width"), "up": ("hidden", "width"),
    "down": ("width", "hidden"),
}  # fmt: skip

#: The defaults in Meta's code. With `rope_scaling` at none, the others have no effect.
UNSCALED = {"rope_scaling": "none", "rope_factor": 8.0, "rope_low": 1.0, "rope_high": 4.0, "rope_context": 8192}
STOCK = {"heads": 4, "epsilon": 1e-5, "rope_theta": 10000.0, **UNSCALED, "context": 4096}
#: The vocabulary size of Llama 3 and later.
LARGE_VOCABULARY = 128256
#: Llama 3.2's 1B and 3B, by width and depth.
_SMALL = ((2048, 16), (3072, 28))


def layers(settings: Settings) -> Iterator[Layer]:
    yield Layer("embed", "embedding", {"weight": ("vocabulary", "width")}, looked_up=("weight",))
    block = {f"{step}.weight": shape for step, shape in _BLOCK.items()}
    for number in range(settings["depth"]):
        yield Layer(f"blocks.{number}", "block", block)
    yield Layer("norm", "norm", {"weight": ("width",)})
    yield Layer("head", "head", {"weight": ("vocabulary", "width")})


def probes(settings: Settings) -> Iterator[Probe]:
    yield Probe("embed")
    for number in range(settings["depth"]):
        yield from (Probe(f"blocks.{number}.{step}", last=2) for step in STEPS)
    yield from (Probe("norm"), Probe("logits", output=True))


def _nearest_heads(settings: Settings, head_width: int) -> int:
    """The number of heads that fits the tensors and comes nearest to this width."""
    fitting = [heads for heads in range(1, settings["queries"] + 1) if not check({**settings, "heads": heads})]
    return min(fitting, key=lambda heads: abs(settings["queries"] // heads - head_width), default=1)


def usual(settings: Settings) -> Settings:
    """Return the default traits, which are those of the Llama release that has these sizes."""
    is_third = settings["vocabulary"] == LARGE_VOCABULARY
    is_small = is_third and (settings["width"], settings["depth"]) in _SMALL
    head_width = 64 if is_small and settings["width"] == 2048 else 128
    return {
        "heads": _nearest_heads(settings, head_width),
        "rope_theta": 500000.0 if is_third else 10000.0,
        "rope_factor": 32.0 if is_small else 8.0,
        "context": 131072 if settings.get("rope_scaling") == "llama3" else 8192 if is_third else 4096,
    }


def check(settings: Settings) -> str | None:
    heads, queries, keys = settings["heads"], settings["queries"], settings["keys"]
    if not isinstance(heads, int) or queries % (2 * heads) or keys % (queries // heads) or queries % keys:
        return (
            f"has {queries} rows of queries and {keys} of keys, which {heads} heads do not fit. Give --option heads=N"
        )
    return None
