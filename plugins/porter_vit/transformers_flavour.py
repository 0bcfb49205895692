"""ViT in transformers, whose files name the layers otherwise than its class does."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from porter.plugin import Flavour, Listing, Map, PorterError, Preprocess, Settings, Tap

from .timm_flavour import PLUS_MINUS_ONE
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
_ENDS = {"embed": "vit.embeddings.patch_embeddings.projection", "norm": "vit.layernorm", "head": "classifier"}
_ROLES = ("weight", "bias")


def _taps(settings: Settings) -> Iterator[Tap]:
    yield from (Tap("patches", _ENDS["embed"]), Tap("tokens", "vit.embeddings"))
    for number in range(settings["depth"]):
        yield from (Tap(f"blocks.{number}.{step}", f"vit.layers.{number}.{own}") for step, own in _MODULES.items())
        yield Tap(f"blocks.{number}", f"vit.layers.{number}")
    yield Tap("norm", "vit.layernorm", {"vit.layernorm": "", "last_hidden_state": ""})
    yield from (Tap(name, "classifier", {name: ""}, output="logits") for name in ("logits", "features"))


def _as_saved(name: str) -> str:
    return re.sub(
        r"layers\.(\d+)\.(.*)\.(?=\w+$)", lambda one: f"encoder.layer.{one[1]}.{_IN_FILES.get(one[2], one[2])}.", name
    )


def _standardise(listing: Listing) -> dict[str, str]:
    if not (tokens := next((name for name in listing.shapes if name.endswith("embeddings.cls_token")), None)):
        return {}
    # ViTModel saves the names that the classifier keeps under `vit`.
    base = tokens.removesuffix("embeddings.cls_token")
    inner = (
        ()
        if base.endswith("vit.")
        else tuple(base + part for part in ("embeddings.", "encoder.", "layers.", "layernorm."))
    )

    def own(name: str) -> str:
        name = f"{base}vit.{name.removeprefix(base)}" if name.startswith(inner) else name
        return re.sub(
            r"encoder\.layer\.(\d+)\.(.*)\.(?=\w+$)",
            lambda one: f"layers.{one[1]}.{_IN_CLASS.get(one[2], one[2])}.",
            name,
        )

    return {name: own(name) for name in listing.shapes}


def _stated(listing: Listing, settings: Settings) -> Mapping[str, Any] | None:
    config = listing.config
    if "model_type" not in config:
        return None
    if (config["model_type"], config.get("hidden_act", "gelu")) != ("vit", "gelu"):
        raise PorterError(
            f"is a {config['model_type']} with {config.get('hidden_act')}, which the vit plugin does not port."
        )
    traits = {
        "epsilon": config.get("layer_norm_eps", 1e-12),
        "head_width": settings["width"] // config.get("num_attention_heads", 12),
    }
    return traits | Preprocess.of_processor(config.get("preprocessor"))


def _folder(settings: Settings) -> dict[str, str]:
    config = {"model_type": "vit", "architectures": ["ViTForImageClassification"], **config_for(settings)}
    files = {"config.json": config}
    if processor := Preprocess.to_processor(settings["preprocess"]):
        files["preprocessor_config.json"] = {
            "image_processor_type": "ViTImageProcessor",
            "size": config["image_size"],
            **processor,
        }
    return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}


flavour = Flavour(
    "transformers",
    framework="torch",
    model=".transformers_model",
    requires={"transformers": "transformers"},
    rules=[
        Map("embed.class", "vit.embeddings.cls_token"),
        Map("embed.positions", "vit.embeddings.position_embeddings"),
        *(
            Map(f"{{block}}.{step}.{role}", f"{{block}}.{own}.{role}")
            for step, own in _MODULES.items()
            for role in _ROLES
        ),
        *(Map(f"{name}.{role}", f"{own}.{role}") for name, own in _ENDS.items() for role in _ROLES),
    ],
    names=lambda layer, _: layer.name.replace("blocks", "vit.layers"),
    taps=_taps,
    traits={"epsilon": 1e-12, "head_width": 64},
    preprocess=PLUS_MINUS_ONE,
    folder=_folder,
    saved_as=_as_saved,
    standardise=_standardise,
    stated=_stated,
)
