"""ViT in timm, which fuses Q, K and V."""

from collections.abc import Iterator

from porter.plugin import TORCH, Flavour, Map, Preprocess, Settings, Tap, TimmConfig

CONFIG = TimmConfig(models=r"(vit|deit)_(tiny|small|base|large|huge)_patch\d+_\d+", fixed={"global_pool": "token"})
_MODULES = {"norm1": "norm1", "proj": "attn.proj", "norm2": "norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}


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
    stated=CONFIG.stated,
)
