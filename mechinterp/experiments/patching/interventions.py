"""Any edits, and a sweep of patches over layers and windows, with the study's judge and statistics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.engine.hooks import Intervention
from mechinterp.engine.sites import checked_window
from mechinterp.errors import UserError, unknown
from mechinterp.experiments.patching.design import Design, item_among, patchable_items
from mechinterp.experiments.patching.shifts import BASELINE, against_baseline, condition_table
from mechinterp.experiments.patching.site import Site
from mechinterp.progress import progress
from mechinterp.runs.conditions import Condition
from mechinterp.runs.paired import PairedTakes
from mechinterp.runs.run import Run
from mechinterp.runs.selection import Catalogue
from mechinterp.runs.settings import Study
from mechinterp.runs.workspace import Workspace
from mechinterp.stimuli import REPEATED, Item

Edits = Intervention | Sequence[Intervention]


def _compare(
    paired: PairedTakes,
    receivers: Sequence[tuple[Item, int]],
    conditions: Callable[[Item, int], list[Condition]],
    by: list[str],
) -> Result:
    rows = []
    with paired.work.fast_paths(), progress("Intervening", len(receivers)) as advance:
        for item, seed in receivers:
            rows += paired.compare(item, seed, [Condition(BASELINE), *conditions(item, seed)])
            advance(1)
    runs = against_baseline(pd.DataFrame(rows))
    return Result({"conditions": condition_table(runs, by), "runs": runs})


def intervene(
    run: Run | str | Path,
    conditions: Mapping[str, Edits | Callable[[Item, int], Edits]],
    items: Iterable[Item | str] | None = None,
    seeds: int | Iterable[int] | None = None,
) -> Result:
    """Generate each item under each named condition, beside an unedited take with the same noise.

    A condition is an edit, a list of edits, or a function from (item, seed) to either. The items
    and seeds are by default the receivers of the run's patching settings.
    """
    if not conditions or BASELINE in conditions:
        raise UserError(f"Give at least one condition, under a name other than {BASELINE!r}.")
    settings = (work := Workspace.on(run)).study.table("patching")
    if items is None:
        items = [
            item_among(patchable_items(work), REPEATED, template, k)
            for template in settings.templates
            for k in settings.counts
        ]
    known = dict(Catalogue()) | work.items
    items = list(items)
    for name in (item for item in items if isinstance(item, str) and item not in known):
        raise unknown("item id", name, known)
    chosen = settings.seeds if seeds is None else list(seeds) if isinstance(seeds, Iterable) else [seeds]
    pairs = ((known[item] if isinstance(item, str) else item, int(seed)) for item in items for seed in chosen)
    if not (receivers := list(dict.fromkeys(pairs))):
        raise UserError("There is nothing to generate: items or seeds is empty.")
    named = [Condition(name, edits=edits) for name, edits in conditions.items()]
    return _compare(PairedTakes(work), receivers, lambda item, seed: named, ["kind"])


def sweep(
    run: Run | str | Path,
    layers: Sequence[int],
    windows: Sequence[range] = (),
    rank: int | None = None,
    **patching: Any,
) -> Result:
    """Cross-k patches at each layer and window: of `rank` fitted directions, or of the whole state.

    Further keywords change the run's patching settings, such as `templates` or `seeds`. The place is each
    block's output, unless `site` gives another. One on the text, such as "attn.hook_k@text", has no windows.
    """
    paired, designs = PairedTakes(work := Workspace.on(run)), []
    settings = work.study.table("patching").model_dump() | {"site": None} | patching
    windows = [windows] if isinstance(windows, range) else windows
    if not len(layers) or not (len(windows) or Site.parsed(settings["site"]).on_text):
        raise UserError("A sweep needs at least one layer and one window.")
    if settings["protocol"] != "decode":
        raise UserError('A sweep patches during free generation. Pass protocol="decode".')
    spans: list[tuple[int, int] | None] = [(x.start, x.stop) for x in map(checked_window, windows)]
    for frames in spans or [None]:
        changes = {"layers": list(map(int, layers)), "frames": frames, "rank": rank or 1} | patching
        study = Study.of({"model": work.study.model, "patching": settings | changes})
        designs.append(Design(paired, study.table("patching")))

    def each(item: Item, seed: int) -> list[Condition]:
        conditions = []
        for design in designs:
            (sites, window), along = design.placing, design.along_count(item) if rank else None
            for condition in design.cross_k_conditions(item, seed, sites, along):
                condition.columns["window"] = f"{window.start} to {window.stop}" if window else "text"
                conditions.append(condition)
        return conditions

    return _compare(paired, designs[0].receivers, each, ["layer", "window"])
