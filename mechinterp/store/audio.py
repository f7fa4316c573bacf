"""Reading and writing clips."""

import io
import re
from pathlib import Path

import numpy as np
import soundfile
from jaxtyping import Float

from mechinterp.arrays import resampled
from mechinterp.errors import UserError
from mechinterp.store.atomic import write_bytes

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif")
MAX_CLIP_S = 3600
_BLOCK = 1 << 18
_SLACK_BYTES, _PLACEHOLDER_BYTES = 64, 0x7FFF0000


def _opened(path: Path) -> soundfile.SoundFile:
    try:
        file = soundfile.SoundFile(path)
    except soundfile.LibsndfileError as error:
        raise UserError(f"Cannot read the clip {path}: {error.error_string}") from error
    if file.frames / file.samplerate > MAX_CLIP_S:
        file.close()
        raise UserError(f"The clip {path} is longer than the limit of {MAX_CLIP_S} seconds.")
    # libsndfile reads a cut-off WAV without complaint, and only logs it. Streamed WAVs declare
    # 2 GB or more in place of a length.
    sizes = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info)
    if sizes and int(sizes[2]) + _SLACK_BYTES < int(sizes[1]) < _PLACEHOLDER_BYTES:
        file.close()
        raise UserError(f"The clip {path} is cut off: it holds {sizes[2]} of {sizes[1]} bytes.")
    return file


def clip_seconds(path: Path) -> float:
    with _opened(path) as file:
        return file.frames / file.samplerate


def read_clip(path: Path) -> tuple[Float[np.ndarray, " sample"], int]:
    """Mono float32 audio and its sample rate."""
    with _opened(path) as file:
        audio, filled = np.empty(file.frames, np.float32), 0
        try:
            while len(block := file.read(_BLOCK, "float32", always_2d=True)):
                audio[filled : filled + len(block)] = block.mean(1)
                filled += len(block)
        except soundfile.LibsndfileError as error:
            raise UserError(f"The clip {path} is damaged: {error.error_string}") from error
        if not np.isfinite(audio[:filled]).all():
            raise UserError(f"The clip {path} holds NaN or infinite samples.")
        return audio[:filled], file.samplerate


def read_clip_at(path: Path, rate: int) -> Float[np.ndarray, " sample"]:
    return resampled(*read_clip(path), rate)


def write_clip(path: Path, audio: Float[np.ndarray, " sample"], rate: int) -> None:
    """16-bit FLAC. Audio that is not finite is stored as silence, so it is judged empty."""
    if not len(audio) or not np.isfinite(audio).all():
        audio = np.zeros(max(len(audio), 1), np.float32)  # FLAC cannot hold no samples
    encoded = io.BytesIO()  # soundfile would swallow a full disk's error
    soundfile.write(encoded, np.clip(audio, -1, 1), rate, "PCM_16", format="FLAC")
    write_bytes(path, encoded.getvalue())
