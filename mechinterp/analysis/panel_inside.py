"""The analyses of states, pooled across checkpoints."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mechinterp.experiments.flatness.correlation import correlations
from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import ARMS
from mechinterp.stats.intervals import Estimate, bootstrap_mean, t_interval
from mechinterp.stats.tests import sign_test


def _row(run: Result) -> dict[str, float]:
    rank, probes, q = (run.summary.get(name, {}) for name in ("rank", "probe", "jacobian"))
    values = {
        "capacity_gap": rank.get("gap"),
        "window_frames": rank.get("window_frames"),
        **{
            f"{arm}_{name}": probes.get(arm, {}).get(name)
            for name in ("retention", "late_minus_early")
            for arm in ARMS
        },
        "repeated_q": q.get("repeated"),
        "repeated_q_low": q.get("low"),
        "control_q": q.get("control"),
    }
    return {name: np.nan if value is None else value for name, value in values.items()}


def _across(values: pd.Series, method: str, claim: str) -> dict:
    values = values.dropna()
    if len(values) < 2:
        return Result.missing(f"needs 2 checkpoints, and {len(values)} have it").summary
    # A bootstrap over a handful of checkpoints is too narrow, so our default is the t interval.
    estimate = (bootstrap_mean if method == "paper" else t_interval)(values)
    verdict = f"{claim} in {int((values > 0).sum())} of {len(values)} checkpoints"
    return estimate.named("mean") | {"sign_test_p": sign_test(values), "verdict": verdict}


def panel_inside(runs: Mapping[str, Result], method: str) -> Result:
    """`runs` holds each checkpoint's own results, all made by `method`."""
    table = pd.DataFrame({"model": model, **_row(run)} for model, run in runs.items())
    result = Result(
        {"inside": table},
        {
            "capacity": _across(table.capacity_gap, method, "controls gain more rank"),
            "retention": _across(
                table.control_retention - table.repeated_retention, method, "controls retain more"
            ),
            "late_minus_early": _across(
                table.control_late_minus_early - table.repeated_late_minus_early,
                method,
                "controls lose less R² from early to late",
            ),
            "q": _across(np.log(table.repeated_q / table.control_q), method, "q is higher on repeated text"),
        },
    )
    if method != "paper" and table.window_frames.nunique() > 1:
        unlike = Estimate(reason="the rank windows differ in length, so the gaps have no mean")
        result.summary["capacity"] |= unlike.named("mean")
    if takes := [
        run.tables["flatness_takes"].assign(model=m)
        for m, run in runs.items()
        if "flatness_takes" in run.tables
    ]:
        result.add("flatness", correlations(pd.concat(takes, ignore_index=True), method))
    return result
