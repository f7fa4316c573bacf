"""Figures of flow models."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mechinterp.report.style import GUIDE, figure, log_ticks, one_row_each, other_style, plain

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
