"""Figures across checkpoints."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mechinterp.report.style import GUIDE, figure, one_row_each, other_style, plain

_GAP_LABEL = "Gap (points)"


@figure
def forest(gaps: pd.DataFrame, ax: Axes) -> None:
    """From a panel's `checkpoints` or `intervals`, or the two stacked."""
    gaps = (
        gaps.reindex(columns=["model", "construction", "gap", "low", "high"])
        .dropna(subset="gap")
        .reset_index(drop=True)
    )
    for number, (column, name) in enumerate(
        {"model": "one checkpoint", "construction": "all checkpoints"}.items()
    ):
        if len(rows := gaps[gaps[column].notna()]):
            style = other_style(number)
            ax.plot(rows.gap, rows.index, linestyle="", label=name, **style)
            ax.hlines(rows.index, rows.low, rows.high, color=style["color"])
    ax.axvline(0, **GUIDE)
    one_row_each(ax, [plain(name) for name in gaps.model.astype(object).fillna(gaps.construction)])
    ax.set_xlabel(_GAP_LABEL)


@figure
def specification_curve(specifications: pd.DataFrame, ax: Axes) -> None:
    """From a panel's `specifications`."""
    for number, (outcome, rows) in enumerate(specifications.dropna(subset="gap").groupby("outcome")):
        style = other_style(number)
        ax.plot(
            np.arange(len(rows)) + 1,
            np.sort(rows.gap),
            linestyle="",
            markersize=1.8,
            label=f"in {outcome}",
            **style,
        )
    ax.axhline(0, **GUIDE)
    ax.set(xlabel="Specifications, in order of gap", ylabel=_GAP_LABEL)
