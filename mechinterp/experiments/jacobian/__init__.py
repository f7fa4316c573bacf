"""The Jacobian from one repetition's frames to the next's, and q, its largest singular value."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mechinterp.analysis.across import across, by_checkpoint
from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import ARMS
from mechinterp.experiments.jacobian.measuring import measured_windows, pending_windows
from mechinterp.experiments.jacobian.verdict import jacobian_result
from mechinterp.method import Method
from mechinterp.report.sections import Plot, Section
from mechinterp.report.style import ARM_STYLES, GUIDE, Axes, figure, one_row_each
from mechinterp.report.wording import headline
from mechinterp.runs.experiment import Experiment

_LAGS = {"half": "½ copy", "one": "1 copy", "two": "2 copies", "heard": "1 copy heard"}


@figure
def q_cells(cells: pd.DataFrame, ax: Axes) -> None:
    """From `jacobian`."""
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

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


def _pool(runs: Mapping[str, Result], method: Method) -> Result:
    table = by_checkpoint(runs, "jacobian", repeated_q="repeated", repeated_q_low="low", control_q="control")
    summary = across(np.log(table.repeated_q / table.control_q), method, "q is higher on repeated text")
    return Result({"inside": table}, {"q": summary})


_LIMIT = "q above 1 refutes one-step contraction. It does not show instability."
_CELLS = Plot(
    q_cells,
    "jacobian",
    "The largest singular value of the map from one stretch of speech to the next, with 95% intervals for "
    "repeated text.",
)
_SECTIONS = (
    Section(
        "jacobian",
        "Per-repetition Jacobian",
        _LIMIT,
        ("jacobian",),
        (_CELLS,),
        headline("repeated", "q on repeated text"),
        {"not_converged": "Windows whose singular values did not converge"},
    ),
    Section("q", "q across checkpoints", _LIMIT, detail=headline("mean", "mean log ratio")),
)
JACOBIAN = Experiment(
    lambda work: jacobian_result(measured_windows(work), work.method),
    _SECTIONS,
    default=True,
    needs_frames=True,
    rests_on=("q_cells", "q_windows"),
    share=measured_windows,
    lacks=lambda work: len(pending_windows(work)) > 0,
    pool=_pool,
)
