"""Does writing the count coordinate move the count? Rank-1 patching, with a positive control."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.experiments.patching.settings import Patching
from mechinterp.experiments.patching.site import Site
from mechinterp.report.sections import Plot, Section
from mechinterp.report.style import ARM_STYLES, GUIDE, Axes, figure, log_ticks, one_row_each, other_style
from mechinterp.report.terminal import table_text
from mechinterp.report.wording import cell, estimate, is_missing
from mechinterp.runs.experiment import Experiment
from mechinterp.runs.run import Run
from mechinterp.runs.workspace import Workspace, perform_alone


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


def _with_bounds(cells: pd.DataFrame, result: Result) -> pd.DataFrame:
    """The equivalence test, from shares of a full transfer to the units of a shift."""
    summary = result.summary["patching"]
    transfer, bound, limit = np.array(
        [summary["full_transfer"]["value"], summary["bound"], summary.get("bound_limit")], float
    )
    return cells.assign(margin=limit * transfer if transfer > 0 else np.nan, bound=bound * transfer)


def _site_in_words(summary: Mapping[str, Any]) -> str:
    if "site" not in summary:  # results from before there was a choice
        return ""
    origin = ", the site that mechinterp explain found" * (summary["site_from"] == "explain")
    return f" at {Site.of(summary['site']).in_words()}{origin}"


def _detail(summary: Mapping[str, Any]) -> str:
    parts = [f"{_site_in_words(summary)}. The positive control is {summary['positive_control']['verdict']}"]
    if not is_missing(summary["bound"]):
        moved = estimate(summary["share_of_transfer"], "mean")
        parts.append(
            f"the count moved by {moved} of a full transfer, with a 90% bound of {cell(summary['bound'])}"
        )
    if (ceiling := summary.get("ceiling")) and not is_missing(ceiling["mean"]):
        beside = (
            "" if is_missing(ceiling["bound"]) else f", against which the bound is {cell(ceiling['bound'])}"
        )
        parts.append(f"the whole state, its ceiling, moved it by {estimate(ceiling, 'mean')}{beside}")
    if summary["exploratory"]:
        parts.append(f"this result is exploratory, since {', '.join(summary['exploratory_because'])}")
    return "; ".join(parts)


def patching_text(result: Result) -> str:
    cells = result.tables["patching"].loc[:, :"share_high"].drop(columns="destroyed")
    finding = f"Patching: {_SECTION.finding(result.summary)}"
    return "\n\n".join([table_text(result.tables["patching_doses"]), table_text(cells), finding])


def _check(work: Workspace) -> None:
    from mechinterp.experiments.patching.placing import placing_of  # with torch

    if work.has_frames:
        placing_of(cast(Any, work.model), work.study.table("patching"))


def _run(work: Workspace) -> Result:
    from mechinterp.experiments.patching.procedure import patch_and_judge  # with torch

    return patch_and_judge(work)


def patch_counts(run: Run) -> Result:
    """The whole experiment, by the run's patching settings. Its results also go into the run folder."""
    return perform_alone(run, "patching")


_SHIFTS = Plot(
    patch_shifts,
    "patching",
    "The mean shift under each donor, with 95% intervals; for cross-k and its ceiling, the whole state, "
    "positive is toward the donor's count. A null needs the band inside the dashed lines.",
    _with_bounds,
)
_DOSES = Plot(
    dose_response,
    "patching_doses",
    "The positive control. The effect is the share of the donor's words gained for the carrier, and the "
    "shift in ln(1 + count) for the others.",
)
_SECTION = Section(
    "patching",
    "Patching",
    "A null covers only the directions and the site that were patched, and a control is live only there.",
    ("patching", "patching_doses"),
    (_SHIFTS, _DOSES),
    _detail,
    {
        "donor_short": "Patched runs whose donor ended inside the window",
        "cut_short": "Patched runs that ended inside the window",
    },
)
PATCHING = Experiment(
    _run,
    (_SECTION,),
    needs_frames=True,
    apart=True,
    settings=Patching,
    rests_on=("budget_s",),
    fixes=lambda settings: {"thresholds": settings.thresholds.model_dump()},
    check=_check,
)
