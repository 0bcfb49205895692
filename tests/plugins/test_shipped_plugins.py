"""Our own plugins, through the kit that strangers get. CI runs some flavours' models, and the nightly run all."""

import pytest

from porter.catalogue.registry import Registry
from porter.catalogue.validation import validate
from porter.testing import plugin_tests

FAMILIES = (
    "convnext", "densenet", "efficientnet", "efficientnet_v2", "inception_resnet_v2", "mobilenet", "mobilenet_v2",
    "mobilenet_v3", "nasnet", "resnet_v2", "vgg", "xception",
)  # fmt: skip
DECODERS = ("mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "gemma2", "gemma3")

in_process = pytest.mark.usefixtures("in_process")
TestS3fd = in_process(plugin_tests("s3fd", flavours=["face-alignment"]))
TestResnet = plugin_tests("resnet", flavours=[])
TestInception = plugin_tests("inception_v3", flavours=[])
TestVit = in_process(plugin_tests("vit"))
TestBert = plugin_tests("bert", flavours=[])
TestGpt2 = plugin_tests("gpt2", flavours=[])
TestLlama = plugin_tests("llama", flavours=[])
TestMixtral = plugin_tests("mixtral", flavours=[])
TestGemma3 = plugin_tests("gemma3", flavours=[])
TestMobilenetV2 = plugin_tests("mobilenet_v2", flavours=[])

TestS3fdInFull = pytest.mark.nightly(plugin_tests("s3fd", every_tensor=True))
TestResnetInFull = pytest.mark.nightly(plugin_tests("resnet"))
TestInceptionInFull = pytest.mark.nightly(plugin_tests("inception_v3"))
TestBertInFull = pytest.mark.nightly(plugin_tests("bert"))
TestGpt2InFull = pytest.mark.nightly(plugin_tests("gpt2"))
TestLlamaInFull = pytest.mark.nightly(plugin_tests("llama"))
TestVitInFull = pytest.mark.nightly(plugin_tests("vit", every_tensor=True))
for name in (*FAMILIES, *DECODERS):
    globals()[f"Test{name.title().replace('_', '')}InFull"] = pytest.mark.nightly(plugin_tests(name))


@pytest.mark.parametrize("name", Registry().unvalidated)
def test_the_declarations_are_valid(name):
    validate(Registry().architecture(name))
