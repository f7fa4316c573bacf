"""What an audio file declares and FFmpeg does not pass on: it plays a cut file without complaint."""

import io
import re
from typing import BinaryIO

PLACEHOLDER_BYTES = 10**9  # a writer that cannot seek declares 0, or more than this
CUT_OFF, JOINED = "is damaged or cut off", "is damaged, or joins files that cannot be read as one"
_STRAY_BYTES = 4096


class Fault(Exception):
    """What is wrong with a file, worded to follow "The clip x"."""


def bytes_at(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def past_tags(file: BinaryIO, at: int) -> int:
    """Where the ID3 and APE tags that begin here end."""
    while tag := re.match(rb"(?s)TAG|ID3.{3}(.{4})|APETAGEX.{4}(.{4})", bytes_at(file, at, 16)):
        if tag[1]:
            at += 10 + sum(byte << 7 * place for place, byte in enumerate(tag[1][::-1]))
        else:
            at += 32 + int.from_bytes(tag[2], "little") if tag[2] else 128
    return at


def mp3_declares(frame: bytes) -> tuple[int, int] | None:
    """The frames and bytes that a Xing or VBRI frame declares. FFmpeg's duration may be a guess instead."""
    if xing := re.match(rb"(?s)\xff.{5}\0{7,32}(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", frame):
        return (int.from_bytes(xing[2]), int.from_bytes(xing[3])) if xing[1][0] & 3 == 3 else (0, 0)
    return (int.from_bytes(frame[50:54]), int.from_bytes(frame[46:50])) if frame[36:40] == b"VBRI" else None


def _check_chunks(file: BinaryIO, start: int, end: int) -> None:
    """A WAV or AIFF holds as much audio as it declares, and no more."""
    magic, at, heard = bytes_at(file, start, 36), start + 12, False
    while re.match(rb"(?s)(?!RIFF|FORM)[\w ]{4}.{4}", head := bytes_at(file, at, 8)):
        size = int.from_bytes(head[4:], "big" if magic[:4] in (b"FORM", b"RIFX") else "little")
        if head[:4] in (b"data", b"SSND"):
            size = int.from_bytes(magic[28:], "little") if magic[:4] == b"RF64" else size
            if not 0 < size <= PLACEHOLDER_BYTES:
                return
            heard = at + 8 + size <= end
        if at + 8 + size > end:
            break
        at += 8 + size
        at += size % 2 and not bytes_at(file, at, 1).isalpha()  # some writers omit the pad byte
    if not heard or head[:4] == magic[:4] or end - past_tags(file, at) > _STRAY_BYTES:
        raise Fault(JOINED if heard else CUT_OFF)


def _check_boxes(file: BinaryIO, at: int, end: int) -> None:
    """An M4A is one file, and its last box is whole."""
    while re.match(rb"(?s).{4}[\w ]{4}", head := bytes_at(file, at, 16)) and past_tags(file, at) == at:
        size = int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4])
        if not 0 < size <= PLACEHOLDER_BYTES:
            return
        if (at := at + size) > end or bytes_at(file, at + 4, 4) == b"ftyp":
            raise Fault(CUT_OFF if at > end else JOINED)


def _ogg_parts(file: BinaryIO, start: int, end: int) -> list[tuple[int, int]]:
    """Each needs its own decoder: FFmpeg would decode them all with the first one's codebooks."""
    parts, at, unended = [], start, 0
    while (page := bytes_at(file, at, 27 + 255))[:4] == b"OggS" and len(page) >= 27:
        unended += bool(page[5] & 2) - bool(page[5] & 4)  # the flags of a stream's first and last page
        at += 27 + page[26] + sum(page[27 : 27 + page[26]])
        if not unended and at <= end:
            parts.append((start, at))
            start = at = past_tags(file, at)
    if start != at or not parts or page[:1] == b"O" or b"OggS" in bytes_at(file, at, 1 << 17):
        raise Fault(CUT_OFF)
    return parts


def whole_parts(file: BinaryIO) -> list[tuple[int, int]]:
    """Where each recording begins and ends, once its framing shows no cut. Only an Ogg has several."""
    end = file.seek(0, io.SEEK_END)
    magic = bytes_at(file, start := past_tags(file, 0), 12)
    if magic[8:] in (b"WAVE", b"AIFF", b"AIFC"):
        _check_chunks(file, start, end)
    elif magic[4:8] == b"ftyp":
        _check_boxes(file, start, end)
    return _ogg_parts(file, start, end) if magic[:4] == b"OggS" else [(start, end)]
