"""Scoring transcripts and audio from systems that we cannot load."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mechinterp.errors import UserError, require_method, unknown
from mechinterp.judge import DEFAULT_JUDGE
from mechinterp.judge.scoring import MEASUREMENTS, score_takes
from mechinterp.stimuli import SETS, Item, items_of
from mechinterp.store.tables import Row, read_rows
from mechinterp.study import selection
from mechinterp.study.progress import note, progress

_SEED_SUFFIX = re.compile(r"_s(?:eed)?(-?[0-9]+)")


class Catalogue(Mapping[str, Item]):
    """Every built-in item and the user's own, by id. A set is built only if an id needs it."""

    def __init__(self, stimuli: str | Path | None = None) -> None:
        self._items = {item.id: item for item in selection.items(stimuli=stimuli)}
        self._unread = sorted(SETS, key=lambda name: name == "shuffled")  # the one slow set, last

    def _read_until(self, item_id: str | None) -> None:
        while self._unread and item_id not in self._items:
            self._items |= {item.id: item for item in items_of(self._unread.pop(0))}

    def __getitem__(self, item_id: str) -> Item:
        self._read_until(item_id)
        return self._items[item_id]

    def __iter__(self) -> Iterator[str]:
        self._read_until(None)
        return iter(self._items)

    def __len__(self) -> int:
        self._read_until(None)
        return len(self._items)


def _transcript_take(row: Row, default_model: str, catalogue: Catalogue) -> dict[str, Any]:
    item_id = row["item_id"].lower()
    if item_id not in catalogue:
        hint = "Your own items need --stimuli."
        raise row.fault(f"{unknown('item id', row['item_id'], catalogue)} {hint}")
    if not row["model"] and "model" in row:
        raise row.fault("the model is empty. Fill it in on every row, or remove the column.")
    model, seed, condition = row["model"] or default_model, row.integer("seed", 0), row["condition"]
    return {
        "model": model,
        "architecture": row["architecture"] or model,
        "condition": condition,
        "take_id": row["take_id"] or f"{item_id}_s{seed}{'@' * bool(condition)}{condition}",
        "item_id": item_id,
        "seed": seed,
        "transcript": " ".join(row["transcript"].split()),
        "judge": row["judge"],
        # Our own tables carry the words that were found by sound.
        "words": [(word,) for word in row["heard"].split()] if row["counted_by"].lower() == "sound" else None,
        "hit_cap": row.flag("hit_cap"),
        **{name: row.number(name) for name in MEASUREMENTS},
        **{name: row.integer(name, 0) for name in ("frames", "redraws") if row[name]},
    }


def _transcript_takes(path: Path, catalogue: Catalogue) -> list[dict[str, Any]]:
    takes, first_seen = [], dict[tuple, str]()
    for row in read_rows(path, ["item_id", "transcript"]):
        takes.append(take := _transcript_take(row, path.stem, catalogue))
        key = tuple(take[name] for name in ("model", "condition", "item_id", "seed"))
        if key in first_seen:
            raise row.fault(
                f"{take['item_id']} is already on {first_seen[key]} with the same model, condition "
                "and seed. Give each take of an item its own seed."
            )
        first_seen[key] = row.where.rpartition(", ")[2]
    if not takes:
        raise UserError(f"{path} has a header and no rows.")
    return takes


def _item_of_clip(path: Path, ids: set[str]) -> tuple[str, str, str]:
    """The item id, the rest of the name, and any condition after "@". The longest id wins."""
    from mechinterp.study.conditions import is_condition

    name, _, condition = path.stem.lower().partition("@")
    if not is_condition(condition):  # then it is part of the "anything"
        name, condition = path.stem.lower(), ""
    item_id = name
    while item_id and item_id not in ids:
        item_id = item_id.rpartition("_")[0]
    if not item_id:
        raise UserError(f"{path}: {unknown('item id', name, sorted(ids))} Name clips <item_id>[_anything].")
    return item_id, name[len(item_id) :], condition


def _clip_takes(folder: Path, catalogue: Catalogue) -> dict[Path, dict[str, Any]]:
    from mechinterp.store.audio import SUFFIXES, clip_seconds

    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    paths = [path for path in visible if path.suffix.lower() in SUFFIXES]
    if not paths:
        raise UserError(f"{folder} holds no clips ({', '.join(SUFFIXES)}).")
    ids, stems = set(catalogue), Counter(path.stem.lower() for path in paths)
    for other in set(visible) - set(paths):
        if other.stem.lower() not in stems:  # a sidecar of a clip is no loss
            note(f"Not scored, since it is not a clip that can be read ({', '.join(SUFFIXES)}): {other}")
    named = {path: _item_of_clip(path, ids) for path in paths}
    matches = [_SEED_SUFFIX.fullmatch(rest) for _, rest, _ in named.values()]
    takes, clips_of, first_seen = {}, Counter[tuple[str, str]](), dict[tuple, Path]()
    for (path, (item_id, _, condition)), match in zip(named.items(), matches, strict=True):
        if stems[path.stem.lower()] > 1:
            raise UserError(f"{folder} has two clips named {path.stem}. Remove or rename one.")
        clip_seconds(path)  # an unreadable clip stops us now, not an hour in
        seed = int(match[1]) if match and all(matches) else clips_of[item_id, condition]
        clips_of[item_id, condition] += 1
        if (twin := first_seen.setdefault((item_id, condition, seed), path)) != path:
            raise UserError(f"{twin} and {path} are both seed {seed} of {item_id}. Remove or rename one.")
        model = folder.resolve().name
        takes[path] = {
            "model": model,
            "architecture": model,
            "condition": condition,
            "take_id": path.stem,
            "item_id": item_id,
            "seed": seed,
        }
    return takes


def _audio_takes(
    folder: Path, catalogue: Catalogue, name: str, method: str, device: str | None
) -> list[dict[str, Any]]:
    from mechinterp.judge.hearing import hear, load_judge
    from mechinterp.judge.pool import clip_mapper
    from mechinterp.store.audio import read_clip

    takes = _clip_takes(folder, catalogue)
    judge = load_judge(name, device)
    for take in takes.values():
        judge.check(catalogue[take["item_id"]])

    def heard(path: Path) -> dict[str, Any]:
        return hear(judge, *read_clip(path), catalogue[takes[path]["item_id"]], method)

    with progress("Judging", len(takes)) as advance, clip_mapper(judge) as each:
        for take, hearing in zip(takes.values(), each(heard, takes), strict=True):
            take |= hearing | {"judge": name}
            advance(1)
    return list(takes.values())


def score(
    source: str | Path,
    judge: str | None = None,
    stimuli: str | Path | None = None,
    method: str = "default",
    device: str | None = None,
) -> pd.DataFrame:
    """The table of takes for a CSV of transcripts, a folder of clips, or a run folder."""
    require_method(method)
    path = Path(source)
    if (path / "study.json").exists():
        from mechinterp.study.run import Run

        run = Run(path)
        if judge and judge not in run.judge_names:
            raise UserError(f"{judge} has not heard {path}. Run: mechinterp judge {path} --judge {judge}")
        return run.scored(judge, method)
    catalogue = Catalogue(stimuli)
    if path.is_dir():
        takes = _audio_takes(path, catalogue, judge or DEFAULT_JUDGE, method, device)
    else:
        takes = _transcript_takes(path, catalogue)
    return score_takes(takes, catalogue, method)
