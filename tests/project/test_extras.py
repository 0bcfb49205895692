"""Each job with only the extras that its page names. The other tests have every extra, and would not miss one."""

import importlib.metadata
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers import run

#: They need an extra, and are imported only once it is known to be there.
BEHIND_AN_EXTRA = (
    "porter.frameworks.",
    "porter.families.decoders.transformers_model",
    "porter.jobs.onnx.comparison",
    "porter.zoo.cluster",
)
MODELS = """
import torch
from torch import nn

def net(seed=0, epsilon=1e-5):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6, epsilon), nn.GELU(), nn.Linear(6, 3)).eval()

def empty(): return net(seed=1)
def wrong(): return net(epsilon=1e-2)
"""


def pulled_in(name, extras, found):
    """Add to `found` what pip would install for a distribution, as pairs of a name and an extra."""
    for extra in ("", *extras):
        if (canonicalize_name(name), extra) in found:
            continue
        found.add((canonicalize_name(name), extra))
        for needed in map(Requirement, importlib.metadata.requires(name) or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                pulled_in(needed.name, needed.extras, found)
    return found


def environment_with(*extras):
    """The Python of a new environment that has links to only those of the installed distributions."""
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for name in {name for name, _ in pulled_in("zoo-porter", extras, set())}:
        for file in importlib.metadata.files(name):
            # Programs lie outside the site folder.
            entry = file if file.parts[0] == ".." else file.parts[0]
            if not (site / entry).exists() and (site / entry).parent.is_dir():
                (site / entry).symlink_to(file.dist.locate_file(entry))
    return folder / "bin/python"


def with_only(*extras):
    command = [environment_with(*extras), "-m", "porter"]
    return lambda line, status=0: run(*line.split(), status=status, command=command).out


@pytest.fixture
def models():
    Path("models.py").write_text(MODELS)
    np.save("x.npy", np.random.default_rng(0).normal(size=(5, 4)).astype("float32"))


@pytest.mark.quick
def test_the_core_imports_with_no_extra():
    code = f"""
import importlib.util, pkgutil, porter
assert not any(map(importlib.util.find_spec, ["gguf", "torch", "tokenizers"]))
for module in pkgutil.walk_packages(porter.__path__, "porter."):
    if not module.name.startswith({BEHIND_AN_EXTRA}) and module.name != "porter.__main__":
        importlib.import_module(module.name)
"""
    subprocess.run([environment_with(), "-c", code], check=True)


def test_the_readmes_first_port_and_its_verification():
    porter = with_only("tf", "torch")
    assert porter("port s3fd --from tf").startswith("Proven")
    assert porter("verify s3fd s3fd-untrained.pt --against zoo:s3fd-deepfacelab").startswith("Proven")


def test_compare_match_and_record_with_torch(models):
    porter = with_only("torch")
    assert "norm-epsilon" in porter("compare models.py:net models.py:wrong --input x.npy --report page.html", status=1)
    assert porter("match models.py:net models.py:empty --input x.npy -o matched.pt").startswith("Proven")
    porter("record models.py:net --input x.npy -o dump.npz")
    assert porter("compare models.py:net dump.npz --input x.npy").startswith("Proven")


def test_export_edit_and_translate_with_torch_and_onnx(models):
    porter = with_only("torch", "onnx")
    assert porter("onnx export models.py:net --input x.npy -o net.onnx").startswith("Proven")
    assert porter("translate net.onnx -o net.pt").startswith("Proven")
    porter = with_only("onnx")
    porter("onnx edit net.onnx --rename input=rows -o edited.onnx")
    assert porter("compare net.onnx edited.onnx --input x.npy").startswith("Proven")


@pytest.mark.nightly
def test_translate_keras_and_lite():
    import keras
    import tensorflow as tf

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(6, "relu"), keras.layers.Dense(3)])
    model.save("net.keras")
    Path("net.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    assert with_only("tf", "torch")("translate net.keras -o first.pt").startswith("Proven")
    assert with_only("tflite", "torch")("translate net.tflite -o second.pt").startswith("Proven")


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("line", "extras"),
    [
        ("port resnet --from keras --to torchvision", ("tf", "torchvision")),
        ("port mobilenet --from keras --to timm", ("tf", "timm")),
        ("port gpt2 --from transformers --to onnx", ("transformers", "onnx")),
        ("port llama --from meta --to transformers", ("transformers",)),
    ],
)
def test_a_port_with_its_targets_extra(line, extras):
    assert with_only(*extras)(line).startswith("Proven")


@pytest.mark.nightly
def test_a_gguf_file(llama_cpp):
    from gguf_kit import save_decoder

    save_decoder("llama")
    porter = with_only("gguf", "transformers")
    assert porter("port auto source --to gguf -o model.gguf").startswith("Proven")
    assert porter("verify auto model.gguf --against source").startswith("Proven")


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("extra", "layer"),
    [
        ("jax", "from flax import nnx\ndef net(): return nnx.Linear(4, 3, rngs=nnx.Rngs(0))"),
        ("mlx", "import mlx.core, mlx.nn\ndef net():\n    mlx.core.random.seed(0)\n    return mlx.nn.Linear(4, 3)"),
    ],
)
def test_compare_without_torch(extra, layer, models):
    Path("mine.py").write_text(layer)
    assert with_only(extra)("compare mine.py:net mine.py:net --input x.npy").startswith("Proven")
