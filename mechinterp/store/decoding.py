"""Decoding the parts of an audio file with FFmpeg, which sees bytes and never a name."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from jaxtyping import Float

from mechinterp.store.audio_parts import (
    PLACEHOLDER_BYTES,
    Fault,
    Part,
    Unreadable,
    bytes_at,
    mp4_parts,
    ogg_parts,
)
from mechinterp.store.mpeg_parts import mpeg_parts

_OPTIONS = {
    # Playlists and scripts are formats too, and would open whatever they name.
    "format_whitelist": "wav,w64,aiff,flac,mp3,aac,ogg,mov,caf,au,nistsphere",
    "protocol_whitelist": "none",
    # Or it searches a WAV's samples for a compressed stream, which is slow and can find one by chance.
    "max_probe_packets": "1",
}
_BLOCK = 1 << 16
_PRIMING_S = 0.3  # how much of an M4A's declared length may be the encoder's padding


class _Window:
    """One part, as a file of its own."""

    def __init__(self, file: BinaryIO, part: Part) -> None:
        self._file, self._part, self._at = file, part, 0

    def read(self, count: int) -> bytes:
        start = self._part.start + self._at
        data = bytearray(bytes_at(self._file, start, max(0, min(count, self._part.end - start))))
        for at, length in self._part.patches:
            for place, byte in enumerate(length, at - start):
                if 0 <= place < len(data):
                    data[place] = byte
        self._at += len(data)
        return bytes(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        size = self._part.end - self._part.start
        self._at = min(max(0, (0, self._at, size)[whence] + offset), size)
        return self._at

    def tell(self) -> int:
        return self._at


@contextmanager
def _opened(file: BinaryIO, part: Part) -> Iterator[InputContainer]:
    try:
        container = av.open(_Window(file, part), "r", format=part.format or None, container_options=_OPTIONS)
    except av.FFmpegError as error:
        raise Unreadable from error
    with container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise Unreadable
        try:
            yield container
        except av.FFmpegError as error:
            raise Fault("is damaged or cut off: some of it cannot be decoded") from error


def other_parts(file: BinaryIO, longest_s: float) -> Iterator[Part]:
    """The parts of a file that is not WAV, AIFF or FLAC."""
    end = file.seek(0, io.SEEK_END)
    with _opened(file, Part("", 0, end)) as container:
        format = container.format.name.split(",")[0]
    if format in ("mp3", "aac"):
        return mpeg_parts(file, end, format, longest_s)
    if format in ("ogg", "mov"):
        return (ogg_parts if format == "ogg" else mp4_parts)(file, end)
    return iter([Part(format, 0, end)])


def packet_seconds(file: BinaryIO, part: Part, longest_s: float) -> float:
    """Roughly how long a part is, without decoding it. It stops counting past `longest_s`."""
    with _opened(file, part) as container:
        stream, ticks = container.streams.audio[0], 0
        tick_s = float(stream.time_base or 0)
        for packet in container.demux(stream):
            if (ticks := ticks + (packet.duration or 0)) * tick_s > longest_s:
                break
        return ticks * tick_s


def _frames(file: BinaryIO, part: Part) -> Iterator[av.AudioFrame]:
    if part.exact and not part.seconds:
        return  # FFmpeg would take the 0 for a placeholder
    with _opened(file, part) as container:
        stream, samples, kind = container.streams.audio[0], 0, None
        stream.codec_context.thread_count = 1
        if part.format == "flac":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        for frame in container.decode(stream):
            kind = kind or (frame.sample_rate, frame.layout.nb_channels)
            # FFmpeg drops a damaged FLAC frame, but the next one knows its place.
            if kind != (frame.sample_rate, frame.layout.nb_channels) or (
                part.format == "flac" and frame.pts != samples
            ):
                raise Fault(f"is damaged: its audio breaks after {samples / kind[0]:.2f} seconds")
            samples += frame.samples
            yield frame
        if not kind and part.format in ("flac", "mov"):
            raise Unreadable
        seconds = samples / kind[0] if kind else 0.0
        if part.exact:
            whole, declared = seconds == part.seconds, part.seconds or 0.0
        elif part.format in ("mov", "caf", "au", "nistsphere"):
            declared = float((stream.duration or 0) * (stream.time_base or 0))
            whole = seconds + _PRIMING_S >= declared or declared * stream.rate * 2 > PLACEHOLDER_BYTES
        else:
            return
        if not whole:
            raise Fault(f"is damaged or cut off: it holds {seconds:.2f} seconds, and declares {declared:.2f}")


def _as_floats(arrays: list[np.ndarray]) -> Float[np.ndarray, "sample channel"]:
    block = np.ascontiguousarray(np.concatenate(arrays))
    if block.dtype.kind == "f":
        return block.astype(np.float32, copy=False)
    full_scale = np.float32(2.0 ** (8 * block.itemsize - 1))
    return block.astype(np.float32) / full_scale - np.float32(block.dtype.kind == "u")


def blocks(file: BinaryIO, part: Part) -> Iterator[tuple[Float[np.ndarray, "sample channel"], int]]:
    """A part's samples, a few seconds at a time, with their rate."""
    arrays, held = [], 0
    for frame in _frames(file, part):
        array = frame.to_ndarray()
        arrays.append(array.T if frame.format.is_planar else array.reshape(frame.samples, -1))
        if (held := held + frame.samples) >= _BLOCK:
            yield _as_floats(arrays), frame.sample_rate
            arrays, held = [], 0
    if arrays:
        yield _as_floats(arrays), frame.sample_rate
