"""The top singular values of a linear map that is known only by its products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

Product = Callable[[Float[Tensor, " size"]], Float[Tensor, " size"]]
_MAX_LANCZOS_STEPS = 100
_POWER_STEPS, _POWER_TOLERANCE = 20, 0.002


class Spectrum(NamedTuple):
    values: Float[np.ndarray, " top"]
    converged: bool
    iterations: int


def _extend(basis: list[Tensor], vector: Tensor) -> float:
    """Add the part of `vector` that is new to an orthonormal basis, and return that part's length."""
    for known in basis:
        vector = vector - (known @ vector) * known
    length = float(vector.norm())
    basis.append(vector / length if length else vector)
    return length


def lanczos(forward: Product, backward: Product, start: Tensor, top: int, tolerance: float) -> Spectrum:
    """Golub-Kahan bidiagonalisation, until each value's residual is within `tolerance` of it.

    The error of a value is at most its residual, and usually nearer the residual's square.
    """
    right: list[Tensor] = []
    left: list[Tensor] = []
    _extend(right, start)
    bidiagonal = np.zeros((_MAX_LANCZOS_STEPS, _MAX_LANCZOS_STEPS + 1))
    for steps in range(1, _MAX_LANCZOS_STEPS + 1):
        bidiagonal[steps - 1, steps - 1] = _extend(left, forward(right[-1]))
        bidiagonal[steps - 1, steps] = remainder = _extend(right, backward(left[-1]))
        if not np.isfinite(remainder):
            return Spectrum(np.full(top, np.nan), False, steps)
        vectors, ritz, _ = np.linalg.svd(bidiagonal[:steps, :steps])
        exhausted = remainder <= 1e-6 * ritz[0]
        residuals = remainder * np.abs(vectors[-1, :top])
        if converged := exhausted or (steps > top and (residuals <= tolerance * ritz[:top]).all()):
            break
    values = np.linalg.svd(bidiagonal[:steps, : steps + 1], compute_uv=False)[:top]
    return Spectrum(np.pad(values, (0, top - len(values))), bool(converged), steps)


def power_iteration(forward: Product, backward: Product, start: Tensor) -> Spectrum:
    """The paper's estimate of the top value. It stops early, so it reads low."""
    vector, value = start / start.norm(), 0.0
    for steps in range(1, _POWER_STEPS + 1):
        image = forward(vector)
        previous, value = value, float(image.norm())
        if converged := value == 0 or (steps >= 3 and abs(value - previous) <= _POWER_TOLERANCE * value):
            break
        vector = torch.nn.functional.normalize(backward(image), dim=0)
    return Spectrum(np.array([value]), converged, steps)
