"""Choosing items by set, family, template and count."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mechinterp.errors import UserError, unknown
from mechinterp.stimuli import CUSTOM, Item, items_of, set_names
from mechinterp.store.tables import read_rows


def items(
    sets: str | Sequence[str] | None = None,
    stimuli: str | Path | None = None,
    families: Sequence[str] | None = None,
    templates: Sequence[str] | None = None,
    counts: Sequence[int] | None = None,
) -> list[Item]:
    """The items of `sets` and of the stimulus file `stimuli`; the core set if neither is given."""
    names = [sets] if isinstance(sets, str) else [] if sets is None else list(sets)
    if sets is None and stimuli is None:
        names = ["core"]
    chosen: list[Item] = []
    for name in dict.fromkeys(name.lower() for name in names):
        if name in set_names():
            chosen += items_of(name)
        elif name != CUSTOM:
            raise unknown("set", name, set_names())
        elif stimuli is None:
            raise UserError("The custom set needs a stimulus file: set stimuli.")
    if stimuli is not None:
        from mechinterp.runs.stimulus_file import read_stimulus_file

        chosen += read_stimulus_file(Path(stimuli))
    for item_id in (item_id for item_id, count in Counter(item.id for item in chosen).items() if count > 1):
        raise UserError(f"Two of the chosen items have the id {item_id!r}.")
    narrowing = {"family": families, "template": templates, "k": counts}
    for field, wanted in narrowing.items():
        present = dict.fromkeys(getattr(item, field) for item in chosen)
        for value in wanted or ():
            if value not in present:
                raise UserError(
                    f"No chosen item has {field} {value!r}. They have: {', '.join(map(str, present))}."
                )
    chosen = [i for i in chosen if all(w is None or getattr(i, f) in w for f, w in narrowing.items())]
    if not chosen:
        raise UserError("No item matches these sets, families, templates and counts together.")
    return chosen


class Catalogue(Mapping[str, Item]):
    """Every registered item and the user's own, by id. A set is built only if an id needs it."""

    def __init__(self, stimuli: str | Path | None = None) -> None:
        self._items = {item.id: item for item in items(stimuli=stimuli)}
        self._unread = set_names()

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


def words_missed(path: Path) -> set[str]:
    """The words that a saved vocabulary audit found unmeasurable."""
    return {
        row["word"].lower() for row in read_rows(path, ["word", "measurable"]) if not row.flag("measurable")
    }
