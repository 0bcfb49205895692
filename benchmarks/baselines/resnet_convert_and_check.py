"""Keras ResNet50 to torchvision, checking the output only: resnet_convert_and_check.py model.h5 OUT.pt"""

import sys

import keras
import numpy as np
import torch
import torchvision

source = keras.applications.ResNet50(weights=None, classifier_activation=None)
source.load_weights(sys.argv[1])
pairs = [("conv1", "bn1", "conv1")]
for stage, count in enumerate([3, 4, 6, 3], 1):
    for index in range(count):
        block, layer = f"layer{stage}.{index}", f"conv{stage + 1}_block{index + 1}"
        pairs += [(f"{block}.conv{k}", f"{block}.bn{k}", f"{layer}_{k}") for k in (1, 2, 3)]
        if index == 0:
            pairs.append((f"{block}.downsample.0", f"{block}.downsample.1", f"{layer}_0"))

kernel, bias = source.get_layer("predictions").get_weights()
state = {"fc.weight": kernel.T, "fc.bias": bias}
for conv, norm, layer in pairs:
    kernel, bias = source.get_layer(f"{layer}_conv").get_weights()
    gamma, beta, mean, variance = source.get_layer(f"{layer}_bn").get_weights()
    state |= {
        f"{conv}.weight": kernel.transpose(3, 2, 0, 1),
        f"{norm}.weight": gamma,
        f"{norm}.bias": beta,
        f"{norm}.running_mean": mean - bias,
        f"{norm}.running_var": variance,
    }

target = torchvision.models.resnet50().eval()
for layer in (target.layer2, target.layer3, target.layer4):
    layer[0].conv1.stride, layer[0].conv2.stride = (2, 2), (1, 1)
target.load_state_dict({name: torch.from_numpy(value.copy()) for name, value in state.items()})

images = np.random.default_rng(0).uniform(-120, 130, (2, 224, 224, 3)).astype(np.float32)
expected = np.asarray(source(images))
with torch.no_grad():
    actual = target(torch.from_numpy(images).permute(0, 3, 1, 2)).numpy()
assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)
torch.save(target.state_dict(), sys.argv[2])
