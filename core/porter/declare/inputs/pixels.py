"""Images to run models on: made up deterministically, or read from the user's files."""

import os
from pathlib import Path

import numpy as np

from porter.support.arrays import Array
from porter.support.errors import PorterError

ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
_HIDDEN = (".", "__MACOSX")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def synthetic(size: tuple[int, int], seed: int = 0, count: int = 2) -> Array:
    """uint8 RGB with what photos have and noise lacks: smooth shading, edges, and colours that differ."""
    random, (height, width) = np.random.RandomState(seed), size
    rows, columns = np.linspace(0, 1, height)[:, None, None], np.linspace(0, 1, width)[None, :, None]
    images = []
    for _ in range(count):
        image = random.uniform(60, 190, 3) + random.normal(0, 6, (height, width, 3))
        for frequency in (2, 5, 13, 34):
            down, across = random.uniform(-frequency, frequency, 2) * np.pi
            image += (
                random.uniform(-70, 70, 3)
                / frequency**0.5
                * np.sin(down * rows + across * columns + random.uniform(0, 6))
            )
        for _ in range(12):
            y, x, tall, wide = *random.uniform(0, 1, 2), *random.uniform(0.03, 0.25, 2)
            inside = ((rows - y) / tall) ** 2 + ((columns - x) / wide) ** 2 < 1
            image += inside * random.uniform(-90, 90, 3)
        images.append(image)
    return np.clip(images, 0, 255).astype(np.uint8)


def files_in(folder: Path, endings: tuple[str, ...] = ENDINGS) -> list[Path]:
    """In subfolders too, linked or not, as data sets keep them, without the hidden files that desktops leave."""
    found, seen = [], set[Path]()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse_folder):
        here = Path(parent)
        # A link may lead back to a folder that was walked already.
        if here.resolve() in seen:
            folders.clear()
            continue
        seen.add(here.resolve())
        folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN))
        for path in (here / name for name in names if not name.startswith(_HIDDEN)):
            if not path.exists() and path.suffix.lower() in ("", *endings):
                raise PorterError(f"{path} is a link to {path.readlink()}, which does not exist. Mend or remove it.")
            if path.suffix.lower() in endings and path.is_file():
                found.append(path)
    return sorted(found)


def _refuse_folder(error: OSError) -> None:
    raise PorterError(f"cannot read the folder {error.filename}: {error.strerror}. Make it readable, or move it away.")


def read(path: Path, channels: int = 3) -> Array:
    """uint8 (H, W, channels), upright: grey, RGB or RGBA."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):
                # Pillow would clip 16 bits, not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGBA" if image.mode == "P" else image.mode)
            return np.atleast_3d(np.asarray(image.convert(_MODES[channels])))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise PorterError(f"cannot read {path} as an image or an array ({error}). Remove or replace it.") from None


def resized(image: Array, size: tuple[int, int]) -> Array:
    from PIL import Image

    return image if image.shape[:2] == size else np.asarray(Image.fromarray(image).resize(size[::-1]))


def tiled(tile: Array, size: tuple[int, int]) -> Array:
    rows, columns = (np.arange(side) % period for side, period in zip(size, tile.shape[1:3], strict=True))
    images: Array = tile[:, rows][:, :, columns]
    return images
