"""Qwen2, Qwen3, and Qwen3 with a mixture of experts."""

from porter.plugin import Architecture, ConfigTrait, Decoder, Experts, Trait, Windows, decoder, hookimpl

_RENORMALISE = Trait(
    "renormalise", "whether the chosen experts' weights add up to 1", (True, False), "operation", asked=True
)

qwen2 = Decoder(
    "qwen2",
    "Qwen1.5, Qwen2 and Qwen2.5",
    model_class="Qwen2ForCausalLM",
    gguf="qwen2",
    has_biases=True,
    windows=Windows(has_switch=True, by_layer=True),
    defaults={"context": 32768},
    fixed={"use_mrope": False},
)
qwen3 = Decoder(
    "qwen3",
    "Qwen3",
    model_class="Qwen3ForCausalLM",
    gguf="qwen3",
    has_head_norms=True,
    windows=Windows(has_switch=True, by_layer=True),
    defaults={"context": 32768},
)
qwen3_moe = Decoder(
    "qwen3_moe",
    "Qwen3 with a mixture of experts in every block",
    model_class="Qwen3MoeForCausalLM",
    gguf="qwen3moe",
    has_head_norms=True,
    experts=Experts(count_field="num_experts", width_field="moe_intermediate_size", used=8),
    windows=Windows(has_switch=True),
    traits=[ConfigTrait(_RENORMALISE, "norm_topk_prob", default=False, in_llama_cpp=True)],
    defaults={"context": 32768},
    fixed={"decoder_sparse_step": 1, "mlp_only_layers": []},
    harmless=("intermediate_size", "max_window_layers"),
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [decoder(family) for family in (qwen2, qwen3, qwen3_moe)]
