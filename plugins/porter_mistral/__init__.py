"""Mistral and Mixtral. llama.cpp runs both as Llama, and so without their window."""

from porter.plugin import Architecture, Decoder, Experts, Windows, decoder, hookimpl

_SPECIAL_TOKENS = {"bos_token_id": ("<s>",), "eos_token_id": ("</s>",)}

mistral = Decoder(
    "mistral",
    "Mistral 7B, Nemo, Small and their relatives",
    model_class="MistralForCausalLM",
    gguf="llama",
    windows=Windows(),
    gguf_scalings=("llama3", "longrope"),
    defaults={"context": 131072},
)
mixtral = Decoder(
    "mixtral",
    "Mixtral, with any number of experts",
    model_class="MixtralForCausalLM",
    gguf="llama",
    experts=Experts(
        module="block_sparse_moe",
        projections=("w1", "w3", "w2"),
        count_field="num_local_experts",
        width_field="intermediate_size",
        used=2,
    ),
    windows=Windows(default=0),
    gguf_scalings=("llama3", "longrope"),
    defaults={"epsilon": 1e-5, "rope_theta": 1e6, "context": 131072},
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [decoder(family, special_tokens=_SPECIAL_TOKENS) for family in (mistral, mixtral)]
