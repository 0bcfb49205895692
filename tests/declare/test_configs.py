"""Every field of a timm or transformers config is used, harmless, or named in a refusal. The libraries judge."""

import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from timm.models._hub import save_for_hf

import porter
from helpers import error, same_bits
from porter.catalogue.registry import Registry
from porter.declare.configs import processors
from porter.mapping.sample import sample_model, sample_tensors
from porter.plugin import Listing, PorterError, TransformersConfig
from porter_inception_v3.torch_flavours import TIMM_CONFIG as INCEPTION
from porter_resnet.torch_flavours import TIMM_CONFIG as RESNET
from porter_vit.timm_flavour import CONFIG as VIT

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 50, 3), np.uint8))
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)


def seeded(model):
    """With weights large enough for the attention to matter."""
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        torch.nn.init.normal_(tensor, 1.0 if tensor.ndim == 1 and name.endswith("weight") else 0.0, 0.2)
    return model.eval()


def hub_vit(kind=transformers.ViTForImageClassification, variant=None, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = seeded(kind(transformers.ViTConfig(**sizes | {"image_size": 32, "patch_size": 8} | changes)))
    model.save_pretrained("source", variant=variant)
    return model


def timm_vit(name="vit_tiny_patch16_224", config=None, **changes):
    sizes = {"img_size": 32, "embed_dim": 48, "depth": 1, "num_classes": 3}
    model = seeded(timm.create_model(name, **sizes | changes))
    # Only newer versions of timm note the arguments and the size by themselves.
    model.pretrained_cfg["input_size"] = (3, *model.patch_embed.img_size)
    save_for_hf(model, "source", model_config=config, model_args=sizes | changes, safe_serialization=True)
    return model


def edit(change, name="config.json"):
    path = Path("source", name)
    config = json.loads(path.read_text()) if path.exists() else {}
    config.update(change) if isinstance(change, dict) else change(config)
    path.write_text(json.dumps(config))


def port(source="source", to="timm", out="out.pt", arch="vit", **options):
    return porter.port(arch, source, to=to, out=out, verify=False, force=True, options=options)


def assert_computes(result, model, batch=None):
    loader = runpy.run_path(str(result.loader))
    fed = loader["preprocess"](PIXELS)
    with torch.no_grad():
        expected, actual = model(fed if batch is None else batch), loader["load"]()(fed)
    assert error(getattr(expected, "logits", expected), getattr(actual, "logits", actual)) < 1e-5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_act": "relu"}, "hidden_act=relu"),
        ({"is_causal": True}, "is_causal"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"image_size": [16, 64]}, "image_size"),
        ({"image_size": 36}, "image_size"),
        ({"num_hidden_layers": 2}, "num_hidden_layers"),
        ({"num_attention_heads": 5}, "num_attention_heads"),
        ({"layer_norm_eps": "small"}, "layer_norm_eps"),
        ({"auto_map": {"AutoModel": "mine.Mine"}}, "auto_map"),
        ({"architectures": ["MeanPooledViT"]}, "MeanPooledViT"),
        ({"id2label": {"cat": 0}}, "id2label"),
        ({"window": 3}, "window=3.*--option leave=window"),
    ],
)
def test_a_transformers_field_that_is_not_ported_is_named(change, words):
    hub_vit()
    edit(change)
    with pytest.raises(PorterError, match=words):
        port(leave="*")


def test_only_unknown_fields_can_be_left_and_the_verdict_says_so():
    hub_vit(data_set="pets", image_size=(32, 32), hidden_dropout_prob=0.5)
    edit({"torch_dtype": "float32", "num_beams": 1, "pruned_heads": {}, "unset": None})
    assert "data_set=pets" in " ".join(port(leave="data_set").report.notes)
    edit({"hidden_act": "relu"})
    with pytest.raises(PorterError, match="hidden_act"):
        port(leave="data_set,hidden_act")


def test_a_config_without_a_model_type_is_read():
    model = hub_vit()
    edit(lambda config: config.pop("model_type"))
    assert_computes(port(), model)


def test_a_plugin_that_lists_no_harmless_fields_gets_nulls_and_a_note():
    old = TransformersConfig(
        model_type="net", model_class="Net", arguments=lambda _: {}, traits=lambda config, _: {"span": config["span"]}
    )
    notes = []
    listing = Listing({}, {"model_type": "net", "span": None, "other": 1}, note=notes.append)
    assert old.stated(listing, {}) == {"span": None}
    assert "other=1" in notes[0]
    with pytest.raises(PorterError, match="other=1"):
        replace(old, harmless=()).stated(listing, {})


