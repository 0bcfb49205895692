"""ViT in transformers, whose files name the layers otherwise than its class does."""

import math
import re
from collections.abc import Iterator

from porter.plugin import (
    TORCH,
    Flavour,
    Ignore,
    Listing,
    Map,
    PorterError,
    Preprocess,
    Rule,
    Settings,
    Tap,
    TransformersConfig,
)

from .canonical import head_width, image_size, usual_heads
from .transformers_config import config_for

_MODULES = {
    "norm1": "layernorm_before", "q": "attention.q_proj", "k": "attention.k_proj", "v": "attention.v_proj",
    "proj": "attention.o_proj", "norm2": "layernorm_after", "fc1": "mlp.fc1", "fc2": "mlp.fc2",
}  # fmt: skip
_IN_FILES = {
    "attention.q_proj": "attention.attention.query", "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value", "attention.o_proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense",
}  # fmt: skip
_IN_CLASS = {stored: own for own, stored in _IN_FILES.items()}
_CLASS_NAME = re.compile(r"layers\.(\d+)\.(.*)\.(?=\w+$)")
_FILE_NAME = re.compile(r"encoder\.layer\.(\d+)\.(.*)\.(?=\w+$)")
_PATCHES = "vit.embeddings.patch_embeddings.projection"


def _taps(settings: Settings) -> Iterator[Tap]:
    yield from (Tap("patches", _PATCHES), Tap("tokens", "vit.embeddings"))
    for number in range(settings["depth"]):
        yield from (Tap(f"blocks.{number}.{step}", f"vit.layers.{number}.{own}") for step, own in _MODULES.items())
        yield Tap(f"blocks.{number}", f"vit.layers.{number}")
    yield Tap("norm", "vit.layernorm", {"vit.layernorm": "", "last_hidden_state": ""})
    yield from (Tap(name, "classifier", {name: ""}, output="logits") for name in ("logits", "features"))


def _block_rules() -> Iterator[Rule]:
    for step, module in _MODULES.items():
        usual = TORCH.layer_norm if step.startswith("norm") else TORCH.dense
        yield from usual(f"{{block}}.{step}", f"{{block}}.{module}")


def _as_saved(name: str) -> str:
    return _CLASS_NAME.sub(lambda found: f"encoder.layer.{found[1]}.{_IN_FILES.get(found[2], found[2])}.", name)


def _as_in_class(name: str) -> str:
    return _FILE_NAME.sub(lambda found: f"layers.{found[1]}.{_IN_CLASS.get(found[2], found[2])}.", name)


def _standardise(listing: Listing) -> dict[str, str]:
    if not any(name.endswith("embeddings.cls_token") for name in listing.shapes):
        return {}
    prefixed = _CONFIG.standardise(listing)
    renamed = {name: _as_in_class(prefixed.get(name, name)) for name in listing.shapes}
    return renamed | listing.lone_dense("classifier")


def _traits(config: Settings, settings: Settings) -> Settings:
    epsilon, heads = config.get("layer_norm_eps", 1e-12), config.get("num_attention_heads", 12)
    if not isinstance(epsilon, int | float) or not 0 < epsilon < math.inf:
        raise PorterError(f"has layer_norm_eps={epsilon} in its config, which must be a positive number. Correct it.")
    return {"epsilon": epsilon, "head_width": head_width("num_attention_heads", heads, settings)}


def _stated(listing: Listing, settings: Settings) -> Settings | None:
    if not settings.get("top") and any(name.endswith("pooler.dense.weight") for name in listing.shapes):
        listing.note("The pooler was left behind: the port gives last_hidden_state[:, 0], not pooler_output.")
    return _CONFIG.stated(listing, settings)


_CONFIG = TransformersConfig(
    model_type="vit",
    model_class="ViTForImageClassification",
    arguments=config_for,
    traits=_traits,
    fixed={"hidden_act": frozenset({"gelu", "gelu_python"}), "qkv_bias": True, "num_channels": 3},
    # The stride is that of the decoder for masked images.
    harmless=("hidden_dropout_prob", "attention_probs_dropout_prob", "encoder_stride", "pooler_*"),
    other_classes=("ViTModel",),
    base_prefix="vit",
    base_names=("embeddings.cls_token", "embeddings.", "encoder.", "layers.", "layernorm.", "pooler."),
    processor=lambda settings: {"image_processor_type": "ViTImageProcessor", "size": image_size(settings)[0]},
)

flavour = Flavour(
    "transformers",
    framework="torch",
    model=".transformers_model",
    requires={"transformers": "transformers"},
    rules=[
        Map("embed.class", "vit.embeddings.cls_token"),
        Map("embed.positions", "vit.embeddings.position_embeddings"),
        *TORCH.conv("embed", _PATCHES),
        *_block_rules(),
        *TORCH.layer_norm("norm", "vit.layernorm"),
        *TORCH.dense("head", "classifier"),
        Ignore("vit.pooler.dense.*", "ViTModel's pooler, which no classifier uses"),
    ],
    names=lambda layer, _: layer.name.replace("blocks", "vit.layers"),
    taps=_taps,
    traits={"epsilon": 1e-12, "head_width": 64},
    preprocess=Preprocess.PLUS_MINUS_ONE,
    folder=_CONFIG.folder,
    saved_as=_as_saved,
    standardise=_standardise,
    stated=_stated,
    assumes=usual_heads,
)
