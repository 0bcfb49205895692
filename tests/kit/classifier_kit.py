"""Photographs, and the logits that a loader and a library give for them."""

import numpy as np
from skimage import data, transform

from helpers import python

LOGITS = """import runpy, sys, numpy as np
sys.modules["porter"] = None
loader = runpy.run_path(sys.argv[1])
outputs = loader["load"]()(loader["preprocess"](np.load(sys.argv[2])))
outputs = getattr(outputs, "logits", outputs)
np.save("logits.npy", outputs.detach() if hasattr(outputs, "detach") else outputs)"""


def photos(size):
    names = ("astronaut", "chelsea", "coffee", "rocket")
    return np.stack(
        [transform.resize(getattr(data, name)(), (size, size), preserve_range=True) for name in names]
    ).astype(np.uint8)


def through_loader(loader, images):
    np.save("images.npy", images)
    python(LOGITS, loader, "images.npy")
    return np.load("logits.npy")


def trained_logits(name, images):
    """By the library that the model was released in, with the library's own preprocessing."""
    import timm
    import torch
    import transformers

    with torch.no_grad():
        if name.startswith("timm/"):
            model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
            config = timm.data.resolve_model_data_config(model)
            pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
            return model(
                (pixels - torch.tensor(config["mean"])[:, None, None]) / torch.tensor(config["std"])[:, None, None]
            )
        inputs = transformers.AutoImageProcessor.from_pretrained(name)(
            list(images), do_resize=False, return_tensors="pt"
        )
        return transformers.AutoModelForImageClassification.from_pretrained(name)(**inputs).logits
