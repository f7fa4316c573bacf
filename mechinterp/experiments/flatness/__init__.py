"""Attention over the counted words: how flat it is, and which heads point at the one being spoken."""

from collections.abc import Mapping

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import ARMS
from mechinterp.experiments.flatness.correlation import correlations, flatness_analysis
from mechinterp.experiments.flatness.pointing import pointing
from mechinterp.method import Method
from mechinterp.report.sections import Plot, Section, having
from mechinterp.report.style import ARM_STYLES, GUIDE, Axes, figure, heat_map
from mechinterp.report.wording import headline
from mechinterp.runs.experiment import Experiment
from mechinterp.runs.workspace import Workspace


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
    heat_map(ax, heads.pivot_table("repeated_hit_rate", "layer", "head"), "Share of copies pointed at")
    ax.set(xlabel="Head", ylabel="Layer")


def _run(work: Workspace) -> Result:
    result = Result()
    result.add("flatness", flatness_analysis(work.flagged, work.states, work.items, work.method))
    result.add("pointing", pointing(work.flagged, work.states, work.items, work.copies))
    return result


def _pool(runs: Mapping[str, Result], method: Method) -> Result:
    takes = [
        x.tables["flatness_takes"].assign(model=name)
        for name, x in runs.items()
        if "flatness_takes" in x.tables
    ]
    return correlations(pd.concat(takes, ignore_index=True), method) if takes else Result()


_SCATTER = Plot(
    flatness_against_error,
    "flatness_takes",
    "One point a take, k ≥ 6. Flatness is minus the largest share of attention that one copy gets. The error "
    "is drawn with its sign; the default method's verdict is on its size.",
)
_HEADS = Plot(
    head_map,
    "pointing_heads",
    "How often each head points at the right copy in exact takes.",
    having("repeated_hit_rate"),
)
_SECTIONS = (
    Section(
        "flatness",
        "Attention flatness",
        "A correlation does not say whether flat attention causes errors or follows them.",
        ("flatness", "flatness_heads"),
        (_SCATTER,),
        headline("r", "r"),
    ),
    Section(
        "pointing",
        "Pointing heads",
        "A head that follows the count need not control it.",
        ("pointing_heads", "pointing_slips"),
        (_HEADS,),
    ),
)
FLATNESS = Experiment(_run, _SECTIONS, default=True, needs_states=True, pool=_pool)
