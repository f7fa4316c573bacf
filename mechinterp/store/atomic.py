"""Files that are either whole or absent, whenever the writer is killed."""

import errno
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from uuid import uuid4

import psutil
from filelock import FileLock, Timeout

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


@contextmanager
def holding(lock_path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """One writer at a time; another waits its turn. The system frees the lock when its holder dies."""
    lock = FileLock(lock_path, is_singleton=True, fallback_to_soft=False)
    with ExitStack() as held:
        try:
            held.enter_context(lock.acquire(timeout=0))
        except Timeout:
            on_wait()
            held.enter_context(lock)
        except OSError as error:
            # Some cluster file systems have no locks. Files are still written whole or not at all.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield
