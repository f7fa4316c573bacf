"""Heads that point at the word being spoken, and where the pointer slips in a miscounted take.

A head that follows the count need not control it; only an edit can show that.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float

from mechinterp.analysis.attention import unit_columns
from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import ARMS, word_arms
from mechinterp.analysis.stored import Store, Stored, captured
from mechinterp.method import DEFAULT
from mechinterp.stimuli import REPEATED, Item

_LEADS = (0, 1, -1)  # a head may look at the word being spoken, the next one or the last one
_MIN_TAKES = 3
_MIN_HIT_RATE = 0.5


def pointers(stored: Stored, layer: int, item: Item, copies: pd.DataFrame) -> Float[np.ndarray, "head copy"]:
    """The unit, from 1, that each head attends to most while each copy is spoken.

    The word before the units is 0 and the word after them k + 1. NaN if they cannot be found.
    """
    attention = stored.attention_at(layer)
    columns = unit_columns(item.text, item.units, stored.text_spans)
    if len(columns) < item.k or not np.isfinite(attention).all():
        return np.full((len(attention), len(copies)), np.nan)
    # Each unit owns the columns up to the next one; the last is as wide as the one before it.
    edges = [
        columns[0] - 1,
        *columns,
        2 * columns[-1] - columns[-2],
        2 * columns[-1] - columns[-2] + 1,
    ]
    before = np.pad(attention.cumsum(-1), ((0, 0), (0, 0), (1, 0)))
    mass = np.diff(before[:, :, np.clip(edges, 0, attention.shape[-1])])
    last = attention.shape[1] - 1
    spans = zip(copies.first_frame.clip(upper=last), copies.last_frame, strict=True)
    return np.stack([mass[:, start : end + 1].mean(1).argmax(-1) for start, end in spans], 1).astype(float)


def rank_heads(
    exact: pd.DataFrame, store: Store, items: Mapping[str, Item], copies: Mapping[str, pd.DataFrame]
) -> pd.DataFrame:
    """Heads by how often they point at the right unit in exact takes, best on repeated text first."""
    rows = []
    for take in exact.itertuples():
        stored, spoken = store[take.take_id], copies[take.take_id]
        for layer in stored.attention_layers:
            offsets = pointers(stored, layer, items[take.item_id], spoken) - spoken["copy"].to_numpy()
            for lead in _LEADS:
                hits = (offsets == lead).mean(1)
                rows += [(layer, head, lead, take.family, rate) for head, rate in enumerate(hits)]
    table = pd.DataFrame(rows, columns=["layer", "head", "lead", "family", "hit_rate"])
    table = table.pivot_table("hit_rate", ["layer", "head", "lead"], "family").reindex(
        columns=list(ARMS.values())
    )
    table = table.set_axis([f"{arm}_hit_rate" for arm in ARMS], axis=1).reset_index()
    best_first = table.sort_values("repeated_hit_rate", ascending=False, kind="stable")
    return best_first.drop_duplicates(["layer", "head"]).reset_index(drop=True)


def slips(pointer: Float[np.ndarray, " copy"]) -> list[tuple[int, str, int, int]]:
    """(copy, kind, from, to) wherever the pointer fails to advance by one unit."""
    return [
        (
            i + 2,
            "stall" if step == 0 else "skip" if step > 0 else "back",
            int(pointer[i]),
            int(pointer[i + 1]),
        )
        for i, step in enumerate(np.diff(pointer))
        if step != 1 and np.isfinite(step)
    ]


def pointing(takes: pd.DataFrame, store: Store, items: Mapping[str, Item], copies: pd.DataFrame) -> Result:
    """`copies` has a row for each unit heard: `take_id`, `copy`, `first_frame`, `last_frame`."""
    spoken = dict(iter(copies.groupby("take_id")))
    rows = word_arms(captured(takes, store, DEFAULT), min_k=4)
    rows = rows[rows.take_id.isin(spoken)]
    repeated = rows[rows.family == REPEATED]
    if repeated.exact.sum() < _MIN_TAKES or not store[rows.take_id.iloc[0]].attention_layers:
        return Result.missing(f"needs stored attention and word times for {_MIN_TAKES} exact repeated takes")
    heads = rank_heads(rows[rows.exact], store, items, spoken)
    layer, head, lead = (int(heads.loc[0, column]) for column in ("layer", "head", "lead"))
    summary = {"layer": layer, "head": head, "lead": lead, "hit_rate": heads.repeated_hit_rate[0]}
    if summary["hit_rate"] < _MIN_HIT_RATE:
        return Result(
            {"pointing_heads": heads},
            summary | {"verdict": "no stored head tracks the repeated word"},
        )

    events = []
    for take in repeated.itertuples():
        pointer = pointers(store[take.take_id], layer, items[take.item_id], spoken[take.take_id])[head]
        starts = spoken[take.take_id].first_frame.to_numpy()
        events += [(take.take_id, take.k, take.count, starts[slip[0] - 1], *slip) for slip in slips(pointer)]
    table = pd.DataFrame(
        events, columns=["take_id", "k", "count", "frame", "copy", "kind", "from_unit", "to_unit"]
    )
    # Long takes miscount more and have more chances to slip, so compare rates at equal k.
    rate = repeated.take_id.map(table.take_id.value_counts()).fillna(0) / repeated["count"].clip(lower=1)
    by_k = (
        (100 * rate)
        .groupby([repeated.k, repeated.exact])
        .mean()
        .unstack()
        .reindex(columns=[False, True])
        .dropna()
    )
    summary |= {"slips_per_100_miscounted": by_k[False].mean(), "slips_per_100_exact": by_k[True].mean()}
    verdict = f"head {head} of layer {layer} points at the right copy {summary['hit_rate']:.0%} of the time"
    if len(by_k):
        verdict += (
            f"; at equal k it slips {by_k[False].mean():.1f} times in 100 copies of miscounted takes, "
            f"and {by_k[True].mean():.1f} in exact ones"
        )
    return Result({"pointing_heads": heads, "pointing_slips": table}, summary | {"verdict": verdict})
