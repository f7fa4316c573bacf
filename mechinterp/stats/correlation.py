"""Correlations within cells, pooled by Fisher's z."""

import numpy as np
from jaxtyping import Float

from mechinterp.stats.intervals import Estimate, Z

MIN_ITEMS, MIN_CELLS, _MAX_R = 4, 2, 0.999


def pooled_z(
    x: Float[np.ndarray, "item column"], y: Float[np.ndarray, " item"], cells: np.ndarray
) -> tuple[Float[np.ndarray, " column"], Float[np.ndarray, " column"]]:
    """Each column's mean atanh(r) with `y`, weighted by items - 3, and the total weight."""
    total, weight, used = np.zeros((3, x.shape[1]))
    for cell in np.unique(cells):
        a, b = x[cells == cell], y[cells == cell]
        if len(b) < MIN_ITEMS or np.ptp(b) == 0:
            continue
        varies = np.ptp(a, axis=0) > 1e-12
        a, b = a - a.mean(0), b - b.mean()
        r = b @ a / np.where(varies, np.sqrt((a * a).sum(0) * (b @ b)), np.nan)
        valid = np.abs(r) < _MAX_R
        total += (len(b) - 3) * np.arctanh(np.where(valid, r, 0))
        weight += (len(b) - 3) * valid
        used += valid
    return total / np.where(used >= MIN_CELLS, weight, np.nan), weight


def fisher_interval(z: float, weight: float) -> Estimate:
    """On the z scale, treating every item as independent."""
    half = Z / np.sqrt(weight)
    return Estimate(z, z - half, z + half)
