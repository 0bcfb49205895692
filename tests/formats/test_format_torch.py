"""torch's containers, against torch."""

import argparse
import collections
import io
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import porter
from formats_kit import DTYPES, case, command, read, refused, sample
from helpers import same_bits

both_containers = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def save(value, zipped=True, **options):
    torch.save(value, "model.pt", _use_new_zipfile_serialization=zipped, **options)
    return "model.pt"


def arrays(state):
    """By their bits, so that dtypes which numpy lacks come through."""
    found = {}
    for name, tensor in state.items():
        raw = bytes(
            tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format).untyped_storage()
        )
        found[name] = np.frombuffer(raw, str(tensor.dtype).removeprefix("torch.")).reshape(tuple(tensor.shape))
    return found


def tensor_of(values):
    return torch.frombuffer(bytearray(values.tobytes()), dtype=getattr(torch, values.dtype.name)).reshape(values.shape)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2, bias=False), torch.nn.BatchNorm2d(4))
        self.again = self.body[0]
        self.extras = torch.nn.ParameterList([torch.randn(2)])
        self.register_buffer("kept", torch.randn(3))

    def forward(self, images):
        return self.body(images) * self.kept[0]


@both_containers
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_pickle_protocol(zipped, protocol):
    state = Net().state_dict()
    extras = {"epoch": 3, "best": np.float32(0.5), "args": argparse.Namespace(lr=0.1), "mean": np.arange(300.0)}
    checkpoint = porter.open(save({"net": state, **extras}, zipped, pickle_protocol=protocol))
    same_bits(checkpoint, {"mean": extras["mean"]} | {f"net/{name}": one for name, one in arrays(state).items()})
    assert checkpoint.format == ("torch-zip" if zipped else "torch-legacy")
    assert checkpoint.metadata == {"epoch": 3, "best": 0.5}
    assert checkpoint.objects == {"args": "argparse.Namespace"}


@both_containers
def test_strided_offset_and_shared_storage(zipped):
    base, waves = torch.arange(24.0), torch.randn(3, dtype=torch.complex64)
    state = {
        "transposed": torch.arange(6).view(2, 3).t(),
        "tail": base[2:],
        "tied": base,
        "tied_too": base,
        "stepped": base.view(4, 6)[1::2, ::3],
        "expanded": base[5:8].expand(2, 3),
        "channels_last": torch.randn(1, 3, 2, 2).to(memory_format=torch.channels_last),
        "scalar": base[7],
        "empty": base[24:].view(0, 3),
        "conjugated": waves.conj(),
        "negated": waves.clone().conj().imag,
        "half": torch.randn(2, 3).bfloat16().t(),
        "parameter": torch.nn.Parameter(base[:4]),
    }
    same_bits(read(save(state, zipped)), arrays(state))


@both_containers
def test_reads_every_dtype(zipped):
    wanted = {dtype: sample(dtype) for dtype in DTYPES}
    same_bits(read(save({name: tensor_of(one) for name, one in wanted.items()}, zipped)), wanted)


@both_containers
def test_a_whole_module_has_its_state_dict_names(zipped):
    net = Net()
    net.register_buffer("transient", torch.ones(1), persistent=False)
    checkpoint = porter.open(save(net, zipped))
    same_bits(checkpoint, arrays(net.state_dict()))
    assert checkpoint.objects == {"": f"{__name__}.Net"}


@pytest.mark.filterwarnings("ignore")
def test_torchscript():
    net, images = Net().eval(), torch.ones(1, 3, 2, 2)
    for compiled in (torch.jit.script(net), torch.jit.trace(net, images)):
        compiled.save("model.pt")
        same_bits(read("model.pt"), arrays(torch.jit.load("model.pt").state_dict()))
    linear = torch.nn.Linear(3, 2, bias=False).eval()
    torch.jit.freeze(torch.jit.script(linear)).save("frozen.pt")
    same_bits(read("frozen.pt"), arrays({"constants/0": linear.weight}))


