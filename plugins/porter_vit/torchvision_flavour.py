"""ViT in torchvision, whose attention is torch's own MultiheadAttention."""

import re
from collections.abc import Iterator

from porter.plugin import TORCH, Flavour, Listing, Map, Preprocess, Settings, Tap

from .canonical import usual_heads

# MultiheadAttention calls no module for Q, K, V or its projection, so the dropout after it is the first to see them.
_MODULES = {"norm1": "ln_1", "proj": "dropout", "norm2": "ln_2", "fc1": "mlp.0", "fc2": "mlp.3"}
#: The released weights have the MLP's older names, and people put a dense layer in the place of all of `heads`.
_OTHER_NAMES = {
    r"\.mlp\.linear_1\.": ".mlp.0.",
    r"\.mlp\.linear_2\.": ".mlp.3.",
    r"\bheads\.(?=weight$|bias$)": "heads.head.",
}


def _block(name: str) -> str:
    return name.replace("blocks.", "encoder.layers.encoder_layer_")


def _taps(settings: Settings) -> Iterator[Tap]:
    yield from (Tap("patches", "conv_proj"), Tap("tokens", "encoder.dropout"), Tap("norm", "encoder.ln"))
    for block in (f"blocks.{number}" for number in range(settings["depth"])):
        yield from (Tap(f"{block}.{step}", f"{_block(block)}.{module}") for step, module in _MODULES.items())
        yield Tap(block, _block(block))
    yield from (Tap(name, "heads", {name: "", "heads": "", "output": ""}, output=0) for name in ("logits", "features"))


def _qkv(role: str) -> tuple[str, ...]:
    return tuple(f"{{block}}.{part}.{role}" for part in "qkv")


def _standardise(listing: Listing) -> dict[str, str]:
    renamed = listing.lone_dense("heads.head") | listing.lone_dense("heads.head", "heads")
    for name in listing.shapes:
        for pattern, usual in _OTHER_NAMES.items():
            if re.search(pattern, name):
                renamed[name] = re.sub(pattern, usual, name)
    return renamed


flavour = Flavour(
    "torchvision",
    framework="torch",
    model=".torchvision_model",
    requires={"torchvision": "torchvision"},
    rules=[
        Map("embed.class", "class_token"),
        Map("embed.positions", "encoder.pos_embedding"),
        *TORCH.conv("embed", "conv_proj"),
        *TORCH.layer_norm("{block}.norm1", "{block}.ln_1"),
        Map(_qkv("weight"), "{block}.self_attention.in_proj_weight", "n o i -> (n o) i"),
        Map(_qkv("bias"), "{block}.self_attention.in_proj_bias", "n o -> (n o)"),
        *TORCH.dense("{block}.proj", "{block}.self_attention.out_proj"),
        *TORCH.layer_norm("{block}.norm2", "{block}.ln_2"),
        *TORCH.dense("{block}.fc1", "{block}.mlp.0"),
        *TORCH.dense("{block}.fc2", "{block}.mlp.3"),
        *TORCH.layer_norm("norm", "encoder.ln"),
        *TORCH.dense("head", "heads.head"),
    ],
    names=lambda layer, _: _block(layer.name),
    taps=_taps,
    traits={"epsilon": 1e-6, "head_width": 64},
    preprocess=Preprocess.IMAGENET,
    standardise=_standardise,
    assumes=usual_heads,
)
