"""What carries the count? The heads that read the text, and a clock tested against a counter."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.experiments.circuit.verdict import CLOCK, COUNTER, NOT_FOUND, POSITIONS, blocks_named
from mechinterp.report.sections import Plot, Section
from mechinterp.report.style import GUIDE, Axes, figure, heat_map, other_style
from mechinterp.report.terminal import table_text
from mechinterp.report.wording import estimate
from mechinterp.runs.experiment import Experiment
from mechinterp.runs.run import Run
from mechinterp.runs.workspace import Workspace, perform_alone

_MOST_NAMED = 8  # heads
_MEANINGS = {
    "keeps time": "the model leaves a run when its time is up, so the count is right only while its pace is",
    "keeps a counter": "the model holds in its state how many copies are left, and leaves a run by that",
    "mixed": "the model leaves a run partly by the time that has passed, and partly by a count in its state",
    NOT_FOUND: "neither moving a clock nor moving a counter changed the count as asked",
}


@figure
def reading_map(heads: pd.DataFrame, ax: Axes) -> None:
    """From `circuit_heads`."""
    heat_map(ax, heads.pivot_table("moving_attention", "head", "layer"), "Attention that moves over the text")
    ax.images[0].set_clim(0, heads.moving_attention.max())
    reading = heads[heads.reads]
    ax.plot(
        reading.layer, reading["head"], "o", color="white", markeredgecolor="black", label="reads the text"
    )
    ax.set(xlabel="Block", ylabel="Head")


@figure
def asked_against_got(turns: pd.DataFrame, ax: Axes) -> None:
    """From `circuit`."""
    ends = [turns.asked.min(), turns.asked.max()]
    ax.plot(ends, ends, label="as asked", **GUIDE)
    for number, (mechanism, rows) in enumerate(turns.groupby("mechanism")):
        ax.plot(rows.asked, rows.got, label=f"by the {mechanism}", **(style := other_style(number)))
        ax.vlines(rows.asked, rows.low, rows.high, color=style["color"])
    ax.set(
        xlabel="Extra copies asked for",
        ylabel="Extra copies got",
        xticks=range(int(ends[0]), int(ends[1]) + 1),
    )


def _detail(summary: Mapping[str, Any]) -> str:
    if CLOCK not in summary:
        return ""
    clock, counter = summary[CLOCK], summary[COUNTER]
    where = "" if clock["moves"] == POSITIONS else f" in {blocks_named(clock['layers'])}"
    text = (
        f": {_MEANINGS[summary['verdict']]}. For each extra copy asked, moving its clock "
        f"({clock['moves']}{where}) gave {estimate(clock, 'share')} copies"
    )
    if counter:
        what = f"{counter['moves']}, in {blocks_named(counter['layers'])}"
        text += f", and moving its likeliest counter ({what}) gave {estimate(counter, 'share')}"
    heads = [f"{layer}.{head}" for layer, head in summary["reading_heads"]]
    if len(heads) > _MOST_NAMED:
        text += f". It reads the text with {len(heads)} heads together"
    elif heads:
        text += f". It reads the text with head{'s' * (len(heads) > 1)} {', '.join(heads)} (block.head)"
    return text


def circuit_text(result: Result) -> str:
    turns = [table_text(x.drop(columns="reason")) for name, x in result.tables.items() if name == "circuit"]
    return "\n\n".join([*turns, f"{_SECTION.title}: {_SECTION.finding(result.summary)}"])


def _run(work: Workspace) -> Result:
    from mechinterp.experiments.circuit.procedure import find_mechanism  # with torch

    return find_mechanism(work)


def explain(run: Run | str | Path) -> Result:
    """Find what carries the count in a judged run's model. The results also go into the run folder."""
    return perform_alone(run, "circuit")


_HEADS = Plot(
    reading_map,
    "circuit_heads",
    "How much of each head's attention follows the text as it is spoken. The marked heads read it: cutting "
    "them off from the text, together, costs at least 90% of what cutting off every head does.",
)
_TURNS = Plot(
    asked_against_got,
    "circuit",
    "Free generation on sentences that were not searched, against unedited takes with the same noise, with "
    "95% intervals. A mechanism that carries the whole count lies on the dashed line.",
)
_SECTION = Section(
    "circuit",
    "What carries the count",
    "A counter is looked for as one direction in one block's state. One held in another way is missed.",
    ("circuit", "circuit_search"),
    (_TURNS, _HEADS),
    _detail,
    {
        "broken": "Takes that looped or broke when the count was moved",
        "broken_baselines": "Unedited takes that looped or broke, so that no count could be moved in them",
    },
)
CIRCUIT = Experiment(_run, (_SECTION,), needs_frames=True, apart=True, rests_on=("budget_s",))
