"""Measuring q on a run's planned windows. Each take's values are kept, so this resumes."""

import numpy as np
import pandas as pd

from mechinterp.analysis.contraction import HEADLINE, plan_windows
from mechinterp.analysis.selection import flagged
from mechinterp.study.progress import progress
from mechinterp.study.run import Run

_RECORDS = "maps"
_TOP = 3  # singular values in the headline cell; the others get q alone


def _measure(run: Run, pending: pd.DataFrame) -> None:
    from mechinterp.engine.jacobian import RepetitionMap, differentiable

    takes, method, model = run.generated_takes(), run.study.method, run.model
    with differentiable(model), progress("Measuring q", len(pending)) as advance:
        for take_id, rows in pending.groupby("take_id"):
            maps, records = RepetitionMap(model, takes[take_id]), {}
            for (anchor, lag), cuts in rows.groupby(["anchor", "lag_frames"]):
                linear = maps.linearise(anchor, lag)
                for row in cuts.itertuples():
                    spectrum = linear.spectrum(row.cut_block, row.top, method)
                    records[row.key] = spectrum._asdict() | {"values": spectrum.values.tolist()}
                advance(len(cuts))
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
