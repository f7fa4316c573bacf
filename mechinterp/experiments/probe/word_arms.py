"""Probes on repeated items and their controls: for the requested count k, and for the count so far."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from mechinterp.analysis.result import Result
from mechinterp.analysis.ridge_probe import ProbeResult, probe
from mechinterp.analysis.selection import ARMS, word_arms
from mechinterp.analysis.stored import Store, captured, states_at
from mechinterp.experiments.probe.scores import score_row, unit_length
from mechinterp.experiments.rank import MIN_FRAMES
from mechinterp.method import DEFAULT, Method

WINDOWS = ("early", "middle", "late", "whole")
_MIN_EARLY_R2 = 0.05
_RUNNING_ROWS = 480  # copies sampled in each arm
_RUNNING_MIN_K = 6


def window_means(hidden: Float[np.ndarray, "frame width"]) -> Float[np.ndarray, "window width"]:
    """The mean state in each of `WINDOWS`, scaled to unit length."""
    size = max(4, len(hidden) // 3)
    middle = (len(hidden) - size) // 2
    parts = hidden[:size], hidden[middle : middle + size], hidden[-size:], hidden
    return unit_length(np.stack([part.mean(0, dtype=np.float64) for part in parts])).astype(np.float32)


def _item_means(takes: pd.DataFrame, store: Store, method: Method) -> tuple[pd.DataFrame, np.ndarray]:
    """One row an item, since its takes are not independent; and [item, window, layer, width]."""
    items, means = [], []
    for _, rows in takes.groupby("item_id"):
        each = [
            np.stack([window_means(states_at(store[t], x, method)) for x in store[t].layers], 1)
            for t in rows.take_id
        ]
        if finite := [mean for mean in each if np.isfinite(mean).all()]:
            means.append(np.mean(finite, 0))
            items.append((rows.template.iloc[0], rows.k.iloc[0], rows.frames.mean()))
    return pd.DataFrame(items, columns=["template", "k", "frames"]), np.array(means)


def _probe_k(items: pd.DataFrame, means: np.ndarray, window: str, method: Method) -> ProbeResult:
    if items.empty:
        return ProbeResult(reason=f"no usable take has {MIN_FRAMES} frames")
    features = means[:, WINDOWS.index(window)]
    return probe(features, np.log2(items.k.astype(float)), items.template, items.frames.astype(float), method)


def running_count(takes: pd.DataFrame, store: Store, copies: pd.DataFrame) -> ProbeResult:
    """Read the number of copies spoken so far from the state at the end of a copy.

    The baseline knows k as well as the time, since the states do, and pace can depend on k.
    """
    rows = copies.merge(takes[["take_id", "template", "k", "frames"]])
    rows = rows[rows.last_frame < rows.frames]
    if rows.empty:
        return ProbeResult(reason="needs the judge's word times")
    rows = rows.sample(min(len(rows), _RUNNING_ROWS), random_state=0).sort_values("take_id")
    features = np.concatenate(
        [
            np.stack([store[t].hidden_at(x)[part.last_frame.to_numpy()] for x in store[t].layers], 1)
            for t, part in rows.groupby("take_id")
        ]
    )
    finite = np.isfinite(features).all((1, 2))
    if not finite.any():
        return ProbeResult(reason="the states are not finite")
    rows = rows[finite]
    return probe(
        unit_length(features[finite]),
        rows["copy"],
        rows.template,
        np.column_stack([rows.last_frame + 1, rows.k]),
        permutations=199,
    )


def count_probes(takes: pd.DataFrame, store: Store, copies: pd.DataFrame, method: Method = DEFAULT) -> Result:
    """`copies` has a row for each unit heard: `take_id`, `copy` (from 1) and `last_frame`."""
    usable = captured(takes, store, method)
    usable = usable[usable.frames >= MIN_FRAMES]
    if usable.empty:
        return Result.missing(f"no captured take has {MIN_FRAMES} frames")
    layers = store[usable.take_id.iloc[0]].layers
    table, sweep, summary = [], [], {}
    for arm, family in ARMS.items():
        rows = usable[usable.family == family]
        items, means = _item_means(word_arms(rows, min_k=2), store, method)
        results = {window: _probe_k(items, means, window, method) for window in WINDOWS}
        for window, result in results.items():
            table.append({"arm": arm, "probe": window, **score_row(result, layers, method)})
            sweep += [(arm, window, *cell) for cell in zip(layers, result.r2_by_layer, strict=False)]
        if len(long := word_arms(rows, set_name="extension")):
            result = _probe_k(*_item_means(long, store, method), "late", method)
            table.append({"arm": arm, "probe": "past horizon", **score_row(result, layers, method)})
        running = running_count(word_arms(rows, _RUNNING_MIN_K), store, copies)
        table.append({"arm": arm, "probe": "running", **score_row(running, layers, DEFAULT, "time with k")})
        sweep += [(arm, "running", *cell) for cell in zip(layers, running.r2_by_layer, strict=False)]
        early, late = results["early"].r2, results["late"].r2
        summary[arm] = {
            "retention": late / early if early > _MIN_EARLY_R2 else np.nan,
            "late_minus_early": late - early,
        }
    shown = [
        row for row in table if row["arm"] == "repeated" and row["probe"] not in WINDOWS[:2] + WINDOWS[3:]
    ]
    verdict = "; ".join(f"{row['probe']}: {row['verdict']}" for row in shown)
    tables = {
        "probe": pd.DataFrame(table),
        "probe_sweep": pd.DataFrame(sweep, columns=["arm", "window", "layer", "r2"]),
    }
    return Result(tables, {**summary, "verdict": f"on repeated text, {verdict}"})
