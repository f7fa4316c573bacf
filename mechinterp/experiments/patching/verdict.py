"""Does writing the count coordinate move the count? The gates, the bound and the verdict."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.errors import UserError
from mechinterp.experiments.patching.ceiling import ceiling_of
from mechinterp.experiments.patching.positive_control import positive_control
from mechinterp.experiments.patching.settings import Thresholds
from mechinterp.experiments.patching.shifts import (
    WHOLE_STATE,
    against_baseline,
    centre,
    condition_table,
    follows_donors,
    p_of_shift,
)
from mechinterp.method import Method
from mechinterp.stats.equivalence import clustered_mean, equivalence_bound, runs_needed
from mechinterp.stats.intervals import Estimate
from mechinterp.stats.tests import holm
from mechinterp.stimuli import REPEATED

CROSS_K, SELF = "cross-k", "self"
DONOR_KINDS = (CROSS_K, "control", "re-roll", "unrelated")


def full_transfer(pairs: pd.DataFrame, free: pd.DataFrame, method: Method) -> Estimate:
    """The shift that would turn a receiver into its donor, from unpatched runs at each count."""
    runs = free if method.pooled_transfer else free[free.family == REPEATED]
    level = np.log1p(runs["count"]).groupby([runs.template, runs.k]).median()
    at = [
        level.reindex(pd.MultiIndex.from_arrays([pairs.template, k.astype(int)])).to_numpy()
        for k in (pairs.donor_k, pairs.k)
    ]
    if method.pooled_transfer:
        return Estimate(float(np.median(np.abs(at[0] - at[1]))))
    # Receivers of one template share their donors' levels, so the template is the cluster.
    return clustered_mean((at[0] - at[1]) * np.sign(pairs.donor_k - pairs.k), pairs.template)


class Bound(NamedTuple):
    share: float  # of `scale`; NaN if there is none
    rows: pd.DataFrame  # that set it
    scale: float  # a shift


def _widest(bounds: list[Bound]) -> Bound:
    return max(bounds, key=lambda bound: np.nan_to_num(bound.share, nan=np.inf))


def widest_bound(
    samples: list[pd.DataFrame], scale_of: Callable[[pd.DataFrame], float], method: Method
) -> Bound:
    """The largest bound among `samples`, as a share of a full transfer or of the ceiling.

    The paper bounds the pooled runs, resampling first runs and then receivers. Our default also
    bounds higher-k and lower-k donors apart, or an effect in one direction would be diluted.
    """
    candidates = []
    for sample in samples:
        sides = [] if method.pooled_sides else [part for _, part in sample.groupby(sample.donor_k > sample.k)]
        for rows in (sample, *sides):
            scale = scale_of(rows)
            for groups in (None, rows.item_id) if method.pooled_sides else (rows.item_id,):
                bound = equivalence_bound(rows.signed, scale, method, groups) if scale > 0 else np.nan
                candidates.append(Bound(bound, rows, scale))
    return _widest(candidates)


def _share(rows: pd.DataFrame, transfer: float) -> dict[str, Any]:
    """Of a full transfer."""
    shift = clustered_mean(rows.signed, rows.item_id)
    return shift.mapped(lambda x: x / transfer if transfer > 0 else np.nan).named("mean")


def _cells(every: pd.DataFrame, transfer: float) -> pd.DataFrame:
    cells = condition_table(every[every.kind.isin([WHOLE_STATE, *DONOR_KINDS, SELF])], ["kind", "layer"])
    shares = cells.loc[cells.kind.isin([WHOLE_STATE, CROSS_K]), ["shift", "low", "high"]]
    shares = shares.set_axis(["share", "share_low", "share_high"], axis=1) / (transfer or np.nan)
    return pd.concat([cells.loc[:, :"high"], shares, cells.loc[:, "reason":]], axis=1)


def _gates(
    rows: pd.DataFrame, central: int | str, transfer: float, limits: Thresholds, method: Method
) -> dict[str, Any]:
    cross = rows[rows.kind == CROSS_K]
    main = cross[cross.layer == central]
    # A true count coordinate moves a long way under cross-k donors, so that is not disruption.
    cells = rows[rows.kind.isin(DONOR_KINDS[1:]) | ((rows.kind == "random") & (rows.dose == 1))]
    if method.any_donor_disrupts:
        cells = rows[rows.kind.isin(DONOR_KINDS)]
    sizes = [centre(part.delta.abs(), method) for _, part in cells.groupby(["kind", "layer"])]
    unrelated, moved = (centre(part.delta.abs(), method) for part in (rows[rows.kind == "unrelated"], main))
    p1 = unrelated / moved if moved else np.inf if unrelated else 0.0
    worst = max(sizes, default=np.nan) / transfer if transfer > 0 else np.nan
    by_layer = {
        layer: p_of_shift(part.signed, part.item_id, method) for layer, part in cross.groupby("layer")
    }
    p_value = dict(zip(by_layer, holm(list(by_layer.values())), strict=True))[central]
    harm = [100 * (main[flag].mean() - main[f"baseline_{flag}"].mean()) for flag in ("degenerate", "hit_cap")]
    return {
        "p1_ratio": p1,
        "worst_cell": worst,
        "too_disruptive": bool(p1 >= limits.p1_ratio and worst >= limits.worst_cell),
        "p2_p_value": p_value,
        "p2": bool(
            centre(main.signed, method) > 0 and p_value < limits.alpha and follows_donors(main, method)
        ),
        "p3": bool(max(harm) <= limits.p3_points),
    }


def patch_verdict(
    runs: pd.DataFrame,
    free: pd.DataFrame,
    central: int | str,
    carrier_accuracy: float,
    limits: Thresholds,
    method: Method,
) -> Result:
    """`runs` has a row for each receiver and condition, and `free` one for each unpatched take."""
    every = against_baseline(runs)
    rows = every[~every.unpatched]  # these say nothing, and would count as no effect
    selves = rows[rows.kind == SELF]
    self_patch_exact = bool(len(selves) and not selves.changed.any() and (selves.largest_write == 0).all())
    main = rows[(rows.kind == CROSS_K) & (rows.layer == central)]
    if main.empty:
        raise UserError(
            "No cross-k patch was written: the takes or their donors end before the patching frames."
        )
    ceiling = ceiling_of(rows, central, limits, method)
    control = positive_control(rows, carrier_accuracy, self_patch_exact, ceiling.steers, limits, method)
    is_live = control.summary["verdict"] == "live"
    live_dose, steers_at = control.summary["live_dose"], control.summary["count_steers_at"]
    estimate = full_transfer(main, free, method)
    transfer = estimate.value if method.pooled_transfer or estimate.low > 0 else np.nan
    gates, samples = _gates(rows, central, transfer, limits, method), [main]
    if not method.null_without_control and live_dose:  # a null must also hold at a dose that is known to work
        samples.append(rows[(rows.kind == "count") & (rows.dose == live_dose)])
    limiting = widest_bound(samples, lambda part: full_transfer(part, free, method).value, method)
    bound, of_ceiling = limiting.share if transfer > 0 else np.nan, np.nan
    # Under a low ceiling, any patch stays within the limit. So a null must be small beside the ceiling too.
    if ceiling.moves and not method.null_without_control:
        beside_ceiling = widest_bound(samples, ceiling.least_shift, method)
        limiting, of_ceiling = _widest([limiting, beside_ceiling]), beside_ceiling.share
    patched = rows[rows.kind.isin(DONOR_KINDS)]
    moves = gates["p2_p_value"] < limits.alpha and centre(main.signed, method) > 0

    reason, needed = "", None
    if not self_patch_exact:
        verdict, reason = "pipeline inconclusive", "a self-patch differed from its baseline"
    elif (patched.degenerate | patched.hit_cap).mean() > 0.5:
        verdict, reason = "pipeline inconclusive", "over half of the runs were degenerate or out of budget"
    elif gates["too_disruptive"]:
        verdict = "too disruptive"
    elif gates["p2"] and gates["p3"]:
        verdict = "causal locus"
    elif not method.null_without_control and steers_at and gates["p3"]:
        verdict, reason = (
            "causal when amplified",
            f"the count direction steers at {steers_at[0]:g} times its write",
        )
    elif bound < limits.bound and limiting.share < limits.bound:
        verdict = (
            "readable null" if is_live or method.null_without_control else "instrument not shown to work"
        )
        if len(ceiling.rows) and not ceiling.moves:
            reason = "nor is the whole state shown to move the count here, so look for it at another site"
    elif not method.pooled_sides and moves and not gates["p3"]:
        verdict, reason = "too disruptive", "the count moves, but takes also break or fail to stop"
    elif not method.pooled_sides and moves:
        verdict, reason = (
            "moves the count one way",
            "donors on both sides would have to be followed for a locus",
        )
    elif np.isnan(transfer):
        verdict, reason = "underpowered", estimate.reason or "free runs do not show that the count follows k"
    elif np.isnan(bound):
        verdict, reason = "underpowered", "higher-k and lower-k donors each need three receivers"
    elif np.isnan(limiting.share):
        verdict, reason = "underpowered", "the whole state is not shown to move the count both ways"
    else:
        wanted = runs_needed(limiting.rows.signed, limits.bound * limiting.scale, limiting.rows.item_id)
        verdict, needed = "underpowered", round(wanted * len(main) / len(limiting.rows))
        reason = f"it would take about {needed} cross-k runs at the central block, and there were {len(main)}"

    about_ceiling = {
        "steers": ceiling.steers,
        "destroyed": ceiling.rows.destroyed.mean(),
        "bound": of_ceiling,
    }
    summary = {
        "verdict": verdict,
        "bound": bound,
        "bound_limit": limits.bound,
        "positive_control_live": is_live,
        "self_patch_exact": self_patch_exact,
        "reason": reason,
        "runs_needed": needed,
        "full_transfer": estimate.named("value"),
        "share_of_transfer": _share(main, transfer),
        "ceiling": _share(ceiling.rows, transfer) | about_ceiling if len(ceiling.rows) else None,
        "share_changed": main.changed.mean(),
        "central_layer": central,
        **gates,
        "positive_control": control.summary,
        "donor_short": int(every.donor_short.sum()),
        "cut_short": int(every.cut_short.sum()),
        "unpatched": int(every.unpatched.sum()),
    }
    return Result({"patching": _cells(every, transfer), **control.tables, "patching_runs": every}, summary)
