"""Figures of what the judge counted."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mechinterp.analysis.horizon import fitted_counts
from mechinterp.analysis.selection import baseline, main_set
from mechinterp.report.style import ARM_STYLES, GUIDE, figure, log_ticks, other_style
from mechinterp.stimuli import CONTROL, REPEATED

K_LABEL, _EXACT_LABEL = "Requested count k", "Takes counted exactly (%)"


def _ladders(rates: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rows = baseline(rates).sort_values("k")
    main = rows["set"] == main_set(rows)
    ladders = {
        "repeated": rows[(main | (rows["set"] == "extension")) & (rows.family == REPEATED)],
        "control": rows[main & (rows.family == CONTROL)],
        "never-cycled control": rows[
            rows["set"].isin(["never-cycled", "extension"]) & (rows.family == CONTROL)
        ],
        "repeated sentence": rows[main & (rows.family == "sentence_rep")],
    }
    return {name: ladder for name, ladder in ladders.items() if len(ladder)}


def ladder_rows(rates: pd.DataFrame) -> pd.DataFrame:
    """The rows of `behavior` that its figures draw."""
    return pd.concat([rates[:0], *_ladders(rates).values()])


@figure
def exact_by_k(rates: pd.DataFrame, ax: Axes) -> None:
    """From `behavior`."""
    for name, rows in _ladders(rates).items():
        ax.plot(rows.k, 100 * rows.rate, label=name, **ARM_STYLES[name])
        ax.fill_between(
            rows.k, 100 * rows.low, 100 * rows.high, color=ARM_STYLES[name]["color"], alpha=0.12, linewidth=0
        )
    log_ticks(ax, ladder_rows(rates).k, K_LABEL)
    ax.set(ylabel=_EXACT_LABEL, ylim=(-3, 103))


@figure
def count_by_k(rates: pd.DataFrame, ax: Axes) -> None:
    """From `behavior`. Merged with `horizon`, it also shows each arm's best fit."""
    for name, rows in _ladders(rates).items():
        fit = rows.iloc[0]
        k = np.linspace(0, rows.k[rows["set"] == fit["set"]].max(), 60)
        curve = fitted_counts(fit, k) if name in ("repeated", "control") else None
        label = name if curve is None else f"{name}: {fit['verdict']}"
        ax.plot(
            rows.k, rows.median_count, label=label, linestyle="-" if curve is None else "", **ARM_STYLES[name]
        )
        if curve is not None:
            ax.plot(k, curve, color=ARM_STYLES[name]["color"])
    ax.axline((0, 0), slope=1, label="as requested", **GUIDE)
    ax.locator_params(integer=True)
    ax.set(xlabel=K_LABEL, ylabel="Median count heard")


@figure
def period_ladder(ladder: pd.DataFrame, ax: Axes) -> None:
    """From `period`."""
    rows = ladder[ladder.counts == ladder.counts.iloc[-1]]
    periods = rows.period.astype(str)
    ax.plot(periods, rows.rate, color=GUIDE["color"], linewidth=0.8)
    for period, row in zip(periods, rows.itertuples(), strict=True):
        arm = {"1": "repeated", "k": "never-cycled control"}.get(period, "control")
        first = arm not in ax.get_legend_handles_labels()[1]
        ax.plot([period], [row.rate], linestyle="", label=arm if first else None, **ARM_STYLES[arm])
        ax.vlines(period, row.pooled_low, row.pooled_high, color=ARM_STYLES[arm]["color"])
    counts = rows.counts.iloc[0]
    ax.set(
        xlabel=f"Distinct words in the cycle ({'every k' if counts == 'all' else counts})",
        ylabel=_EXACT_LABEL,
        ylim=(-3, 103),
    )


@figure
def judge_audit(trials: pd.DataFrame, ax: Axes) -> None:
    """From an audit's `trials`."""
    for number, (column, name) in enumerate(
        {"count": "the judge's count", "count_a": "matches in its transcript"}.items()
    ):
        ratios = (trials[column] / trials["true"]).groupby(trials["true"])
        style = other_style(number)
        ax.plot(ratios.mean(), label=name, **style)
        low, high = ratios.quantile(0.1), ratios.quantile(0.9)
        ax.fill_between(low.index, low, high, color=style["color"], alpha=0.15, linewidth=0)
    ax.axhline(1, **GUIDE)
    log_ticks(ax, trials["true"], "Copies in the audio")
    ax.set(ylabel="Counted ÷ true", ylim=(-0.03, max(1.1, ax.get_ylim()[1])))
