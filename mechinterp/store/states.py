"""Hidden states and attention in HDF5: one group a take, readable by plain h5py."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

import h5py
import numpy as np
from jaxtyping import Float, Int

from mechinterp import axes
from mechinterp.errors import UserError, unknown
from mechinterp.store import journal
from mechinterp.store.atomic import holding, replacing
from mechinterp.store.listing import visible
from mechinterp.store.version import FORMAT_VERSION, require_readable
from mechinterp.take import Take

_FORMAT = "mechinterp-states"
_MAX_OPEN_FILES = 64
_UNUSED = "unused_bytes"  # left behind by takes that were replaced
_ALIKE = {
    "revision": "revision",
    "dtype": "precision",
    "layers": "layers",
    "attention_layers": "attention_layers",
}


def _bfloat16() -> h5py.h5t.TypeFloatID:
    """bfloat16 described to HDF5, which lets any reader convert it to float32 exactly."""
    kind = h5py.h5t.IEEE_F32LE.copy()
    kind.set_fields(15, 7, 8, 0, 7)
    kind.set_size(2)
    kind.set_ebias(127)
    return kind


def _group_name(take_id: str) -> str:
    return "%2E" if take_id == "." else quote(take_id, safe=" :=,+")


class DamagedFileError(UserError):
    """A file that was cut short, or was never HDF5."""


@contextmanager
def _alone_with(path: Path) -> Iterator[None]:
    with holding(lock := path.with_name(f".{path.name}.lock")):
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def _open(path: Path) -> h5py.File:
    # Without HDF5's locks, which cluster file systems often refuse.
    try:
        if journal.is_unfinished(path):
            with _alone_with(path):
                journal.finish(path)
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        if error.errno:  # the system's refusal, which says nothing about the contents
            raise UserError(f"Cannot read {path}: {os.strerror(error.errno)}.") from error
        raise DamagedFileError(f"{path} is damaged or is not an HDF5 file ({error}).") from error
    if file.attrs.get("format") != _FORMAT:
        file.close()
        raise UserError(f"{path} is not a mechinterp states file.")
    require_readable(path, file.attrs["format_version"])
    return file


class StatesWriter:
    def __init__(self, file: h5py.File, disk: journal.Journalled) -> None:
        self.file, self._disk = file, disk

    def add(
        self,
        take: Take,
        text_spans: Sequence[tuple[int, int]],
        hidden: np.ndarray,
        attention: Float[np.ndarray, "layer head frame text"],
        final: Float[np.ndarray, "frame width"] | None = None,
    ) -> None:
        """`hidden` is [layer, frame, width]: float32, or the bits of bfloat16 as uint16."""
        if self._disk.failure:
            raise self._disk.failure
        group = self.file.create_group(_group_name(take.id))
        group.attrs.update(text=take.text, hit_cap=take.hit_cap)
        group["frames"] = take.frames
        group["text_spans"] = np.array(text_spans, np.int32).reshape(-1, 2)
        group["attention"] = attention
        if final is not None:
            group["final"] = final
        if hidden.dtype == np.uint16:
            dataset = group.create_dataset("hidden", hidden.shape, h5py.Datatype(_bfloat16()))
            dataset.id.write(h5py.h5s.ALL, h5py.h5s.ALL, np.ascontiguousarray(hidden), _bfloat16())
        else:
            group["hidden"] = hidden
        labels = {"hidden": axes.HIDDEN, "attention": axes.ATTENTION, "frames": axes.FRAMES}
        for name, names in labels.items():
            for dimension, label in zip(group[name].dims, names, strict=False):
                dimension.label = label


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _writer(path: Path, mode: str) -> Iterator[StatesWriter]:
    with journal.changing(path) as disk, h5py.File(disk, mode) as file:
        yield StatesWriter(file, disk)


@contextmanager
def writing_states(path: Path, **attributes: Any) -> Iterator[StatesWriter]:
    """A new file, which appears under `path` only once it is whole."""
    with _naming_failures(path), replacing(path) as temporary, _writer(temporary, "w") as writer:
        writer.file.attrs.update(format=_FORMAT, format_version=FORMAT_VERSION, **attributes)
        yield writer


def _difference(file: h5py.File, attributes: Mapping[str, Any]) -> str | None:
    """Why states with these attributes are unlike the file's, if they are."""
    for name, called in _ALIKE.items():
        if (held := np.asarray(file.attrs[name]).tolist()) != attributes[name]:
            return f"{called} {held!r}, not {attributes[name]!r}"
    return None


