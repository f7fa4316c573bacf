"""Any edits, and a sweep of patches over layers and windows, with the study's judge and statistics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.analysis.shifts import BASELINE, against_baseline, condition_table
from mechinterp.engine.hooks import Intervention
from mechinterp.errors import UserError
from mechinterp.stimuli import REPEATED, Item
from mechinterp.study.bench import Bench, Condition
from mechinterp.study.patch_design import Design
from mechinterp.study.progress import progress
from mechinterp.study.run import Run
from mechinterp.study.settings import Study

Edits = Intervention | Sequence[Intervention]


def _compare(
    bench: Bench,
    receivers: Sequence[tuple[Item, int]],
    conditions: Callable[[Item, int], list[Condition]],
    by: list[str],
) -> Result:
    rows = []
    with progress("Intervening", len(receivers)) as advance:
        for batch, (item, seed) in enumerate(receivers):
            outcomes = bench.outcomes(item, seed, [Condition({"kind": BASELINE}), *conditions(item, seed)])
            rows += [row | {"batch": batch} for row in outcomes]
            advance(1)
    runs = against_baseline(pd.DataFrame(rows))
    return Result({"conditions": condition_table(runs, by), "runs": runs})


def intervene(
    run: Run,
    conditions: Mapping[str, Edits | Callable[[Item, int], Edits]],
    items: Iterable[Item] | None = None,
    seeds: Iterable[int] | None = None,
) -> Result:
    """Generate each item under each named condition, beside an unedited take with the same noise.

    A condition is an edit, a list of edits, or a function from (item, seed) to either. The items
    and seeds are by default the receivers of the run's patching settings.
    """
    if not conditions or BASELINE in conditions:
        raise UserError(f"Give at least one condition, under a name other than {BASELINE!r}.")
    bench, settings = Bench(run), run.study.patching
    if items is None:
        items = [
            bench.item(REPEATED, template, k) for template in settings.templates for k in settings.counts
        ]
    chosen = list(settings.seeds if seeds is None else seeds)
    if not (receivers := [(item, seed) for item in items for seed in chosen]):
        raise UserError("There is nothing to generate: items or seeds is empty.")

    def each(item: Item, seed: int) -> list[Condition]:
        made = {name: edits(item, seed) if callable(edits) else edits for name, edits in conditions.items()}
        return [Condition({"kind": name}, x if isinstance(x, Sequence) else [x]) for name, x in made.items()]

    return _compare(bench, receivers, each, ["kind"])


def sweep(
    run: Run, layers: Sequence[int], windows: Sequence[range], rank: int | None = None, **patching: Any
) -> Result:
    """Cross-k patches at each layer and window: of `rank` fitted directions, or of the whole state.

    Further keywords change the run's patching settings, such as `templates` or `seeds`.
    """
    bench, designs = Bench(run), []
    if not layers or not windows:
        raise UserError("A sweep needs at least one layer and one window.")
    for window in windows:
        changes = {
            "layers": list(layers),
            "frames": (window.start, window.stop),
            "rank": rank or 1,
        } | patching
        study = Study.of({"model": run.study.model, "patching": run.study.patching.model_dump() | changes})
        designs.append(Design(bench, study.patching))

    def each(item: Item, seed: int) -> list[Condition]:
        conditions = []
        for design in designs:
            for layer in design.layers:
                directions = design.count_directions(item.template, layer) if rank else None
                for donor in design.cross_k_donors(item):
                    states = design.donor_states(donor, seed, layer, design.window)
                    conditions.append(
                        design.condition("cross-k", donor, states, layer, design.window, directions)
                    )
                    conditions[-1].columns["window"] = f"{design.window.start} to {design.window.stop}"
        return conditions

    return _compare(bench, designs[0].receivers, each, ["layer", "window"])
