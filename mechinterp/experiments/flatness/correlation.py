"""Does flatter attention over the units go with miscounting, among takes of the same k?

A correlation does not say which causes which: a take that miscounts also spends its frames
differently.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mechinterp.analysis import attention
from mechinterp.analysis.attention import MEASURES
from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import ARMS, baseline, counted, word_arms
from mechinterp.analysis.stored import Store, captured
from mechinterp.method import DEFAULT, Method
from mechinterp.stats.correlation import MIN_CELLS, MIN_ITEMS, fisher_interval, pooled_z
from mechinterp.stats.intervals import Estimate, jackknife
from mechinterp.stimuli import Item

_TOO_FEW = Estimate(reason=f"needs {MIN_CELLS} counts at which {MIN_ITEMS} takes differ in their error")


def measure_flatness(
    takes: pd.DataFrame, store: Store, items: Mapping[str, Item], method: Method
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Flatness of the deepest stored block's head average, and each head's largest share."""
    averaged, by_head = [], {}
    for take_id, item_id in zip(takes.take_id, takes.item_id, strict=True):
        stored, item = store[take_id], items[item_id]
        columns = attention.unit_columns(item.text, item.units, stored.text_spans)
        if len(columns) < 2:
            continue
        heads: dict[str, float] = {}
        for layer in sorted(stored.attention_layers):
            weights = stored.attention_at(layer)
            on_units = weights[:, :, columns]
            if not method.pooled_flatness:
                on_units = on_units[:, attention.first_frame_seeing(on_units) :]
            heads |= {f"{layer}.{h}": x for h, x in enumerate(attention.flatness(on_units)[:, 0])}
        located = attention.attention_boundaries(weights.mean(0), columns, item.k)[1]
        measures = dict(zip(MEASURES, attention.flatness(on_units.mean(0)), strict=True))
        averaged.append({"take_id": take_id, **measures, "boundary_method": located})
        by_head[take_id] = heads
    table = pd.DataFrame(averaged, columns=["take_id", *MEASURES, "boundary_method"])
    return table, pd.DataFrame.from_dict(by_head, orient="index")


def _with_cells(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(cell=rows.groupby(["model", "k"]).ngroup())


def _z(rows: pd.DataFrame, columns: list[str], error: str) -> tuple[np.ndarray, np.ndarray]:
    x = np.column_stack([rows[column].to_numpy(float) for column in columns])
    return pooled_z(x, rows[error].to_numpy(float), rows.cell.to_numpy())


def correlation(rows: pd.DataFrame, measure: str, error: str, method: Method) -> Estimate:
    """Pearson's r within (model, k) cells, pooled. Our interval allows for shared templates."""
    rows = _with_cells(rows.dropna(subset=measure))[[measure, error, "cell", "template"]]
    (z,), (weight,) = _z(rows, [measure], error)
    if np.isnan(z):
        return _TOO_FEW
    independent = fisher_interval(z, weight)
    if method.pooled_flatness:
        return independent.mapped(np.tanh)
    estimate = jackknife(rows, "template", lambda sample: _z(sample, [measure], error)[0][0])
    return estimate.covering(independent).mapped(np.tanh)


def correlations(table: pd.DataFrame, method: Method) -> Result:
    """From the per-take table of one checkpoint or of several."""
    table = table.assign(signed=table.error, absolute=table.error.abs())
    errors = ("signed",) if method.pooled_flatness else ("absolute", "signed")
    rows = [
        {"arm": arm, "measure": measure, "error": error}
        | correlation(table[table.family == family], measure, error, method).named("r")
        for arm, family in ARMS.items()
        for error in errors
        for measure in MEASURES
    ]
    estimate = correlation(table[table.family == ARMS["repeated"]], MEASURES[0], errors[0], method)
    verdict = "not estimated" if estimate.reason else "no link between flatness and error shown"
    if estimate.excludes_zero:
        verdict = (
            f"flatter attention goes with {'larger' if estimate.value > 0 else 'smaller'} {errors[0]} error"
        )
    return Result({"flatness": pd.DataFrame(rows)}, estimate.named("r") | {"verdict": verdict})


def held_out_head(rows: pd.DataFrame, heads: list[str]) -> Estimate:
    """r with absolute error when each template uses the head that the other templates favour."""

    def z_of_chosen(sample: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        x, y, cells, templates = (sample[name].to_numpy() for name in (heads, "absolute", "cell", "template"))
        # Heads differ in scale, so each is standardised within its k before they are mixed.
        within = pd.DataFrame(x).groupby(cells)
        scores = ((x - within.transform("mean")) / within.transform("std")).to_numpy()
        chosen = np.full(len(sample), np.nan)
        for held_out in (templates == template for template in np.unique(templates)):
            z = pooled_z(x[~held_out], y[~held_out], cells[~held_out])[0]
            if np.isfinite(z).any():
                chosen[held_out] = scores[held_out, np.nanargmax(z)]
        known = ~np.isnan(chosen)
        return pooled_z(chosen[known, None], y[known], cells[known])

    (z,), (weight,) = z_of_chosen(rows)
    if np.isnan(z):
        return _TOO_FEW
    estimate = jackknife(rows, "template", lambda sample: z_of_chosen(sample)[0][0])
    return estimate.covering(fisher_interval(z, weight)).mapped(np.tanh)


def flatness_analysis(
    takes: pd.DataFrame, store: Store, items: Mapping[str, Item], method: Method = DEFAULT
) -> Result:
    scored = word_arms(counted(baseline(takes), method))
    scored = scored.assign(error=scored["count"] / scored.k - 1)
    if method.pooled_flatness:  # attention from the first seed, but the error of all seeds
        scored["error"] = scored.groupby("item_id").error.transform("mean")
    rows = scored[scored.take_id.isin(captured(takes, store, method).take_id)]
    if rows.empty or not store[rows.take_id.iloc[0]].attention_layers:
        return Result.missing("no usable word take with k >= 6 has stored attention")
    averaged, by_head = measure_flatness(rows, store, items, method)
    table = rows[["take_id", "model", "family", "template", "k", "error"]].merge(averaged)
    result = correlations(table, method)
    result.tables["flatness_takes"] = table
    result.summary["not_measurable"] = len(rows) - int(table.entropy.notna().sum())

    repeated = table[table.family == ARMS["repeated"]].dropna(subset="entropy")
    if not method.pooled_flatness and len(repeated):
        heads = list(by_head.columns)
        repeated = _with_cells(repeated).assign(absolute=repeated.error.abs()).join(by_head, on="take_id")
        places = np.array([name.split(".") for name in heads], int)
        r = np.tanh(_z(repeated, heads, "absolute")[0])
        result.tables["flatness_heads"] = pd.DataFrame({"layer": places[:, 0], "head": places[:, 1], "r": r})
        result.summary["held_out_head"] = held_out_head(repeated, heads).named("r")
    return result
