"""The two operations with which TensorFlow's keyword models begin."""

import numpy as np

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import Expression, call
from porter.jobs.translate.values import Untranslatable, Value
from porter.network.steps import Step
from porter.network.translator import Translator
from porter.support.arrays import Array

_LEAST_ENERGY = 1e-12


def _spectrogram(code: Code, step: Step, wave: Value) -> Value:
    """Compute a spectrogram of (channels, frames, frequencies) from a wave of (samples, channels)."""
    size, wave = step.settings["window_size"], code.arranged(wave, (1, 0))
    frames = code.let(call(f"{wave}.unfold", 1, size, step.settings["stride"]))
    windowed = Expression(f"{frames} * {call('torch.hann_window', size, device=code.device)}")
    magnitude = call("torch.fft.rfft", windowed, n=1 << (size - 1).bit_length()) + ".abs()"
    return code.result(f"{magnitude} ** 2" if step.settings["magnitude_squared"] else magnitude)


def _mel(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(np.float64(1) * hertz / 700))


def _filters(bins: int, rate: float, lowest: float, highest: float, count: int) -> Array:
    """Return the triangular mel filters, as (frequencies, filters)."""
    width, numbers = rate / 2 / (bins - 1), np.arange(bins)
    centres, spacing = np.linspace(_mel(lowest), _mel(highest), count + 2, retstep=True)
    triangles = np.maximum(1 - np.abs(_mel(numbers * width)[:, None] - centres[1:-1]) / spacing, 0)
    is_used = (numbers >= int(1.5 + lowest / width)) & (numbers <= int(highest / width))
    return np.asarray(triangles * is_used[:, None])


def _cepstrum(code: Code, step: Step, power: Value, rate: Value) -> str:
    settings, bins = step.settings, power.shape[-1]
    if bins is None:
        raise Untranslatable("its number of frequencies is not fixed")
    count, limits = (
        settings["filterbank_channel_count"],
        (settings[f"{end}_frequency_limit"] for end in ("lower", "upper")),
    )
    lowest, highest = map(float, limits)
    filters = _filters(bins, float(code.fixed(rate, "sample rate")), lowest, highest, count)
    angles = np.outer(np.arange(count) + 0.5, np.arange(settings["dct_coefficient_count"])) * np.pi / count
    cosines = np.sqrt(2 / count) * np.cos(angles)
    mel = code.arranged(code.constant(filters.astype(np.float32), "mel_filters"))
    transform = code.arranged(code.constant(cosines.astype(np.float32), "dct"))
    return f"({power}.sqrt() @ {mel}).clamp(min={_LEAST_ENERGY}).log() @ {transform}"


TRANSLATORS = [Translator("tf.AudioSpectrogram", _spectrogram, any_layout=True), Translator("tf.Mfcc", _cepstrum)]
