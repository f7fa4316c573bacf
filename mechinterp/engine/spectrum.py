"""The top singular values of linear maps that are known only by their products with vectors.

A solver yields a vector and is sent its product: with the map, then with its transpose, in turn. So
several solvers can share each pass through a model.
"""

from collections.abc import Callable, Generator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

Products = Callable[[Float[Tensor, "map size"]], Float[Tensor, "map size"]]
_MAX_LANCZOS_STEPS = 100
_POWER_STEPS, _POWER_TOLERANCE = 20, 0.002


class Spectrum(NamedTuple):
    values: Float[np.ndarray, " top"]
    converged: bool
    iterations: int


Solver = Generator[Float[Tensor, " size"], Float[Tensor, " size"], Spectrum]


def solve(solvers: Sequence[Solver], forward: Products, backward: Products) -> list[Spectrum]:
    """Solver i works on map i. Each ends when it would have ended alone."""
    vectors, spectra = [next(solver) for solver in solvers], dict[int, Spectrum]()
    products = cycle((forward, backward))
    while len(spectra) < len(solvers):
        for i, image in enumerate(next(products)(torch.stack(vectors))):
            if i not in spectra:
                try:
                    vectors[i] = solvers[i].send(image)
                except StopIteration as end:
                    spectra[i] = end.value
    return [spectra[i] for i in range(len(solvers))]


def _extend(basis: list[Tensor], vector: Tensor) -> float:
    """Add the part of `vector` that is new to an orthonormal basis, and return that part's length."""
    for known in basis:
        vector = vector - (known @ vector) * known
    length = float(vector.norm())
    basis.append(vector / length if length else vector)
    return length


def lanczos(start: Float[Tensor, " size"], top: int, tolerance: float) -> Solver:
    """Golub-Kahan bidiagonalisation, until each value's residual is within `tolerance` of it.

    The error of a value is at most its residual, and usually nearer the residual's square.
    """
    right: list[Tensor] = []
    left: list[Tensor] = []
    _extend(right, start)
    bidiagonal = np.zeros((_MAX_LANCZOS_STEPS, _MAX_LANCZOS_STEPS + 1))
    for steps in range(1, _MAX_LANCZOS_STEPS + 1):
        bidiagonal[steps - 1, steps - 1] = _extend(left, (yield right[-1]))
        bidiagonal[steps - 1, steps] = remainder = _extend(right, (yield left[-1]))
        if not np.isfinite(remainder):
            return Spectrum(np.full(top, np.nan), False, steps)
        vectors, ritz, _ = np.linalg.svd(bidiagonal[:steps, :steps])
        exhausted = remainder <= 1e-6 * ritz[0]
        residuals = remainder * np.abs(vectors[-1, :top])
        if converged := exhausted or (steps > top and (residuals <= tolerance * ritz[:top]).all()):
            break
    values = np.linalg.svd(bidiagonal[:steps, : steps + 1], compute_uv=False)[:top]
    return Spectrum(np.pad(values, (0, top - len(values))), bool(converged), steps)


def power_iteration(start: Float[Tensor, " size"]) -> Solver:
    """The paper's estimate of the top value. It stops early, so it reads low."""
    vector, value = start / start.norm(), 0.0
    for steps in range(1, _POWER_STEPS + 1):
        image = yield vector
        previous, value = value, float(image.norm())
        if not np.isfinite(value):
            return Spectrum(np.array([np.nan]), False, steps)
        if converged := value == 0 or (steps >= 3 and abs(value - previous) <= _POWER_TOLERANCE * value):
            break
        vector = torch.nn.functional.normalize((yield image), dim=0)
    return Spectrum(np.array([value]), converged, steps)
