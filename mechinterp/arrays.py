"""Checking arrays that users hand in."""

from typing import Any

import numpy as np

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
