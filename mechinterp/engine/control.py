"""Steering one row of a batch, frame by frame."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int

Frame = list[int]  # a code for each codebook
# Given a row's frames so far and the one just drawn, the frame to use. None is the stop, on either side.
Controller = Callable[[Sequence[Frame], Frame | None], Frame | None]


def opening_with(frames: Int[np.ndarray, "frame *codebook"]) -> Controller:
    """Use these frames first, whatever is drawn."""
    opening = [np.atleast_1d(frame).tolist() for frame in frames]
    return lambda made, drawn: opening[len(made)] if len(made) < len(opening) else drawn
