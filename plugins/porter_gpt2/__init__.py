"""GPT-2 in OpenAI's checkpoints and in transformers."""

from porter.plugin import Architecture, Case, Listing, Tokens, Trait, hookimpl

from . import canonical, openai_flavour, transformers_flavour


def _lookalike(listing: Listing) -> str | None:
    model_type = listing.config.get("model_type", "gpt2")
    if model_type != "gpt2" and any(name.endswith("attn.c_attn.weight") for name in listing.shapes):
        return f"transformers' {model_type}, not GPT-2"
    return None


gpt2 = Architecture(
    "gpt2",
    summary="GPT-2, of any depth and width",
    layers=canonical.layers,
    probes=canonical.probes,
    cases=[
        Case("a short batch", lambda settings: (2, min(settings["positions"], 16))),
        Case("a long input", lambda settings: (1, min(settings["positions"], 256))),
    ],
    flavours=[openai_flavour.flavour, transformers_flavour.flavour],
    sizes=[{"depth": 2}],
    counts=("depth",),
    dimensions={"width": 128, "hidden": 512, "vocabulary": 101, "positions": 48},
    traits=[
        Trait("heads", "the number of attention heads", cause="attention", asked=True),
        Trait("activation", "GELU's form, or another function", ("gelu_tanh", "gelu_erf", "relu"), "activation"),
        Trait("epsilon", "the layer norms' epsilon", cause="norm-epsilon"),
    ],
    inputs=Tokens("vocabulary", mask=None),
    lookalike=_lookalike,
    check=canonical.check,
    streams=True,
    special_tokens=dict.fromkeys(("bos_token_id", "eos_token_id"), ("<|endoftext|>",)),
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [gpt2]
