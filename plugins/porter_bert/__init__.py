"""BERT in Google's checkpoints and in transformers."""

from porter.plugin import Architecture, Case, Listing, Tokens, Trait, hookimpl

from . import canonical, google_flavour, transformers_flavour


def _lookalike(listing: Listing) -> str | None:
    """Recognise relatives such as RoBERTa, which have the same tensors but number positions differently."""
    if not any(name.endswith("embeddings.token_type_embeddings.weight") for name in listing.shapes):
        return None
    if (model_type := listing.config.get("model_type", "bert")) != "bert":
        return f"transformers' {model_type}, not BERT"
    return "a RoBERTa, not BERT" if any(name.startswith("roberta.") for name in listing.shapes) else None


bert = Architecture(
    "bert",
    summary="BERT of any depth and width: alone, with its pretraining heads, or fine-tuned",
    layers=canonical.layers,
    probes=canonical.probes,
    cases=[
        Case("a padded batch", lambda settings: (3, min(settings["positions"], 16))),
        Case("a long input", lambda settings: (1, min(settings["positions"], 256))),
    ],
    flavours=[google_flavour.flavour, transformers_flavour.flavour],
    sizes=[{"depth": 2}],
    counts=("depth",),
    dimensions={"width": 128, "hidden": 160, "vocabulary": 101, "positions": 48, "segments": 2, "classes": 3},
    traits=[
        Trait("heads", "the number of attention heads", cause="attention", asked=True),
        Trait("activation", "GELU's form, or another function", ("gelu_tanh", "gelu_erf", "relu"), "activation"),
        Trait("epsilon", "the layer norms' epsilon", cause="norm-epsilon"),
        Trait("classifies", "what the classifier labels", ("sequences", "tokens"), asked=True),
    ],
    inputs=Tokens("vocabulary", segments="token_type_ids", segment_count="segments"),
    lookalike=_lookalike,
    check=canonical.check,
    streams=True,
    special_tokens={"pad_token_id": ("[PAD]",)},
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [bert]
