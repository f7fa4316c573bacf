"""Figures. Each takes one of a run's result tables, and draws on `ax` or on a new figure."""

import io
from collections.abc import Callable
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator, NullLocator

from mechinterp.analysis.selection import ARMS, main_set
from mechinterp.stimuli import CONTROL, REPEATED

# From Okabe and Ito's colour-blind-safe palette. Markers differ too, for print.
STYLES: dict[str, dict[str, Any]] = {
    "repeated": {"color": "#D55E00", "marker": "o"},
    "control": {"color": "#0072B2", "marker": "s"},
    "never-cycled control": {"color": "#009E73", "marker": "^"},
    "repeated sentence": {"color": "#CC79A7", "marker": "D"},
}
_GUIDE: dict[str, Any] = {"color": "#777777", "linewidth": 0.8, "linestyle": "--", "zorder": 0}
_K_LABEL = "Requested count k"


def _figure(draw: Callable[[pd.DataFrame, Axes], None]) -> Callable[..., Axes]:
    @wraps(draw)
    def drawn(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
        ax = ax or Figure(figsize=(5.4, 3.5), layout="constrained").subplots()
        ax.spines[["top", "right"]].set_visible(False)
        draw(table, ax)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(
                frameon=False,
                fontsize="small",
                loc="lower left",
                bbox_to_anchor=(0, 1),
                ncols=4,
                columnspacing=1,
            )
        return ax

    return drawn


def _log_counts(ax: Axes, counts: pd.Series) -> None:
    ticks = sorted(set(counts))
    ticks = ticks[:: -(-len(ticks) // 12) or 1]
    ax.set_xscale("log")
    ax.set_xticks(ticks, [str(k) for k in ticks])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set_xlabel(_K_LABEL)


def _ladders(rates: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rows = rates[rates.condition.isna() | (rates.condition == "")].sort_values("k")
    main = rows[rows["set"] == main_set(rows)]
    long = rows[rows["set"] == "extension"]
    ladders = {
        "repeated": pd.concat([main, long]).query(f"family == '{REPEATED}'"),
        "control": main[main.family == CONTROL],
        "never-cycled control": rows[
            rows["set"].isin(["never-cycled", "extension"]) & (rows.family == CONTROL)
        ],
        "repeated sentence": main[main.family == "sentence_rep"],
    }
    return {name: ladder for name, ladder in ladders.items() if len(ladder)}


@_figure
def exact_by_k(rates: pd.DataFrame, ax: Axes) -> None:
    """From `behavior`."""
    for name, rows in _ladders(rates).items():
        ax.plot(rows.k, 100 * rows.rate, label=name, markersize=4, **STYLES[name])
        ax.fill_between(
            rows.k,
            100 * rows.low,
            100 * rows.high,
            color=STYLES[name]["color"],
            alpha=0.12,
            linewidth=0,
        )
    _log_counts(ax, rates.k)
    ax.set(ylabel="Takes counted exactly (%)", ylim=(-3, 103))


@_figure
def count_by_k(rates: pd.DataFrame, ax: Axes) -> None:
    """From `behavior`."""
    for name, rows in _ladders(rates).items():
        ax.plot(rows.k, rows.median_count, label=name, markersize=4, **STYLES[name])
    ax.axline((0, 0), slope=1, **_GUIDE)
    ax.set(xlabel=_K_LABEL, ylabel="Median count heard")


@_figure
def rank_by_k(ranks: pd.DataFrame, ax: Axes) -> None:
    """From `rank`."""
    deep = ranks[ranks.rank_layer]
    for name, family in ARMS.items():
        per_take = deep[deep.family == family].groupby(["k", "take_id"]).windowed.mean().groupby("k")
        ax.plot(per_take.mean(), label=name, markersize=4, **STYLES[name])
        low, high = per_take.quantile(0.25), per_take.quantile(0.75)
        ax.fill_between(low.index, low, high, color=STYLES[name]["color"], alpha=0.12, linewidth=0)
    _log_counts(ax, ranks.k)
    ax.set_ylabel(f"Effective rank of {ranks.window_frames.iloc[0]}-frame windows")


@_figure
def gain_by_layer(gains: pd.DataFrame, ax: Axes) -> None:
    """From `rank_layers`."""
    for shift, name in zip((-0.08, 0.08), ARMS, strict=True):
        rows = gains[gains.arm == name]
        ax.plot(rows.layer + shift, rows.gain, label=name, markersize=4, **STYLES[name])
        ax.vlines(rows.layer + shift, rows.low, rows.high, color=STYLES[name]["color"])
    ax.axhline(0, **_GUIDE)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Layer", ylabel="Gain in rank for each unit of ln k")


@_figure
def q_cells(cells: pd.DataFrame, ax: Axes) -> None:
    """From `jacobian`."""
    at = np.arange(len(cells))
    for shift, name in zip((-0.12, 0.12), ARMS, strict=True):
        ax.plot(at + shift, cells[name], linestyle="", label=name, markersize=4, **STYLES[name])
    ax.vlines(at - 0.12, cells.low, cells.high, color=STYLES["repeated"]["color"])
    ax.axhline(1, **_GUIDE)
    labels = [f"{lag}, {cut:g}" for lag, cut in zip(cells.lag, cells.cut, strict=True)]
    ax.set_xticks(at, labels, rotation=90 if len(cells) > 4 else 0, fontsize="small")
    ax.set(yscale="log", xlim=(-0.8, len(cells) - 0.2), ylabel="q (contracts below 1)")
    for set_formatter in (ax.yaxis.set_major_formatter, ax.yaxis.set_minor_formatter):
        set_formatter(LogFormatter())
    ax.set_xlabel("Lag in repetitions, share of blocks cut")


def _heat_map(ax: Axes, grid: pd.DataFrame, label: str) -> None:
    image = ax.imshow(
        grid.to_numpy(float), vmin=0, vmax=1, aspect="auto", cmap="cividis", interpolation="none"
    )
    ax.figure.colorbar(image, ax=ax, label=label)
    for set_ticks, names in (ax.set_xticks, grid.columns), (ax.set_yticks, grid.index):
        step = -(-len(names) // 16)
        set_ticks(range(0, len(names), step), [str(name) for name in names[::step]], fontsize="small")


@_figure
def probe_map(sweep: pd.DataFrame, ax: Axes) -> None:
    """From `probe_sweep`."""
    rows = sweep.assign(probe=sweep.arm + ", " + sweep.window)
    _heat_map(ax, rows.pivot_table("r2", "probe", "layer", sort=False), "Held-out R² (0 if negative)")
    ax.set_xlabel("Layer")


@_figure
def flatness_against_error(takes: pd.DataFrame, ax: Axes) -> None:
    """From `flatness_takes`."""
    for name, family in ARMS.items():
        rows = takes[takes.family == family]
        centred = rows.largest_share - rows.groupby("k").largest_share.transform("mean")
        ax.scatter(centred, 100 * rows.error, s=14, alpha=0.6, linewidths=0, label=name, **STYLES[name])
    ax.axhline(0, **_GUIDE)
    ax.set(
        xlabel="Flatness (minus the largest share), centred at each k",
        ylabel="Count error (% of k)",
    )


@_figure
def head_map(heads: pd.DataFrame, ax: Axes) -> None:
    """From `pointing_heads`."""
    _heat_map(ax, heads.pivot_table("repeated_hit_rate", "layer", "head"), "Share of copies pointed at")
    ax.set(xlabel="Head", ylabel="Layer")


@_figure
def period_ladder(ladder: pd.DataFrame, ax: Axes) -> None:
    """From `period`."""
    rows = ladder[ladder.counts == ladder.counts.iloc[-1]]
    periods = rows.period.astype(str)
    ax.plot(periods, rows.rate, **STYLES["control"])
    ax.vlines(periods, rows.pooled_low, rows.pooled_high, color=STYLES["control"]["color"])
    ax.set(xlabel=f"Period ({rows.counts.iloc[0]})", ylabel="Takes counted exactly (%)", ylim=(-3, 103))


@_figure
def patch_shifts(cells: pd.DataFrame, ax: Axes) -> None:
    """From `patching`."""
    labels = [f"{kind}, layer {layer}" for kind, layer in zip(cells.kind, cells.layer, strict=True)]
    ax.plot(cells["shift"], labels, linestyle="", **STYLES["repeated"])
    ax.hlines(labels, cells.low, cells.high, color=STYLES["repeated"]["color"])
    ax.axvline(0, **_GUIDE)
    ax.invert_yaxis()
    ax.set_xlabel("Shift in ln(1 + count); cross-k is toward the donor")


def as_svg(ax: Axes) -> str:
    """The same table always gives the same bytes."""
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "mechinterp"}):
        ax.figure.savefig(buffer, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return buffer.getvalue()
