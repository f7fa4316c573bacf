"""Two one-sided tests: how large could an effect be, given that we saw so little of it?"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri

from mechinterp.arrays import as_array
from mechinterp.errors import UserError
from mechinterp.method import Method, method_of
from mechinterp.stats.intervals import Estimate, bootstrap_median, jackknife_interval, t_interval

_LEVEL, _DRAWS = 0.90, 20_000


def clustered_mean(values: ArrayLike, groups: ArrayLike, level: float = 0.95) -> Estimate:
    """With a jackknife interval over `groups`. Missing values are skipped."""
    x, (labels, names) = np.asarray(values, float), pd.factorize(np.asarray(groups), use_na_sentinel=False)
    sums, counts = np.bincount(labels, np.where(np.isnan(x), 0, x)), np.bincount(labels, ~np.isnan(x))
    with np.errstate(invalid="ignore", divide="ignore"):
        mean, left_out = sums.sum() / counts.sum(), (sums.sum() - sums) / (counts.sum() - counts)
    return jackknife_interval(float(mean), left_out, "group", len(names), level)


def equivalence_bound(
    shifts: ArrayLike, transfer: float, method: str | Method = "default", groups: ArrayLike | None = None
) -> float:
    """The 90% TOST bound on signed `shifts`, as a share of a full `transfer`. NaN with too few runs.

    `groups` labels runs that share a receiver. The default bounds the mean. The paper bounds the
    median, which is 0 whenever most runs are unchanged, however far the rest move.
    """
    method = method_of(method)
    x = as_array(shifts, "shifts", "run").astype(float)
    if not 0 < transfer < np.inf:
        raise UserError(f"transfer must be a positive number, not {transfer}.")
    if groups is not None and len(np.asarray(groups)) != len(x):
        raise UserError(f"groups needs one label for each of the {len(x)} shifts.")
    if len(x) < 2:
        return np.nan
    if method.medians:
        interval = bootstrap_median(x, _DRAWS, _LEVEL, groups)
    else:
        interval = t_interval(x, _LEVEL) if groups is None else clustered_mean(x, groups, _LEVEL)
    bound = float(np.abs([interval.low, interval.high]).max() / transfer)
    if method.medians:
        return bound
    # Runs that never moved have no spread, yet a rare full transfer could have missed all of them.
    independent = len(x) if groups is None else len(pd.unique(np.asarray(groups)))
    unseen = (1 - ((1 - _LEVEL) / 2) ** (1 / independent)) * np.mean(x == 0)
    return float(np.maximum(bound, unseen))


def runs_needed(shifts: ArrayLike, margin: float, groups: ArrayLike) -> float:
    """About how many runs would, four times in five, bound the mean within `margin` or show it."""
    x, labels = np.asarray(shifts, float), np.asarray(groups)
    means = pd.Series(x).groupby(labels).mean()
    # The spread of one run, inflated by whatever runs of one receiver have in common.
    spread = np.nanmax([x.std(), means.std() * np.sqrt(len(x) / len(means))])
    size = abs(x.mean())
    to_bound = (ndtri(0.95) + ndtri(0.8)) / (margin - size) if size < margin else np.inf
    to_show = (ndtri(0.975) + ndtri(0.8)) / size if size else np.inf
    return float(np.ceil(max((spread * min(to_bound, to_show)) ** 2, 2 * len(x))))
