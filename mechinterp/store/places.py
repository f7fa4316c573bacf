"""Paths as a folder of results may hold them: never absolute, and still good after either end moves."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mechinterp.store import atomic

_FAMILY = re.compile(r"[\w-]{2,}:")  # as in llasa:/my/finetune; one letter is a drive
_ELSEWHERE = "..."


def _split(source: str) -> tuple[str, str]:
    family = match[0] if (match := _FAMILY.match(source)) else ""
    return family, source.removeprefix(family)


def label(source: str | Path, depth: int = 1) -> str:
    """What to call a model, a judge or a file. Of an absolute path, only the last `depth` names stay."""
    family, place = _split(str(source))
    return family + "/".join(Path(place).parts[1:][-depth:]) if Path(place).is_absolute() else str(source)


def distinct_labels(sources: Iterable[str]) -> dict[str, str]:
    """Each source's label, with just enough of its folders to tell it from the others."""
    labels, depth = {source: label(source) for source in sources}, 1
    while clashing := [s for s in labels if list(labels.values()).count(labels[s]) > 1]:
        if (depth := depth + 1) > max(len(Path(source).parts) for source in clashing):
            break
        labels |= {source: label(source, depth) for source in clashing}
    return labels


def way_to(source: str, folder: Path) -> str:
    """From `folder`, unless that would spell out the user's home or the whole path."""
    family, place = _split(source)
    if not (path := Path(place)).is_absolute():
        return source
    start, home = folder.resolve(), Path.home()
    shared = next((above for above in (start, *start.parents) if path.is_relative_to(above)), None)
    if not shared or shared == shared.parent or (path.is_relative_to(home) and shared in home.parents):
        return f"{family}{_ELSEWHERE}/{path.name}"
    way = Path(os.path.relpath(path, start)).as_posix()
    return family + (way if way.startswith("..") else f"./{way}")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mechinterp"


def _note_of(token: str) -> Path:
    return cache_folder() / "places" / Path(token).name


def is_absent(source: str) -> bool:
    return not Path(_split(source)[1]).exists()


def remember(source: str) -> str:
    """Note an absolute path in the user's own cache. The token that finds it there tells others nothing."""
    token = hashlib.sha256(os.fsencode(source)).hexdigest()[:16]
    with suppress(OSError):  # then only the way from the folder is known
        if not (note := _note_of(token)).exists():
            note.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_bytes(note, os.fsencode(_split(source)[1]))
    return token


def found(way: str, token: str, folder: Path) -> str:
    """The source behind a `way_to` it: beside the folder as it was, or else where it was last seen."""
    family, place = _split(way)
    beside = Path(os.path.normpath(folder.resolve() / place))
    with suppress(OSError):
        if not beside.exists():
            return family + os.fsdecode(_note_of(token).read_bytes())
    return f"{family}{beside}"
