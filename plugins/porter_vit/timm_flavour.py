"""ViT in timm, which fuses Q, K and V."""

from collections.abc import Iterator, Mapping
from typing import Any

from porter.plugin import Flavour, Listing, Map, Preprocess, Settings, Tap

PLUS_MINUS_ONE = Preprocess("rgb", (127.5, 127.5, 127.5), (127.5, 127.5, 127.5))
_MODULES = {"norm1": "norm1", "proj": "attn.proj", "norm2": "norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}
_ROLES = ("weight", "bias")


def _taps(settings: Settings) -> Iterator[Tap]:
    yield from (Tap("patches", "patch_embed.proj"), Tap("tokens", "pos_drop"), Tap("norm", "norm"))
    for block in (f"blocks.{number}" for number in range(settings["depth"])):
        yield from (Tap(f"{block}.{step}", f"{block}.{module}") for step, module in _MODULES.items())
        for position, part in enumerate("qkv"):
            yield Tap(f"{block}.{part}", f"{block}.attn.qkv", {f"{block}.attn.{part}": ""}, chunk=(position, 3))
        yield Tap(block, block)
    yield from (Tap(name, "head", {name: "", "output": ""}, output=0) for name in ("logits", "features"))


def _stated(listing: Listing, _: Settings) -> Mapping[str, Any] | None:
    stated = listing.config.get("pretrained_cfg")
    return Preprocess.stated(stated.get("mean"), stated.get("std")) if stated else None


flavour = Flavour(
    "timm",
    framework="torch",
    model=".timm_model",
    requires={"timm": "timm"},
    rules=[
        Map("embed.class", "cls_token"),
        Map("embed.positions", "pos_embed"),
        Map(
            ("{block}.q.weight", "{block}.k.weight", "{block}.v.weight"), "{block}.attn.qkv.weight", "n o i -> (n o) i"
        ),
        Map(("{block}.q.bias", "{block}.k.bias", "{block}.v.bias"), "{block}.attn.qkv.bias", "n o -> (n o)"),
        *(
            Map(f"{{block}}.{step}.{role}", f"{{block}}.{own}.{role}")
            for step, own in _MODULES.items()
            for role in _ROLES
        ),
        *(Map(f"embed.{role}", f"patch_embed.proj.{role}") for role in _ROLES),
        *(Map(f"{name}.{role}", f"{name}.{role}") for name in ("norm", "head") for role in _ROLES),
    ],
    taps=_taps,
    traits={"epsilon": 1e-6, "head_width": 64},
    preprocess=PLUS_MINUS_ONE,
    stated=_stated,
)
