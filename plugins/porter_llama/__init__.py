"""Llama in Meta's checkpoints and in transformers."""

from porter.plugin import Architecture, Case, Listing, Tokens, Trait, hookimpl

from . import canonical, meta_flavour, transformers_flavour


def _lookalike(listing: Listing) -> str | None:
    """Recognise relatives such as Mistral and Gemma, which have the same tensors."""
    model_type = listing.config.get("model_type", "llama")
    if model_type != "llama" and any(name.endswith("mlp.gate_proj.weight") for name in listing.shapes):
        return f"transformers' {model_type}, not Llama"
    return None


llama = Architecture(
    "llama",
    summary="Llama 1 to 3.3, of any depth and width and in any number of shards",
    layers=canonical.layers,
    probes=canonical.probes,
    # Scaled RoPE turns only the slowest frequencies, which a few tokens hardly show.
    cases=[Case("a short batch", (2, 16)), Case("a long input", (1, 256))],
    flavours=[meta_flavour.flavour, transformers_flavour.flavour],
    sizes=[{"depth": 2}],
    counts=("depth",),
    dimensions={"width": 128, "queries": 128, "keys": 64, "hidden": 352, "vocabulary": 101},
    traits=[
        Trait("heads", "the number of query heads", cause="attention", asked=True),
        Trait("epsilon", "the RMS norms' epsilon", cause="norm-epsilon", asked=True),
        Trait("rope_theta", "the base of RoPE's frequencies", cause="positions", asked=True),
        Trait("rope_scaling", "how RoPE is stretched", ("none", "llama3", "linear"), "positions", asked=True),
        Trait("rope_factor", "by how much RoPE is stretched", cause="positions"),
        Trait("rope_low", "llama3 scaling's low_freq_factor", cause="positions"),
        Trait("rope_high", "llama3 scaling's high_freq_factor", cause="positions"),
        Trait("rope_context", "the context before llama3 scaling", cause="positions"),
        Trait("context", "the longest input that it was trained for"),
    ],
    inputs=Tokens("vocabulary", mask=None),
    lookalike=_lookalike,
    check=canonical.check,
    streams=True,
    special_tokens={"bos_token_id": ("<s>", "<|begin_of_text|>"), "eos_token_id": ("</s>", "<|end_of_text|>")},
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [llama]
