"""Changing a large file in place, wholly or not at all, in time that follows the change and not the file.

What goes past the file's old end is written at once, where no reader looks. What would overwrite old
bytes waits until the end, and is first logged at the file's tail, so that a kill halfway can be finished.
"""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

_MAGIC = b"mechinterp-log-1"
_PATCH = struct.Struct("<QQ")  # where, and how many bytes
_FOOTER = struct.Struct("<QQI16s")  # where the log starts, the file's final size, the log's checksum, _MAGIC


class Journalled(io.RawIOBase):
    """A file for a library to write through. It notes a `failure` in place of raising, which HDF5 garbles."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._place = file, 0
        self.old_size = self.size = file.seek(0, os.SEEK_END)
        self.patches: list[tuple[int, bytes]] = []
        self.failure: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self.size)[whence]
        return self._place

    def truncate(self, size: int | None = None) -> int:
        self.size = self._place if size is None else size
        return self.size

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._place
        self._file.seek(start)
        view[:] = self._file.read(len(view)).ljust(len(view), b"\0")
        for at, data in self.patches:
            if (first := max(at, start)) < (last := min(at + len(data), start + len(view))):
                view[first - start : last - start] = data[first - at : last - at]
        self._place += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._place
        waiting = view[: max(0, self.old_size - start)]
        try:
            if not self.failure:
                _write_at(self._file, start + len(waiting), view[len(waiting) :])
        except OSError as error:
            self.failure = error
        if waiting := view if self.failure else waiting:
            self.patches.append((start, bytes(waiting)))
        self._place += len(view)
        self.size = max(self.size, self._place)
        return len(view)


def _write_at(file: BinaryIO, place: int, data: bytes | memoryview) -> None:
    file.seek(place)
    left = memoryview(data)
    while left:
        left = left[file.write(left) :]


def _log(file: BinaryIO) -> tuple[bytes, int] | None:
    """The log at the file's tail, if it is whole, and the file's final size."""
    if (end := file.seek(0, os.SEEK_END) - _FOOTER.size) < 0:
        return None
    file.seek(end)
    start, size, checksum, magic = _FOOTER.unpack(file.read(_FOOTER.size))
    if magic != _MAGIC or start > end:
        return None
    file.seek(start)
    return (log, size) if zlib.crc32(log := file.read(end - start)) == checksum else None


def is_unfinished(path: Path) -> bool:
    with path.open("rb") as file:
        return _log(file) is not None


def finish(path: Path) -> None:
    """Make the changes that are logged, if any. Hold the file's lock."""
    with path.open("r+b", buffering=0) as file:
        if logged := _log(file):
            patches = io.BytesIO(logged[0])
            while header := patches.read(_PATCH.size):
                place, length = _PATCH.unpack(header)
                _write_at(file, place, patches.read(length))
            os.fsync(file.fileno())
            file.truncate(logged[1])


@contextmanager
def changing(path: Path) -> Iterator[Journalled]:
    """If the block or the disk fails, the file stays as it was. Hold the file's lock."""
    path.touch()
    with path.open("r+b", buffering=0) as file:
        changes = Journalled(file)
        try:
            yield changes
            if changes.failure:
                raise changes.failure
            os.fsync(file.fileno())
            log = b"".join(_PATCH.pack(place, len(data)) + data for place, data in changes.patches)
            start = max(changes.size, file.seek(0, os.SEEK_END))
            _write_at(file, start, log + _FOOTER.pack(start, changes.size, zlib.crc32(log), _MAGIC))
            os.fsync(file.fileno())
        except BaseException:
            file.truncate(changes.old_size)
            raise
    finish(path)
