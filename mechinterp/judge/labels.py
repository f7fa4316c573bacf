"""What went wrong with a take, in one word; and Count B, which reads a count from duration."""

import numpy as np
import pandas as pd

from mechinterp.method import Method
from mechinterp.stimuli import set_called

MIN_DURATION_S, MAX_FLATNESS = 0.25, 0.35
SILENT_RMS, PAPER_MIN_RMS = 1e-5, 0.001
_FIT_LEVELS: tuple[list[str], ...] = (["family", "template"], ["family"], [])


def is_empty(takes: pd.DataFrame, min_rms: float | pd.Series) -> pd.Series:
    return (takes.duration_s < MIN_DURATION_S) | (takes.rms < min_rms)


def is_degenerate(takes: pd.DataFrame, min_rms: float | pd.Series) -> pd.Series:
    """Empty, noise-like or blank. A missing measurement fails no test."""
    blank = takes.transcript.str.strip() == ""
    return is_empty(takes, min_rms) | (takes.spectral_flatness > MAX_FLATNESS) | blank


def duration_fit(takes: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """For each row, a and b of duration = a + b k, fitted on its model's short exact takes."""
    usable = (takes["count"] == takes.expected) & (takes.k <= 3) & (takes.duration_s > 0.2)
    k, duration = takes.k.where(usable), takes.duration_s.where(usable)
    terms = pd.DataFrame({"k": k, "d": duration, "kk": k * k, "kd": k * duration})
    a = b = pd.Series(np.nan, index=takes.index)
    for level in _FIT_LEVELS:
        keys = [takes[column] for column in ("model", "condition", *level)]
        mean = terms.groupby(keys).transform("mean")
        variance = mean.kk - mean.k**2
        slope = ((mean.kd - mean.k * mean.d) / variance).where(variance > 1e-9, mean.d / mean.k)
        fill = b.isna() & (slope > 0.001)
        a, b = a.mask(fill, mean.d - slope * mean.k), b.mask(fill, slope)
    return a, b


def with_count_b(takes: pd.DataFrame, method: Method) -> pd.DataFrame:
    """Add `count_b`, `counts_disagree` and, where the table has none, `duration_ratio`."""
    fixed = takes["set"].map(lambda name: set_called(name).fixed_length).astype(bool)
    a, b = (x.mask(fixed) for x in duration_fit(takes.assign(duration_s=takes.duration_s.mask(fixed))))
    count_b = ((takes.duration_s - a) / b).round().clip(lower=0)
    if not method.count_b_in_sentences:
        count_b *= takes.expected / takes.k  # a twister's duration counts sentences, not targets
    # Where length is fixed, duration tells no count, and a take should last as long as the others do.
    usual = takes.duration_s.where(fixed).groupby([takes.model, takes.condition]).transform("median")
    predicted = (a + b * takes.k).mask(fixed, usual)
    return takes.assign(
        count_b=count_b.round().astype("Int64"),
        counts_disagree=(takes["count"] - count_b).abs() > np.maximum(1, 0.15 * takes.expected),
        duration_ratio=takes.duration_ratio.fillna(takes.duration_s / predicted.where(predicted > 0)),
    )


def outcomes(takes: pd.DataFrame, method: Method) -> np.ndarray:
    """The first label that matches. By default `correct` means `exact`; the paper also reads the duration."""
    error = takes["count"] - takes.expected
    by_paper, ratio = (
        method.labels_read_duration,
        takes.duration_ratio,
    )  # comparisons with a missing value are false
    rules = {
        "empty": takes.degenerate & is_empty(takes, PAPER_MIN_RMS),
        "degenerate": takes.degenerate,
        "correct": takes.exact & (ratio.between(0.70, 1.45) | (not by_paper)),
        "loop": takes.hit_cap | ((ratio > 1.6) & by_paper),
        "overcount": error > 0,
        "truncation": (ratio < 0.70) & by_paper,
        "undercount": error < 0,
    }
    return np.select(list(rules.values()), list(rules), default="miscount")
