"""Is the count in the states? Linear probes, against what length alone would tell."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mechinterp.analysis.across import across, by_checkpoint
from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import ARMS
from mechinterp.experiments.probe.fixed_length import SET, fixed_length_probes
from mechinterp.experiments.probe.word_arms import count_probes
from mechinterp.method import Method
from mechinterp.report.sections import Plot, Section, having
from mechinterp.report.style import Axes, figure, heat_map
from mechinterp.report.wording import headline
from mechinterp.runs.experiment import Experiment
from mechinterp.runs.workspace import Workspace


def _by_layer(rows: pd.DataFrame, ax: Axes) -> None:
    heat_map(ax, rows.pivot_table("r2", "probe", "layer", sort=False), "Held-out R² (0 if negative)")
    ax.set_xlabel("Layer")


@figure
def probe_map(sweep: pd.DataFrame, ax: Axes) -> None:
    """From `probe_sweep`."""
    _by_layer(sweep.assign(probe=sweep.arm + ", " + sweep.window), ax)


@figure
def fixed_length_map(sweep: pd.DataFrame, ax: Axes) -> None:
    """From `fixed_length_sweep`."""
    _by_layer(sweep, ax)


def _run(work: Workspace) -> Result:
    result, takes = Result(), work.flagged
    result.add("probe", count_probes(takes, work.states, work.copies, work.method))
    if (takes["set"] == SET).any():
        from mechinterp.experiments.text_states import text_states  # with torch

        model: Any = work.model
        made, blocks = (
            work.generated_takes(),
            [f"blocks.{x}.hook_resid_post" for x in work.plan.capture.layers],
        )

        def of_text(take_id: str) -> np.ndarray:
            return text_states(model, made[take_id].text, blocks, lambda: made[take_id])

        result.add("fixed_length", fixed_length_probes(takes, work.states, work.copies, of_text, work.method))
    return result


def _pool(runs: Mapping[str, Result], method: Method) -> Result:
    claims = {
        "retention": "controls retain more",
        "late_minus_early": "controls lose less R² from early to late",
    }
    table = by_checkpoint(runs, "probe", **{f"{arm}_{x}": f"{arm}.{x}" for x in claims for arm in ARMS})
    summary = {x: across(table[f"control_{x}"] - table[f"repeated_{x}"], method, claims[x]) for x in claims}
    return Result({"inside": table}, summary)


_LIMIT = "A count that can be read from the states need not be one that the model uses."
_MAP = Plot(
    probe_map,
    "probe_sweep",
    "Reading log k from a part of the take, or the running count from each copy, at each fixed layer. Under "
    "the default method the table's R² is another figure: it lets each training fold choose its own layer.",
    having("r2"),
)
_FIXED_MAP = Plot(
    fixed_length_map,
    "fixed_length_sweep",
    "Reading log k at each fixed layer, from texts that all have as many words in their slot. "
    "The text's states are those of the prompt, before any speech.",
    having("r2"),
)
_DIFFERENCE = headline("mean", "mean difference")
PROBE = Experiment(
    _run,
    (
        Section("probe", "Probes", _LIMIT, ("probe",), (_MAP,)),
        Section("fixed_length", "Probes at a fixed length", _LIMIT, ("fixed_length",), (_FIXED_MAP,)),
        Section("retention", "Retention across checkpoints", _LIMIT, detail=_DIFFERENCE),
        Section("late_minus_early", "Probes across checkpoints", _LIMIT, detail=_DIFFERENCE),
    ),
    default=True,
    needs_states=True,
    pool=_pool,
)
