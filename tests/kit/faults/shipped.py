"""The shipped architectures on their untrained samples, as porter's loaders build them."""

import runpy
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import nn

import porter
from porter.declare.inputs import pixels as images

from . import Case

_FOLDER = tempfile.TemporaryDirectory()


@cache
def loader(architecture, source, target):
    out = Path(_FOLDER.name, f"{architecture}-{source}-{target}.safetensors")
    return runpy.run_path(str(porter.port(architecture, from_=source, to=target, out=out, verify=False).loader))


def pair(architecture, source, target, size, after=None, **settings):
    def build(seed):
        theirs, ours = loader(architecture, source, source), loader(architecture, source, target)
        model = ours["load"]()
        if settings:
            state, model = model.state_dict(), ours["build"](ours["SETTINGS"] | settings).eval()
            model.load_state_dict(state)
        if after:
            with torch.no_grad():
                after(model)
        return theirs["load"](), model, theirs["preprocess"](images.synthetic((size, size), seed))

    return build


def resnet(after=None, target="torchvision", **settings):
    return pair("resnet", "keras", target, 64, after, **settings)


def inception(after=None, **settings):
    return pair("inception_v3", "keras", "torchvision", 139, after, **settings)


def s3fd(after=None):
    return pair("s3fd", "face-alignment", "face-alignment", 64, after)


def swap_siblings(model):
    one, other = model.Mixed_6b.branch7x7_1.conv.weight, model.Mixed_6b.branch7x7dbl_1.conv.weight
    one.data, other.data = other.data, one.data


def transpose(weight):
    weight.copy_(weight.transpose(2, 3).clone())


CASES = [
    Case("resnet", resnet(), slow=True),
    Case("resnet in transformers", resnet(target="transformers"), slow=True),
    Case("inception", inception(), slow=True),
    Case("s3fd", s3fd(), slow=True),
    Case("resnet's stock stride", resnet(stride="3x3"), "stride", "layer2.0.conv1", slow=True),
    Case("resnet's pool as SAME", resnet(pool="same"), "pool-padding", "maxpool", slow=True),
    Case("resnet's epsilon", resnet(epsilon=1e-3), "norm-epsilon", "bn1", slow=True),
    Case(
        "resnet's kernel transposed",
        resnet(lambda m: transpose(m.layer3[4].conv2.weight)),
        "weights-permuted",
        "layer3.4.conv2",
        slow=True,
    ),
    Case(
        "inception's stock pools",
        inception(pool_padding="counted"),
        "pool-padding",
        "Mixed_5b.branch_pool.conv",
        slow=True,
    ),
    Case(
        "inception's gamma zeroed",
        inception(lambda m: m.Mixed_6a.branch3x3.bn.weight.zero_()),
        "weights-differ",
        "Mixed_6a.branch3x3.bn",
        slow=True,
    ),
    Case(
        "inception's kernels swapped",
        inception(swap_siblings),
        "weights-swapped",
        "Mixed_6b.branch7x7_1.conv",
        slow=True,
    ),
    Case(
        "inception transforms its input",
        inception(transform_input=True),
        "input-convention",
        "Conv2d_1a_3x3.conv",
        slow=True,
    ),
    Case("s3fd's fc6 padded by 1", s3fd(lambda m: setattr(m.fc6, "padding", (1, 1))), "padding", "fc6", slow=True),
    Case(
        "s3fd's norm never loaded",
        s3fd(lambda m: nn.init.constant_(m.conv4_3_norm.weight, 8)),
        "weights-differ",
        "conv4_3_norm",
        slow=True,
    ),
]
