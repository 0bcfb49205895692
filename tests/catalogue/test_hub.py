"""`hf://` sources, from the real hub and from a stand-in on the loopback address."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import onnx
import pytest
import safetensors.numpy

import porter
from formats_kit import command, refused, sample, written
from helpers import python, run, same_bits
from porter.catalogue import hub_files


def test_a_real_model():
    wanted = safetensors.numpy.load_file(huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    checkpoint = porter.open("hf://timm/resnet18.a1_in1k")
    same_bits(checkpoint, wanted)
    assert checkpoint.config["architecture"] == "resnet18"
    assert len(porter.open(Path("hf://timm/resnet18.a1_in1k/model.safetensors"))) == len(wanted)


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `remote` as owner/repo, at `server.revision` only."""

    def do_GET(self):
        path = urlsplit(self.path).path
        if self.server.stalls_at and self.server.stalls_at in path:
            return self.server.over.wait()
        asked = re.fullmatch(r"/(?:api/models/)?owner/repo(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not asked:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = asked[1], unquote(asked[2] or "main"), unquote(asked[3] or "")
        commit = digest(self.server.revision.encode())
        if revision not in (self.server.revision, commit):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        paths = [path for path in Path("remote").rglob("*") if path.is_file()]
        files = {path.relative_to("remote").as_posix(): path.read_bytes() for path in paths}
        if kind == "tree":
            rows = [
                {"type": "file", "path": file, "size": len(data), "oid": digest(data)} for file, data in files.items()
            ]
            return self.answer(200, {}, json.dumps(rows).encode())
        if kind != "resolve":
            about = {"id": "owner/repo", "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.answer(200, {}, json.dumps(about).encode())
        if self.server.gated:
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.fetched.append(name)
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{digest(files[name])}"'}, files[name])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    """huggingface_hub reads its settings when it is imported, so only a new process sees this server."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.revision, server.gated, server.fetched = "main", False, []
        server.stalls_at, server.over = "", threading.Event()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(Path("home").absolute()))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def stop(hub):
    hub.shutdown()
    hub.server_close()


def read(address):
    run("convert", address, "copy.npz", "--force")
    return porter.open("copy.npz")


def complaint(address):
    return run("inspect", address, status=2).err


@pytest.mark.parametrize("revision", ["refs/convert/v2.1", "team%2Fv2"])
def test_shards_and_configs_are_fetched_and_nothing_else(hub, revision):
    hub.revision, wanted = unquote(revision), {"a": sample(), "b": sample(seed=1)}
    porter.save(wanted, "remote/pytorch_model.bin")
    command("convert", "remote/pytorch_model.bin", "remote/model.safetensors", "--max-shard-size", "30")
    configs = {"config.json": 18, "preprocessor_config.json": 1, "processor_config.json": 2}
    for name, depth in {**configs, "tokenizer_config.json": 3, "other/config.json": 4}.items():
        written(f"remote/{name}", json.dumps({"depth": depth}).encode())
    address = f"hf://owner/repo@{revision}"
    same_bits(read(address), wanted)
    assert python(f"import porter; print(porter.open({address!r}).config)").strip() == "{'depth': 18}"
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert sorted(hub.fetched) == sorted([*configs, *shards, "model.safetensors.index.json"])


def test_a_tensorflow_prefix_and_a_choice(hub):
    porter.save({"w": sample()}, "remote/tf/model.ckpt")
    porter.save({"w": sample()}, "remote/other.pt")
    assert "Add one to the address: other.pt, tf/model.ckpt.index" in complaint("hf://owner/repo")
    assert hub.fetched == []
    for path in ("tf", "tf/model.ckpt"):
        same_bits(read(f"hf://owner/repo/{path}"), {"w": sample()})
    assert "other.pt" not in hub.fetched


def test_every_part_of_a_split_gguf_comes_along():
    files = ["q-00001-of-00002.gguf", "q-00002-of-00002.gguf", "other-00001-of-00002.gguf"]
    assert hub_files.companions(files, files[0], written(files[0], b"GGUF")) == [files[1]]


def test_onnx_external_data_comes_along(hub):
    wanted = np.arange(6, dtype="float32")
    graph = onnx.helper.make_graph([], "net", [], [], [onnx.numpy_helper.from_array(wanted, "w")])
    written("remote/onnx/model_fp16.onnx", b"another export")
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.helper.make_model(graph), "remote/onnx/model.onnx", **external)
    same_bits(read("hf://owner/repo"), {"w": wanted})
    assert hub.fetched == ["onnx/model.onnx", "onnx/weights.bin"]


