"""Checking arrays that users hand in, and resampling audio."""

from typing import Any

import numpy as np
from jaxtyping import Float

from mechinterp.errors import UserError


def as_array(values: Any, name: str, axes: str) -> np.ndarray:
    """A finite NumPy array with the named axes, from a list, an array or a tensor on any device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.element_size() < 4 else values
    array = np.asarray(values)
    if array.dtype.kind not in "fiub":
        raise UserError(f"{name} must hold numbers, not {array.dtype}.")
    if array.ndim != len(axes.split()) or not array.size:
        raise UserError(f"{name} must be [{', '.join(axes.split())}], not of shape {array.shape}.")
    if not np.isfinite(array).all():
        raise UserError(f"{name} holds NaN or infinite values.")
    return array


def resampled(audio: Float[np.ndarray, " sample"], rate: int, new_rate: int) -> Float[np.ndarray, " sample"]:
    from scipy.signal import resample_poly  # slow to import, and most callers never resample

    return (audio if rate == new_rate else resample_poly(audio, new_rate, rate)).astype(
        np.float32, copy=False
    )
