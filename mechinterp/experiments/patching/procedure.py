"""The positive control, then the count patches, then the verdict."""

import json
from collections.abc import Callable

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.experiments.patching.design import Design
from mechinterp.experiments.patching.verdict import patch_verdict
from mechinterp.progress import note, progress
from mechinterp.runs.conditions import Condition
from mechinterp.runs.paired import PairedTakes
from mechinterp.runs.workspace import Workspace
from mechinterp.stimuli import CONTROL, REPEATED, Item
from mechinterp.store.run_folder import digest

_RECORDS = "patching/receivers"


def _free_counts(design: Design) -> pd.DataFrame:
    """Unpatched takes at the receivers' and the donors' counts, which measure a full transfer."""
    paired, families = design.paired, (REPEATED, CONTROL) if design.method.pooled_transfer else (REPEATED,)
    wanted = {
        (design.item(family, item.template, other.k), seed): None
        for item, seed in design.receivers
        for other in (item, *design.cross_k_donors(item))
        for family in families
    }
    return paired.scored([(item, take) for (item, _), take in zip(wanted, paired.free(wanted), strict=True)])


def _receivers(
    design: Design, key: str, name: str, conditions: Callable[[Item, int], list[Condition]]
) -> pd.DataFrame:
    """Each receiver's batch is one record, so a kill costs one at most."""
    folder, forced = design.paired.work.folder, design.window.stop * (design.settings.protocol == "resume")
    wanted = {f"{key} {name} {item.id} {seed}": (item, seed) for item, seed in design.receivers}
    done = folder.records(_RECORDS)
    if pending := [label for label in wanted if label not in done]:
        with progress(name, len(pending)) as advance:
            for label in pending:
                item, seed = wanted[label]
                batch = [*design.baseline_and_self(item), *conditions(item, seed)]
                done[label] = {"rows": design.paired.compare(item, seed, batch, forced)}
                folder.add_records(_RECORDS, {label: done[label]})
                advance(1)
    return pd.DataFrame(
        row | {"batch": f"{name} {row['batch']}"} for label in wanted for row in done[label]["rows"]
    )


def patch_and_judge(work: Workspace) -> Result:
    paired, settings = PairedTakes(work), work.study.table("patching")
    design = Design(paired, settings)
    described = settings.model_dump(mode="json", exclude={"thresholds"})
    described |= {"layers": design.layers, "frames": [design.window.start, design.window.stop]}
    note("Fitting directions")
    accuracy = design.carrier_accuracy()
    work.adopt(work.plan.but(frozen={"design": described} | work.plan.frozen))

    about = [
        json.dumps([described, paired.records], sort_keys=True),
        *(item.id for item in design.items(REPEATED)),
    ]
    about += [
        *(item.text for item in work.own_items),
        *([str(work.study.budget_s)] if work.study.budget_s else []),
    ]
    parts = {"Positive control": design.control_conditions, "Patching": design.main_conditions}
    runs = pd.concat([_receivers(design, digest(about), *part) for part in parts.items()], ignore_index=True)
    result = patch_verdict(
        runs, _free_counts(design), design.central, accuracy, settings.thresholds, work.method
    )
    frozen = work.plan.frozen["thresholds"] | work.plan.frozen["design"]
    now = settings.thresholds.model_dump() | described
    changes = [
        f"{name} was {frozen[name]} and is now {value}"
        for name, value in now.items()
        if frozen[name] != value
    ]
    result.summary |= {"exploratory": bool(changes), "exploratory_because": changes, "design": described}
    return result
