"""Measuring q on a run's planned windows. Each take's values are kept, so this resumes."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from mechinterp.experiments.jacobian.verdict import HEADLINE, plan_windows
from mechinterp.analysis.selection import flagged
from mechinterp.progress import progress
from mechinterp.run.run import Run

_RECORDS = "maps"
_TOP = 3  # singular values in the headline cell; the others get q alone


def _same_cells(windows: pd.DataFrame, at_once: int) -> Iterator[pd.DataFrame]:
    """One lag's windows, in groups of anchors that need the same cuts."""
    cuts = windows.groupby("anchor").cut_block.agg(frozenset)
    for alike in dict.fromkeys(cuts):
        anchors = cuts.index[cuts == alike]
        for start in range(0, len(anchors), at_once):
            yield windows[windows.anchor.isin(anchors[start : start + at_once])].sort_values("anchor")


def _measure(run: Run, pending: pd.DataFrame) -> None:
    from mechinterp.engine.jacobian import RepetitionMap, differentiable

    takes, method, model = run.generated_takes(), run.study.method, run.model
    with differentiable(model), progress("Measuring q", len(pending)) as advance:
        for take_id, rows in pending.groupby("take_id"):
            maps, records = RepetitionMap(model, takes[take_id]), {}
            for lag, windows in rows.groupby("lag_frames"):
                for group in _same_cells(windows, maps.anchors_at_once(lag)):
                    linear = maps.linearise(group.anchor.unique().tolist(), lag)
                    for cut, cell in group.groupby("cut_block"):
                        for key, spectrum in zip(
                            cell.key, linear.spectra(cut, cell.top.tolist(), method), strict=True
                        ):
                            records[key] = spectrum._asdict() | {"values": spectrum.values.tolist()}
                    advance(len(group))
                    del linear  # or two graphs would be in memory
            run.folder.add_records(_RECORDS, records)


def _planned(run: Run) -> pd.DataFrame:
    study = run.study
    words = run.copies if study.q_windows == "words" else None
    plan = plan_windows(
        flagged(run.takes, run.plan["deaf_to"]), study.method, words, study.q_cells == "headline"
    )
    plan = plan.assign(cut_block=(plan.cut * run.plan["model"]["blocks"]).round().astype(int))
    window = ["take_id", "anchor", "lag_frames", "cut_block"]
    headline = (plan.lag == HEADLINE[0]) & (plan.cut == HEADLINE[1]) & (run.study.method != "paper")
    plan["top"] = np.where(headline, _TOP, 1)
    plan["top"] = plan.groupby(window).top.transform("max")  # two lags can be the same window
    plan["key"] = [" ".join(map(str, row)) for row in plan[[*window, "top"]].to_numpy()]
    made = run.generated()
    plan["key"] = [
        f"{key} {made[t].get('key', '')}".strip() for key, t in zip(plan.key, plan.take_id, strict=True)
    ]
    return plan


def pending_maps(run: Run, plan: pd.DataFrame | None = None) -> pd.DataFrame:
    plan = _planned(run) if plan is None else plan
    return plan[~plan.key.isin(run.folder.records(_RECORDS))].drop_duplicates("key")


def measured_maps(run: Run) -> pd.DataFrame:
    """Each planned window, with `q`, the next singular values, `converged` and `iterations`."""
    if len(pending := pending_maps(run, plan := _planned(run))):
        _measure(run, pending)
    records = run.folder.records(_RECORDS)
    found = [records[key] for key in plan.key]
    values = np.array([(x["values"] + [np.nan] * _TOP)[:_TOP] for x in found]).reshape(-1, _TOP)
    return plan.drop(columns=["key", "top"]).assign(
        q=values[:, 0],
        second=values[:, 1],
        third=values[:, 2],
        converged=np.array([x["converged"] for x in found], bool),
        iterations=[x["iterations"] for x in found],
    )
