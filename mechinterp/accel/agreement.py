"""The self-check that stands before every fast path."""

import math
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05}
_verdicts: WeakKeyDictionary[Any, dict[str, bool]] = WeakKeyDictionary()


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    """Infinite where nothing can be concluded: NaN, infinity, or a reference that is zero or empty."""
    error = float((ours.double() - theirs.double()).norm() / theirs.double().norm())
    return error if math.isfinite(error) else math.inf


def noise(*shape: int) -> Tensor:
    """An input for a check. It leaves the caller's random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def agrees(
    owner: Any, path: str, fast: Callable[[], Tensor], plain: Callable[[], Tensor], tolerance: float
) -> bool:
    """Whether `fast()` equals `plain()`, to a relative `tolerance`. If it differs or fails, warn.

    The verdict on `path` lasts as long as `owner` does, so the trial runs, and warns, once.
    """
    verdicts = _verdicts.setdefault(owner, {})
    if path not in verdicts:
        with torch.no_grad():
            if not (expected := plain()).isfinite().all():
                return False  # no fault of the fast path's, and the caller will say what is wrong
            fault = _fault(fast, expected, tolerance)
        verdicts[path] = fault is None
        if fault:
            warnings.warn(f"This will run slower, without {path}: {fault}", stacklevel=2)
    return verdicts[path]


def _fault(fast: Callable[[], Tensor], expected: Tensor, tolerance: float) -> str | None:
    try:
        if not tolerance:  # exactly, so that codes that are all zero can pass
            return None if torch.equal(fast(), expected) else "it differs"
        error = relative_error(fast(), expected)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AttributeError, KeyError, TypeError, ValueError) as failure:
        return str(failure).partition("\n")[0] or type(failure).__name__
    return None if error <= tolerance else f"it differs by {error:.1%}"
