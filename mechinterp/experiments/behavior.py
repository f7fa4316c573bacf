"""Does the model lose count? What the judge's counts alone can say."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mechinterp.analysis.behavior import behavior
from mechinterp.analysis.horizon import fitted_counts
from mechinterp.analysis.repair import PLAIN, repairs
from mechinterp.analysis.result import Result
from mechinterp.analysis.scoring_rules import judge_gaps
from mechinterp.analysis.selection import baseline, flagged, main_set
from mechinterp.report.sections import Plot, Section
from mechinterp.report.style import ARM_STYLES, GUIDE, K_LABEL, Axes, figure, log_ticks, other_style, plain
from mechinterp.report.wording import cell, estimate, is_missing
from mechinterp.runs.experiment import Experiment
from mechinterp.runs.workspace import Workspace
from mechinterp.stimuli import CONTROL, REPEATED, set_called

_EXACT_LABEL = "Takes counted exactly (%)"


def _ladders(rates: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rows = baseline(rates).sort_values("k")
    main = rows["set"] == main_set(rows)
    further = rows["set"].map(lambda name: set_called(name).extends_core).astype(bool)
    ladders = {
        "repeated": rows[(main | further) & (rows.family == REPEATED)],
        "control": rows[main & (rows.family == CONTROL)],
        "never-cycled control": rows[further & (rows.family == CONTROL)],
        "repeated sentence": rows[main & (rows.family == "sentence_rep")],
    }
    return {name: ladder for name, ladder in ladders.items() if len(ladder)}


def _ladder_rows(rates: pd.DataFrame) -> pd.DataFrame:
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
    log_ticks(ax, _ladder_rows(rates).k, K_LABEL)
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
def repair_by_k(rates: pd.DataFrame, ax: Axes) -> None:
    """From `repair_by_k`."""
    for number, (condition, rows) in enumerate(rates.groupby("condition", sort=False)):
        style = ARM_STYLES["repeated"] if condition == PLAIN else other_style(number + 2)
        ax.plot(rows.k, 100 * rows.rate, label=plain(condition), **style)
        ax.fill_between(
            rows.k, 100 * rows.low, 100 * rows.high, color=style["color"], alpha=0.12, linewidth=0
        )
    log_ticks(ax, rates.k, K_LABEL)
    ax.set(ylabel="Repeated takes exact (%)", ylim=(-3, 103))


def _with_fits(rates: pd.DataFrame, result: Result) -> pd.DataFrame:
    fits = result.tables.get("horizon", pd.DataFrame(columns=["model", "family"]))
    return _ladder_rows(rates).merge(
        fits.astype({"model": rates.model.dtype}), "left", on=["model", "family"]
    )


def _gap_in_words(summary: Mapping[str, Any]) -> str:
    if is_missing(summary["gap"]):
        return ""
    return (
        f". At k ≥ {summary['min_k']}, {summary['repeated_exact']} of {summary['repeated_n']} repeated takes "
        f"and {summary['control_exact']} of {summary['control_n']} controls were exact: a gap of "
        f"{estimate(summary, 'gap', ' points')}"
    )


def _periods_in_words(summary: Mapping[str, Any]) -> str:
    ratio = "" if is_missing(summary["deficit_ratio"]) else f" (D(2)/D(1) = {cell(summary['deficit_ratio'])})"
    return f"{ratio}; odd periods: {summary['odd_periods']}"


def _gaps_left_in_words(summary: Mapping[str, Any]) -> str:
    gaps = [estimate(x, "gap", " points") for x in summary.get("gaps", ()) if not is_missing(x["gap"])]
    return f". The gap left is {' and '.join(gaps)}" if gaps else ""


def _run(work: Workspace) -> Result:
    result = behavior(work.flagged, work.method)
    if (work.takes.repair != "").any():
        result.add("repair", repairs(work.flagged, work.method))
    if len(work.judges) > 1:
        by_judge = {
            label: flagged(work.scored(name), work.plan.deaf_to) for name, label in work.judges.items()
        }
        result.tables["judges"] = judge_gaps(by_judge, work.method)
    return result


COUNT_TABLES = ("exclusions", "rules", "k_star", "horizon", "behavior", "outcomes")
COUNT_PLOTS = (
    Plot(exact_by_k, "behavior", "Exact rate by k, with 95% Wilson intervals.", lambda t, _: _ladder_rows(t)),
    Plot(
        count_by_k,
        "behavior",
        "The count heard against the count asked for. A line beside points is the best of three fits: "
        "constant, proportional or soft horizon.",
        _with_fits,
    ),
)
UNPAIRED = {"unpaired_items": "Word items without their twin"}
_SECTIONS = (
    Section(
        "behavior",
        "Counting",
        "The count is the judge's. A judge that mishears one arm more than the other moves the gap; "
        "mechinterp audit measures that.",
        ("gaps", "judges", *COUNT_TABLES),
        COUNT_PLOTS,
        _gap_in_words,
        {"hit_cap": "Takes that ran out of budget", **UNPAIRED, "degenerate": "Empty or degenerate takes"},
    ),
    Section(
        "repair",
        "Repair",
        "A right count says nothing of how the take sounds. Listen to both.",
        ("repair", "repair_by_k"),
        (Plot(repair_by_k, "repair_by_k", "Repeated takes before and after, with 95% Wilson intervals."),),
        _gaps_left_in_words,
        {"gave_up": "Takes that a repair gave up, and its fallback made"},
        "Before and after, for the take that was furthest off as shipped.",
    ),
    Section(
        "extension",
        "Extension to k = 128",
        "The horizon curve cannot describe over-counting or decline.",
        ("extension",),
    ),
    Section(
        "period",
        "Period ladder",
        "A longer period also means fewer copies of each word; only shuffling separates the two.",
        ("period", "period_rules"),
        (Plot(period_ladder, "period", "Exact rate by period, with 95% Wilson intervals."),),
        _periods_in_words,
    ),
    Section(
        "shuffled",
        "Shuffled order",
        "Only period 4 can be interpreted; period 8 is a placebo.",
        ("shuffled",),
    ),
    Section("punctuation", "Punctuation", "Marks change the sound as well as the text.", ("punctuation",)),
    Section("decoding", "Conditions", "Each has a gap of its own, and is never pooled.", ("decoding",)),
)
BEHAVIOR = Experiment(_run, _SECTIONS, default=True)
