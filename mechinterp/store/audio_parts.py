"""Where the whole recordings in an audio file lie, by the lengths that its format declares.

FFmpeg plays what it can: it passes over a cut or a hole in silence, and stops or fails where two
files were joined. So the framing is checked here, and it is given one whole part at a time.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

PLACEHOLDER_BYTES = 10**9  # a writer that cannot seek declares 0, or more than this
_SLACK_BYTES, _STRAY_BYTES = 64, 4096
_FIXED_WIDTH = {1, 3, 6, 7}  # WAV's codes for integers, floats, A-law and mu-law
_OGG_FIRST, _OGG_LAST = 2, 4
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Fault(Exception):
    """What is wrong with a file, worded to follow "The clip x"."""


class Unreadable(Exception):
    """FFmpeg found no audio in a file."""


class Part(NamedTuple):
    format: str  # FFmpeg's name for it
    start: int
    end: int
    seconds: float | None = None  # if the framing says
    exact: bool = False  # whether decoding must give just that many
    patches: tuple[tuple[int, bytes], ...] = ()  # places in the file, and the true lengths to read there


def bytes_at(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def _cut_off(held: int, declared: int) -> Fault:
    return Fault(f"is cut off: it holds {held} of {declared} bytes")


def tag_bytes(head: bytes) -> int:
    """The length of the ID3 or APE tag that begins with these 32 bytes, or 0."""
    if re.match(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", head, re.DOTALL):
        size = sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
        return size + (20 if head[5] & 0x10 else 10)
    if head.startswith(b"APETAGEX") and len(head) >= 32:
        return 32 + int.from_bytes(head[12:16], "little") * bool(head[23] & 0x20)
    return 128 * head.startswith(b"TAG")


def _is_chunk(file: BinaryIO, at: int, end: int, order: Literal["little", "big"]) -> bool:
    head = bytes_at(file, at, 8)
    return bool(re.match(rb"[\w ]{4}", head)) and at + 8 + int.from_bytes(head[4:], order) <= end + 1


def _chunked_part(file: BinaryIO, start: int, end: int) -> Part:
    """The WAV or AIFF that begins at `start`."""
    kind = bytes_at(file, start, 4)
    order: Literal["little", "big"] = "big" if kind in (b"FORM", b"RIFX") else "little"
    at, rate, width, long_size, exact = start + 12, 0, 1, None, False
    while (head := bytes_at(file, at, 36))[:4] not in (b"data", b"SSND"):
        if len(head) < 8 or not any(head[:4]):
            raise Fault("is cut off or damaged: its header leads to no audio")
        if head[:4] == b"fmt " and len(head) == 36:
            code, _, rate, _, width = struct.unpack_from("<HHIIH" if order == "little" else ">HHIIH", head, 8)
            exact = (int.from_bytes(head[32:34], order) if code == 0xFFFE else code) in _FIXED_WIDTH
        elif head[:4] == b"ds64":
            long_size = int.from_bytes(head[16:24], order)
        at += 8 + (int.from_bytes(head[4:8], order) + 1) // 2 * 2
    first, size = at + 8, int.from_bytes(head[4:8], order) if long_size is None else long_size
    held = max(0, end - first)
    if size == 0 and not _is_chunk(file, first, end, order):
        size = held
    elif size > held:
        if held + _SLACK_BYTES < size <= PLACEHOLDER_BYTES:
            raise _cut_off(held, size)
        size = held
    after = first + size
    after += size % 2 and bytes_at(file, after, 1) == b"\0"
    while bytes_at(file, after, 4) != kind and _is_chunk(file, after, end, order):
        after += 8 + (int.from_bytes(bytes_at(file, after + 4, 4), order) + 1) // 2 * 2
    if (rest := bytes_at(file, after, _STRAY_BYTES + 1))[:4] != kind:
        if len(rest) > _STRAY_BYTES and not tag_bytes(rest) and file.read(1 << 20).strip(b"\0"):
            raise Fault(f"is damaged: it declares {size} bytes of audio, and {end - after} more follow")
        after = end
    exact = exact and rate * width > 0
    size -= size % width if exact else 0
    after = min(after, end)
    lengths = {start + 4: after - start - 8, at + 4: size}
    patches = tuple((place, min(length, 0xFFFFFFFF).to_bytes(4, order)) for place, length in lengths.items())
    if long_size is not None:
        patches = ((start + 28, size.to_bytes(8, order)),)
    seconds = size // width / rate if exact else None
    return Part("aiff" if kind == b"FORM" else "wav", start, after, seconds, exact, patches)


def _flac_part(head: bytes, start: int, end: int) -> Part:
    fields = int.from_bytes(head[18:26])
    rate, channels, bits = fields >> 44, (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1
    samples = fields & (1 << 36) - 1
    if rate and 0 < samples * channels * bits // 8 <= PLACEHOLDER_BYTES:
        return Part("flac", start, end, samples / rate, exact=True)
    return Part("flac", start, end)


def lossless_parts(file: BinaryIO) -> list[Part]:
    """The parts of a WAV, AIFF or FLAC, from its headers alone. Other formats have none."""
    end, start, parts = file.seek(0, io.SEEK_END), 0, []
    while skipped := tag_bytes(head := bytes_at(file, start, 32)):
        start += skipped
    if head.startswith(b"fLaC"):
        return [_flac_part(head, start, end)]
    while start < end and head[8:12] in (b"WAVE", b"AIFF", b"AIFC"):
        parts.append(_chunked_part(file, start, end))
        start = parts[-1].end
    return parts


def _checksum_holds(page: bytes) -> bool:
    """Ogg's CRC is zlib's with the bits mirrored and nothing inverted."""
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_MIRRORED)
    crc = zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return crc.to_bytes(4).translate(_MIRRORED) == page[22:26]


def ogg_parts(file: BinaryIO, end: int) -> Iterator[Part]:
    start = at = 0
    next_page: dict[int, int] = {}  # of each stream that has begun and not ended
    while at < end:
        head = bytes_at(file, at, 27 + 255)
        if not next_page and (skipped := tag_bytes(head) or len(head) - len(head.lstrip(b"\0"))):
            start = at = at + skipped
            continue
        if len(head) < 27:
            raise Fault("is cut off: it ends inside a page")
        flags, stream, number, _, segments = struct.unpack_from("<5xB8xIIIB", head)
        size = 27 + segments + sum(head[27 : 27 + segments])
        if head.startswith(b"OggS") and at + size > end:
            raise _cut_off(end, at + size)
        if not head.startswith(b"OggS") or not _checksum_holds(bytes_at(file, at, size)):
            raise Fault(f"is damaged at byte {at}")
        if next_page.get(stream) != (None if flags & _OGG_FIRST else number):
            raise Fault(f"is damaged: audio is missing before byte {at}")
        at, next_page[stream] = at + size, number + 1
        if flags & _OGG_LAST:
            del next_page[stream]
        if not next_page:
            yield Part("ogg", start, at)
            start = at
    if next_page:
        raise Fault("is cut off: no page marks the end of its stream")


def mp4_parts(file: BinaryIO, end: int) -> Iterator[Part]:
    start = at = 0
    while len(head := bytes_at(file, at, 16)) >= 8 and re.match(rb"[\w ]{4}", head[4:]):
        size = int.from_bytes(head[:4])
        size = int.from_bytes(head[8:]) if size == 1 else size
        if size < 8 or size > PLACEHOLDER_BYTES:
            break
        if at + size > end:
            raise _cut_off(end, at + size)
        if head[4:8] == b"ftyp" and at:
            yield Part("mov", start, at)
            start = at
        at += size
    yield Part("mov", start, end)
