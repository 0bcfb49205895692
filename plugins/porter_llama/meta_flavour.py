"""Llama in Meta's own checkpoints, whose RoPE turns each row of a head against its neighbour."""

from collections.abc import Iterator, Mapping

from porter.plugin import Fields, Flavour, Ignore, JsonConfig, Listing, Map, PorterError, Ranks, Rule, Settings, Tap

from . import frequencies
from .meta_axes import split_axes
from .meta_params import hidden_width, params_for
from .releases import from_kit, usual

_TRANSFORMERS = from_kit.flavours[0]
#: The defaults in Meta's code.
_STOCK = {**_TRANSFORMERS.traits, "epsilon": 1e-5}
_MODULES = {
    "norm1": "attention_norm", "v": "attention.wv", "proj": "attention.wo", "norm2": "ffn_norm",
    "gate": "feed_forward.w1", "up": "feed_forward.w3", "down": "feed_forward.w2",
}  # fmt: skip


def _pairs_in_a_head(settings: Settings) -> int:
    return int(settings["queries"] // settings["heads"] // 2)


def _rules() -> Iterator[Rule]:
    yield Map("embed.weight", "tok_embeddings.weight")
    interleaved = "(head half pair) i -> (head pair half) i"
    for step in "qk":
        stored = f"{{block}}.attention.w{step}.weight"
        yield Map(f"{{block}}.{step}.weight", stored, interleaved, axes={"half": 2, "pair": _pairs_in_a_head})
    yield from (Map(f"{{block}}.{step}.weight", f"{{block}}.{module}.weight") for step, module in _MODULES.items())
    yield from (Map("norm.weight", "norm.weight"), Map("head.weight", "output.weight"))
    yield Ignore("*rope.freqs", "RoPE's frequencies, which the code computes itself")


def _taps(settings: Settings) -> Iterator[Tap]:
    yield from (Tap("embed", "tok_embeddings"), Tap("norm", "norm"), Tap("logits", "output", {"logits": ""}, output=0))
    for number in range(settings["depth"]):
        yield from (Tap(f"blocks.{number}.{step}", f"layers.{number}.{module}") for step, module in _MODULES.items())


def _axes(shapes: Mapping[str, tuple[int, ...]], count: int) -> dict[str, int]:
    queries = shapes.get("layers.0.attention.wq.weight", ())
    if len(queries) == 2 and queries[0] * count < queries[1] and queries[1] % queries[0] == 0:
        raise PorterError(
            f"has {count} of the model's {queries[1] // queries[0]} shards. Download the others beside it."
        )
    return split_axes(shapes)


def _rope(params: Fields) -> Settings:
    """Read the RoPE traits. Meta's code hard-codes the scaling, whose factor differs between releases."""
    traits: dict[str, object] = {name: _STOCK[name] for name in _STOCK if name.startswith("rope_")}
    del traits["rope_theta"]
    if params.choice("use_scaled_rope", {True: True, False: False}, False):
        traits["rope_scaling"] = "llama3"
        del traits["rope_factor"]
    for trait, field in {"rope_theta": "rope_theta", "rope_factor": "rope_scaling_factor"}.items():
        if field in params:
            traits[trait] = params.positive(field, 1)
    return traits


def _traits(params: Fields, settings: Settings) -> Settings:
    # The early releases leave the vocabulary to the tokenizer.
    if params.get("vocab_size", -1) not in (-1, settings["vocabulary"]):
        raise params.invalid("vocab_size", f"-1 or the {settings['vocabulary']} rows of its embedding")
    multiplier = params.positive("ffn_dim_multiplier", 1)
    if hidden_width(settings["width"], params.count("multiple_of", 256), multiplier) != settings["hidden"]:
        raise params.invalid("multiple_of", f"such that, with ffn_dim_multiplier, its MLP is {settings['hidden']} wide")
    traits = {"heads": params.count("n_heads", 32), "epsilon": params.positive("norm_eps", 1e-5), **_rope(params)}
    if from_kit.check and from_kit.check({**settings, **traits}):
        rows = f"{settings['queries']} rows of queries and {settings['keys']} of keys"
        raise params.invalid("n_heads", f"a number of heads that fits its {rows}")
    return traits


_CONFIG = JsonConfig(
    name="params.json", arguments=params_for, traits=_traits, harmless=("max_batch_size", "max_seq_len")
)


def _stated(listing: Listing, settings: Settings) -> Settings:
    if settings["queries"] != settings["width"]:
        raise PorterError(
            "is only a part of a model: its queries are not as wide as its embedding. Name all its shards."
        )
    # It stores a tied head twice.
    tied = listing.is_copy("output.weight", "tok_embeddings.weight")
    in_params = _CONFIG.stated(listing, settings)
    # The code of Llama 1 and 2 fixes the base, and that of Llama 3 has its own default.
    in_code = {"rope_theta": usual(settings)["rope_theta"]} if in_params else {}
    return {**in_code, **frequencies.traits(listing, settings), **(in_params or {}), "tied": tied}


def _folder(settings: Settings) -> dict[str, str]:
    if settings["queries"] != settings["width"]:
        raise PorterError(
            "Meta's Llama has no head_dim: its heads are together as wide as the model, and these are not."
        )
    return _CONFIG.folder(settings)


def _cannot(settings: Settings) -> str | None:
    scaling = settings["rope_scaling"]
    return f"Meta's code has no {scaling} scaling of RoPE" if scaling in ("yarn", "longrope") else None


flavour = Flavour(
    "meta",
    framework="torch",
    model=".meta_model",
    rewritten=True,
    rules=list(_rules()),
    names=lambda layer, _: layer.name.replace("blocks", "layers"),
    taps=_taps,
    traits=_STOCK,
    cannot=_cannot,
    patches=("rope_scaling=linear", "rope_factor", "rope_low", "rope_high", "rope_context"),
    writes={".pth": "torch-zip"},
    folder=_folder,
    saved_in="consolidated.00.pth",
    ranks=Ranks(_axes, most=lambda settings: params_for(settings)["n_kv_heads"]),
    carries={"tokenizer.model": ("tokenizer.model",)},
    configured=True,
    stated=_stated,
    assumes=_TRANSFORMERS.assumes,
)
