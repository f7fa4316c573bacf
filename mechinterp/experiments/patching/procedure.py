"""The ceiling and the positive control, then the count patches, then the verdict."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.experiments.patching.ceiling import ceiling_of
from mechinterp.experiments.patching.design import Design
from mechinterp.experiments.patching.placing import Placing, found_site, placing_of
from mechinterp.experiments.patching.settings import Patching
from mechinterp.experiments.patching.shifts import against_baseline
from mechinterp.experiments.patching.site import PAPERS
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
    folder, forced = design.paired.work.folder, 0
    if design.placing.window and design.settings.protocol == "resume":
        forced = design.placing.window.stop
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


def _described(settings: Patching, placing: Placing) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude={"thresholds"}) | placing.described()


def _records_key(design: Design) -> str:
    """Each design has records of its own, so no result or control of one site can stand for another's."""
    work, described = design.paired.work, _described(design.settings, design.placing)
    if design.central.is_papers:  # as in runs from before there were others
        del described["site"]
    return digest(
        [
            json.dumps([described, design.paired.records], sort_keys=True),
            *(item.id for item in design.items(REPEATED)),
            *(item.text for item in work.own_items),
            *([str(work.study.budget_s)] if work.study.budget_s else []),
        ]
    )


def _needs_steering(design: Design, ceiling_runs: pd.DataFrame) -> bool:
    """The doses are most of the work. They look for a live control, and a ceiling that steers is one."""
    settings, method = design.settings, design.method
    if design.central.is_papers or method.null_without_control or settings.doses != Patching().doses:
        return True
    return not ceiling_of(
        against_baseline(ceiling_runs), design.central.label, settings.thresholds, method
    ).steers


def _runs(design: Design, with_ceiling: bool) -> pd.DataFrame:
    run = partial(_receivers, design, _records_key(design))
    parts = [run("Ceiling", design.ceiling_conditions)] if with_ceiling else []
    if not parts or _needs_steering(design, parts[0]):
        parts.append(run("Positive control", design.control_conditions))
    else:
        parts.append(run("Random direction", partial(design.control_conditions, steering=False)))
    return pd.concat([*parts, run("Patching", design.main_conditions)], ignore_index=True)


def _changes(work: Workspace, design: Design, is_at_found_site: bool) -> list[str]:
    """Since the settings were frozen. A site that `explain` found is no choice of the user's."""
    frozen = {"site": PAPERS} | work.plan.frozen["thresholds"] | work.plan.frozen["design"]
    now = design.settings.thresholds.model_dump() | _described(design.settings, design.placing)
    exempt = design.placing.described() if is_at_found_site else {}
    return [
        f"{name} was {frozen[name]} and is now {value}"
        for name, value in now.items()
        if frozen[name] != value and name not in exempt
    ]


def patch_and_judge(work: Workspace) -> Result:
    paired, asked, found = PairedTakes(work), work.study.table("patching"), found_site(work)
    settings = asked.at(str(found)) if found and asked.leaves_site_open else asked
    design = Design(paired, settings)
    is_at_found_site = bool(found) and design.placing == placing_of(paired.model, Patching(site=str(found)))
    note(f"Fitting directions at {design.central.in_words()}")
    accuracy = design.carrier_accuracy()
    # What is frozen is what the user chose. A run that began without a ceiling goes on without one.
    chosen = _described(asked, placing_of(paired.model, asked)) | {"ceiling": not work.method.fixed_site}
    work.adopt(work.plan.but(frozen={"design": chosen} | work.plan.frozen))
    runs = _runs(design, with_ceiling=bool(settings.site or work.plan.frozen["design"].get("ceiling")))

    result = patch_verdict(
        runs, _free_counts(design), design.central.label, accuracy, settings.thresholds, work.method
    )
    changes = _changes(work, design, is_at_found_site)
    result.summary |= {
        "site": design.central._asdict(),
        "site_from": "explain" if is_at_found_site else "default" if asked.leaves_site_open else "settings",
        "exploratory": bool(changes),
        "exploratory_because": changes,
        "design": _described(settings, design.placing),
    }
    return result
