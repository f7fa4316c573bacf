"""Tests on paired differences."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, ndtri

_DRAWS = 20_000


def sign_test(differences: ArrayLike) -> float:
    """Two-sided, with zeros dropped."""
    x = np.asarray(differences, float)
    up, down = int((x > 0).sum()), int((x < 0).sum())
    return min(1.0, 2 * float(bdtr(min(up, down), up + down, 0.5)))


def sign_flip_p_below(differences: ArrayLike) -> float:
    """One-sided: how often the sum would be this low if each difference's sign were a coin toss."""
    x = np.asarray(differences, float)
    sizes, counts = np.unique(np.abs(x[x != 0]).round(12), return_counts=True)
    positive = np.random.default_rng(0).binomial(counts, 0.5, (_DRAWS, len(sizes)))
    sums = (2 * positive - counts) @ sizes
    return (1 + int((sums <= x.sum() + 1e-9).sum())) / (1 + _DRAWS)


def detectable_drop(differences: ArrayLike, alpha: float, power: float = 0.8) -> float:
    """The smallest fall in a paired success rate that a one-sided test would catch with `power`.

    A fall of d makes a further share d of pairs differ, so it solves d = z sqrt((variance + d) / n).
    That keeps the answer above zero when the two samples happen to be identical.
    """
    x = np.asarray(differences, float)
    z2, n = (ndtri(1 - alpha) + ndtri(power)) ** 2, len(x)
    return float((z2 + np.sqrt(z2**2 + 4 * n * z2 * x.var())) / (2 * n))


def holm(p_values: ArrayLike) -> np.ndarray:
    """Adjusted for testing them all. A missing p-value counts as 1."""
    # Not statsmodels', which collects all garbage at each call: half a second once torch is loaded.
    p = np.nan_to_num(np.asarray(p_values, float), nan=1.0)
    order = p.argsort()
    return np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)[order.argsort()]
