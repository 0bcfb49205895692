"""load_into and port --into, for the user's own class."""

import copy
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import porter
from helpers import S3FD_REFERENCE, error, run, same_bits

OWN = """
import torch
from porter_s3fd.face_alignment_model import S3FD, L2Norm
class Norm(L2Norm):
    def __init__(self, channels):
        super().__init__(channels)
        self.weight = torch.nn.Parameter(torch.ones(1, channels, 1, 1))
    def forward(self, x):
        return x / (x.square().sum(1, keepdim=True).sqrt() + 1e-10) * self.weight
def build():
    net = S3FD()
    net.conv3_3_norm, net.conv4_3_norm, net.conv5_3_norm = Norm(256), Norm(512), Norm(512)
    return torch.nn.Sequential(net)
def wrong():
    model = build()
    model[0].conv6_2.padding_mode, model[0].conv6_2._reversed_padding_repeated_twice = "replicate", (1, 1, 1, 1)
    return model
"""


def small(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 2, (1, 3)), nn.BatchNorm2d(2))
    model.submodule = nn.Linear(2, 2)
    return model


def test_wrappers_prefixes_and_counters_are_reconciled_and_reported():
    state = {f"module._orig_mod.{name}": one for name, one in small(1).state_dict().items() if "tracked" not in name}
    torch.save({"state_dict": state, "ema": state, "optimizer": {"step": torch.ones(2)}, "epoch": 3}, "ckpt.pt")
    model = nn.ModuleDict({"backbone": small(2)})
    said = str(porter.load_into(model, "ckpt.pt"))
    same_bits(model["backbone"].state_dict(), small(1).state_dict())
    assert all(
        word in said
        for word in (
            "state_dict/module._orig_mod.0.weight -> backbone.0.weight",
            "num_batches_tracked",
            "9 tensors beside",
        )
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.update({"0.biases": state.pop("0.bias")}), r"missing  0.bias   \(the file has 0.biases\)"),
        (lambda state: state.update(extra=torch.ones(1)), "unused   extra"),
        (lambda state: state.update({"0.weight": state["0.weight"].transpose(2, 3)}), r"is \(2, 2, 3, 1\)"),
        (lambda state: state.update({"module.0.bias": state["0.bias"]}), "only a wrapper tells apart"),
        (lambda state: state.update({"0.bias": state["0.bias"].to(torch.int8)}), "int8"),
    ],
)
def test_anything_else_raises_and_leaves_the_model_untouched(change, words):
    state, model = small(1).state_dict(), small(2)
    before = copy.deepcopy(model.state_dict())
    change(state)
    torch.save(state, "bad.pt")
    with pytest.raises(porter.PorterError, match=words):
        porter.load_into(model, "bad.pt")
    same_bits(model.state_dict(), before)


def test_two_candidates_must_be_chosen_between():
    torch.save({"a": small(1).state_dict(), "b": small(2).state_dict()}, "two.pt")
    model = small(3)
    with pytest.raises(porter.PorterError, match="prefix="):
        porter.load_into(model, "two.pt")
    porter.load_into(model, "two.pt", prefix="b")
    same_bits(model.state_dict(), small(2).state_dict())


def test_load_into_ports_from_another_flavour(s3fd_file):
    Path("own.py").write_text(OWN)
    model = runpy.run_path("own.py")["build"]()
    assert (
        "reshaped 0.conv3_3_norm.weight from (256,) to (1, 256, 1, 1)"
        in porter.load_into(model, s3fd_file, "s3fd").adaptations
    )
    reference = np.load(S3FD_REFERENCE)
    with torch.no_grad():
        outputs = model(torch.tensor(reference["input"] - np.float32([104, 117, 123])).permute(0, 3, 1, 2))
    assert error(reference["reg1"], outputs[1].permute(0, 2, 3, 1)) < 2e-5


def test_load_into_warns_when_the_stock_class_would_be_wrong():
    import torchvision

    porter.port("resnet", from_="keras", out="r.pt", verify=False)
    for arch in (None, "resnet"):
        with pytest.warns(UserWarning, match="stride=1x1"):
            porter.load_into(torchvision.models.resnet50(), "r.pt", arch)


def test_port_into_proves_the_users_class(s3fd_file):
    Path("project").mkdir()
    Path("project/own.py").write_text(OWN)
    command = ["port", "s3fd", s3fd_file, "--reference", S3FD_REFERENCE, "-o", "project/out/own.pt", "--json", "--into"]
    wrong = run(*command, "project/own.py:wrong", status=1).json
    assert (wrong["first_divergence"], wrong["cause"]["kind"]) == ("0.conv6_2", "padding")
    assert not Path("project/out").exists()
    assert len(run(*command, "project/own.py:build").json["probes"]) == 17
    shutil.move("project", "moved")
    assert runpy.run_path("moved/out/own_pt.py")["load"]()[0].conv3_3_norm.weight.shape == (1, 256, 1, 1)