def test_a_lone_tensor_and_a_list():
    same_bits(read(save(torch.arange(3))), {"tensor": np.arange(3)})
    same_bits(read(save([torch.arange(3), (torch.arange(2),)])), {"0": np.arange(3), "1/0": np.arange(2)})


@pytest.mark.filterwarnings("ignore")
def test_tensors_with_no_array_form_are_listed_and_never_dropped():
    odd = {
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        "meta": torch.ones(2, device="meta"),
    }
    checkpoint = porter.open(save({"net": {"w": torch.ones(2)}, **odd}))
    assert (list(checkpoint), list(checkpoint.unreadable)) == (["net/w"], list(odd))
    assert "sparse (sparse tensor)" in command("convert", "model.pt", "out.npz", status=2).err
    assert "cannot be compared" in command("diff", "model.pt", "model.pt", status=2).err
    with pytest.raises(porter.PorterError, match="would be lost"):
        porter.save(checkpoint, "out.pt")
    command("convert", "model.pt", "out.npz", "--select", "net")
    assert list(read("out.npz")) == ["w"]


def rezipped(change, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile("model.pt") as old, zipfile.ZipFile("changed.pt", "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return "changed.pt"


def test_short_storage_is_never_padded():
    save({"w": torch.arange(6.0)})
    refused(rezipped(lambda name, data: data[:-4] if name.endswith("data/0") else data), "needs 24 bytes, but has 20")


def test_an_archive_that_was_compressed_afterwards():
    base = torch.arange(50_000.0)
    state = {"head": base[:5], "tail": base[40_000:], "whole": base}
    save(state)
    same_bits(
        read(rezipped(lambda _, data: data, zipfile.ZIP_DEFLATED)), {name: one.numpy() for name, one in state.items()}
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_an_archive_from_a_big_endian_machine(dtype):
    save({"w": torch.randn(2, 3, dtype=dtype)})
    path = rezipped(lambda name, data: b"big" if name.endswith("byteorder") else data)
    same_bits(read(path), arrays(torch.load(path)))


def test_an_archive_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        save({"w": torch.arange(3)})
    finally:
        torch.serialization.set_crc32_options(True)
    same_bits(read("model.pt"), {"w": np.arange(3)})


class Reference:
    def __init__(self, key):
        self.key = key


def pickled(value):
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, 2)
    pickler.persistent_id = lambda one: one.key if isinstance(one, Reference) else None
    pickler.dump(value)
    return buffer.getvalue()


class Reduced:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.mark.filterwarnings("ignore")
def test_the_tar_container():
    values = np.arange(12, dtype="<f4")
    storages = pickled(1) + pickled((1, "cuda:0", torch.FloatStorage)) + struct.pack("<q", 12) + values.tobytes()
    tensors = pickled(2) + pickled((10, 1, torch.FloatTensor)) + struct.pack("<i4x5q", 2, 3, 4, 1, 3, 0)
    tensors += pickled((11, 2, torch.FloatTensor)) + struct.pack("<i4x3q", 1, 2, 1, 1)
    state = collections.OrderedDict(weight=Reduced(torch.nn.Parameter, (Reference("10"),)), mean=Reference("11"))
    members = {
        "sys_info": pickled({"little_endian": True}),
        "pickle": pickled(state),
        "tensors": tensors,
        "storages": storages + pickled([(2, 1, 4, 6)]),
    }
    with tarfile.open("old.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5
            archive.addfile(member, io.BytesIO(data))
    assert porter.open("old.pth").format == "torch-tar"
    same_bits(read("old.pth"), {"weight": values.reshape(4, 3).T, "mean": values[5:7]})
    same_bits(read("old.pth"), arrays(torch.load("old.pth", "cpu", weights_only=False)))
    whole = Path("old.pth").read_bytes()
    for size in range(300, len(whole.rstrip(b"\0")), 61):
        Path("cut.pth").write_bytes(whole[:size])
        refused("cut.pth", "truncated")


@pytest.mark.parametrize("size", [-512, 1 << 60])
def test_a_tar_header_with_an_impossible_size(size):
    member = tarfile.TarInfo("././@PaxHeader")
    member.size, member.type = size, tarfile.XHDTYPE
    Path("old.pth").write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    refused("old.pth", "negative size|truncated")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("spelling", ["class and state", "_rebuild_tensor"])
def test_tensors_as_2017_pickled_them(spelling):
    values = np.arange(8, dtype="<f4")
    parts = (Reference(("storage", torch.FloatStorage, "7", "cuda:0", 8, None)), 2, (3, 2), (1, 3))
    old = Reduced(torch.FloatTensor, (), parts)
    tensor = old if spelling == "class and state" else Reduced(torch._utils._rebuild_tensor, parts)
    state = {"weight": Reduced(torch.nn.Parameter, (tensor,), (tensor, None, None, True, False)), "mean": tensor}
    pickles = [torch.serialization.MAGIC_NUMBER, 1001, {"little_endian": True}, state, ["7"]]
    Path("old.pth").write_bytes(b"".join(map(pickled, pickles)) + struct.pack("<q", 8) + values.tobytes())
    same_bits(read("old.pth"), dict.fromkeys(state, values[2:].reshape(2, 3).T))


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_what_porter_writes(mmap):
    wanted = {dtype: sample(dtype) for dtype in DTYPES}
    wanted |= {"scalar": sample(shape=()), "empty": sample(shape=(2, 0, 3)), "transposed": sample().T, "权重": sample()}
    porter.save(wanted, "out.pt")
    same_bits(arrays(torch.load("out.pt", weights_only=True, mmap=mmap)), wanted)


def test_plain_values_survive_for_torch():
    plain = {"epoch": 40, "big": 1 << 70, "lr": 0.1, "on": True, "no": None, "raw": b"\xff", "betas": (0.9, 0.99)}
    plain |= {"z": 1j, "steps": [1, [2]], "empty": {}, "nothing": b"", 3: "é"}
    porter.save({"w": np.ones(2), **plain, np.int64(4): 5}, "out.pt")
    found = torch.load("out.pt", weights_only=True)
    del found["w"]
    assert found == plain | {4: 5}
    assert porter.open("out.pt").metadata["z"] == 1j


def test_save_takes_torch_tensors():
    state = {
        "learned": torch.nn.Parameter(torch.randn(2, 3)),
        "half": torch.randn(2, 3).bfloat16().t(),
        "scalar": torch.tensor(2.0).bfloat16(),
        "conjugated": torch.randn(2, dtype=torch.complex64).conj(),
    }
    porter.save(state, "out.safetensors")
    same_bits(read("out.safetensors"), arrays(state))
    with pytest.raises(porter.PorterError, match="eye cannot be made an array"):
        porter.save({"eye": torch.eye(2).to_sparse()}, "out.pt")


def test_a_python_2_checkpoint_becomes_one_that_torch_loads_today():
    case("torch_py2_net_wrapper")
    with pytest.raises(UnicodeDecodeError):
        torch.load("ckpt.t7", weights_only=False, encoding="ascii")
    command("convert", "ckpt.t7", "new.pt")
    old, new = torch.load("ckpt.t7", weights_only=False, encoding="latin1"), torch.load("new.pt", weights_only=True)
    assert (new["epoch"], new["best_acc"], new["note"]) == (40, old["best_acc"], "Modèle entraîné")
    assert list(new["net"]) == list(old["net"])
    same_bits(arrays(new["net"]), arrays(old["net"]))


def test_a_converted_training_checkpoint_resumes():
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(2, 3, 4, 4)).sum().backward()
    optimizer.step()
    save({"net": net, "optimizer": optimizer.state_dict(), "args": argparse.Namespace(lr=0.1)}, zipped=False)
    assert "argparse.Namespace" in command("convert", "model.pt", "new.pt").out
    new = torch.load("new.pt", weights_only=True)
    assert new["args"] == {"lr": 0.1}
    assert new["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]
    same_bits(arrays(new["optimizer"]["state"][1]), arrays(optimizer.state_dict()["state"][1]))
    same_bits(arrays(new["net"]), arrays(net.state_dict()))
