"""How far a result is from the one that it must equal."""

import math

from torch import Tensor


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    """Infinite where nothing can be concluded: NaN, infinity, or a reference that is zero or empty."""
    error = float((ours.double() - theirs.double()).norm() / theirs.double().norm())
    return error if math.isfinite(error) else math.inf
