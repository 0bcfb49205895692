"""GPT-2 in transformers, whose Conv1D keeps OpenAI's layout."""

from collections.abc import Iterator

from porter.plugin import TORCH, Fields, Flavour, Ignore, Map, Rule, Settings, Tap, Tied, TransformersConfig

from . import canonical
from .transformers_config import config_for


def _rules() -> Iterator[Rule]:
    yield from (Map("embed.words", "transformer.wte.weight"), Map("embed.positions", "transformer.wpe.weight"))
    for step, module in canonical.STEPS.items():
        at = f"{{block}}.{module}"
        if step.startswith("norm"):
            yield from TORCH.layer_norm(f"{{block}}.{step}", at)
        else:
            yield from canonical.conv1d(step, f"{at}.weight", f"{at}.bias")
    yield from TORCH.layer_norm("norm", "transformer.ln_f")
    yield Tied("head.weight", "embed.words", "lm_head.weight", when="tied", in_folders=False)
    for buffer in ("bias", "masked_bias"):
        yield Ignore(f"transformer.h.*.attn.{buffer}", "the causal mask, which the class computes itself")


def _taps(settings: Settings) -> Iterator[Tap]:
    yield from (Tap("embed", "transformer.drop"), Tap("norm", "transformer.ln_f"))
    for number in range(settings["depth"]):
        for step, module in canonical.STEPS.items():
            yield Tap(f"blocks.{number}.{step}", f"transformer.h.{number}.{module}")
    yield Tap("logits", "lm_head", {"logits": ""}, output="logits")


_TANH = dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python_tanh"), "gelu_tanh")
_ACTIVATIONS = {**_TANH, "gelu": "gelu_erf", "gelu_python": "gelu_erf", "relu": "relu"}


def _traits(config: Fields, _: Settings) -> Settings:
    return {
        "heads": config.count("n_head", 12),
        "activation": config.choice("activation_function", _ACTIVATIONS, "gelu_new"),
        "epsilon": config.positive("layer_norm_epsilon", 1e-5),
        "tied": bool(config.get("tie_word_embeddings", True)),
    }


_CONFIG = TransformersConfig(
    model_type="gpt2",
    model_class="GPT2LMHeadModel",
    arguments=config_for,
    traits=_traits,
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "is_causal": True},
    # The summary is that of a head for multiple choice. The upcast changes nothing in float32.
    harmless=("*_pdrop", "summary_*", "n_ctx", "n_special", "predict_special_tokens", "output_past", "reorder_and_*"),
    other_classes=("GPT2Model",),
    base_prefix="transformer",
    base_names=("wte.", "wpe.", "h.", "ln_f."),
    token_ids=lambda settings: dict.fromkeys(("bos_token_id", "eos_token_id"), min(settings["vocabulary"] - 1, 50256)),
    tied=("lm_head.weight", "wte.weight"),
)

flavour = Flavour(
    "transformers",
    framework="torch",
    model=".transformers_model",
    requires={"transformers": "transformers"},
    rules=list(_rules()),
    names=lambda layer, _: layer.name.replace("blocks", "transformer.h"),
    taps=_taps,
    traits={"heads": 2, "activation": "gelu_tanh", "epsilon": 1e-5},
    folder=_CONFIG.folder,
    carries={
        **TransformersConfig.TEXT_FILES,
        "vocab.json": ("vocab.json", "encoder.json"),
        "merges.txt": ("merges.txt", "vocab.bpe"),
    },
    configured=True,
    standardise=_CONFIG.standardise,
    stated=_CONFIG.stated,
    assumes=canonical.usual,
)
