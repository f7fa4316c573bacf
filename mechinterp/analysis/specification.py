"""The specification curve: the gap under every combination of analysis choices."""

from itertools import product

import pandas as pd

from mechinterp.analysis.gaps import AGGREGATIONS, aggregated_gap
from mechinterp.analysis.selection import EXCLUSIONS, counted, never_cycled_arms, word_arms
from mechinterp.method import Method

_KEPT = {
    "all exclusions": (),
    "keep unmeasurable": ("unmeasurable",),
    "keep cap hits": ("hit_cap",),
    "keep degenerate": ("degenerate",),
    "keep all three": EXCLUSIONS,
}
# Never-cycled controls start at k = 12, so minimums 1, 6, 8 and 12 would select the same rows.
_MIN_K = {"cycled": (1, 6, 8, 12, 16), "never-cycled": (1, 16)}
_COLUMNS = ["architecture", "model", "family", "k", "seed", "count", "exact", "first"]


def specification_curve(takes: pd.DataFrame, method: Method) -> pd.DataFrame:
    """All 420 specifications. One with too few rows or checkpoints has a missing gap."""
    takes = takes.assign(first=takes.seed == takes.groupby("model").seed.transform("min"))
    table = []
    for exclusions, keep in _KEPT.items():
        kept = counted(takes, method, keep)
        for control, minimums in _MIN_K.items():
            arms = (word_arms if control == "cycled" else never_cycled_arms)(kept, 1)[_COLUMNS]
            for min_k, replicates in product(minimums, ("all", "first")):
                rows = arms[(arms.k >= min_k) & (arms["first"] | (replicates == "all"))]
                for aggregation, outcome in product(AGGREGATIONS, ("exact rate", "median error")):
                    gap = aggregated_gap(rows, outcome, aggregation, min_rows=5, min_checkpoints=2)
                    table.append((outcome, exclusions, min_k, control, replicates, aggregation, gap))
    columns = ["outcome", "exclusions", "min_k", "control", "replicates", "aggregation", "gap"]
    return pd.DataFrame(table, columns=columns)


def curve_summary(curve: pd.DataFrame) -> pd.DataFrame:
    gaps = curve.gap.round(9).groupby(curve.outcome)
    return gaps.agg(
        specifications="size",
        estimated="count",
        lowest="min",
        median="median",
        highest="max",
        positive=lambda gap: int((gap > 0).sum()),
        zero=lambda gap: int((gap == 0).sum()),
    ).reset_index()
