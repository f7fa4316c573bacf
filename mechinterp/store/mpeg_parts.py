"""The parts of an MP3 or raw AAC file, which is a row of frames with tags anywhere between them."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO, NamedTuple

from mechinterp.store.audio_parts import PLACEHOLDER_BYTES, Fault, Part, bytes_at, tag_bytes

_LOW_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_KBPS = {  # by MPEG-1's layer
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_AAC_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
_HEAD_BYTES, _PADDING_BYTES, _SEARCHED_BYTES = 48, 1024, 1 << 20


class _Frame(NamedTuple):
    size: int
    seconds: float
    kind: tuple[int, int]  # its rate and channels


@lru_cache(maxsize=1024)
def _mp3_frame(head: bytes) -> _Frame | None:
    version, layer, speed, clock = head[1] >> 3 & 3, 4 - (head[1] >> 1 & 3), head[2] >> 4, head[2] >> 2 & 3
    if version == 1 or layer not in _KBPS or speed in (0, 15) or clock == 3:
        return None
    rate = (44100, 48000, 32000)[clock] // {3: 1, 2: 2, 0: 4}[version]
    samples = 1152 if version == 3 or layer == 2 else 576
    kbps = (_KBPS[layer] if version == 3 else _LOW_KBPS)[speed - 1]
    size = samples * kbps * 125 // rate + (head[2] >> 1 & 1)
    return _Frame(size, samples / rate, (rate, 1 if head[3] >> 6 == 3 else 2))


def _aac_frame(head: bytes) -> _Frame | None:
    clock, size = head[2] >> 2 & 15, int.from_bytes(head[3:6]) >> 5 & 0x1FFF
    if head[1] & 0xF6 != 0xF0 or clock >= len(_AAC_RATES) or size < 7:
        return None
    return _Frame(size, 1024 / _AAC_RATES[clock], (_AAC_RATES[clock], int.from_bytes(head[2:4]) >> 6 & 7))


def _frame(head: bytes, format: str) -> _Frame | None:
    if len(head) < 7 or head[0] != 0xFF or head[1] < 0xE0:
        return None
    return _mp3_frame(head[:4]) if format == "mp3" else _aac_frame(head)


def _declared_frames(head: bytes) -> int | None:
    """None unless this is the silent frame with which an encoder begins a file. 0 if it gives no count."""
    if head[36:40] == b"VBRI":
        return 0
    if not (mark := re.match(rb"(?s).{6}\0{7,32}(?:Xing|Info)\0\0\0(.)(.{4})", head)):
        return None
    return int.from_bytes(mark[2]) * (mark[1][0] & 1)


def _past_stray_bytes(file: BinaryIO, at: int, end: int, format: str, begun: bool, complete: bool) -> int:
    """Bytes that are no frame or tag may lead or trail a file. Between frames, they were audio."""
    ahead = bytes_at(file, at, _SEARCHED_BYTES)
    for sync in re.finditer(rb"\xff", ahead):
        frame = _frame(ahead[sync.start() : sync.start() + 7], format)
        then = frame and _frame(ahead[sync.start() + frame.size : sync.start() + frame.size + 7], format)
        if frame and then and frame.kind == then.kind:
            if not begun:
                return at + sync.start()
            break
    else:
        padding = end - at <= _PADDING_BYTES and not ahead.strip(b"\0\r\n")
        if complete or padding or re.search(rb"^LYRICSBEGIN|APETAGEX", ahead):
            return end
    raise Fault(f"is damaged at byte {at}")


def mpeg_parts(file: BinaryIO, end: int, format: str, longest_s: float) -> Iterator[Part]:
    """A part ends at a tag, a new file's first frame or a change of rate or channels, or past `longest_s`."""
    at, begun, complete = 0, False, False
    while at < end:
        head = bytes_at(file, at, _HEAD_BYTES)
        if not (first := _frame(head, format)):
            if at + (tag := tag_bytes(head)) > end or (head[0] == 0xFF and len(head) < 7):
                raise Fault("is cut off: it ends inside a header")
            at = at + tag if tag else _past_stray_bytes(file, at, end, format, begun, complete)
            continue
        declared = _declared_frames(head)
        start, at, frames, begun = at, at + first.size, int(declared is None), True
        while frames * first.seconds <= longest_s:
            frame = _frame(head := bytes_at(file, at, _HEAD_BYTES), format)
            if not frame or frame.kind != first.kind or _declared_frames(head) is not None:
                break
            at, frames = at + frame.size, frames + 1
        if at > end:
            raise Fault("is cut off: it ends inside a frame")
        complete = False
        if declared and declared * first.size <= PLACEHOLDER_BYTES and frames * first.seconds <= longest_s:
            if frames + 1 < declared:  # some encoders count the silent frame
                raise Fault(f"is cut off or damaged: it holds {frames} of {declared} frames")
            complete = frames <= declared
        if frames:
            yield Part(format, start, at, frames * first.seconds)
