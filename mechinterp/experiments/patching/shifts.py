"""What an edit did to a take, against the unedited take with the same noise."""

from typing import Any

import numpy as np
import pandas as pd

from mechinterp.method import DEFAULT, Method
from mechinterp.stats.equivalence import clustered_mean
from mechinterp.stats.intervals import p_value_of
from mechinterp.stats.tests import holm, sign_test

BASELINE, WHOLE_STATE = "baseline", "whole-state"
_OF_BASELINE = ["count", "exact", "length", "transcript", "degenerate", "hit_cap", "output"]


def against_baseline(runs: pd.DataFrame) -> pd.DataFrame:
    """Add the columns of each `batch`'s own baseline, and `delta` = ln(1 + count) less the baseline's."""
    is_baseline = runs.kind == BASELINE
    baselines = runs[is_baseline].set_index("batch")[_OF_BASELINE]
    rows = runs[~is_baseline].join(baselines.add_prefix("baseline_"), on="batch")
    delta = np.log1p(rows["count"]) - np.log1p(rows.baseline_count)
    ratio = rows.length / rows.baseline_length.clip(lower=1)
    # A whole state that works gives a take of the donor's length, which is no damage.
    is_whole = rows.kind == WHOLE_STATE
    donors = (rows.donor_text.str.len() / rows.text.str.len()).where(is_whole, 1)
    usual_length = ratio.between(0.5 * donors.clip(upper=1), 2 * donors.clip(lower=1))
    return rows.assign(
        delta=delta,
        signed=delta * np.sign(rows.donor_k - rows.k),  # positive toward the donor's count
        changed=rows.output != rows.baseline_output,
        destroyed=rows.degenerate | ~usual_length | (is_whole & rows.hit_cap & ~rows.baseline_hit_cap),
    )


def centre(values: pd.Series, method: Method) -> float:
    if values.empty:
        return np.nan
    return float(values.median() if method.medians else values.mean())


def p_of_shift(values: pd.Series, receivers: pd.Series, method: Method) -> float:
    if method.medians:
        return sign_test(values)
    return p_value_of(clustered_mean(values, receivers), receivers.nunique())


def follows_donors(rows: pd.DataFrame, method: Method) -> bool:
    """Higher-k donors raise the count and lower-k donors lower it, which mere damage would not do."""
    higher, lower = (
        centre(rows.delta[side], method) for side in (rows.donor_k > rows.k, rows.donor_k < rows.k)
    )
    return higher > 0 > lower


def condition_table(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Each condition's mean shift and change in exact rate, clustered by receiver, with Holm's p."""
    table: list[dict[str, Any]] = []
    for key, planned in rows.groupby(by, sort=False):
        part = planned[~planned.unpatched]
        shift = part.signed.where(part.donor_k.notna() & (part.donor_k != part.k), part.delta)
        exact = clustered_mean(100.0 * part.exact - 100.0 * part.baseline_exact, part.item_id)
        table.append(
            dict(zip(by, key, strict=True))
            | {"runs": len(part), "changed": part.changed.mean(), "destroyed": part.destroyed.mean()}
            | clustered_mean(shift, part.item_id).named("shift")
            | {
                "p_value": p_of_shift(shift, part.item_id, DEFAULT),
                "mean_absolute_shift": part.delta.abs().mean(),
            }
            | {"exact_change": exact.value, "exact_low": exact.low, "exact_high": exact.high}
            | {flag: int(planned[flag].sum()) for flag in ("cut_short", "donor_short", "unpatched")}
        )
    result = pd.DataFrame(table)
    return result.assign(p_value=np.where(result.p_value.isna(), np.nan, holm(result.p_value)))
