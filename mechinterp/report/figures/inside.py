"""Figures of the analyses of states and attention."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from mechinterp.analysis.selection import ARMS
from mechinterp.experiments.behavior import K_LABEL
from mechinterp.report.style import ARM_STYLES, GUIDE, figure, log_ticks, one_row_each

_LAGS = {"half": "½ copy", "one": "1 copy", "two": "2 copies", "heard": "1 copy heard"}
_MAX_TICKS = 10


@figure
def rank_by_k(ranks: pd.DataFrame, ax: Axes) -> None:
    """From `rank`."""
    deep = ranks[ranks.rank_layer]
    for name, family in ARMS.items():
        per_take = deep[deep.family == family].groupby(["k", "take_id"]).windowed.mean().groupby("k")
        ax.plot(per_take.mean(), label=name, **ARM_STYLES[name])
        low, high = per_take.quantile(0.25), per_take.quantile(0.75)
        ax.fill_between(low.index, low, high, color=ARM_STYLES[name]["color"], alpha=0.12, linewidth=0)
    log_ticks(ax, ranks.k, K_LABEL)
    ax.set_ylabel(f"Effective rank of {ranks.window_frames.iloc[0]} frames")


@figure
def gain_by_layer(gains: pd.DataFrame, ax: Axes) -> None:
    """From `rank_layers`."""
    for shift, name in zip((-0.08, 0.08), ARMS, strict=True):
        rows = gains[gains.arm == name]
        ax.plot(rows.layer + shift, rows.gain, label=name, **ARM_STYLES[name])
        ax.vlines(rows.layer + shift, rows.low, rows.high, color=ARM_STYLES[name]["color"])
    ax.axhline(0, **GUIDE)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="Layer", ylabel="Rank gained per unit of ln k")


@figure
def q_cells(cells: pd.DataFrame, ax: Axes) -> None:
    """From `jacobian`."""
    at = np.arange(len(cells))
    for shift, name in zip((-0.15, 0.15), ARMS, strict=True):
        ax.plot(cells[name], at + shift, linestyle="", label=name, **ARM_STYLES[name])
    ax.hlines(at - 0.15, cells.low, cells.high, color=ARM_STYLES["repeated"]["color"])
    ax.axvline(1, **GUIDE)
    one_row_each(ax, [f"{_LAGS[lag]}, {cut:.0%}" for lag, cut in zip(cells.lag, cells.cut, strict=True)])
    ax.set(xscale="log", xlabel="q (contracts below 1)", ylabel="Lag, blocks cut")
    low, high = ax.get_xlim()
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())


def _heat_map(ax: Axes, grid: pd.DataFrame, label: str) -> None:
    image = ax.imshow(
        grid.to_numpy(float), vmin=0, vmax=1, aspect="auto", cmap="cividis", interpolation="none"
    )
    ax.figure.colorbar(image, ax=ax, label=label)
    for set_ticks, names, most in (
        (ax.set_xticks, grid.columns, _MAX_TICKS // 2 + 1),
        (ax.set_yticks, grid.index, _MAX_TICKS),
    ):
        step = -(-len(names) // most)
        set_ticks(range(0, len(names), step), [str(name) for name in names[::step]])


@figure
def probe_map(sweep: pd.DataFrame, ax: Axes) -> None:
    """From `probe_sweep`."""
    rows = sweep.assign(probe=sweep.arm + ", " + sweep.window)
    _heat_map(ax, rows.pivot_table("r2", "probe", "layer", sort=False), "Held-out R² (0 if negative)")
    ax.set_xlabel("Layer")


@figure
def flatness_against_error(takes: pd.DataFrame, ax: Axes) -> None:
    """From `flatness_takes`."""
    for name, family in ARMS.items():
        rows = takes[takes.family == family]
        centred = rows.largest_share - rows.groupby("k").largest_share.transform("mean")
        ax.scatter(centred, 100 * rows.error, s=12, alpha=0.6, linewidths=0, label=name, **ARM_STYLES[name])
    ax.axhline(0, **GUIDE)
    ax.locator_params(axis="x", nbins=5)
    ax.set(xlabel="Flatness, against the mean at the same k", ylabel="Count error (% of k)")


@figure
def head_map(heads: pd.DataFrame, ax: Axes) -> None:
    """From `pointing_heads`."""
    _heat_map(ax, heads.pivot_table("repeated_hit_rate", "layer", "head"), "Share of copies pointed at")
    ax.set(xlabel="Head", ylabel="Layer")
