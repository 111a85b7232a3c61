"""Whisper's log-mel spectrogram, and where to cut audio that is longer than its window."""

import functools

import numpy as np

from hotloop.protocol.speech import FFT, HOP, SAMPLE_RATE, SpeechInfo

_PAUSE = 30
"""In frames of 10 ms: longer than the silence inside a word, such as before a "t"."""


def log_mel(samples: np.ndarray, speech: SpeechInfo) -> np.ndarray:
    """float32 [mels, frames] for at most one window of samples, which silence fills up."""
    padded = np.pad(np.pad(samples, (0, speech.window - len(samples))), FFT // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FFT)[: speech.window : HOP]
    heard = frames[: (len(samples) + FFT) // HOP]
    spectrum = np.fft.rfft(heard * np.hanning(FFT + 1)[:-1])
    power = (spectrum.real**2 + spectrum.imag**2).T
    energy = np.zeros(speech.features_shape, np.float32)
    # Each filter covers a few bins, and a matrix product would wake BLAS's threads.
    for band, (first, weights) in zip(energy, _filters(speech.num_mel_bins), strict=True):
        band[: len(heard)] = (power[first : first + len(weights)] * weights[:, None]).sum(0)
    levels = np.log10(energy.clip(min=1e-10))
    return (levels.clip(min=levels.max() - 8) + 4) / 4


def cut(samples: np.ndarray, window: int) -> list[range]:
    """Spans of at most `window` samples, end to end. Each ends at its last half's quietest point.

    They do not overlap, so nothing is heard twice, and a cut in a pause splits no word.
    """
    spans, start = [], 0
    while len(samples) - start > window:
        # Whisper makes words up for a sliver of sound, so the last span is not left too short.
        low, high = start + window // 2, min(start + window, len(samples) - window // 10)
        frames = samples[low : high - (high - low) % HOP].reshape(-1, HOP)
        energy = np.square(frames, dtype=np.float64).sum(1)
        width = min(_PAUSE, len(energy))
        loudness = np.convolve(energy, np.ones(width), "valid")
        quietest = len(loudness) - 1 - int(loudness[::-1].argmin())  # the last, among equals
        spans.append(range(start, start := low + (quietest + width // 2) * HOP))
    return [*spans, range(start, len(samples))]


@functools.cache
def _filters(count: int) -> list[tuple[int, np.ndarray]]:
    """Triangles of equal area on Slaney's mel scale: each one's first bin, and its weights."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, count + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    bins = np.fft.rfftfreq(FFT, 1 / SAMPLE_RATE)
    filters = []
    for low, middle, high in zip(edges, edges[1:], edges[2:], strict=False):
        weights = np.interp(bins, (low, middle, high), (0, 2 / (high - low), 0))
        filters.append((int((weights > 0).argmax()), weights[weights > 0]))
    return filters
