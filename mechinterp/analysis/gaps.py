"""The gap: control minus repeated, in points."""

from typing import Any

import numpy as np
import pandas as pd

from mechinterp.method import Method
from mechinterp.stats.intervals import Estimate, clustered, newcombe, wilson
from mechinterp.stimuli import CONTROL

AGGREGATIONS = ("pooled", "checkpoint", "architecture")
_TEMPLATE_DRAWS = 4000


def arm_difference(
    values: np.ndarray, is_control: np.ndarray, centre: Any = np.mean, min_rows: int = 1
) -> float:
    control, repeated = values[is_control], values[~is_control]
    if min(len(control), len(repeated)) < min_rows:
        return np.nan
    return 100 * float(centre(control) - centre(repeated))


def exact_gap(rows: pd.DataFrame) -> float:
    return arm_difference(rows.exact.to_numpy(), (rows.family == CONTROL).to_numpy())


def aggregated_gap(
    rows: pd.DataFrame, outcome: str, aggregation: str, min_rows: int = 1, min_checkpoints: int = 1
) -> float:
    """The gap in `outcome` ("exact rate" or "median error"), pooled or averaged."""
    is_control = (rows.family == CONTROL).to_numpy()
    values, centre = rows.exact.to_numpy(), np.mean
    if outcome == "median error":
        values, centre = (rows["count"] / rows.k - 1).to_numpy(), np.median  # type: ignore[assignment]
    if aggregation == "pooled":
        return arm_difference(values, is_control, centre, min_rows)
    gaps: dict[str, list[float]] = {}
    for (architecture, model), at in rows.groupby(["architecture", "model"]).indices.items():
        if np.isfinite(gap := arm_difference(values[at], is_control[at], centre, min_rows)):
            gaps.setdefault(model if aggregation == "checkpoint" else architecture, []).append(gap)
    if sum(map(len, gaps.values())) < min_checkpoints:
        return np.nan
    return float(np.mean([np.mean(group) for group in gaps.values()]))


def gap_estimate(rows: pd.DataFrame, method: Method) -> Estimate:
    """The pooled gap in exact rate, with an interval that allows for differences among templates."""
    is_control = rows.family == CONTROL
    if is_control.all() or not is_control.any():
        return Estimate(reason="both word arms need a usable take")
    estimate = clustered(
        rows[["template", "family", "exact"]], "template", exact_gap, method, _TEMPLATE_DRAWS
    )
    if method.bootstraps or estimate.reason:
        return estimate
    # Templates that happen to agree must not shrink the interval below plain sampling noise.
    floor = newcombe(rows.exact[is_control], rows.exact[~is_control])
    return estimate.covering(floor.mapped(lambda x: 100 * x)).mapped(lambda x: np.clip(x, -100, 100))


def gap_row(rows: pd.DataFrame, method: Method) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for arm, exact in (
        ("control", rows.exact[rows.family == CONTROL]),
        ("repeated", rows.exact[rows.family != CONTROL]),
    ):
        cells |= {f"{arm}_exact": int(exact.sum()), f"{arm}_n": len(exact)}
    return cells | gap_estimate(rows, method).named("gap")


def exact_rates(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Exact takes of n in each group, with the Wilson interval and the median count."""
    table = rows.groupby(by, as_index=False).agg(
        n=("exact", "size"), exact=("exact", "sum"), median_count=("count", "median")
    )
    table["rate"] = table.exact / table.n
    table["low"], table["high"] = wilson(table.exact, table.n)
    return table
