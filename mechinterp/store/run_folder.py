"""A run folder. Each finished batch is one file that never changes, so shards need no locks."""

import hashlib
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mechinterp.errors import UserError
from mechinterp.store import atomic, tables
from mechinterp.store.listing import as_stored, is_litter, visible
from mechinterp.store.version import FORMAT_VERSION, require_readable

FRAMES = "frames"  # the folder of generated takes
_LOCK = ".lock"
_RECORDS_A_FILE = 16
Records = dict[str, dict[str, Any]]  # by take id


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def as_json(value: Any) -> str:
    """Standard JSON, in which a missing number is null."""

    def plain(x: Any) -> Any:
        if isinstance(x, pd.DataFrame):
            return plain(x.to_dict("records"))
        if isinstance(x, dict):
            return {key: plain(item) for key, item in x.items()}
        if isinstance(x, list | tuple):
            return [plain(item) for item in x]
        x = x.item() if isinstance(x, np.generic) else x
        return None if x is pd.NA or (isinstance(x, float) and not math.isfinite(x)) else x

    return json.dumps(plain(value), indent=2, ensure_ascii=False) + "\n"


def read_json(path: Path, remedy: str = "") -> dict[str, Any]:
    try:
        if not isinstance(value := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no table")
        return value
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). {remedy}".strip()) from error


class RunFolder:
    format, index, kind = "mechinterp-run", "study.json", "run"

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.study_path = self.path / self.index
        self.report_path = self.path / "report.html"

    def require_ours_and_writable(self) -> None:
        """Refuse a folder that holds someone else's files, or that cannot be made. Writes nothing."""
        try:
            existing = next(p for p in (self.path, *self.path.resolve().parents) if p.exists())
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from error
        # Listed first, since another shard may be starting the folder at this moment.
        present = list(self.path.iterdir()) if self.path.exists() else []
        if self.study_path.exists():
            self.read_study()
        elif not all(atomic.is_partial(path) or is_litter(path) or path.name == _LOCK for path in present):
            raise UserError(f"{self.path} holds other files and is not a {self.kind}. Choose another --out.")

    def locked(self, say: Callable[[str], None]) -> AbstractContextManager[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        waiting = f"Waiting for another command that is working in {self.path}"
        return atomic.holding(self.path.resolve() / _LOCK, lambda: say(waiting))

    def read_study(self) -> dict[str, Any]:
        if not self.study_path.is_file():
            raise UserError(f"{self.path} is not a {self.kind} folder: it has no {self.index}.")
        study = read_json(self.study_path)
        if study.get("format") != self.format or "format_version" not in study:
            raise UserError(f"{self.study_path} was not written by mechinterp.")
        require_readable(self.study_path, study["format_version"])
        return study

    def study_stamp(self) -> tuple[int, int] | None:
        """Changes whenever the index is written."""
        return (
            (status.st_ino, status.st_mtime_ns)
            if self.study_path.is_file() and (status := self.study_path.stat())
            else None
        )

    def write_study(self, study: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        stamp = {"format": self.format, "format_version": FORMAT_VERSION}
        atomic.write_text(self.study_path, as_json(stamp | study))
        atomic.remove_abandoned(self.path)

    def file(self, *parts: str) -> Path:
        """A path inside the run, with its folder made."""
        path = self.path.joinpath(*parts)
        if any(Path(part).is_absolute() or ".." in Path(part).parts for part in parts):
            raise UserError(f"{self.path} names a file outside the folder: {parts[-1]!r}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def clip(self, take_id: str) -> Path:
        return as_stored(self.file("audio", f"{take_id}.flac"))

    def add_records(self, kind: str, records: Records) -> None:
        """Files are read in the order of their names, so a later record stands in for an earlier one."""
        path = self.file(kind, f"t{time.time_ns():016x}-{digest(sorted(records))}.json")
        atomic.write_text(path, json.dumps(records, separators=(",", ":"), ensure_ascii=False))

    def add_as_they_come(self, kind: str, records: Iterable[tuple[str, dict[str, Any]]]) -> None:
        """A few to a file, so that a kill costs little."""
        waiting = iter(records)
        while group := dict(islice(waiting, _RECORDS_A_FILE)):
            self.add_records(kind, group)

    def record_files(self, kind: str) -> list[Path]:
        return visible(self.path / kind, "*.json")

    def records(self, kind: str) -> Records:
        merged: Records = {}
        for path in self.record_files(kind):
            merged |= read_json(path, "Delete it, and run again to redo that batch.")
        return merged

    def set_aside(self, path: Path) -> None:
        """For a file that no longer describes the folder. Nothing reads it there, and nothing is lost."""
        with suppress(FileNotFoundError):  # another shard was first
            path.replace(self.file("outdated", path.relative_to(self.path).as_posix()))

    def states_files(self) -> list[Path]:
        return visible(self.path / "states", "[0-9a-f]" * 16 + ".h5")

    def new_states_file(self, take_ids: Iterable[str]) -> Path:
        return self.file("states", f"{digest(sorted(take_ids))}.h5")

    def write_file(self, name: str, content: bytes, durable: bool = True) -> None:
        atomic.write_bytes(self.file(name), content, durable)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        atomic.write_text(self.file(f"{name}.csv"), tables.as_csv(table))


def read_tables(folder: Path, names: Iterable[str]) -> dict[str, pd.DataFrame]:
    paths = (folder / Path(f"{name}.csv").name for name in names)
    return {path.stem: tables.read_result(path) for path in paths if path.exists()}


def read_results(folder: Path) -> tuple[dict[str, pd.DataFrame], dict[str, Any]]:
    """The tables that a folder's summary.json lists, and that summary."""
    summary = read_json(folder / "summary.json")
    if "tables" not in summary:
        raise UserError(f"{folder / 'summary.json'} was not written by mechinterp.")
    return read_tables(folder, summary["tables"]), summary
