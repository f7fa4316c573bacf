"""What a judge makes of one clip: its transcript, its words, and whether it is speech at all."""

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import rfft
from scipy.signal import get_window

from mechinterp.arrays import resampled
from mechinterp.judge.background import Foreground
from mechinterp.judge.records import Hearing, Judge, Word
from mechinterp.method import DEFAULT, Method
from mechinterp.stimuli import Item

_MIN_DURATION_S, _MIN_RMS = 0.05, 1e-5  # below either, the paper's transcript is empty
_WINDOW, _HOP, _POWER_FLOOR = 2048, 512, 1e-10
_SILENCE = 1e-4  # of the loudest frame's power: 40 dB down
_FRAMES_AT_ONCE = 256


def spectral_flatness(audio: Float[np.ndarray, " sample"], method: Method = DEFAULT) -> float:
    """The mean over frames of geometric over arithmetic mean power: near 0.56 for white noise.

    Silence is perfectly flat, so the paper's mean calls a padded clip noise. Ours skips silence.
    """
    frames = sliding_window_view(np.pad(audio, _WINDOW // 2), _WINDOW)[::_HOP]
    window, geometric, arithmetic = get_window("hann", _WINDOW).astype(np.float32), [], []
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        spectrum = rfft(frames[start : start + _FRAMES_AT_ONCE] * window)
        power = np.maximum(np.abs(spectrum) ** 2, _POWER_FLOOR)
        geometric.append(np.exp(np.log(power).mean(1)))
        arithmetic.append(power.mean(1))
    level = np.concatenate(arithmetic)
    counted = level >= (0 if method.hears_silence else _SILENCE * level.max())
    return float((np.concatenate(geometric) / level)[counted].mean())


def _rms(audio: Float[np.ndarray, " sample"]) -> float:
    return float(np.sqrt(np.einsum("i,i", audio, audio, dtype=np.float64) / max(len(audio), 1)))


def is_audible(audio: Float[np.ndarray, " sample"], rate: int) -> bool:
    return len(audio) / rate >= _MIN_DURATION_S and _rms(audio) >= _MIN_RMS


def hear(
    judge: Judge,
    audio: Float[np.ndarray, " sample"],
    rate: int,
    item: Item,
    method: Method = DEFAULT,
) -> Hearing:
    """Times, duration and RMS are those of the clip as given, whatever part of it the judge listened to."""
    transcript, words = "", None
    if method.hears_silence:
        flatness = spectral_flatness(audio, method)
        if is_audible(audio, rate):
            transcript, words = judge.hear(resampled(audio, rate, judge.sample_rate), item, method)
    elif len(audio) / rate >= _MIN_DURATION_S and (clip := Foreground.of(audio, rate)):
        flatness = spectral_flatness(clip.audio[clip.is_sound])
        transcript, words = judge.hear(resampled(clip.audio, rate, judge.sample_rate), item, method)
        words = words and [Word(word, *map(clip.original_time, times)) for word, *times in words]
    else:
        flatness = spectral_flatness(audio)
    return Hearing(transcript, words, len(audio) / rate, _rms(audio), flatness)
