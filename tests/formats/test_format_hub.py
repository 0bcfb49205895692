"""`hf://` sources."""

import json
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.numpy
from formats_kit import command, read, refused, sample, written

import porter
from helpers import run, same_bits


def test_a_real_model():
    wanted = safetensors.numpy.load_file(huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    checkpoint = porter.open("hf://timm/resnet18.a1_in1k")
    same_bits(checkpoint, wanted)
    assert checkpoint.config["architecture"] == "resnet18"
    assert len(porter.open(Path("hf://timm/resnet18.a1_in1k/model.safetensors"))) == len(wanted)


@pytest.fixture
def fetched(monkeypatch):
    """The folder `remote` stands in for a repository. Gives the (name, revision) of each download."""
    log = []

    def download(repository, name, revision):
        log.append((name, revision))
        return cached(repository, name, revision) or written(f"snapshot/{name}", Path("remote", name).read_bytes())

    def info(repository, revision):
        if not Path("remote").exists():
            raise ConnectionError("no route")
        names = [path.relative_to("remote").as_posix() for path in Path("remote").rglob("*") if path.is_file()]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in sorted(names)])

    def cached(repository, name, revision):
        return f"snapshot/{name}" if Path("snapshot", name).is_file() else None

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", info)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    return log


def test_shards_and_config_are_fetched_and_nothing_else(fetched):
    wanted = {"a": sample(), "b": sample(seed=1)}
    porter.save(wanted, "remote/pytorch_model.bin")
    command("convert", "remote/pytorch_model.bin", "remote/model.safetensors", "--max-shard-size", "30")
    written("remote/config.json", json.dumps({"depth": 18}).encode())
    checkpoint = porter.open("hf://owner/repo@v2")
    same_bits(checkpoint, wanted)
    assert checkpoint.config == {"depth": 18}
    assert len(fetched) == 4 and {revision for _, revision in fetched} == {"v2"}
    assert not Path("snapshot/pytorch_model.bin").exists()


def test_a_tensorflow_prefix_and_a_choice(fetched):
    porter.save({"w": sample()}, "remote/tf/model.ckpt")
    porter.save({"w": sample()}, "remote/other.pt")
    for path in ("tf", "tf/model.ckpt"):
        same_bits(read(f"hf://owner/repo/{path}"), {"w": sample()})
    refused("hf://owner/repo", "Add one to the address: other.pt, tf/model.ckpt.index")


def test_offline_the_cache_is_read(fetched):
    porter.save({"w": sample()}, "snapshot/model.safetensors")
    same_bits(read("hf://owner/repo"), {"w": sample()})


def test_errors(fetched):
    refused("hf://owner", "not of the form")
    refused("hf://owner/repo/../x", "not of the form")
    refused("hf://owner/repo", "cannot fetch hf://owner/repo: no route")
    assert "[hub]" in run("inspect", "hf://owner/repo", without=["huggingface_hub"], status=2).err
