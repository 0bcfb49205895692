"""ViT in timm, which fuses Q, K and V."""

from collections.abc import Iterator

from porter.plugin import TORCH, Flavour, Listing, Map, PorterError, Preprocess, Settings, Tap, TimmConfig

from . import canonical

#: The width and the number of heads that each word in a model's name stands for.
_SIZES = {
    "tiny": (192, 3), "small": (384, 6), "base": (768, 12), "large": (1024, 16), "huge": (1280, 16),
    "giant": (1408, 16), "gigantic": (1664, 16),
}  # fmt: skip
_MODULES = {"norm1": "norm1", "proj": "attn.proj", "norm2": "norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}


def _heads(name: str, arguments: Settings, settings: Settings) -> Settings:
    """Read the heads from the model's name or arguments. The name is no guide if the tensors have another width."""
    width, heads = next((_SIZES[word] for word in name.split("_") if word in _SIZES), (0, 0))
    if "num_heads" not in arguments and "embed_dim" not in arguments and width != settings["width"]:
        return {}
    return {"head_width": canonical.head_width("num_heads", arguments.get("num_heads", heads), settings)}


def _arguments(settings: Settings) -> Settings:
    sizes = {"img_size": canonical.image_size(settings)[0], "patch_size": settings["patch"]}
    return {**sizes, "embed_dim": settings["width"], "depth": settings["depth"]}


CONFIG = TimmConfig(
    # The endings are those of names that are now tags.
    models=rf"(vit|deit)_({'|'.join(_SIZES)})_patch\d+_\d+(_in21k|_sam|_dino)?",
    traits={"epsilon": 1e-6},
    fixed={
        "global_pool": "token", "act_layer": "gelu", "norm_layer": "layernorm", "embed_norm_layer": None,
        "qkv_bias": True, "proj_bias": True, "qk_norm": False, "scale_attn_norm": False, "scale_mlp_norm": False,
        "init_values": 0, "class_token": True, "pos_embed": "learn", "no_embed_class": False, "reg_tokens": 0,
        "pre_norm": False, "final_norm": True, "fc_norm": False, "attn_layer": "attn", "distilled": False,
        "use_naflex": False, "features_only": False,
    },
    # The ratio is in the tensors. The last three act only on other poolings, or at other sizes than the model's own.
    harmless=(
        "mlp_ratio", "*_drop_rate", "weight_init", "fix_init", "pool_include_prefix", "dynamic_img_size",
        "dynamic_img_pad",
    ),
    arguments=_arguments,
    read=_heads,
)  # fmt: skip


def _stated(listing: Listing, settings: Settings) -> Settings | None:
    stated = CONFIG.stated(listing, settings)
    if stated is not None and "head_width" not in stated and "head_width" not in listing.given:
        raise PorterError(
            f"is {settings['width']} wide, which timm's {listing.config['architecture']} is not, and its config has no "
            "num_heads. Give the width divided by the number of heads with --option head_width=NUMBER"
        )
    return stated


def _taps(settings: Settings) -> Iterator[Tap]:
    yield from (Tap("patches", "patch_embed.proj"), Tap("tokens", "pos_drop"), Tap("norm", "norm"))
    for block in (f"blocks.{number}" for number in range(settings["depth"])):
        yield from (Tap(f"{block}.{step}", f"{block}.{module}") for step, module in _MODULES.items())
        for position, part in enumerate("qkv"):
            yield Tap(f"{block}.{part}", f"{block}.attn.qkv", {f"{block}.attn.{part}": ""}, chunk=(position, 3))
        yield Tap(block, block)
    yield from (Tap(name, "head", {name: "", "output": ""}, output=0) for name in ("logits", "features"))


def _qkv(role: str) -> tuple[str, ...]:
    return tuple(f"{{block}}.{part}.{role}" for part in "qkv")


flavour = Flavour(
    "timm",
    framework="torch",
    model=".timm_model",
    requires={"timm": "timm"},
    rules=[
        Map("embed.class", "cls_token"),
        Map("embed.positions", "pos_embed"),
        *TORCH.conv("embed", "patch_embed.proj"),
        *TORCH.layer_norm("{block}.norm1"),
        Map(_qkv("weight"), "{block}.attn.qkv.weight", "n o i -> (n o) i"),
        Map(_qkv("bias"), "{block}.attn.qkv.bias", "n o -> (n o)"),
        *TORCH.dense("{block}.proj", "{block}.attn.proj"),
        *TORCH.layer_norm("{block}.norm2"),
        *TORCH.dense("{block}.fc1", "{block}.mlp.fc1"),
        *TORCH.dense("{block}.fc2", "{block}.mlp.fc2"),
        *TORCH.layer_norm("norm"),
        *TORCH.dense("head"),
    ],
    taps=_taps,
    traits={"epsilon": 1e-6, "head_width": 64},
    preprocess=Preprocess.PLUS_MINUS_ONE,
    standardise=lambda listing: listing.lone_dense("head"),
    stated=_stated,
    assumes=canonical.usual_heads,
)
