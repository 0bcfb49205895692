"""BERT in google-research/bert."""

from collections.abc import Iterator

from porter.plugin import KERAS, Fields, Flavour, Ignore, JsonConfig, Listing, Map, Rule, Settings, Tap, Tied

from . import canonical
from .sizes import sizes_for

_SCOPES = {
    "q": "attention/self/query", "k": "attention/self/key", "v": "attention/self/value",
    "proj": "attention/output/dense", "norm1": "attention/output/LayerNorm",
    "fc1": "intermediate/dense", "fc2": "output/dense", "norm2": "output/LayerNorm",
}  # fmt: skip
_DROPOUT = ("hidden_dropout_prob", "attention_probs_dropout_prob")
_HEADS = {"next_sentence": "cls/seq_relationship/", "classifier": "", "span": "cls/squad/"}


def _rules() -> Iterator[Rule]:
    for role, name in {"words": "word", "positions": "position", "segments": "token_type"}.items():
        yield Map(f"embed.{role}", f"bert/embeddings/{name}_embeddings")
    yield from KERAS.layer_norm("embed.norm", "bert/embeddings/LayerNorm")
    for step, scope in _SCOPES.items():
        usual = KERAS.layer_norm if step.startswith("norm") else KERAS.dense
        yield from usual(f"{{block}}.{step}", f"{{block}}/{scope}")
    yield from KERAS.dense("pooler", "bert/pooler/dense")
    yield from KERAS.dense("masked_lm.dense", "cls/predictions/transform/dense")
    yield from KERAS.layer_norm("masked_lm.norm", "cls/predictions/transform/LayerNorm")
    yield Map("masked_lm.bias", "cls/predictions/output_bias")
    yield Tied("masked_lm.decoder.weight", "embed.words")
    yield Tied("masked_lm.decoder.bias", "masked_lm.bias")
    for head, scope in _HEADS.items():
        yield from (Map(f"{head}.weight", f"{scope}output_weights"), Map(f"{head}.bias", f"{scope}output_bias"))
    yield from (Ignore(name, "the state of loss scaling") for name in ("*loss_scale", "good_steps", "bad_steps"))


def _block(name: str) -> str:
    return name.replace("blocks.", "bert/encoder/layer_")


def _taps(settings: Settings) -> Iterator[Tap]:
    yield Tap("embed", "bert/embeddings/LayerNorm", {"embedding_output": ""})
    for block in (f"blocks.{number}" for number in range(settings["depth"])):
        yield from (Tap(f"{block}.{step}", f"{_block(block)}/{scope}") for step, scope in _SCOPES.items())
    outputs = {"sequence": "sequence_output", "pooler": "pooled_output", "classifier": "logits"}
    for probe, key in {**outputs, "span.start": "start_logits", "span.end": "end_logits"}.items():
        yield Tap(probe, key, output=key)
    for head in ("masked_lm", "next_sentence"):
        key = f"{head}_logits"
        yield Tap(head, key, {key: "", f"{head}_log_probs": "log_softmax"}, output=key)


def _traits(config: Fields, _: Settings) -> Settings:
    # Google's config says gelu, but its code computes the tanh approximation.
    activation = config.choice("hidden_act", {"gelu": "gelu_tanh", "relu": "relu"}, "gelu")
    traits = {"heads": config.count("num_attention_heads", 12), "activation": activation}
    rates = {field: config[field] for field in _DROPOUT if field in config}
    return {**traits, "dropout_rates": rates} if rates else traits


def _config(settings: Settings) -> Settings:
    rates = {field: rate for field, rate in settings.get("dropout_rates", {}).items() if field in _DROPOUT}
    return {**sizes_for(settings), "hidden_act": "relu" if settings["activation"] == "relu" else "gelu", **rates}


# The released configs also have fields that its code never reads.
_CONFIG = JsonConfig(
    name="bert_config.json",
    arguments=_config,
    traits=_traits,
    harmless=("initializer_range", "directionality", "pooler_*"),
)


def _was_trained(listing: Listing, variable: str) -> bool:
    """The optimiser keeps its moments only for the variables that get a gradient."""
    return any(f"{variable}/" in name for name in listing.shapes)


def _stated(listing: Listing, settings: Settings) -> Settings:
    stated = {"epsilon": 1e-12, **(_CONFIG.stated(listing, settings) or {})}
    if not settings["classifier"]:
        stated["classifies"] = "sequences"
    elif not settings["pooler"] or _was_trained(listing, "output_weights"):
        # Its BertModel always builds a pooler, but only a classifier of sequences trains it.
        stated["classifies"] = "sequences" if _was_trained(listing, "pooler/dense/kernel") else "tokens"
    # Its scripts take this as a flag, so only the vocabulary tells.
    if listing.folder and (vocabulary := listing.folder / "vocab.txt").is_file():
        words = vocabulary.read_text(encoding="utf-8-sig", errors="replace").split()
        stated["lower_case"] = not any(word.isascii() and word.isalpha() and not word.islower() for word in words)
    return stated


flavour = Flavour(
    "google",
    framework="tf",
    eager=True,
    model=".google_model",
    rewritten=True,
    rules=list(_rules()),
    names=lambda layer, _: _block(layer.name),
    taps=_taps,
    traits={"heads": 2, "activation": "gelu_tanh", "epsilon": 1e-12, "classifies": "sequences"},
    patches=("activation=gelu_erf", "epsilon"),
    omits=canonical.other_heads,
    folder=_CONFIG.folder,
    saved_in="bert_model.ckpt",
    carries={"vocab.txt": ("vocab.txt",)},
    configured=True,
    stated=_stated,
    assumes=canonical.usual,
)
