"""Scoring transcripts and audio from systems that we cannot load."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mechinterp.errors import UserError, require_method, unknown
from mechinterp.judge import DEFAULT_JUDGE
from mechinterp.judge.counts import units_among
from mechinterp.judge.labels import PAPER_MIN_RMS
from mechinterp.judge.normalise import words_of
from mechinterp.judge.scoring import MEASUREMENTS, score_takes
from mechinterp.stimuli import SETS, Item, items_of
from mechinterp.store.listing import composed, visible
from mechinterp.store.places import label
from mechinterp.store.tables import Row, read_rows
from mechinterp.run import selection
from mechinterp.progress import note, progress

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


def _require_same_item(row: Row, item: Item) -> None:
    """An id outlives an edit of the stimulus file, so what a table says of its item is checked."""
    for column, ours in {"text": item.text, "units": " ".join(item.counted_words)}.items():
        theirs = row[column] if column == "text" or "counted_by" in row else ""
        if theirs and theirs != ours and _loosely(theirs) != _loosely(ours):
            raise row.fault(
                f"the {column} of {item.id} is {theirs[:80]!r} here, and {ours[:80]!r} in the stimuli. "
                "Give the stimuli that these takes were made from."
            )


def _loosely(text: str) -> list[str]:
    return composed(text).casefold().split()


def _require_no_ignored_edit(row: Row, take: Any, item: Item) -> None:
    """Counts are worked out afresh, so a correction to a scored table that cannot reach them is refused."""
    if row.number("rms") < PAPER_MIN_RMS:  # its counts may have been set to 0 for that alone
        return

    def differs(*columns: str) -> bool:
        return any(row.integer(c, getattr(take, c)) != getattr(take, c) for c in columns)

    if differs("count_a", "count_u"):
        by_sound, written = (units_among(words_of(x), item) for x in (take.heard, take.transcript))
        if take.counted_by == "sound" and by_sound != written:
            raise row.fault(
                f"the transcript of {item.id} has been changed, but this take is counted by sound, from "
                "the heard column. Correct that column to agree with it."
            )
    elif not differs("in_order"):
        counts = take.count, take.count_a, getattr(take, "default_count", None)
        verdicts = take.exact, take.exact_a, getattr(take, "default_exact", None)
        if row.integer("count", take.count) not in counts or (
            row["exact"] and row.flag("exact") not in verdicts
        ):
            raise row.fault(
                f"count and exact do not follow from the words of {item.id}, which count {take.count}. "
                f"Correct its {'heard words' if take.counted_by == 'sound' else 'transcript'}, and empty "
                "those two cells."
            )


def _transcript_take(row: Row, default_model: str, catalogue: Catalogue) -> dict[str, Any]:
    item_id = composed(row["item_id"]).lower()
    if item_id not in catalogue:
        hint = "Your own items need --stimuli."
        raise row.fault(f"{unknown('item id', row['item_id'], catalogue)} {hint}")
    _require_same_item(row, catalogue[item_id])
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
        "judge": row["judge"] and label(row["judge"]),
        # Our own tables carry the words that were found by sound.
        "words": [(word,) for word in row["heard"].split()] if row["counted_by"].lower() == "sound" else None,
        "hit_cap": row.flag("hit_cap"),
        **{name: row.number(name) for name in MEASUREMENTS},
        **{name: row.integer(name, 0) for name in ("frames", "redraws") if row[name]},
    }


def _scored_transcripts(path: Path, model: str, catalogue: Catalogue, method: str) -> pd.DataFrame:
    takes, first_seen = [], dict[tuple, str]()
    rows = list(read_rows(path, ["item_id", "transcript"]))
    for row in rows:
        takes.append(take := _transcript_take(row, model, catalogue))
        key = tuple(take[name] for name in ("model", "condition", "item_id", "seed"))
        if key in first_seen:
            raise row.fault(
                f"{take['item_id']} is already on {first_seen[key]} with the same model, condition "
                "and seed. Give each take of an item its own seed."
            )
        first_seen[key] = row.where.rpartition(", ")[2]
    if not takes:
        raise UserError(f"{path} has a header and no rows.")
    table = score_takes(takes, catalogue, method)
    if "counted_by" in rows[0]:
        for row, scored in zip(rows, table.itertuples(), strict=True):
            _require_no_ignored_edit(row, scored, catalogue[scored.item_id])
    return table


def _item_of_clip(path: Path, ids: set[str]) -> tuple[str, str, str]:
    """The item id, the rest of the name, and any condition after "@". The longest id wins."""
    name, _, condition = composed(path.stem).lower().partition("@")
    item_id = name
    while item_id and item_id not in ids:
        item_id = item_id.rpartition("_")[0]
    if not item_id:
        raise UserError(f"{path}: {unknown('item id', name, sorted(ids))} Name clips <item_id>[_anything].")
    return item_id, name[len(item_id) :], condition


def _clip_takes(folder: Path, model: str, catalogue: Catalogue) -> dict[Path, dict[str, Any]]:
    from mechinterp.store.audio import SUFFIXES, clip_seconds

    paths = [path for path in visible(folder) if path.suffix.lower() in SUFFIXES]
    if not paths:
        raise UserError(f"{folder} holds no clips ({', '.join(SUFFIXES)}).")
    ids, stems = set(catalogue), Counter(path.stem.lower() for path in paths)
    for other in set(visible(folder)) - set(paths):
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
        takes[path] = {
            "model": model,
            "architecture": model,
            "condition": condition,
            "take_id": composed(path.stem),
            "item_id": item_id,
            "seed": seed,
        }
    return takes


def _audio_takes(
    folder: Path, model: str, catalogue: Catalogue, name: str, method: str, device: str | None
) -> list[dict[str, Any]]:
    from mechinterp.judge.hearing import hear, load_judge
    from mechinterp.judge.pool import clip_mapper
    from mechinterp.store.audio import read_clip

    takes = _clip_takes(folder, model, catalogue)
    judge = load_judge(name, device)
    for take in takes.values():
        judge.check(catalogue[take["item_id"]])

    def heard(path: Path) -> dict[str, Any]:
        return hear(judge, *read_clip(path), catalogue[takes[path]["item_id"]], method)

    with progress("Judging", len(takes)) as advance, clip_mapper(judge) as each:
        for take, hearing in zip(takes.values(), each(heard, takes), strict=True):
            take |= hearing | {"judge": label(name)}
            advance(1)
    return list(takes.values())


def unnamed_model(path: Path) -> Path:
    """What stands for the model of takes that name none: their folder, or their file without its suffix."""
    return path.resolve() if path.is_dir() else path.absolute().with_suffix("")


def score_files(
    path: Path,
    model: str,
    judge: str | None,
    stimuli: str | Path | None,
    method: str,
    device: str | None = None,
) -> pd.DataFrame:
    catalogue = Catalogue(stimuli)
    if not path.is_dir():
        return _scored_transcripts(path, model, catalogue, method)
    takes = _audio_takes(path, model, catalogue, str(judge or DEFAULT_JUDGE), method, device)
    return score_takes(takes, catalogue, method)


def score(
    source: str | Path,
    judge: str | None = None,
    stimuli: str | Path | None = None,
    method: str | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """The table of takes for a CSV of transcripts, a folder of clips, or a run folder by its own method."""
    require_method(method or "default")
    path = Path(source)
    if not (path / "study.json").exists():
        return score_files(
            path, composed(unnamed_model(path).name), judge, stimuli, method or "default", device
        )
    from mechinterp.run.run import Run

    run = Run(path)
    return run.scored(judge and run.judge_called(judge), method)
