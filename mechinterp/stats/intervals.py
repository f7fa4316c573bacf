"""Confidence intervals for proportions, means and clustered statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import stdtr, stdtrit

from mechinterp.method import Method

Z = 1.96
MIN_CLUSTERS = 3
Statistic = Callable[[pd.DataFrame], float]


class Estimate(NamedTuple):
    """A value with its interval. Whatever cannot be estimated is NaN, and `reason` says why."""

    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    reason: str = ""

    def named(self, name: str) -> dict[str, Any]:
        return {name: self.value, "low": self.low, "high": self.high, "reason": self.reason}

    def mapped(self, increasing: Callable[[float], float]) -> "Estimate":
        value, low, high = (float(increasing(x)) for x in (self.value, self.low, self.high))
        return Estimate(value, low, high, self.reason)

    def covering(self, other: "Estimate") -> "Estimate":
        """Widened to hold the other interval too. A missing interval stays missing."""
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return self._replace(low=float(low), high=float(high))

    @property
    def excludes_zero(self) -> bool:
        return bool(self.low > 0 or self.high < 0)


def wilson(successes: ArrayLike, trials: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    n = np.asarray(trials, float)
    p = np.asarray(successes) / n
    centre, half = p + Z**2 / (2 * n), Z * np.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2))
    low, high = np.clip([centre - half, centre + half] / (1 + Z**2 / n), 0, 1)
    return np.minimum(low, p), np.maximum(high, p)


def newcombe(first: ArrayLike, second: ArrayLike) -> Estimate:
    """The difference of two independent proportions, given each sample's 0/1 outcomes."""
    samples = [np.asarray(sample, float) for sample in (first, second)]
    p = [sample.mean() for sample in samples]
    low, high = wilson([sample.sum() for sample in samples], [len(sample) for sample in samples])
    below, above = np.hypot(p[0] - low[0], high[1] - p[1]), np.hypot(high[0] - p[0], p[1] - low[1])
    return Estimate(p[0] - p[1], p[0] - p[1] - below, p[0] - p[1] + above)


def t_around(value: float, standard_error: float, freedom: int, level: float = 0.95) -> Estimate:
    half = float(stdtrit(freedom, (1 + level) / 2)) * standard_error
    return Estimate(value, value - half, value + half)


def t_interval(values: ArrayLike, level: float = 0.95) -> Estimate:
    x = np.asarray(values, float)
    if len(x) < 2:
        return Estimate(x.mean() if len(x) else np.nan, reason="an interval needs two values")
    return t_around(x.mean(), x.std(ddof=1) / np.sqrt(len(x)), len(x) - 1, level)


def p_value_of(estimate: Estimate, clusters: int) -> float:
    """The two-sided p-value that goes with a 95% t interval over `clusters` clusters."""
    half = (estimate.high - estimate.low) / 2
    if not half > 0:
        return np.nan if np.isnan(half) else float(estimate.value == 0)
    t = abs(estimate.value) / half * stdtrit(clusters - 1, 0.975)
    return float(2 * stdtr(clusters - 1, -t))


def percentiles(value: float, draws: Float[np.ndarray, " draw"], level: float = 0.95) -> Estimate:
    if not np.isfinite(draws).any():
        return Estimate(value, reason="no resample gave a value")
    low, high = np.percentile(draws[np.isfinite(draws)], [50 - 50 * level, 50 + 50 * level])
    return Estimate(value, float(low), float(high))


def resampling_weights(clusters: int, draws: int) -> np.ndarray:
    """How often each cluster appears in each bootstrap draw, [draw, cluster]. Always the same."""
    return np.random.default_rng(0).multinomial(clusters, np.full(clusters, 1 / clusters), draws)


def bootstrap_mean(values: ArrayLike, draws: int = 20_000) -> Estimate:
    x = np.asarray(values, float)
    if len(x) < 2:
        return t_interval(x)
    return percentiles(x.mean(), resampling_weights(len(x), draws) @ x / len(x))


def _too_few(value: float, by: str, clusters: int) -> Estimate:
    return Estimate(value, reason=f"an interval needs {MIN_CLUSTERS} {by}s, and there are {clusters}")


def cluster_bootstrap(table: pd.DataFrame, by: str, statistic: Statistic, draws: int) -> Estimate:
    """Resample whole clusters. With few clusters draws recur, and each is computed once."""
    rows, value = list(table.groupby(by).indices.values()), statistic(table)
    if len(rows) < MIN_CLUSTERS:
        return _too_few(value, by, len(rows))
    distinct, which = np.unique(resampling_weights(len(rows), draws), axis=0, return_inverse=True)
    picks = (np.concatenate([np.tile(r, n) for r, n in zip(rows, w, strict=True)]) for w in distinct)
    return percentiles(value, np.array([statistic(table.iloc[pick]) for pick in picks])[which])


def jackknife(table: pd.DataFrame, by: str, statistic: Statistic, level: float = 0.95) -> Estimate:
    """Leave one cluster out, with a t(G - 1) interval. Unlike the bootstrap, it suits small G."""
    clusters, value = table[by].unique(), statistic(table)
    enough = clusters if len(clusters) >= MIN_CLUSTERS else ()
    left_out = np.array([statistic(table[table[by] != cluster]) for cluster in enough])
    return jackknife_interval(value, left_out, by, len(clusters), level)


def jackknife_interval(
    value: float, left_out: Float[np.ndarray, " cluster"], by: str, clusters: int, level: float
) -> Estimate:
    if clusters < MIN_CLUSTERS:
        return _too_few(value, by, clusters)
    if not np.isfinite(left_out).all():
        return Estimate(value, reason=f"the value is undefined with one {by} left out")
    return t_around(value, np.sqrt((clusters - 1) * left_out.var()), clusters - 1, level)


def clustered(table: pd.DataFrame, by: str, statistic: Statistic, method: Method, draws: int) -> Estimate:
    """The paper's percentile bootstrap over clusters, or our default jackknife."""
    if method.bootstraps:
        return cluster_bootstrap(table, by, statistic, draws)
    return jackknife(table, by, statistic)


def bootstrap_median(
    values: ArrayLike, draws: int, level: float = 0.95, groups: ArrayLike | None = None
) -> Estimate:
    """Resampling single values, or whole `groups` of them."""
    order = np.argsort(x := np.asarray(values, float))
    labels = np.arange(len(x)) if groups is None else pd.factorize(np.asarray(groups))[0]
    below = resampling_weights(labels.max() + 1, draws)[:, labels[order]].cumsum(1)
    middle = [x[order][(below > (below[:, -1:] - side) // 2).argmax(1)] for side in (0, 1)]
    return percentiles(float(np.median(x)), np.mean(middle, 0), level)