def test_the_config_is_found_beside_a_variant_and_beside_renamed_weights():
    model = hub_vit(variant="fp16")
    assert_computes(port("source/model.fp16.safetensors"), model)
    porter.save(porter.open("source"), "source/best.pt")
    assert "head_width" not in " ".join(port("source/best.pt").report.assumptions)
    porter.save({"another network": np.ones((3, 5), "f4")}, "source/model.fp16.safetensors")
    unrelated = port("source/best.pt").report
    assert "head_width" in " ".join(unrelated.assumptions)
    assert "belongs to model.fp16.safetensors" in " ".join(unrelated.notes)
    Path("source/model.fp16.safetensors").unlink()
    assert_computes(port("source/best.pt"), model)
    Path("source/config.json").write_text('{"architecture": "mine", "rate": 0.1}')
    assert "head_width" in " ".join(port("source/best.pt").report.assumptions)


@pytest.mark.parametrize(
    "processor",
    [
        {"size": 32, "image_mean": 0.45, "image_std": 0.25},
        {"size": 32, "do_normalize": False, "resample": 0},
        {"size": 32, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": 60},
        {"size": 32, "rescale_factor": 0.01, "feature_extractor_type": "ViTFeatureExtractor"},
        {"size": 40, "crop_size": 32, "image_processor_type": "DeiTImageProcessor"},
        {"size": 32, "crop_size": 32, "image_processor_type": "CLIPImageProcessor"},
        {"size": 32, "crop_pct": 0.8, "image_processor_type": "ConvNextImageProcessorFast"},
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_an_image_processor_survives_a_round_trip(processor, nested):
    hub_vit()
    edit({"size": 8} if nested else processor, "preprocessor_config.json")
    if nested:
        edit({"image_processor": {"image_processor_type": "ViTImageProcessor", **processor}}, "processor_config.json")
    there = port()
    port(there.output, "transformers", "back")
    theirs, ours = map(transformers.AutoImageProcessor.from_pretrained, ("source", "back"))
    assert error(theirs(PHOTO, return_tensors="pt").pixel_values, ours(PHOTO, return_tensors="pt").pixel_values) < 1e-5
    expected = theirs(list(PIXELS), do_resize=False, return_tensors="pt").pixel_values
    assert error(expected, runpy.run_path(str(there.loader))["preprocess"](PIXELS)) < 1e-5


def test_each_plain_processors_defaults_are_the_librarys():
    for family, defaults in processors._PLAIN.items():
        processor = getattr(transformers, f"{family}ImageProcessor")()
        assert np.allclose([processor.image_mean, processor.image_std], [np.broadcast_to(row, 3) for row in defaults])
        processors.normalisation(Listing({}, {"preprocessor": processor.to_dict()}), {}, "it", strict=True)


@pytest.mark.parametrize(
    "change",
    [{"do_pad": True}, {"image_std": [1, 0, 1]}, {"image_mean": "imagenet"}, {"rescale_factor": 0}, {"gamma": 2.2},
     {"image_processor_type": "MobileViTImageProcessor"}],
)  # fmt: skip
def test_a_processors_field_that_is_not_ported_is_named(change):
    hub_vit()
    edit(change, "preprocessor_config.json")
    with pytest.raises(PorterError, match=next(iter(change))):
        port()


def test_labels_survive_a_flavour_that_has_no_place_for_them():
    labels = {0: "cat", 1: "dog", 2: "eel"}
    hub_vit(id2label=labels, problem_type="multi_label_classification")
    there = port()
    assert runpy.run_path(str(there.loader))["SETTINGS"]["label_names"] == ["cat", "dog", "eel"]
    there.record.unlink()
    config = transformers.AutoConfig.from_pretrained(port(there.output, "transformers", "back").output)
    assert (config.id2label, config.label2id["eel"], config.problem_type) == (labels, 2, "multi_label_classification")
    edit({"id2label": {"0": "stale"}})
    stale = port()
    assert "label_names" not in stale.to_json()["settings"]
    assert "fit no head" in " ".join(stale.report.notes)


@pytest.mark.parametrize(("mode", "size"), [("center", 32), ("squash", 32), ("center", 384)])
def test_timms_labels_and_resizing_reach_a_transformers_folder(mode, size):
    model = timm_vit(config={"label_names": {0: "cat", 1: "dog"}}, img_size=size)
    edit(lambda config: config["pretrained_cfg"].update(crop_mode=mode, crop_pct=0.8))
    port(to="transformers", out="out")
    assert transformers.AutoConfig.from_pretrained("out").id2label == {0: "cat", 1: "dog", 2: "LABEL_2"}
    stated = json.loads(Path("source/config.json").read_text())["pretrained_cfg"]
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(stated, model=model))(PHOTO)
    ours = transformers.AutoImageProcessor.from_pretrained("out")(PHOTO, return_tensors="pt").pixel_values[0]
    assert error(theirs, ours) < 0.02  # Pillow and torch round to bytes differently


def test_resizing_that_no_processor_does_is_noted():
    timm_vit()
    edit(lambda config: config["pretrained_cfg"].update(crop_mode="border"))
    assert "crop_mode=border" in " ".join(port().report.notes)


@pytest.mark.parametrize("arguments", [{}, {"num_heads": 2, "mlp_ratio": 2, "drop_path_rate": 0.1, "patch_size": 8}])
def test_a_timm_folder_has_the_heads_of_its_name_or_its_arguments(arguments):
    model = timm_vit("vit_small_patch16_224", **arguments)
    result = port(to="torchvision")
    assert not result.report.assumptions
    assert_computes(result, model)


def test_a_name_that_does_not_fit_the_width_gives_no_heads():
    model = timm_vit(num_heads=2)
    edit(lambda config: config.pop("model_args"))
    with pytest.raises(PorterError, match="--option head_width"):
        port()
    assert_computes(port(head_width=24), model)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda config: config["model_args"].update(act_layer="quick_gelu"), "quick_gelu"),
        (lambda config: config["model_args"].update(global_pool=""), "global_pool"),
        (lambda config: config["model_args"].update(img_size=[16, 64]), "img_size"),
        (lambda config: config["model_args"].update(novelty=1), "novelty"),
        (lambda config: config.update(model_args=[1]), "model_args"),
        (lambda config: config.update(novelty=1), "novelty"),
        (lambda config: config["pretrained_cfg"].update(novelty=1), "novelty"),
        (lambda config: config["pretrained_cfg"].update(label_offset=1), "label_offset"),
        (lambda config: config["pretrained_cfg"].update(input_size=32), "input_size"),
        (lambda config: (config["model_args"].pop("img_size"), config["pretrained_cfg"].update(input_size=[3, 16, 64])),
         "input_size"),
    ],
)  # fmt: skip
def test_a_timm_field_that_is_not_ported_is_named(change, words):
    timm_vit()
    edit(change)
    with pytest.raises(PorterError, match=words):
        port()


