"""Measuring q on a run's planned windows. Each take's values are kept, so this resumes."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from mechinterp.experiments.jacobian.verdict import HEADLINE, plan_windows
from mechinterp.progress import progress
from mechinterp.runs.workspace import Workspace

_RECORDS = "maps"
_TOP = 3  # singular values in the headline cell; the others get q alone


def _same_cells(windows: pd.DataFrame, at_once: int) -> Iterator[pd.DataFrame]:
    """One lag's windows, in groups of anchors that need the same cuts."""
    cuts = windows.groupby("anchor").cut_block.agg(frozenset)
    for alike in dict.fromkeys(cuts):
        anchors = cuts.index[cuts == alike]
        for start in range(0, len(anchors), at_once):
            yield windows[windows.anchor.isin(anchors[start : start + at_once])].sort_values("anchor")


def _measure(work: Workspace, pending: pd.DataFrame) -> None:
    from mechinterp.backbones.protocol import autoregressive
    from mechinterp.engine.jacobian import Jacobian, differentiable

    takes, method, model = work.generated_takes(), work.method, autoregressive(work.model)
    with differentiable(model), progress("Measuring q", len(pending)) as advance:
        for take_id, rows in pending.groupby("take_id"):
            jacobian, records = Jacobian(model, takes[take_id]), {}
            for lag, windows in rows.groupby("lag_frames"):
                for group in _same_cells(windows, jacobian.anchors_at_once(lag)):
                    linear = jacobian.linearise(group.anchor.unique().tolist(), lag)
                    for cut, cell in group.groupby("cut_block"):
                        for key, spectrum in zip(
                            cell.key, linear.spectra(cut, cell.top.tolist(), method), strict=True
                        ):
                            records[key] = spectrum._asdict() | {"values": spectrum.values.tolist()}
                    advance(len(group))
                    del linear  # or two graphs would be in memory
            work.folder.add_records(_RECORDS, records)


def _planned(work: Workspace) -> pd.DataFrame:
    study = work.study
    words = work.copies if study.q_windows == "words" else None
    plan = plan_windows(work.flagged, work.method, words, study.q_cells == "headline")
    plan = plan.assign(cut_block=(plan.cut * work.plan.model.blocks).round().astype(int))
    window = ["take_id", "anchor", "lag_frames", "cut_block"]
    headline = (plan.lag == HEADLINE[0]) & (plan.cut == HEADLINE[1]) & (not work.method.power_iteration)
    plan["top"] = np.where(headline, _TOP, 1)
    plan["top"] = plan.groupby(window).top.transform("max")  # two lags can be the same window
    plan["key"] = [" ".join(map(str, row)) for row in plan[[*window, "top"]].to_numpy()]
    made = work.made()
    plan["key"] = [
        f"{key} {made[t].key or ''}".strip() for key, t in zip(plan.key, plan.take_id, strict=True)
    ]
    return plan


def pending_windows(work: Workspace, plan: pd.DataFrame | None = None) -> pd.DataFrame:
    plan = _planned(work) if plan is None else plan
    return plan[~plan.key.isin(work.folder.records(_RECORDS))].drop_duplicates("key")


def measured_windows(work: Workspace) -> pd.DataFrame:
    """Each planned window, with `q`, the next singular values, `converged` and `iterations`."""
    if len(pending := pending_windows(work, plan := _planned(work))):
        _measure(work, pending)
    records = work.folder.records(_RECORDS)
    found = [records[key] for key in plan.key]
    values = np.array([(x["values"] + [np.nan] * _TOP)[:_TOP] for x in found]).reshape(-1, _TOP)
    return plan.drop(columns=["key", "top"]).assign(
        q=values[:, 0],
        second=values[:, 1],
        third=values[:, 2],
        converged=np.array([x["converged"] for x in found], bool),
        iterations=[x["iterations"] for x in found],
    )
