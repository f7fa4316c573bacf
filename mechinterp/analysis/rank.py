"""Effective rank: the exponential of the entropy of the centred states' singular values.

It grows with the number of frames even for noise, so ranks of unequal lengths cannot be compared.
"""

from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import entr

from mechinterp.arrays import as_array

PAPER_MAX_FRAMES = 512


def _gram(hidden: Float[np.ndarray, "*batch frame width"], device: Any) -> Float[np.ndarray, "*batch n n"]:
    x: Any
    if device is None:
        x = hidden.astype(np.float64)
    else:
        import torch

        x = torch.tensor(hidden, device=device).double()
    # Subtracting a frame first leaves constant states exactly zero, which the mean alone does not.
    x -= 1 * x[..., :1, :]  # a copy, in NumPy and torch alike
    x -= x.mean(-2, keepdims=True)
    short = x if x.shape[-2] <= x.shape[-1] else x.swapaxes(-1, -2)
    gram = short @ short.swapaxes(-1, -2)
    return gram if device is None else gram.cpu().numpy()


def effective_ranks(
    hidden: Float[np.ndarray, "*batch frame width"], device: Any = None
) -> Float[np.ndarray, " *batch"]:
    """From the eigenvalues of the smaller Gram matrix, in float64. NaN where nothing varies.

    With a torch `device`, the matrix is computed there.
    """
    gram = _gram(hidden, device)
    finite = np.isfinite(gram).all((-2, -1), keepdims=True)
    squares = np.linalg.eigvalsh(np.where(finite, gram, 0))
    rounding = squares[..., -1:] * squares.shape[-1] * np.finfo(float).eps
    values = np.sqrt(np.where(squares > rounding, squares, 0))
    total = values.sum(-1, keepdims=True)
    return np.exp(entr(values / np.where(total > 0, total, np.nan)).sum(-1))


def effective_rank(hidden: ArrayLike) -> float:
    """The effective rank of [frame, width] states: r equal singular values give r.

    NaN if there is one frame or the states never change.
    """
    states = as_array(hidden, "hidden", "frame width")
    return float(effective_ranks(states, hidden.device if getattr(hidden, "is_cuda", False) else None))  # type: ignore[union-attr]


def thinned(hidden: Float[np.ndarray, "frame width"]) -> Float[np.ndarray, "frame width"]:
    """At most 512 evenly spaced frames, as the paper keeps."""
    if len(hidden) <= PAPER_MAX_FRAMES:
        return hidden
    return hidden[np.linspace(0, len(hidden) - 1, PAPER_MAX_FRAMES).astype(int)]


def window_ranks(
    hidden: Float[np.ndarray, "frame width"], length: int, device: Any = None
) -> Float[np.ndarray, " window"]:
    """The effective rank of each whole window of `length` frames, counted from frame 0."""
    windows = len(hidden) // length
    return effective_ranks(hidden[: windows * length].reshape(windows, length, -1), device)
