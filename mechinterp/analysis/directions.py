"""Directions in the states along which a number can be read."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from mechinterp.arrays import as_array
from mechinterp.errors import UserError


def fit_directions(features: ArrayLike, target: ArrayLike, rank: int = 1) -> Float[np.ndarray, "rank width"]:
    """Unit ridge weights (alpha = 1) for [item, width] features.

    Each further direction is fitted with the earlier ones removed, so they are orthonormal.
    """
    x, y = as_array(features, "features", "item width").astype(float), as_array(target, "target", "item")
    if len(x) != len(y) or not 1 <= rank < min(len(x), x.shape[1] + 1):
        raise UserError(f"Cannot fit {rank} directions to features {x.shape} and {len(y)} targets.")
    directions = []
    for _ in range(rank):
        weights = Ridge(alpha=1.0).fit(x, y).coef_
        if not (length := np.linalg.norm(weights)) > 1e-12:
            raise UserError("No direction of these states varies with the target.")
        directions.append(weights / length)
        x -= np.outer(x @ directions[-1], directions[-1])
    return np.array(directions)


def two_class_accuracy(
    features: Float[np.ndarray, "item width"], labels: Float[np.ndarray, " item"]
) -> float:
    """Of the same ridge on 0/1 labels, leaving one item out."""
    return float(np.mean((cross_val_predict(Ridge(1.0), features, labels, cv=LeaveOneOut()) > 0.5) == labels))
