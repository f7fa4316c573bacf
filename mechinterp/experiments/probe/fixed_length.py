"""Probes for k on the `fixed-length` set, where length does not tell it.

Each reads one word, or words that are the same at every k. A mean over the slot would hold k copies of one
word, and so tell k in a model that only knows which word it is at.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from mechinterp.analysis.attention import unit_columns
from mechinterp.analysis.result import Result
from mechinterp.analysis.ridge_probe import ProbeResult, probe
from mechinterp.analysis.stored import Store, Stored, captured, states_at
from mechinterp.experiments.probe.scores import NOT_ESTIMATED, RECOVERS, score_row, unit_length
from mechinterp.method import DEFAULT, Method
from mechinterp.report.wording import cell
from mechinterp.stats.tests import holm
from mechinterp.stimuli.core import CARRIERS

SET = "fixed-length"
PROBES = ("text, last copy", "text, ending", "speech, opening", "speech, last copy", "speech, ending")
States = Float[np.ndarray, "layer position width"]


class Reading(NamedTuple):
    """What one probe is given of one take."""

    states: States
    length: int  # of the text or of the speech
    edge: int  # where the run's nearer end lies, from 1. With `length`, it is all that the baseline knows


def _readings(
    take: Any, stored: Stored, text: States, last_frame: int | None, method: Method
) -> Iterator[tuple[str, Reading]]:
    """`take` is a row of takes. The carrier's frames are estimated from its share of the characters."""
    speech = np.stack([states_at(stored, layer, method) for layer in stored.layers])
    carrier, tokens, frames = CARRIERS[take.template], text.shape[1], speech.shape[1]
    copies = unit_columns(take.text, [take.units] * take.k, stored.text_spans)
    if len(copies) < take.k or not frames:
        return
    first, last = copies[[0, -1]]
    in_ending = stored.text_spans[:, 1] > len(take.text) - len(carrier.suffix)
    opening, ending = (max(1, frames * len(x) // len(take.text)) for x in (carrier.prefix, carrier.suffix))
    yield "text, last copy", Reading(text[:, [last]], tokens, last + 1)
    yield "text, ending", Reading(text[:, in_ending], tokens, last + 1)
    yield "speech, opening", Reading(speech[:, :opening], frames, first + 1)
    yield "speech, ending", Reading(speech[:, -ending:], frames, last + 1)
    if last_frame is not None and last_frame < frames:
        yield "speech, last copy", Reading(speech[:, [last_frame]], frames, last_frame + 1)


def _probe(rows: list[dict[str, Any]], method: Method) -> ProbeResult:
    """An item's takes are averaged, since they are not independent."""
    if not rows:
        return ProbeResult(reason="no take has usable states there")
    items = pd.DataFrame(rows).groupby(["item_id", "template", "k"])
    features = np.stack([np.mean(list(each), 0) for _, each in items.features])
    sizes = items[["length", "edge"]].mean().reset_index()
    return probe(features, np.log2(sizes.k.astype(float)), sizes.template, sizes[["length", "edge"]], method)


def _summary(table: pd.DataFrame) -> dict[str, Any]:
    if (table.verdict == NOT_ESTIMATED).all():
        return Result.missing(table.reason.iloc[0]).summary
    found = table[table.verdict == RECOVERS]
    places = "; ".join(f"{row.probe} (R² {cell(row.r2)})" for row in found.itertuples())
    verdict = "no probe reads k better than length and position do"
    if places:
        verdict = f"the states hold k, beyond what length and position tell: {places}"
    return {"verdict": verdict, "recovered_at": list(found.probe)}


def fixed_length_probes(
    takes: pd.DataFrame,
    store: Store,
    copies: pd.DataFrame,
    text_states: Callable[[str], States],
    method: Method = DEFAULT,
) -> Result:
    """`text_states` gives a take's text tokens, by its id, at the stored layers."""
    usable = captured(takes[takes["set"] == SET], store, method)
    if usable.empty:
        return Result.missing(f"no usable take of the {SET} set has states")
    # In a miscounted take, the last copy is not the k-th.
    counted = copies[copies.take_id.isin(usable.take_id[usable.exact])]
    last_frames, rows = counted.groupby("take_id").last_frame.max().to_dict(), defaultdict(list)
    for take in usable.itertuples():
        text, about = text_states(take.take_id), {x: getattr(take, x) for x in ("item_id", "template", "k")}
        for name, x in _readings(take, store[take.take_id], text, last_frames.get(take.take_id), method):
            features = unit_length(x.states.mean(1, dtype=np.float64))
            rows[name].append(about | {"features": features, "length": x.length, "edge": x.edge})
    results = {name: _probe(rows[name], method) for name in PROBES}
    tested = {name: x.p_value for name, x in results.items() if not np.isnan(x.p_value)}
    for name, p_value in zip(tested, holm(list(tested.values())), strict=True):
        results[name] = replace(results[name], p_value=p_value)
    layers = store[usable.take_id.iloc[0]].layers
    table = pd.DataFrame(
        {"probe": name, "items": len(x.predictions), **score_row(x, layers, method, "length with position")}
        for name, x in results.items()
    )
    sweep = [(name, *at) for name, x in results.items() for at in zip(layers, x.r2_by_layer, strict=False)]
    tables = {
        "fixed_length": table,
        "fixed_length_sweep": pd.DataFrame(sweep, columns=["probe", "layer", "r2"]),
    }
    return Result(tables, _summary(table))
