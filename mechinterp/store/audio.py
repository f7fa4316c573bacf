"""Reading and writing clips."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import soundfile
from jaxtyping import Float

from mechinterp.arrays import resampled
from mechinterp.errors import UserError
from mechinterp.store import audio_parts as parts
from mechinterp.store.atomic import write_bytes
from mechinterp.store.audio_parts import CUT_OFF, JOINED, PLACEHOLDER_BYTES, Fault, bytes_at
from mechinterp.store.listing import visible

if TYPE_CHECKING:
    import av

SUFFIXES = (".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".aiff", ".aif")
MAX_CLIP_S = 3600
_PADDING_S = 0.3  # what an encoder may add to a length
_CANCELLED = 4.0  # channels are in antiphase if turning some over makes their mean 6 dB louder
_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_OPTIONS = {
    # Playlists and scripts are formats too, and would open whatever they name.
    "format_whitelist": "wav,w64,aiff,flac,mp3,aac,ogg,mov,caf,au,nistsphere",
    "protocol_whitelist": "none",
    # Or it searches a WAV's samples for a compressed stream, which is slow and can find one by chance.
    "max_probe_packets": "1",
}


def clips_in(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.suffix.lower() in SUFFIXES]


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    import av

    try:
        with Path(path).open("rb") as file:
            yield file
    except av.FFmpegError as error:
        raise UserError(
            f"Cannot read the clip because {path} {CUT_OFF}, or is not WAV, FLAC, MP3, M4A, AAC, Ogg or AIFF."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read the clip {path}: {error.strerror}.") from error
    except Fault as error:
        raise UserError(f"The clip {path} {error}.") from error


def _container(file: BinaryIO, start: int, end: int, size: int = 0) -> "av.container.InputContainer":
    """These bytes as a file with no name, which seems `size` long if that is given."""
    import av

    def read(count: int) -> bytes:
        data = file.read(max(0, min(count, end - file.tell())))
        piped_aiff = data.startswith(b"FORM\0\0\0\0")  # FFmpeg rejects the lengths of 0 that it writes itself
        return re.sub(rb"(FORM|SSND)\0{4}", b"\\1\x7f\0\0\0", data, count=2) if piped_aiff else data

    def seek(at: int, from_end: int) -> int:
        return file.seek(start + max(0, at + (size or end - start if from_end else 0))) - start

    mp3 = _MP3_SYNC.match(bytes_at(file, start, 2))  # FFmpeg's probe can miss a short one
    file.seek(start)
    window = SimpleNamespace(read=read, seek=seek, tell=lambda: file.tell() - start)
    return av.open(window, "r", format="mp3" if mp3 else None, container_options=_OPTIONS)


def _mp3_packets(file: BinaryIO, start: int, end: int) -> Iterator["av.Packet"]:
    """FFmpeg fails at the tags and headers between joined MP3s, so it starts afresh after them."""
    import av

    last = b""
    while (ahead := bytes_at(file, start, 1 << 16))[:1] == b"\xff" or not last:
        (frames, size), at = parts.mp3_declares(ahead) or (0, 0), start
        with _container(file, start, end, size) as chunk:  # at another size, FFmpeg keeps the padding
            for packet in chunk.demux(audio=0):
                at = start + packet.pos if packet.pos is not None else at
                if (data := bytes(packet))[:1] != b"\xff" or parts.mp3_declares(data):
                    break
                frames, last, at = frames - 1, data, at + packet.size
                yield packet
        short = frames > 0 and at - start < size <= PLACEHOLDER_BYTES  # encoders differ on either count
        if short or at == start or (last and not av.CodecContext.create("mp3", "r").parse(last)):
            raise Fault(CUT_OFF)  # the parser holds back a frame that is not whole
        start = parts.past_tags(file, at)
    if last[:2] in ahead:  # stray bytes may trail the frames, but between them they were audio
        raise Fault(CUT_OFF)


def _recordings(file: BinaryIO) -> Iterator[tuple[str, float, Iterator["av.Packet"]]]:
    """Each one's format, its declared seconds (0 for a placeholder or FFmpeg's guess) and its packets."""
    for start, end in parts.whole_parts(file):
        with _container(file, start, end) as container:
            if not container.streams.audio or (codec := container.streams.audio[0].codec_context) is None:
                raise Fault(f"{CUT_OFF}, or holds no audio")
            format, stream = container.format.name, container.streams.audio[0]
            seconds = float((stream.duration or 0) * (stream.time_base or 0))
            size = seconds * codec.sample_rate * codec.channels * 2
            declared = 0 if format in ("mp3", "aac") or size > PLACEHOLDER_BYTES else seconds
            codec.thread_count = 1
            codec.options = {"err_detect": "crccheck+explode"} if format == "flac" else {}
            packets = _mp3_packets(file, start, end) if format == "mp3" else container.demux(stream)
            yield format, declared, packets


def _require_short(seconds: float) -> None:
    if seconds > MAX_CLIP_S:
        raise Fault(f"is longer than the limit of {MAX_CLIP_S} seconds")


def _frames(path: Path) -> Iterator[tuple[Float[np.ndarray, "sample channel"], int]]:
    """The samples of each frame, with their rate."""
    with _opened(path) as file:
        seconds, samples, rate, channels = 0.0, 0, 0, 0
        for packet in (packet for *_, packets in _recordings(file) for packet in packets):
            seconds += (packet.duration or 0) * float(packet.time_base or 0)
            _require_short(seconds - _PADDING_S)  # long before decoding would get there
        for format, declared, packets in _recordings(file):
            before, flac = samples, format == "flac"
            for frame in (frame for packet in packets for frame in packet.decode()):
                changed = samples and (rate, channels) != (frame.sample_rate, frame.layout.nb_channels)
                if changed or (flac and frame.pts != samples):  # FFmpeg passes over a damaged FLAC frame
                    raise Fault(JOINED)
                samples, rate, channels = samples + frame.samples, frame.sample_rate, frame.layout.nb_channels
                _require_short(samples / rate)
                raw = frame.to_ndarray()
                raw = raw.T if frame.format.is_planar else raw.reshape(-1, channels)
                array = raw.astype(np.float32, order="C")
                if raw.dtype.kind != "f":
                    array = array / 2.0 ** (8 * raw.itemsize - 1) - (raw.dtype.kind == "u")
                if not np.isfinite(array).all():
                    raise Fault("holds NaN or infinite samples")
                yield array, rate
            held = (samples - before) / (rate or 1)
            if held + (0 if flac else _PADDING_S) < declared or not (held or format == "wav"):
                raise Fault(CUT_OFF)


def clip_seconds(path: Path) -> float:
    """From the header of a WAV or FLAC that has a real length. Anything else is decoded."""
    with _opened(path) as file:
        format, seconds, _ = next(_recordings(file))
        if format in ("wav", "flac") and seconds:
            _require_short(seconds)
            return seconds
    return float(sum(Fraction(len(frame), rate) for frame, rate in _frames(path)))


def read_clip(path: Path) -> tuple[Float[np.ndarray, " sample"], int]:
    """Mono float32 audio and its sample rate."""
    means, covariance, rate = [np.empty(0, np.float32)], np.zeros((1, 1)), 16_000
    for frame, rate in _frames(path):  # noqa: B007
        means.append(frame.mean(1))
        if frame.shape[1] > 1:
            centred = frame - frame.mean(0, np.float64)
            covariance = covariance + centred.T @ centred
    signs = np.where(covariance[covariance.diagonal().argmax()] < 0, -1, 1).astype(np.float32)
    if signs @ covariance @ signs > _CANCELLED * max(covariance.sum(), 0):
        means.clear()  # decoding twice spares every other clip from holding all its channels
        means.extend((frame * signs * signs[0]).mean(1) for frame, _ in _frames(path))
    return np.concatenate(means), rate


def read_clip_at(path: Path, rate: int) -> Float[np.ndarray, " sample"]:
    return resampled(*read_clip(path), rate)


def write_clip(path: Path, audio: Float[np.ndarray, " sample"], rate: int, format: str = "FLAC") -> None:
    """In 16 bits. Audio that is not finite is stored as silence, so it is judged empty."""
    if not len(audio) or not np.isfinite(audio).all():
        audio = np.zeros(max(len(audio), 1), np.float32)  # FLAC cannot hold no samples
    encoded = io.BytesIO()  # soundfile would swallow a full disk's error
    soundfile.write(encoded, np.clip(audio, -1, 1), rate, "PCM_16", format=format)
    write_bytes(path, encoded.getvalue())
