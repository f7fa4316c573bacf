"""A run's takes for the report's browser. Each picture is drawn once and kept."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import pandas as pd

from mechinterp.analysis.attention import unit_columns
from mechinterp.judge.labels import outcomes
from mechinterp.method import DEFAULT
from mechinterp.progress import progress
from mechinterp.report.pictures import attention_png, spectrogram_png
from mechinterp.report.style import ARM_STYLES
from mechinterp.runs.run import Run
from mechinterp.stimuli import CONTROL, REPEATED, Item, set_called
from mechinterp.store.audio import read_clip
from mechinterp.store.states import States, TakeStates

_ARMS = {REPEATED: "repeated", CONTROL: "control", "sentence_rep": "repeated sentence"}
_OUTCOMES = {
    "correct": "exact",
    "empty": "empty or noise",
    "degenerate": "empty or noise",
    "loop": "out of budget",
    "overcount": "too many",
    "undercount": "too few",
    "miscount": "wrong words or order",
}


def _outcomes(takes: pd.DataFrame) -> pd.Series:
    """By `count` and `exact` alone, also where the paper's labels read the duration."""
    return pd.Series(outcomes(takes, DEFAULT), takes.index).map(_OUTCOMES)


def _twins(takes: pd.DataFrame) -> list[str | None]:
    """The other arm's take with the same carrier, k, seed and condition: from the same set, if it has one."""
    by_cell: dict[tuple, dict[str, str]] = {}
    for take in takes.itertuples():
        by_cell.setdefault((take.family, take.template, take.k, take.seed, take.condition), {}).setdefault(
            take.set, take.take_id
        )
    twins = []
    for take in takes.itertuples():
        other = {REPEATED: CONTROL, CONTROL: REPEATED}.get(take.family)
        found = by_cell.get((other, take.template, take.k, take.seed, take.condition), {})
        twins.append(found.get(take.set) or found.get("core"))
    return twins


def _picture(run: Run, name: str, draw: Callable[[], bytes]) -> str:
    if not (run.path / (name := f"figures/takes/{name}.png")).exists():
        run.folder.write_file(name, draw(), durable=False)
    return quote(name)


def _sound(run: Run, take_id: str, clip_key: str) -> dict[str, Any]:
    if not run.speaks or not (clip := run.folder.clip(take_id)).exists():
        return {}
    drawn = _picture(run, f"{take_id}.{clip_key}", lambda: spectrogram_png(*read_clip(clip)))
    return {"audio": quote(f"audio/{clip.name}"), "spectrogram": drawn}


def _attention(run: Run, stored: TakeStates, key: str, item: Item, layer: int, head: int) -> dict[str, Any]:
    spans = stored.text_spans
    if not len(stored.frames) or not len(spans):
        return {}
    drawn = _picture(
        run, f"{stored.id}.{key}.{layer}.{head}", lambda: attention_png(stored.attention_at(layer)[head])
    )
    columns = unit_columns(item.text, item.units, spans)
    units = (
        [round(column / len(spans), 4) for column in (int(columns[0]), int(columns[-1]) + 1)]
        if len(columns)
        else None
    )
    return {"attention": drawn, "head": f"head {head} of layer {layer}", "units": units}


def browsable_takes(run: Run) -> list[dict[str, Any]]:
    """Those that have been judged, repeated ones first."""
    if (takes := run.scored(finished_only=True)).empty:
        return []
    takes = takes.assign(outcome=_outcomes(takes), twin=pd.Series(_twins(takes), takes.index, object))
    takes = takes.sort_values("family", key=lambda family: family != REPEATED, kind="stable")
    copies = {
        take_id: rows[["start_s", "end_s"]].to_numpy().tolist()
        for take_id, rows in run.copies.dropna().groupby("take_id")
    }
    pointer, listed = run.stored_results().current_summary().get("pointing", {}), []
    made, heard = run.made(), run.heard()
    with (
        run.open_states() if "head" in pointer else States([]) as states,
        progress("Drawing takes", len(takes)) as advance,
    ):
        for take in takes.to_dict("records"):
            item, take_id = run.items[take["item_id"]], take["take_id"]
            never_cycled = item.family == CONTROL and set_called(item.set).extends_core
            arm = "never-cycled control" if never_cycled else _ARMS.get(item.family, item.family)
            listed.append(
                {
                    key: take[key]
                    for key in (
                        "k",
                        "expected",
                        "count",
                        "outcome",
                        "text",
                        "transcript",
                        "twin",
                        "repair",
                        "gave_up",
                    )
                }
                | {"id": take_id, "arm": arm, "colour": ARM_STYLES.get(arm, {}).get("color", "#555555")}
                | {"condition": take["condition"] or "none", "copies": copies.get(take_id, [])}
                | ({"before": run.requests[take_id].plain.id} if take["repair"] else {})
                | ({"seconds": take["duration_s"]} if run.speaks else {})
                | _sound(run, take_id, (heard[take_id].clip or "0")[:8])
                | (
                    _attention(
                        run,
                        states[take_id],
                        (made[take_id].key or "0")[:8],
                        item,
                        pointer["layer"],
                        pointer["head"],
                    )
                    if take_id in states
                    else {}
                )
            )
            advance(1)
    return listed
