"""Reading and writing clips."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
from jaxtyping import Float

from mechinterp.arrays import resampled
from mechinterp.errors import UserError
from mechinterp.store.atomic import write_bytes
from mechinterp.store.audio_parts import Fault, Part, Unreadable, lossless_parts

SUFFIXES = (".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".aiff", ".aif")
MAX_CLIP_S = 3600
_PADDING_S = 1.0  # before decoding, a length includes what the encoder added
_CANCELLED = 4.0  # channels are in antiphase if turning some over makes their mean 6 dB louder
_RATE_OF_NOTHING = 16_000


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read the clip {path}: {error.strerror}.") from error
    except Unreadable as error:
        raise UserError(
            f"Cannot read the clip {path}: it is cut off, or is not WAV, FLAC, MP3, M4A, AAC, Ogg or AIFF."
        ) from error
    except Fault as error:
        raise UserError(f"The clip {path} {error}.") from error


def _require_short(seconds: float) -> None:
    if seconds > MAX_CLIP_S:
        raise Fault(f"is longer than the limit of {MAX_CLIP_S} seconds")


def _parts(file: BinaryIO) -> list[Part]:
    """A file's parts. One that is too long is refused before any is decoded."""
    parts = lossless_parts(file)
    if parts and all(part.exact for part in parts):
        _require_short(sum(part.seconds or 0 for part in parts))
        return parts
    from mechinterp.store.decoding import other_parts, packet_seconds  # loads FFmpeg

    checked, seconds, longest_s = [], 0.0, MAX_CLIP_S + _PADDING_S
    for part in parts or other_parts(file, longest_s):
        seconds += part.seconds or packet_seconds(file, part, longest_s - seconds)
        _require_short(seconds - _PADDING_S)
        checked.append(part)
    return checked


def _blocks(
    file: BinaryIO, part: Part, before_s: float
) -> Iterator[tuple[Float[np.ndarray, "sample channel"], int]]:
    from mechinterp.store.decoding import blocks

    samples = 0
    for block, rate in blocks(file, part):
        samples += len(block)
        _require_short(before_s + samples / rate)
        if not np.isfinite(block).all():
            raise Fault("holds NaN or infinite samples")
        yield block, rate


def clip_seconds(path: Path) -> float:
    """From the header of an ordinary WAV or FLAC. Anything else is decoded, since its header may be wrong."""
    with _opened(path) as file:
        seconds = 0.0
        for part in _parts(file):
            if part.exact:
                seconds += part.seconds or 0
            elif sizes := [(len(block), rate) for block, rate in _blocks(file, part, seconds)]:
                seconds += sum(size for size, _ in sizes) / sizes[0][1]
        return seconds


def _signs(covariance: Float[np.ndarray, "channel channel"]) -> Float[np.ndarray, " channel"] | None:
    """What to multiply each channel by, if they would otherwise cancel."""
    signs = np.where(covariance[covariance.diagonal().argmax()] < 0, -1, 1).astype(np.float32)
    signs *= signs[0]
    return signs if signs @ covariance @ signs > _CANCELLED * max(covariance.sum(), 0) else None


def _mono(file: BinaryIO, part: Part, before_s: float) -> tuple[Float[np.ndarray, " sample"], int]:
    means, covariances, rate = [np.empty(0, np.float32)], [], 0
    for block, rate in _blocks(file, part, before_s):  # noqa: B007
        means.append(block.mean(1))
        if block.shape[1] > 1:
            channels = np.ascontiguousarray(block.T, np.float64)
            channels -= channels.mean(1, keepdims=True)
            covariances.append(channels @ channels.T)
    if covariances and (signs := _signs(np.sum(covariances, 0))) is not None:
        means.clear()  # decoding twice spares every other clip from holding all its channels
        means.extend((block * signs).mean(1) for block, _ in _blocks(file, part, before_s))
    return np.concatenate(means), rate


def read_clip(path: Path) -> tuple[Float[np.ndarray, " sample"], int]:
    """Mono float32 audio and its sample rate: the highest, if files of several rates were joined."""
    pieces, seconds = [], 0.0
    with _opened(path) as file:
        for part in _parts(file):
            audio, rate = _mono(file, part, seconds)
            if len(audio):
                pieces.append((audio, rate))
                seconds += len(audio) / rate
    if len(pieces) <= 1:
        return pieces[0] if pieces else (np.empty(0, np.float32), _RATE_OF_NOTHING)
    rate = max(rate for _, rate in pieces)
    return np.concatenate([resampled(*piece, rate) for piece in pieces]), rate


def read_clip_at(path: Path, rate: int) -> Float[np.ndarray, " sample"]:
    return resampled(*read_clip(path), rate)


def write_clip(path: Path, audio: Float[np.ndarray, " sample"], rate: int) -> None:
    """16-bit FLAC. Audio that is not finite is stored as silence, so it is judged empty."""
    if not len(audio) or not np.isfinite(audio).all():
        audio = np.zeros(max(len(audio), 1), np.float32)  # FLAC cannot hold no samples
    encoded = io.BytesIO()  # soundfile would swallow a full disk's error
    soundfile.write(encoded, np.clip(audio, -1, 1), rate, "PCM_16", format="FLAC")
    write_bytes(path, encoded.getvalue())
