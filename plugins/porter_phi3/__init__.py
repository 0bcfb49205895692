"""Phi-3, and the Phi-3.5 and Phi-4 models that use its class. llama.cpp runs them without their window."""

from porter.plugin import Architecture, Decoder, Windows, decoder, hookimpl

phi3 = Decoder(
    "phi3",
    "Phi-3, Phi-3.5 and Phi-4",
    model_class="Phi3ForCausalLM",
    gguf="phi3",
    is_fused=True,
    windows=Windows(default=0),
    may_rotate_part=True,
    gguf_scalings=("longrope",),
    scaling_names={"su": "longrope", "yarn": "longrope"},
    defaults={"epsilon": 1e-5, "context": 4096},
    original_context=4096,
    fixed={"lm_head_bias": False},
    # The released configs name code for versions of transformers that lacked the class.
    harmless=("resid_pdrop", "embd_pdrop", "auto_map", "full_attn_mod", "interpolate_factor"),
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [decoder(phi3)]
