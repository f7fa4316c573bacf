"""Choosing items by set, family, template and count."""

from collections.abc import Sequence
from pathlib import Path

from mechinterp.errors import UserError, unknown
from mechinterp.stimuli import SETS, Item, items_of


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
        if name in SETS:
            chosen += items_of(name)
        elif name != "custom":
            raise unknown("set", name, SETS)
        elif stimuli is None:
            raise UserError("The custom set needs a stimulus file: set stimuli.")
    if stimuli is not None:
        from mechinterp.run.stimulus_file import read_custom_items

        chosen += read_custom_items(Path(stimuli))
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