def test_the_only_weights_are_chosen_whatever_their_name(hub, monkeypatch):
    porter.save({"w": sample()}, "remote/net[v2].safetensors")
    written("remote/training_args.bin", b"no weights")
    done = run("inspect", "hf://owner/repo")
    assert "net[v2].safetensors" in done.out
    assert done.err == "Fetching hf://owner/repo ...\n"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "the cached net[v2].safetensors" in run("inspect", "hf://owner/repo").err
    assert "not in the cache" in complaint("hf://owner/repo@v2")


@pytest.mark.parametrize(
    "files",
    [
        ["net.pt", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin", "labels.pkl"],
        ["net.safetensors", "checkpoint-500/net.safetensors"],
        ["net.safetensors.index.json", "net-00001-of-00002.safetensors", "net-00002-of-00002.safetensors"],
        ["net.npy", "README.md"],
    ],
)
def test_other_files_do_not_hide_the_weights(files):
    assert hub_files.chosen(files, "", "hf://owner/repo") == files[0]


def test_external_data_is_found_in_nodes_and_only_listed_files_are_fetched():
    def outside(location):
        entry = onnx.StringStringEntryProto(key="location", value=location)
        return onnx.TensorProto(name=location, data_location=1, external_data=[entry])

    body = onnx.helper.make_graph([onnx.helper.make_node("Constant", [], ["c"], value=outside("./a"))], "b", [], [])
    graph = onnx.helper.make_graph([onnx.helper.make_node("Loop", [], [], body=body)], "net", [], [], [outside("gone")])
    Path("net.onnx").write_bytes(onnx.helper.make_model(graph).SerializeToString())
    assert hub_files.companions(["x/net.onnx", "x/a", "a"], "x/net.onnx", Path("net.onnx")) == ["x/a"]


@pytest.mark.parametrize("place", ["/api/", "/resolve/"])
def test_a_silent_hub_is_given_up_on(hub, monkeypatch, place):
    porter.save({"w": sample()}, "remote/model.safetensors")
    hub.stalls_at = place
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
    assert "did not answer in time" in complaint("hf://owner/repo")


@pytest.mark.parametrize(
    "download",
    [
        "import porter; porter.open('hf://owner/repo')",
        "import huggingface_hub; huggingface_hub.hf_hub_download('owner/repo', 'pytorch_model.bin')",
    ],
)
def test_offline_the_cache_is_read(hub, monkeypatch, download):
    porter.save({"w": sample()}, "remote/pytorch_model.bin")
    python(download)
    stop(hub)
    same_bits(read("hf://owner/repo"), {"w": sample()})
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    same_bits(read("hf://owner/repo"), {"w": sample()})


def test_errors(hub):
    refused("hf://owner", "not of the form")
    refused("hf://owner/repo/../x", "not of the form")
    assert "[hub]" in run("inspect", "hf://owner/repo", without=["huggingface_hub"], status=2).err
    assert "cannot fetch hf://owner/typo: 404, the model does not exist or is private" in complaint("hf://owner/typo")
    assert "no such revision" in complaint("hf://owner/repo@v2")
    refused("hf://owner/repo@..%2Fx", "not of the form")
    porter.save({"w": sample()}, "remote/model.safetensors")
    hub.gated = True
    assert "the model is gated" in complaint("hf://owner/repo")
    stop(hub)
    assert re.search("cannot fetch hf://owner/repo@v2: .*Connect", complaint("hf://owner/repo@v2"))
