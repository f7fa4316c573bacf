"""The patch stage: the positive control, then the count patches, then the verdict."""

import json
from collections.abc import Callable

import pandas as pd

from mechinterp.experiments.patching.verdict import patch_verdict
from mechinterp.analysis.result import Result
from mechinterp.stimuli import CONTROL, REPEATED, Item
from mechinterp.store.run_folder import digest
from mechinterp.run.paired import Bench, Condition
from mechinterp.experiments.patching.design import Design
from mechinterp.progress import note, progress
from mechinterp.run.run import Run, stage

_RECORDS = "patching/receivers"


def _free_counts(design: Design) -> pd.DataFrame:
    """Unpatched takes at the receivers' and the donors' counts, which measure a full transfer."""
    bench, families = design.bench, (REPEATED, CONTROL) if design.by_paper else (REPEATED,)
    wanted = {
        (bench.item(family, item.template, other.k), seed): None
        for item, seed in design.receivers
        for other in (item, *design.cross_k_donors(item))
        for family in families
    }
    return bench.scored(
        [(item, take) for (item, _), take in zip(wanted, bench.free_runs(wanted), strict=True)]
    )


def _stage(
    design: Design, key: str, name: str, conditions: Callable[[Item, int], list[Condition]]
) -> pd.DataFrame:
    """Each receiver's batch is one record, so a kill costs one at most."""
    folder, forced = design.bench.run.folder, design.window.stop * (design.settings.protocol == "resume")
    wanted = {f"{key} {name} {item.id} {seed}": (item, seed) for item, seed in design.receivers}
    done = folder.records(_RECORDS)
    if pending := [label for label in wanted if label not in done]:
        with progress(name, len(pending)) as advance:
            for label in pending:
                item, seed = wanted[label]
                batch = [*design.baseline_and_self(item), *conditions(item, seed)]
                done[label] = {"rows": design.bench.outcomes(item, seed, batch, forced)}
                folder.add_records(_RECORDS, {label: done[label]})
                advance(1)
    return pd.DataFrame(
        row | {"batch": f"{name} {row['batch']}"} for label in wanted for row in done[label]["rows"]
    )


def _exploratory_because(run: Run, design: dict) -> list[str]:
    frozen, now = run.plan["frozen"], run.study.patching.thresholds.model_dump()
    changes = [(name, frozen["thresholds"][name], value) for name, value in now.items()]
    changes += [(name, frozen["design"][name], value) for name, value in design.items()]
    return [f"{name} was {was} and is now {value}" for name, was, value in changes if was != value]


@stage
def patch_counts(run: Run) -> Result:
    """The whole experiment, by the run's patching settings. Its results also go into the run folder."""
    bench, settings = Bench(run), run.study.patching
    design = Design(bench, settings)
    described = settings.model_dump(mode="json", exclude={"thresholds"})
    described |= {"layers": design.layers, "frames": [design.window.start, design.window.stop]}
    note("Fitting directions")
    accuracy = design.carrier_accuracy()
    run.plan["frozen"].setdefault("design", described)
    run.save_plan()

    key = digest(
        [
            json.dumps([described, bench.heard_kind], sort_keys=True),
            *(item.id for item in bench.items(REPEATED)),
            *(item.text for item in run.items.values() if item.set == "custom"),
            *([str(run.study.budget_s)] if run.study.budget_s else []),
        ]
    )
    stages = {"Positive control": design.control_conditions, "Patching": design.main_conditions}
    runs = pd.concat([_stage(design, key, *stage) for stage in stages.items()], ignore_index=True)
    result = patch_verdict(
        runs, _free_counts(design), design.central, accuracy, settings.thresholds, run.study.method
    )
    changes = _exploratory_because(run, described)
    result.summary |= {"exploratory": bool(changes), "exploratory_because": changes, "design": described}
    run.write_results("patching", Result(result.tables, {"patching": result.summary}))
    return result
