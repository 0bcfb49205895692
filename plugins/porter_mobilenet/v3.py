"""MobileNetV3, small and large, at any width, and in its minimalistic form."""

from collections.abc import Iterator
from typing import Any

from porter.plugin import (
    Preprocess,
    Settings,
    Twin,
    Unit,
    adapted,
    family,
    is_preprocessed_so,
    keras_application,
    rounded_width,
    timm_arguments,
    without_top,
)

#: By timm's stages: each block's expansion, width, kernel and stride, then S for squeezing and H for hard swish.
_STAGES = {
    "Small": ("1 16 3 2 S", "4.5 24 3 2 -, 3.667 24 3 1 -", "4 40 5 2 SH, 6 40 5 1 SH, 6 40 5 1 SH",
              "3 48 5 1 SH, 3 48 5 1 SH", "6 96 5 2 SH, 6 96 5 1 SH, 6 96 5 1 SH"),
    "Large": ("1 16 3 1 -", "4 24 3 2 -, 3 24 3 1 -", "3 40 5 2 S, 3 40 5 1 S, 3 40 5 1 S",
              "6 80 3 2 H, 2.5 80 3 1 H, 2.3 80 3 1 H, 2.3 80 3 1 H", "6 112 3 1 SH, 6 112 3 1 SH",
              "6 160 5 2 SH, 6 160 5 1 SH, 6 160 5 1 SH"),
}  # fmt: skip


def _blocks(size: Settings) -> Iterator[tuple[str, int, int, int, int, int, str]]:
    """Each one's place in timm, its three widths, its kernel, its stride and its marks."""
    channels = 16
    for stage, blocks in enumerate(_STAGES[size["size"]]):
        for number, (expansion, width, kernel, stride, marks) in enumerate(map(str.split, blocks.split(","))):
            inner, out = rounded_width(channels * float(expansion)), rounded_width(int(width) * size["alpha"])
            kernel, marks = ("3", "") if size["minimal"] else (kernel, marks)
            yield f"{stage}.{number}", channels, inner, out, int(kernel), int(stride), marks
            channels = out


def _head_width(size: Settings) -> int:
    return rounded_width({"Small": 1024, "Large": 1280}[size["size"]] * max(size["alpha"], 1))


def _units(size: Settings) -> Iterator[Unit]:
    yield Unit("conv", (16, 3, 3, 3), "conv conv_bn", "conv_stem bn1", "features.0")
    for block, (place, channels, inner, out, kernel, _, marks) in enumerate(_blocks(size)):
        keras, timm = f"expanded_conv_{block}" if block else "expanded_conv", f"blocks.{place}"
        expand, depthwise, project = (
            f"{keras}_{step} {keras}_{step}_bn" for step in ("expand", "depthwise", "project")
        )
        norms, modules = (f"{timm}.bn{n}" for n in (1, 2, 3)), (f"features.{block + 1}.block.{n}" for n in range(4))
        if block:
            yield Unit(
                "conv", (inner, channels, 1, 1), expand, f"{timm}.conv_pw {next(norms)}", next(modules), probe=True
            )
        yield Unit("depthwise", (inner, 1, kernel, kernel), depthwise, f"{timm}.conv_dw {next(norms)}", next(modules))
        if "S" in marks:
            few, gate, at = rounded_width(inner / 4), f"{keras}_squeeze_excite_conv", next(modules)
            yield Unit("conv", (few, inner, 1, 1), gate, f"{timm}.se.conv_reduce", f"{at}.fc1", bias=True)
            yield Unit("conv", (inner, few, 1, 1), f"{gate}_1", f"{timm}.se.conv_expand", f"{at}.fc2", bias=True)
        last = f"{timm}.conv_pwl" if block else f"{timm}.conv_pw"
        yield Unit("conv", (out, inner, 1, 1), project, f"{last} {next(norms)}", next(modules))
    timm, head = f"blocks.{len(_STAGES[size['size']])}.0", _head_width(size)
    yield Unit(
        "conv", (6 * out, out, 1, 1), "conv_1 conv_1_bn", f"{timm}.conv {timm}.bn1", f"features.{block + 2}", probe=True
    )
    wide, last_layouts = ("o i -> 1 1 i o", "o i -> o i 1 1", ""), ("o i -> 1 1 i o", "", "")
    yield Unit("dense", (head, 6 * out), "conv_2", "conv_head", "classifier.0", bias=True, top=True, layouts=wide)
    yield Unit(
        "dense", ("classes", head), "logits", "classifier", "classifier.3", bias=True, top=True, layouts=last_layouts
    )


def _own_preprocessing(_: Settings) -> tuple[list[float], list[float]]:
    return [127.5] * 3, [127.5] * 3


def _keras(settings: Settings) -> Any:
    inside = is_preprocessed_so(settings, _own_preprocessing(settings))
    arguments = {"alpha": settings["alpha"], "minimalistic": settings["minimal"], "include_preprocessing": inside}
    return keras_application(f"MobileNetV3{settings['size']}", settings, **arguments)


def _timm(settings: Settings) -> Any:
    from functools import partial

    import torch
    from timm.models.mobilenetv3 import MobileNetV3, SqueezeExcite, decode_arch_def

    stages: dict[str, list[str]] = {}
    for place, channels, inner, out, kernel, stride, marks in _blocks(settings):
        block = f"{'ds' if place == '0.0' else 'ir'}_r1_k{kernel}_s{stride}_e{inner / channels}_c{out}"
        stages.setdefault(place[0], []).append(
            block + ("_se0.25" if "S" in marks else "") + ("" if "H" in marks else "_nre")
        )
    model = MobileNetV3(
        decode_arch_def([*stages.values(), [f"cn_r1_k1_s1_c{6 * out}"]]),
        num_features=_head_width(settings),
        act_layer=torch.nn.ReLU if settings["minimal"] else torch.nn.Hardswish,
        se_layer=partial(SqueezeExcite, gate_layer="hard_sigmoid", force_act_layer="relu", rd_round_fn=rounded_width),
        **timm_arguments(settings),
    )
    if not settings["top"]:
        model.conv_head = model.act2 = torch.nn.Identity()
    return adapted(model, settings, stem="same")


def _torchvision(settings: Settings) -> Any:
    from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

    blocks = [
        InvertedResidualConfig(channels, kernel, inner, out, "S" in marks, "HS" if "H" in marks else "RE", stride, 1, 1)
        for _, channels, inner, out, kernel, stride, marks in _blocks(settings)
    ]
    model = MobileNetV3(blocks, _head_width(settings), settings["classes"])
    return without_top(adapted(model, settings, stem="same"), settings)


mobilenet_v3 = family(
    "mobilenet_v3",
    "MobileNetV3, small and large, at any width",
    _units,
    sizes=[{"size": size, "minimal": minimal, "alpha": 1.0} for minimal in (False, True) for size in _STAGES],
    keras=Twin(_keras, {"epsilon": 1e-3, "padding": "same"}, Preprocess.PLUS_MINUS_ONE, inside=_own_preprocessing),
    timm=Twin(_timm, {"epsilon": 1e-5, "padding": "symmetric"}),
    timm_models=r"(tf_)?mobilenetv3_(small|large)_(minimal_)?\d+",
    torchvision=Twin(
        _torchvision, {"epsilon": 1e-3, "padding": "symmetric"}, more={"has": lambda size: not size["minimal"]}
    ),
)
