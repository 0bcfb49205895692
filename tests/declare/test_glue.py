"""What plugins share: the usual rules, Keras's names, and the configs of timm and transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest

from helpers import error
from porter.catalogue.registry import Registry
from porter.catalogue.validation import validate
from porter.declare.model import Model
from porter.mapping.plan import Plan, retarget
from porter.mapping.sample import sample_tensors
from porter.mapping.table import expand
from porter.plugin import (
    KERAS,
    SLIM,
    TORCH,
    Architecture,
    Case,
    Flavour,
    Layer,
    Listing,
    PorterError,
    Preprocess,
    Probe,
    Tap,
    TimmConfig,
    TransformersConfig,
)  # fmt: skip

NORM = dict.fromkeys(("gamma", "beta", "mean", "variance"), (4,))
LAYERS = [
    Layer("conv", "conv", {"weight": (4, 4, 3, 3), "bias": (4,)}),
    Layer("depthwise", "depthwise", {"weight": (4, 1, 3, 3)}),
    Layer("batch", "batch", NORM),
    Layer("point", "dense", {"weight": (4, 4)}),
    Layer("layer", "layer", {"gamma": (4,), "beta": (4,)}),
    Layer("head", "dense", {"weight": (4, 4), "bias": (4,)}),
]


def usual(spelling, framework="tf"):
    rules = [
        *spelling.conv("{conv}"),
        *spelling.depthwise("{depthwise}", bias=False),
        *spelling.batch_norm("batch"),
        *spelling.dense("point", bias=False, as_conv=True),
        *spelling.layer_norm("{layer}"),
        *spelling.dense("head", "top"),
    ]
    return Flavour(framework, framework, "", rules, lambda _: [Tap("out", "top")])


def architecture(layers, *flavours):
    return Architecture("toy", "", lambda _: layers, lambda _: [Probe("out", True)], [Case("x", make=list)], flavours)


def test_the_usual_rules_fill_torch_and_keras_layers_that_then_agree():
    import keras
    import torch
    from torch import nn

    from porter.frameworks.keras.pieces import fill_keras
    from porter.frameworks.torch.pieces import fill_torch

    toy = architecture(LAYERS, usual(KERAS), usual(TORCH, "torch"))
    validate(toy)
    source = Model(toy, toy.flavours[0], {})
    tensors = sample_tensors(source)
    plan = Plan(source, retarget(source, toy.flavours[1]), tensors.__getitem__)
    theirs = keras.Sequential([
        keras.Input((5, 5, 4)),
        keras.layers.Conv2D(4, 3, name="conv"),
        keras.layers.DepthwiseConv2D(3, use_bias=False, name="depthwise"),
        keras.layers.BatchNormalization(epsilon=1e-5, name="batch"),
        keras.layers.Conv2D(4, 1, use_bias=False, name="point"),
        keras.layers.Flatten(),
        keras.layers.LayerNormalization(epsilon=1e-5, name="layer"),
        keras.layers.Dense(4, name="top"),
    ])  # fmt: skip
    ours = nn.Sequential()
    ours.conv, ours.depthwise = nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3, groups=4, bias=False)
    ours.batch, ours.point, ours.flat = nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1, bias=False), nn.Flatten()
    ours.layer, ours.top = nn.LayerNorm(4), nn.Linear(4, 4)
    images = np.random.default_rng(0).normal(size=(2, 5, 5, 4)).astype(np.float32)
    expected = fill_keras(theirs, tensors)(images)

    def difference(**changed):
        weights = {name: plan.tensor(name).copy() for name in plan.shapes()} | changed
        return error(expected, fill_torch(ours, weights)(torch.tensor(images).permute(0, 3, 1, 2)).detach())

    assert difference() < 1e-5
    assert difference(**{"depthwise.weight": plan.tensor("depthwise.weight").swapaxes(2, 3).copy()}) > 1e-2


def test_slims_spelling():
    model = Model(architecture(LAYERS), usual(SLIM), {})
    assert {name: row.shapes(model)[0] for name, row in expand(model).rows.items() if "batch" not in name} == {
        "conv/weights": (3, 3, 4, 4), "conv/biases": (4,), "depthwise/depthwise_weights": (3, 3, 4, 1),
        "point/weights": (1, 1, 4, 4), "layer/gamma": (4,), "layer/beta": (4,), "top/weights": (4, 4),
        "top/biases": (4,),
    }  # fmt: skip


def test_only_layers_that_have_the_norm_get_its_counter_and_a_role_left_out_needs_a_rule():
    layers = [Layer("a", "block", {f"bn.{role}": shape for role, shape in NORM.items()}), Layer("b", "block", {})]
    flavour = Flavour("torch", "torch", "", TORCH.batch_norm("{block}.bn"), list)
    assert expand(Model(architecture(layers), flavour, {})).counters == ["a.bn.num_batches_tracked"]
    with pytest.raises(PorterError, match="no rule for a.bn.gamma"):
        expand(Model(architecture(layers), replace(flavour, rules=TORCH.batch_norm("{block}.bn", gamma=False)), {}))
    assert [rule.stored for rule in TORCH.layer_norm("rms", beta=False)] == ["rms.weight"]


def listing(*names, **config):
    return Listing(dict.fromkeys(names, (1,)), config)


def test_keras_numbers_are_counted_from_the_networks_first_layer():
    shapes = {f"net/conv2d_{number}/kernel": (3, 3, 1, out) for number, out in enumerate([3, 8, 16, 8, 5], 40)}
    renamed = KERAS.standardise(Listing(shapes), channels={"conv2d": [8, 16, 8]})
    layers = [name.split("/")[1] for name in renamed.values()]
    assert layers == ["own_conv2d_40", "conv2d", "conv2d_1", "conv2d_2", "own_conv2d_44"]


def test_keras_positions_take_the_largest_order_that_fits_and_only_a_lone_head():
    orders = [{"conv2d": ["a", "b"]}, {"conv2d": ["x", "y", "z"]}]

    def renamed(*layers):
        return list(KERAS.standardise(listing(*(f"#{layer}/kernel" for layer in layers)), orders=orders).values())

    assert renamed("conv2d", "conv2d_1", "dense") == ["a/kernel", "b/kernel", "predictions/kernel"]
    assert renamed("conv2d", "conv2d_1", "conv2d_2", "conv2d_3") == ["x/kernel", "y/kernel", "z/kernel"]
    assert renamed("conv2d", "conv2d_1", "dense", "dense_1") == ["a/kernel", "b/kernel"]
    assert KERAS.standardise(listing("#dense/kernel")) == {}


def test_keras_2s_depthwise_kernel_is_renamed_unless_the_layer_is_separable():
    names = listing("plain/depthwise_kernel", "both/depthwise_kernel", "both/pointwise_kernel")
    assert KERAS.standardise(names) == {"plain/depthwise_kernel": "plain/kernel"}


def test_keras_layers_of_one_class():
    inner = {"config": {"layers": [{"class_name": "Dense", "config": {"name": "a"}}]}}
    stored = listing(config={"layers": [inner, {"class_name": "ReLU", "config": {"name": "b"}}]})
    assert (list(stored.keras_layers()), list(stored.keras_layers("Dense"))) == (["a", "b"], ["a"])


def test_a_timm_config():
    timm = TimmConfig(models=r"net\d+", traits={"epsilon": 1}, fixed={"global_pool": "avg"})
    halves = {"mean": [0.5] * 3, "std": [0.5] * 3}
    stated = {"epsilon": 1, "preprocess": Preprocess.PLUS_MINUS_ONE.setting()}
    assert timm.stated(listing(architecture="net1", pretrained_cfg=halves), {}) == stated
    assert timm.stated(listing(architecture="net1", **halves), {}) == stated
    assert timm.stated(listing(model_type="net"), {}) is None
    assert timm.relative(listing(architecture="net1", global_pool="avg")) is None
    assert timm.relative(listing(architecture="net1d")) == "timm's net1d"
    assert "'max'" in timm.relative(listing(architecture="net1", global_pool="max"))
    assert "'silu'" in timm.relative(listing(architecture="net1", model_args={"act_layer": "silu"}))


NET = TransformersConfig(
    model_type="net",
    model_class="NetForThings",
    arguments=lambda settings: {"eps": settings["epsilon"]},
    traits=lambda config, _: {"epsilon": config["eps"]},
    fixed={"act": "relu"},
    base_prefix="net",
    base_names=("embed.", "encoder."),
    processor=lambda _: {"size": 8},
)


def test_a_transformers_folder_states_what_it_was_written_from():
    settings = {"epsilon": 0.5, "preprocess": Preprocess.IMAGENET.setting()}
    config, processor = map(json.loads, NET.folder(settings).values())
    assert NET.stated(listing(**config, preprocessor=processor), {}) == settings
    assert NET.stated(listing(**config | {"model_type": "other"}), {}) is None
    with pytest.raises(PorterError, match="has act=gelu in its config"):
        NET.stated(listing(**config, act="gelu"), {})
    assert list(NET.folder(settings | {"preprocess": Preprocess.CAFFE.setting()})) == ["config.json"]
    assert list(replace(NET, processor=None).folder(settings | {"preprocess": None})) == ["config.json"]


def test_a_transformers_base_model_gets_its_prefix_once():
    assert NET.standardise(listing("net.embed.w", "net.encoder.w", "encoder.mine")) == {}
    assert NET.standardise(listing("encoder.embed.w", "encoder.encoder.w", "subnet.embed.w", "head.w")) == {
        "encoder.embed.w": "encoder.net.embed.w",
        "encoder.encoder.w": "encoder.net.encoder.w",
        "subnet.embed.w": "subnet.net.embed.w",
    }


def test_vits_relatives_are_told_by_their_configs():
    lookalike = Registry().architecture("vit").lookalike
    assert lookalike(listing("embeddings.cls_token", model_type="vit")) is None
    assert "vit_msn" in lookalike(listing("embeddings.cls_token", model_type="vit_msn"))
    assert "'avg'" in lookalike(listing("pos_embed", architecture="vit_base_patch16_224", global_pool="avg"))
