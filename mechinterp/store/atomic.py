"""Files that are either whole or absent, whenever the writer is killed."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import psutil

_SUFFIX = ".partial"


def _host() -> str:
    return platform.node().replace(".", "-")


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A temporary path that becomes `path` if the block succeeds. If `durable`, it outlives a power cut."""
    temporary = path.with_name(f".{uuid4().hex[:8]}.{_host()}.{os.getpid()}{_SUFFIX}")
    try:
        yield temporary
        if durable:
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error  # not the temporary name
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def is_partial(path: Path) -> bool:
    return path.name.startswith(".") and path.suffix == _SUFFIX


def remove_abandoned(folder: Path) -> None:
    """Delete what killed writers on this machine left behind, sparing the work of live ones."""
    for path in folder.rglob(f".*.{_host()}.*{_SUFFIX}"):
        pid = path.stem.rpartition(".")[2]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            path.unlink(missing_ok=True)