@contextmanager
def adding_states(path: Path, take_ids: Collection[str], **attributes: Any) -> Iterator[StatesWriter]:
    """Add these takes to a file, in place of any with their ids. On a failure it stays as it was."""
    path = path.resolve()
    with _naming_failures(path), _alone_with(path):
        if not path.exists():
            with writing_states(path, **attributes) as writer:
                yield writer
            return
        try:
            journal.finish(path)
            old = _open(path)
        except UserError as error:
            raise UserError(f"Will not overwrite it: {error}") from error
        with old:
            if difference := _difference(old, attributes):
                raise UserError(
                    f"{path} holds states of {old.attrs['model']} with {difference}. Use another file."
                )
            replaced = {name for name in map(_group_name, take_ids) if name in old}
            arrays = (array for name in replaced for array in old[name].values())
            unused = old.attrs.get(_UNUSED, 0) + sum(array.id.get_storage_size() for array in arrays)
            # HDF5 never gives space back, and shows no change to a process that has the file open.
            if 2 * unused > path.stat().st_size or h5py.h5f.get_obj_count(old.id, h5py.h5f.OBJ_FILE) > 1:
                with writing_states(path, **attributes) as writer:
                    for name in old.keys() - replaced:
                        old.copy(name, writer.file)
                    yield writer
                return
        with _writer(path, "r+") as writer:
            # Still open, so that their space is not used again before the change is safe.
            held = [writer.file.pop(name) for name in replaced]
            yield writer
            del held
            if unused:
                writer.file.attrs[_UNUSED] = unused


class TakeStates:
    """One take's stored arrays. Each is read from disk when asked for, as float32."""

    def __init__(self, states: "States", path: Path, take_id: str) -> None:
        self._states, self._path, self.id = states, path, take_id
        attributes = self._group.file.attrs
        self.layers: list[int] = attributes["layers"].tolist()
        self.attention_layers: list[int] = attributes["attention_layers"].tolist()

    @property
    def _group(self) -> h5py.Group:
        return self._states.file(self._path)[_group_name(self.id)]

    @property
    def text(self) -> str:
        return self._group.attrs["text"]

    @property
    def frames(self) -> Int[np.ndarray, "frame *codebook"]:
        return self._group["frames"][()]

    @property
    def text_spans(self) -> Int[np.ndarray, "text 2"]:
        """The characters of `text` that each attention column covers."""
        return self._group["text_spans"][()]

    @property
    def hidden(self) -> Float[np.ndarray, "layer frame width"]:
        """Block outputs, before any final norm, for the blocks in `layers`."""
        return self._read("hidden", 0, len(self.layers))

    @property
    def attention(self) -> Float[np.ndarray, "layer head frame text"]:
        return self._read("attention", 0, len(self.attention_layers))

    @property
    def final(self) -> Float[np.ndarray, "frame width"] | None:
        """The last block's output after the final norm, if it was recorded."""
        return self._group["final"][()] if "final" in self._group else None

    def hidden_at(self, layer: int) -> Float[np.ndarray, "frame width"]:
        """One block's output, by block number, reading nothing else."""
        return self._read("hidden", self._slot(layer, self.layers), 1)[0]

    def attention_at(self, layer: int) -> Float[np.ndarray, "head frame text"]:
        return self._read("attention", self._slot(layer, self.attention_layers), 1)[0]

    def is_finite(self) -> bool:
        """Reads one layer at a time."""
        arrays = chain(map(self.hidden_at, self.layers), map(self.attention_at, self.attention_layers))
        return all(np.isfinite(array).all() for array in arrays)

    def _slot(self, layer: int, stored: list[int]) -> int:
        if layer not in stored:
            raise UserError(f"Layer {layer} was not captured; {self._path.name} holds {stored}.")
        return stored.index(layer)

    def _read(self, name: str, start: int, count: int) -> np.ndarray:
        dataset = self._group[name]
        shape = (count, *dataset.shape[1:])
        if dataset.id.get_type().get_size() != 2 or 0 in shape:
            return dataset[start : start + count]
        # HDF5's own conversion of a custom float is slow, so widen the bits here.
        bits, selection = np.empty(shape, np.uint16), dataset.id.get_space()
        selection.select_hyperslab((start, 0, 0), shape)
        dataset.id.read(h5py.h5s.create_simple(shape), selection, bits, _bfloat16())
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def is_a_runs_own(path: Path) -> bool:
    return re.fullmatch(r"[0-9a-f]{16}\.h5", path.name) is not None


class UnknownTakeError(UserError, KeyError):
    __str__ = UserError.__str__


class States(Mapping[str, TakeStates]):
    """The takes in some states files, by id."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files: dict[Path, h5py.File] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            for take_id in map(unquote, self.file(path)):
                # Two shards of a run may capture the same take. In any other files, the id is ambiguous.
                other = self._paths.setdefault(take_id, path)
                if other != path and not (is_a_runs_own(path) and is_a_runs_own(other)):
                    self.close()
                    raise UserError(
                        f"{other} and {path} both hold the take {take_id!r}. Open each by its name."
                    )

    def difference(self, path: Path, **attributes: Any) -> str | None:
        return _difference(self.file(path), attributes)

    def file(self, path: Path) -> h5py.File:
        if path not in self._files:
            if len(self._files) == _MAX_OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            self._files[path] = _open(path)
        return self._files[path]

    def __getitem__(self, take_id: str) -> TakeStates:
        if take_id not in self._paths:
            raise UnknownTakeError(str(unknown("take", str(take_id), self._paths)))
        return TakeStates(self, self._paths[take_id], take_id)

    def __contains__(self, take_id: object) -> bool:
        return take_id in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_states(path: str | Path) -> States:
    """Open a states file, or all those of a run folder, without reading any array."""
    path = Path(path)
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return States([path])
    if not (paths := visible(path, "states/*.h5") or visible(path, "*.h5")):
        raise UserError(f"{path} holds no states yet. Run: mechinterp capture {path}")
    return States(paths)
