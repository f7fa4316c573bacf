"""Telling a clip's sound from its background, so that level and silence do not reach a recogniser."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

_FRAME_S, _FRAMES_AT_ONCE = 0.032, 1024
# Hiss keeps its power within 4 dB for half a second. Speech, however soft, does not.
_STEADY_FRAMES, _STEADY_RATIO = 16, 2.5
_FAINT = 0.03  # of the loudest frame's power: 15 dB down
_FAINT_POWER = 2e-6  # faint even where nothing is louder
_INAUDIBLE, _NO_POWER = 1e-7, 1e-18  # of the loudest frame's power; and rounding error
_LONGEST_PAUSE_S, _MARGIN_S = 2.0, 0.25
# Ordinary clips are inside both bounds, and reach the recogniser untouched.
_MAX_OFFSET, _MIN_RMS = 0.1, 0.01
_USUAL_RMS = 0.1
_CLICK = 5  # times the 99th percentile. Speech stays below it, and a click must not set the level
_LONGEST_CLICKS_S = 0.02


def _is_background(frames: Float[np.ndarray, "frame sample"]) -> Bool[np.ndarray, " frame"]:
    """Whether each frame lies in a stretch that is silent, or both faint and steady."""
    blocks = np.split(frames, range(_FRAMES_AT_ONCE, len(frames), _FRAMES_AT_ONCE))
    power = np.concatenate([block.var(1, dtype=np.float64) for block in blocks])
    # Rumble swells and fades from frame to frame. Its differences are as steady as hiss.
    treble = np.concatenate([np.diff(block).var(1, dtype=np.float64) for block in blocks])
    width = min(_STEADY_FRAMES, len(frames))
    peak = sliding_window_view(power, width).max(1)
    ranked = np.sort(sliding_window_view(treble, width))
    steady = ranked[:, -1] <= _STEADY_RATIO * ranked[:, width // 8]  # a dropout does not unsteady it
    faint = peak <= max(_FAINT * power.max(), _FAINT_POWER)
    silent = peak <= max(_INAUDIBLE * power.max(), _NO_POWER)
    return np.convolve(silent | (faint & steady), np.ones(width)) > 0


def _kept_frames(background: Bool[np.ndarray, " frame"]) -> Bool[np.ndarray, " frame"]:
    """All but long pauses, of which a margin stays beside each sound."""
    kept, margin = np.ones_like(background), round(_MARGIN_S / _FRAME_S)
    for start, end in np.flatnonzero(np.diff(background, prepend=False, append=False)).reshape(-1, 2):
        if (end - start) * _FRAME_S > _LONGEST_PAUSE_S:
            kept[start + margin * (start > 0) : end - margin * (end < len(kept))] = False
    return kept


@dataclass(frozen=True, eq=False)
class Foreground:
    """A clip at a usual level, with no DC offset and no long pause."""

    audio: Float[np.ndarray, " sample"]
    is_sound: Bool[np.ndarray, " sample"]  # False in the pauses and margins that remain
    _origins: Int[np.ndarray, " frame"]  # each frame's place in the original clip
    _frame_s: float

    @classmethod
    def of(cls, audio: Float[np.ndarray, " sample"], rate: int) -> Self | None:
        """None if the clip is all background."""
        size = max(2, round(_FRAME_S * rate))
        if len(audio) < size or not np.isfinite(audio).all():
            return None
        background = _is_background(audio[: len(audio) // size * size].reshape(-1, size))
        if background.all():
            return None
        background = np.append(background, background[-1])  # the last, partial frame
        kept = _kept_frames(background)
        audio = audio[kept.repeat(size)[: len(audio)]].astype(np.float32, copy=False)
        is_sound = (~background[kept]).repeat(size)[: len(audio)]
        sound = audio[is_sound]
        sound = sound - (offset := float(sound.mean(dtype=np.float64)))
        limit = _CLICK * float(np.quantile(np.abs(sound), 0.99))
        if np.count_nonzero(np.abs(sound) > limit) > _LONGEST_CLICKS_S * rate:  # a few words, in much noise
            limit = np.inf
        rms = float(sound.clip(-limit, limit).std())
        if abs(offset) > _MAX_OFFSET * rms:
            audio -= offset
        if 0 < rms < _MIN_RMS:
            audio = audio.clip(-limit, limit) * (_USUAL_RMS / rms)
        return cls(audio, is_sound, np.flatnonzero(kept), size / rate)

    def original_time(self, seconds: float) -> float:
        """When a moment of `audio` comes in the clip that it was taken from."""
        frame = min(int(seconds / self._frame_s), len(self._origins) - 1)
        return round(seconds + int(self._origins[frame] - frame) * self._frame_s, 3)
