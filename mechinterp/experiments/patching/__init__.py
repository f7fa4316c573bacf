"""Figures of the patching experiment."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mechinterp.report.style import ARM_STYLES, GUIDE, figure, log_ticks, one_row_each, other_style


@figure
def patch_shifts(cells: pd.DataFrame, ax: Axes) -> None:
    """From `patching`. With the columns `margin` and `bound`, it also shows the equivalence test."""
    at, style = np.arange(len(cells)), ARM_STYLES["repeated"]
    ax.plot(cells["shift"], at, linestyle="", **style)
    ax.hlines(at, cells.low, cells.high, color=style["color"])
    ax.axvline(0, color=GUIDE["color"], linewidth=0.6, zorder=0)
    margin, bound = cells.reindex(columns=["margin", "bound"]).astype(float).iloc[0]
    if np.isfinite(margin):
        ax.axvline(-margin, label="limit for a null", **GUIDE)
        ax.axvline(margin, **GUIDE)
    if np.isfinite(bound):
        ax.axvspan(-bound, bound, color="#DDDDDD", linewidth=0, zorder=-1, label="90% TOST bound")
    one_row_each(ax, [f"{kind}, layer {layer}" for kind, layer in zip(cells.kind, cells.layer, strict=True)])
    ax.locator_params(axis="x", nbins=5)
    ax.set_xlabel("Shift in ln(1 + count)")


@figure
def dose_response(doses: pd.DataFrame, ax: Axes) -> None:
    """From `patching_doses`."""
    for number, (direction, rows) in enumerate(doses.groupby("direction", sort=False)):
        style = other_style(number)
        ax.plot(
            rows.dose,
            rows.effect,
            label=f"{direction} direction",
            markerfacecolor="white",
            markersize=5,
            **style,
        )
        ax.plot(rows.dose[rows.steers], rows.effect[rows.steers], linestyle="", markersize=5, **style)
    ax.axhline(0, **GUIDE)
    log_ticks(ax, doses.dose, "Dose (filled where it steers)")
    ax.set_ylabel("Effect toward the donor")
