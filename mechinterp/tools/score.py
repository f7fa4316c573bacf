"""Scoring transcripts and audio from systems that we cannot load."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from mechinterp.errors import UserError, unknown
from mechinterp.judge import DEFAULT_JUDGE
from mechinterp.judge.counts import units_among
from mechinterp.judge.labels import PAPER_MIN_RMS
from mechinterp.judge.normalise import words_of
from mechinterp.judge.records import Hearing, Word
from mechinterp.judge.scoring import HeardTake, score_takes
from mechinterp.method import DEFAULT, Method, method_of
from mechinterp.progress import note, progress
from mechinterp.runs.conditions import take_id
from mechinterp.runs.selection import Catalogue
from mechinterp.stimuli import Item
from mechinterp.store.listing import composed, visible
from mechinterp.store.places import label
from mechinterp.store.tables import Row, read_rows

_SEED_SUFFIX = re.compile(r"_s(?:eed)?(-?[0-9]+)")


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
        default = getattr(take, "default_count", take.count), getattr(take, "default_exact", take.exact)
        count, exact = (take.count_a, take.exact_a) if row["default_count"] else default
        if row.integer("count", count) != count or (row["exact"] and row.flag("exact") != exact):
            raise row.fault(
                f"count and exact do not follow from the words of {item.id}, which count {count}. "
                f"Correct its {'heard words' if take.counted_by == 'sound' else 'transcript'}, and empty "
                "those two cells."
            )


def _transcript_take(row: Row, default_model: str, catalogue: Catalogue) -> HeardTake:
    item_id = composed(row["item_id"]).lower()
    if item_id not in catalogue:
        hint = "Your own items need --stimuli."
        raise row.fault(f"{unknown('item id', row['item_id'], catalogue)} {hint}")
    _require_same_item(row, catalogue[item_id])
    if not row["model"] and "model" in row:
        raise row.fault("the model is empty. Fill it in on every row, or remove the column.")
    model, seed, condition = row["model"] or default_model, row.integer("seed", 0), row["condition"]
    # Our own tables carry the words that were found by sound.
    words = list(map(Word, row["heard"].split())) if row["counted_by"].lower() == "sound" else None
    seconds, rms, flatness = map(row.number, ("duration_s", "rms", "spectral_flatness"))
    frames, redraws = (row.integer(name, 0) if row[name] else math.nan for name in ("frames", "redraws"))
    return HeardTake(
        item=catalogue[item_id],
        hearing=Hearing(" ".join(row["transcript"].split()), words, seconds, rms, flatness),
        take_id=row["take_id"] or take_id(item_id, seed, condition),
        seed=seed,
        condition=condition,
        model=model,
        architecture=row["architecture"] or model,
        judge=row["judge"] and label(row["judge"]),
        hit_cap=row.flag("hit_cap"),
        frames=frames,
        redraws=redraws,
        unreached=row.flag("unreached"),
        maker_digest=row["maker_digest"],
        duration_ratio=row.number("duration_ratio"),
    )


def _scored_transcripts(path: Path, model: str, catalogue: Catalogue, method: Method) -> pd.DataFrame:
    takes, first_seen = [], dict[tuple, str]()
    rows = list(read_rows(path, ["item_id", "transcript"]))
    for row in rows:
        takes.append(take := _transcript_take(row, model, catalogue))
        key = take.model, take.condition, take.item.id, take.seed
        if key in first_seen:
            raise row.fault(
                f"{take.item.id} is already on {first_seen[key]} with the same model, condition "
                "and seed. Give each take of an item its own seed."
            )
        first_seen[key] = row.where.rpartition(", ")[2]
    if not takes:
        raise UserError(f"{path} has a header and no rows.")
    table = score_takes(takes, method)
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


def _clip_takes(folder: Path, model: str, catalogue: Catalogue) -> dict[Path, HeardTake]:
    from mechinterp.store.audio import SUFFIXES, clip_seconds, clips_in

    paths = clips_in(folder)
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
        unheard = Hearing("")
        takes[path] = HeardTake(
            catalogue[item_id], unheard, composed(path.stem), seed, condition, model, model
        )
    return takes


def _audio_takes(
    folder: Path, model: str, catalogue: Catalogue, name: str, method: Method, device: str | None
) -> Iterator[HeardTake]:
    from mechinterp.judge.hearing import hear
    from mechinterp.judge.loading import load_judge
    from mechinterp.judge.pool import clip_mapper
    from mechinterp.store.audio import read_clip

    takes = _clip_takes(folder, model, catalogue)
    judge = load_judge(name, device)
    for take in takes.values():
        judge.check(take.item)

    def heard(path: Path) -> HeardTake:
        hearing = hear(judge, *read_clip(path), takes[path].item, method)
        advance(1)
        return takes[path]._replace(hearing=hearing, judge=label(name))

    with progress("Judging", len(takes)) as advance, clip_mapper(judge) as each:
        yield from each(heard, takes)


def unnamed_model(path: Path) -> Path:
    """What stands for the model of takes that name none: their folder, or their file without its suffix."""
    return path.resolve() if path.is_dir() else path.absolute().with_suffix("")


def score_files(
    path: Path,
    model: str,
    judge: str | None,
    stimuli: str | Path | None,
    method: Method,
    device: str | None = None,
) -> pd.DataFrame:
    catalogue = Catalogue(stimuli)
    if not path.is_dir():
        return _scored_transcripts(path, model, catalogue, method)
    takes = _audio_takes(path, model, catalogue, str(judge or DEFAULT_JUDGE), method, device)
    return score_takes(takes, method)


def score(
    source: str | Path,
    judge: str | None = None,
    stimuli: str | Path | None = None,
    method: str | Method | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """The table of takes for a CSV of transcripts, a folder of clips, or a run folder by its own method."""
    path = Path(source)
    if not (path / "study.json").exists():
        return score_files(
            path, composed(unnamed_model(path).name), judge, stimuli, method_of(method or DEFAULT), device
        )
    from mechinterp.runs.run import Run

    run = Run(path)
    return run.scored(judge and run.judge_called(judge), method)
