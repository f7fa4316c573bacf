"""Attention over an item's units: which columns they are, how flat it is, and where it moves on."""

from collections.abc import Sequence

import numpy as np
import regex
from jaxtyping import Float, Int
from scipy.special import entr

from mechinterp.judge.normalise import is_unspaced

MEASURES = ("largest_share", "entropy", "deviation")


def unit_columns(
    text: str, units: Sequence[str], text_spans: Int[np.ndarray, "text 2"]
) -> Int[np.ndarray, " unit"]:
    """The token holding each unit's first character, left to right, stopping at the first miss."""
    columns, cursor = [], 0
    for unit in units:
        pattern = regex.escape(unit) if is_unspaced(unit) else rf"\b{regex.escape(unit)}\b"
        if not (match := regex.search(pattern, text, regex.IGNORECASE, pos=cursor)):
            break
        holds = (text_spans[:, 0] <= match.start()) & (match.start() < text_spans[:, 1])
        if not holds.any():
            break
        columns.append(int(holds.argmax()))
        cursor = match.end()
    return np.array(columns, int)


def flatness(attention: Float[np.ndarray, "*batch frame unit"]) -> Float[np.ndarray, "*batch 3"]:
    """The median over frames of each of `MEASURES`; higher is flatter.

    Uniform attention over n units gives -1/n, ln n and 0. Frames that give the units no weight at
    all are left out, and the result is NaN if none remains.
    """
    weights = np.asarray(attention, np.float64)
    total = weights.sum(-1, keepdims=True)
    shares = weights / np.where(total > 0, total, np.nan)
    deviation = np.abs(shares - 1 / shares.shape[-1]).max(-1)
    by_frame = np.stack([-shares.max(-1), entr(shares).sum(-1), -deviation], -1)
    if not by_frame.shape[-2]:
        return np.full((*by_frame.shape[:-2], len(MEASURES)), np.nan)
    return np.ma.median(np.ma.masked_invalid(by_frame), axis=-2).filled(np.nan)


def first_frame_seeing(attention: Float[np.ndarray, "head frame unit"]) -> int:
    """The first frame that can see the last unit. A model that streams its text cannot at first."""
    sees = attention[:, :, -1].sum(0) > 0
    return int(sees.argmax()) if sees.any() else len(sees)


def uniform_boundaries(frames: int, k: int) -> Int[np.ndarray, " unit"]:
    return ((np.arange(k) + 0.5) * (frames - 1) / k).astype(int)


def attention_boundaries(
    attention: Float[np.ndarray, "frame text"], columns: Int[np.ndarray, " unit"], k: int
) -> tuple[Int[np.ndarray, " unit"], str]:
    """The paper's frame for each unit, from the attention centroid, and the method that gave it."""
    total = np.maximum(attention.sum(1), np.finfo(np.float32).tiny)
    centroid = attention @ np.arange(attention.shape[1]) / total
    smooth = np.convolve(centroid, np.ones(5) / 5)[2:-2]
    low, high = np.percentile(smooth, [2, 98])
    found, start = [], 0
    for column in columns:
        reached = smooth[start:] >= low + (high - low) * column / max(columns.max(), 1)
        if not reached.any():
            break
        start += int(reached.argmax())
        found.append(start)
    if len(found) < 3:
        return uniform_boundaries(len(attention), k), "uniform"
    return np.array(found), "attention"