def test_every_timm_name_that_is_accepted_is_what_the_plugin_takes_it_for(monkeypatch):
    """The entry points are called with a builder that only hands back their arguments."""
    models = timm.models
    for module, builder in (
        (models.vision_transformer, "_create_vision_transformer"),
        (models.deit, "_create_deit"),
        (models.resnet, "_create_resnet"),
    ):
        monkeypatch.setattr(module, builder, lambda _, pretrained=False, **arguments: arguments)
    current = {name: name for name in timm.list_models()}
    current |= {old: new.partition(".")[0] for old, new in models.get_deprecated_models().items()}

    def accepted(config):
        return {name: real for name, real in current.items() if re.fullmatch(config.models, name)}

    assert len(accepted(VIT)) > 30
    for name, real in accepted(VIT).items():
        arguments = models.model_entrypoint(real)()
        assert set(arguments) <= {"patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio"}, name
        width = arguments["embed_dim"]
        assert VIT.read(name, {}, {"width": width}) == {"head_width": width // arguments["num_heads"]}, name
    assert all(set(models.model_entrypoint(real)()) == {"block", "layers"} for real in accepted(RESNET).values())
    assert set(accepted(INCEPTION).values()) == {"inception_v3"}


@pytest.mark.parametrize("arch", ["resnet", "inception_v3"])
def test_timms_convolutional_networks_take_only_their_own_arguments(arch):
    architecture = Registry().architecture(arch)
    model = sample_model(architecture, architecture.choose("timm")[0], {"depth": 18} if arch == "resnet" else None)
    Path("source").mkdir()
    porter.save(sample_tensors(model), "source/model.safetensors")
    name = "resnet18.a1_in1k" if arch == "resnet" else arch
    edit({"architecture": name, "global_pool": "avg", "model_args": {"num_classes": 1000, "drop_rate": 0.2}})
    assert port(arch=arch, to="torchvision").to_json()["from"] == "timm"
    for key, value in {"global_pool": "max", "act_layer": "silu", "output_stride": 8, "aa_layer": "avg"}.items():
        edit({"model_args": {key: value}})
        with pytest.raises(PorterError, match=key):
            port(arch=arch, to="torchvision")


def test_a_transformers_resnet_and_its_backbone():
    config = transformers.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained("source")
    assert port(arch="resnet").output
    for change in ({"architectures": ["ResNetBackbone"]}, {"architectures": None, "model_type": "my_resnet"}):
        edit(change)
        with pytest.raises(PorterError, match="ResNetBackbone|my_resnet"):
            port(arch="resnet")


def test_a_pooler_is_left_behind_with_a_note():
    model = hub_vit(transformers.ViTModel)
    result = port()
    assert "pooler_output" in " ".join(result.report.notes)
    assert_computes(result, lambda batch: model(batch).last_hidden_state[:, 0])


def torchvision_vit(**changes):
    sizes = {"image_size": 32, "patch_size": 8, "num_layers": 2, "num_heads": 2, "hidden_dim": 128, "mlp_dim": 48}
    return seeded(torchvision.models.VisionTransformer(**sizes | changes, num_classes=3))


@pytest.mark.parametrize("to", ["timm", "transformers"])
def test_torchvisions_vit_goes_there_and_back(to):
    model = torchvision_vit()
    released = {re.sub(r"mlp\.(0|3)", lambda found: f"mlp.linear_{1 + int(found[1]) // 3}", name): tensor
                for name, tensor in model.state_dict().items()}  # fmt: skip
    torch.save(released, "source.pt")
    there = port("source.pt", to, "out.safetensors")
    normalise = torchvision.models.ViT_B_16_Weights.DEFAULT.transforms(crop_size=32, resize_size=32)
    assert_computes(there, model, normalise(torch.tensor(PIXELS).permute(0, 3, 1, 2)))
    same_bits(porter.open(port(there.output, "torchvision").output), model.state_dict())


def test_heads_are_assumed_as_in_the_released_model_of_that_width():
    torch.save(torchvision_vit(hidden_dim=1280, num_heads=16, num_layers=1).state_dict(), "source.pt")
    assert "head_width=80" in " ".join(port("source.pt").report.assumptions)


def test_a_vit_whose_patches_are_no_square_is_refused():
    torch.save(timm_vit(img_size=(32, 48)).state_dict(), "source.pt")
    with pytest.raises(PorterError, match="7 tokens"):
        port("source.pt")


@pytest.mark.parametrize("place", ["heads", "heads.head"])
def test_a_head_with_dropout_is_ported_and_one_with_two_dense_layers_is_not(place):
    model = torchvision_vit()
    model.set_submodule(place, torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(128, 5)).eval())
    torch.save(model.state_dict(), "source.pt")
    result = port("source.pt")
    assert f"{place} is {place}.1" in " ".join(result.report.assumptions)
    assert_computes(result, model)
    model.get_submodule(place).append(torch.nn.Linear(5, 5))
    torch.save(model.state_dict(), "source.pt")
    with pytest.raises(PorterError, match="unused"):
        port("source.pt")


def test_dropping_the_background_drops_its_name():
    architecture = Registry().architecture("resnet")
    model = sample_model(architecture, architecture.choose("timm")[0], {"depth": 18})
    head = {"fc.weight": np.ones((1001, 512), np.float32), "fc.bias": np.ones(1001, np.float32)}
    Path("source").mkdir()
    porter.save(sample_tensors(model) | head, "source/model.safetensors")
    edit({"architecture": "resnet18", "label_names": [f"class {number}" for number in range(1001)]})
    port(arch="resnet", to="transformers", out="out", background="drop")
    assert transformers.AutoConfig.from_pretrained("out").id2label[0] == "class 1"
