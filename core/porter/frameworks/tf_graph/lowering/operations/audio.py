"""The two operations with which TensorFlow's keyword models begin."""

from collections.abc import Callable
from typing import Any

import numpy as np

from porter.network.builder import Builder
from porter.network.compositions import fixed
from porter.network.operators.arithmetic import Einsum, Fourier
from porter.network.operators.arrangement import Frames
from porter.network.settings import Settings
from porter.network.steps import Edge, constant
from porter.support.arrays import Array

_LEAST_ENERGY = 1e-12


def _spectrogram(graph: Builder, settings: Settings, wave: Edge) -> Edge:
    """Compute a spectrogram of (channels, frames, frequencies) from a wave of (samples, channels)."""
    size = settings["window_size"]
    frames = graph.add(Frames(1, size, settings["stride"]), graph.transpose(wave, 1, 0))
    window = constant(np.hanning(size + 1)[:-1].astype(np.float32), label="hann_window")
    spectrum = graph.add(Fourier("rfft", (1 << (size - 1).bit_length(),)), graph.apply("multiply", frames, window))
    return graph.apply("power", graph.apply("absolute", spectrum), 2 if settings["magnitude_squared"] else 1)


def _mel(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(np.float64(1) * hertz / 700))


def _filters(bins: int, rate: float, lowest: float, highest: float, count: int) -> Array:
    """Return the triangular mel filters, as (frequencies, filters)."""
    width, numbers = rate / 2 / (bins - 1), np.arange(bins)
    centres, spacing = np.linspace(_mel(lowest), _mel(highest), count + 2, retstep=True)
    triangles = np.maximum(1 - np.abs(_mel(numbers * width)[:, None] - centres[1:-1]) / spacing, 0)
    is_used = (numbers >= int(1.5 + lowest / width)) & (numbers <= int(highest / width))
    return np.asarray(triangles * is_used[:, None])


def _cepstrum(graph: Builder, settings: Settings, power: Edge, rate: Edge) -> Edge:
    (bins,), count = fixed(power.axes[-1:], "number of frequencies"), settings["filterbank_channel_count"]
    lowest, highest = (float(settings[f"{end}_frequency_limit"]) for end in ("lower", "upper"))
    filters = _filters(bins, float(rate.stored()), lowest, highest, count)
    angles = np.outer(np.arange(count) + 0.5, np.arange(settings["dct_coefficient_count"])) * np.pi / count

    def applied(x: Edge, matrix: Array, label: str) -> Edge:
        # A plain product would become a layer that trains.
        return graph.add(Einsum("cti,io->cto"), x, constant(matrix.astype(np.float32), label=label))

    energies = graph.clamp(applied(graph.apply("sqrt", power), filters, "mel_filters"), _LEAST_ENERGY)
    return applied(graph.apply("log", energies), np.sqrt(2 / count) * np.cos(angles), "dct")


READERS: dict[str, Callable[..., Any]] = {"AudioSpectrogram": _spectrogram, "Mfcc": _cepstrum}
