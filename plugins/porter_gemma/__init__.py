"""Gemma 2, and the text model of Gemma 3."""

from dataclasses import replace
from functools import partial

from porter.plugin import Architecture, ConfigTrait, Decoder, Settings, Trait, Windows, decoder, hookimpl

_QUERY_SCALAR = Trait("query_scalar", "the square of what divides the attention scores", cause="attention", asked=True)
_LOGIT_CAP = Trait("logit_cap", "the soft cap of the logits, or 0", cause="operation", asked=True, may_be_zero=True)
_SCORE_CAP = Trait("score_cap", "the soft cap of attention scores, or 0", (), "attention", asked=True, may_be_zero=True)
_TANH_GELU = frozenset({"gelu_pytorch_tanh", "gelu_new"})
_NO_CAP = 2.0**20


def _scalar_in_llama_cpp(depth_of_27b: int, settings: Settings) -> int:
    rows = settings["width" if settings["depth"] == depth_of_27b else "queries"]
    return int(rows // settings["heads"])


def _query_scalar(depth_of_27b: int) -> ConfigTrait:
    fixed = partial(_scalar_in_llama_cpp, depth_of_27b)
    return ConfigTrait(_QUERY_SCALAR, "query_pre_attn_scalar", 256, in_llama_cpp=fixed, scales_queries=True)


gemma2 = Decoder(
    "gemma2",
    "Gemma 2",
    model_class="Gemma2ForCausalLM",
    gguf="gemma2",
    has_post_norms=True,
    norm_offset=1,
    is_always_tied=True,
    windows=Windows(by_layer=True, period=2),
    traits=[
        _query_scalar(46),
        ConfigTrait(_LOGIT_CAP, "final_logit_softcapping", 30.0, "final_logit_softcapping", key_for_zero=_NO_CAP),
        ConfigTrait(_SCORE_CAP, "attn_logit_softcapping", 50.0, "attn_logit_softcapping", key_for_zero=_NO_CAP),
    ],
    defaults={"heads": 8, "context": 8192, "tied": True},
    fixed={"hidden_act": _TANH_GELU | {"gelu"}, "hidden_activation": _TANH_GELU, "use_bidirectional_attention": False},
    harmless=("sliding_window_size",),
)
gemma3 = replace(
    gemma2,
    name="gemma3",
    summary="Gemma 3, for text alone",
    model_class="Gemma3ForCausalLM",
    model_type="gemma3_text",
    gguf="gemma3",
    has_head_norms=True,
    is_always_tied=False,
    windows=Windows(by_layer=True, period=6, own_rope=True),
    traits=[_query_scalar(62), ConfigTrait(_LOGIT_CAP, "final_logit_softcapping", 0.0, "final_logit_softcapping")],
    defaults={"heads": 8, "rope_theta": 1e6, "context": 131072, "tied": True},
    fixed={**gemma2.fixed, "attn_logit_softcapping": None},
    harmless=("_sliding_window_pattern",),
    other_classes=("Gemma3TextModel",),
)


@hookimpl
def porter_architectures() -> list[Architecture]:
    return [decoder(gemma2), decoder(gemma3)]
