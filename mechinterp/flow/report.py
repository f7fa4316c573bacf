"""How flow models' results are shown."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.report.reference import published
from mechinterp.report.sections import Plot, Section, having
from mechinterp.report.style import GUIDE, Axes, figure, log_ticks, one_row_each, other_style, plain
from mechinterp.report.terminal import result_text

_CREDIT = (
    "From “Depth through recurrence: Looped transformers for flow-matching TTS” (Ai, Han, Song and Yue), "
    "for full-size models trained on LibriTTS. They compare with yours only at that size, on those lists."
)
_WER_LABEL, _CALL_LABEL = "Word error rate (%)", "Block call"


def _models(table: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    for number, (model, rows) in enumerate(table.groupby("model", sort=False)):
        yield rows, other_style(number) | {"label": plain(model)}


@figure
def loss_curve(losses: pd.DataFrame, ax: Axes) -> None:
    """From a flow model's loss.csv."""
    ax.plot(losses["update"], losses.loss, color="black", linewidth=0.8)
    ax.set(xlabel="Update", ylabel="Flow-matching loss")


@figure
def wer_by_steps(scores: pd.DataFrame, ax: Axes) -> None:
    """From `flow_scores`."""
    sampled = scores[scores.steps.notna()].astype({"steps": float}).sort_values("steps", kind="stable")
    nudges = np.geomspace(0.93, 1.07, sampled.model.nunique() + 2)[1:-1]
    for nudge, (rows, style) in zip(nudges, _models(sampled), strict=True):
        ax.plot(nudge * rows.steps, rows.wer, **style)
        ax.vlines(nudge * rows.steps, rows.wer_low, rows.wer_high, color=style["color"], linewidth=0.8)
    if len(true := scores[scores.steps.isna()]):
        ax.axhline(true.wer.iloc[0], label="true features", **GUIDE)
    log_ticks(ax, sampled.steps, "Euler steps")
    ax.set(ylabel=_WER_LABEL, ylim=(0, None))


@figure
def relative_update(updates: pd.DataFrame, ax: Axes) -> None:
    """From `flow_updates`."""
    for rows, style in _models(updates):
        ax.plot(rows.groupby("call").relative_update.mean(), **style)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel=_CALL_LABEL, ylabel="‖update‖ ÷ ‖input‖", ylim=(0, None))


@figure
def visit_cosine(cosines: pd.DataFrame, ax: Axes) -> None:
    """From `flow_cosines`."""
    names = []
    for at, (rows, style) in enumerate(_models(cosines)):
        names.append(style["label"])
        by_block = rows.groupby("block").cosine.mean()
        ax.plot(
            by_block,
            [at] * len(by_block),
            "|",
            color=GUIDE["color"],
            markersize=7,
            label=None if at else "one block",
        )
        ax.plot([rows.cosine.mean()], [at], "o", color="black", label=None if at else "mean")
    ax.axvline(0, **GUIDE)
    one_row_each(ax, names)
    ax.set_xlabel("Cosine between visits")


@figure
def call_removal(removals: pd.DataFrame, ax: Axes) -> None:
    """From `flow_removal`."""
    for rows, style in _models(removals):
        ax.plot(rows.call, rows.change, **style)
        ax.vlines(rows.call, rows.low, rows.high, color=style["color"], linewidth=0.8)
    ax.axhline(0, **GUIDE)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel=f"{_CALL_LABEL} removed", ylabel="Rise in WER (points)")


SECTIONS = (
    Section(
        "flow_scores",
        "Scores",
        "The intervals cover the choice of utterances. They leave out the luck of training.",
        ("flow_scores", "flow_differences", "flow_resources"),
        (
            Plot(
                wer_by_steps,
                "flow_scores",
                "Mean word error rate, with 95% bootstrap intervals.",
                having("wer"),
            ),
        ),
    ),
    Section(
        "flow_updates",
        "Block calls",
        "A large update need not be an important one.",
        ("flow_summary",),
        (
            Plot(
                relative_update,
                "flow_updates",
                "Each call's update, averaged over flow times and both guidance branches.",
            ),
            Plot(visit_cosine, "flow_cosines", "How alike a block's updates are on its different visits."),
        ),
    ),
    Section(
        "flow_removal",
        "Call removal",
        "Removing a call from a trained network does not show what training without it would give.",
        ("flow_removal",),
        (Plot(call_removal, "flow_removal", "With 95% paired bootstrap intervals."),),
    ),
)


def flow_text(result: Result) -> str:
    if (pairs := result.tables.get("flow_differences")) is not None:  # the file has every pair
        result |= Result({"flow_differences": pairs[pairs.minus == pairs.minus.iloc[0]]})
    return result_text(
        result, SECTIONS, ("flow_scores", "flow_differences", "flow_resources", "flow_summary")
    )


def published_flow(layouts: Iterable[str]) -> tuple[pd.DataFrame, str]:
    table = published("flow")
    return table[table.layout.isin(set(layouts))], _CREDIT
