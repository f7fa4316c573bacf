"""Can this kind of patch steer anything? Without a yes, a null says nothing about the count."""

from typing import Any

import pandas as pd
from rapidfuzz.distance import LCSseq

from mechinterp.analysis.result import Result
from mechinterp.experiments.patching.settings import Thresholds
from mechinterp.experiments.patching.shifts import centre, follows_donors, p_of_shift
from mechinterp.judge.normalise import word_error_rate, words_of
from mechinterp.method import Method
from mechinterp.stats.intervals import bootstrap_median
from mechinterp.stats.tests import holm

DIRECTIONS = ("carrier", "count", "random")
_MIN_CARRIER_ACCURACY = 0.9
_INERT_BELOW_DOSE = 4


def carrier_effect(row: Any, method: Method) -> float:
    """How far the patch moved the transcript toward the donor's text.

    The paper's measure also rises when speech is merely damaged, since the error against the
    receiver's text has more room to grow. Our default counts only the donor's words gained.
    """

    def closeness(transcript: str) -> float:
        if method.carrier_by_errors:
            return word_error_rate(transcript, row.text) - word_error_rate(transcript, row.donor_text)
        own = set(words_of(row.text))
        donors = [word for word in words_of(row.donor_text) if word not in own]
        return LCSseq.similarity(words_of(transcript), donors) / max(len(donors), 1)

    return closeness(row.transcript) - closeness(row.baseline_transcript)


def _disturbance(rows: pd.DataFrame) -> float:
    return pd.Series(map(word_error_rate, rows.transcript, rows.baseline_transcript), dtype=float).mean()


def dose_table(rows: pd.DataFrame, limits: Thresholds, method: Method) -> pd.DataFrame:
    rerolls, tables = rows[rows.kind == "re-roll"], []
    for direction in DIRECTIONS:
        table = []
        for dose, part in rows[rows.kind == direction].groupby("dose"):
            effect = part.signed
            if direction == "carrier":
                effect = pd.Series([carrier_effect(row, method) for row in part.itertuples()])
            agrees = centre(effect, method) > 0 and (direction == "carrier" or follows_donors(part, method))
            if method.medians:
                agrees = agrees and bootstrap_median(effect, 20_000, 0.90).excludes_zero
            disturbance, destroyed = _disturbance(part), part.destroyed.mean()
            table.append(
                {
                    "direction": direction,
                    "dose": dose,
                    "runs": len(part),
                    "effect": centre(effect, method),
                    "p_value": p_of_shift(effect, part.item_id, method),
                    "changed": part.changed.mean(),
                    "destroyed": destroyed,
                    "detectable": 0 < disturbance >= 2 * _disturbance(rerolls)
                    or destroyed >= rerolls.destroyed.mean() + 0.25,
                    "steers": agrees and destroyed <= limits.destroyed,
                }
            )
        if table:
            tested = pd.DataFrame(table).assign(p_value=lambda t: holm(t.p_value))
            tables.append(tested.assign(steers=tested.steers & (tested.p_value < limits.alpha)))
    return pd.concat(tables, ignore_index=True)


def positive_control(
    rows: pd.DataFrame,
    carrier_accuracy: float,
    self_patch_exact: bool,
    ceiling_steers: bool,
    limits: Thresholds,
    method: Method,
) -> Result:
    """`rows` come from `shifts.against_baseline`."""
    table = dose_table(rows, limits, method)
    steering = {name: set(table.dose[(table.direction == name) & table.steers]) for name in DIRECTIONS}
    if method.null_without_control:
        is_live = carrier_accuracy >= _MIN_CARRIER_ACCURACY and 1 in steering["carrier"] - steering["count"]
        live_doses = {1.0} if is_live else set()
    else:
        gentle = set(table.dose[(table.direction == "count") & (table.destroyed <= limits.destroyed)])
        live_doses = (steering["carrier"] | steering["count"]) & gentle
    if not self_patch_exact or rows.destroyed[rows.kind == "re-roll"].mean() > limits.destroyed:
        verdict, live_doses = "inconclusive", set()
    elif live_doses or (ceiling_steers and not method.null_without_control):
        verdict = "live"
    else:
        verdict = "intermediate" if table.detectable[table.dose < _INERT_BELOW_DOSE].any() else "inert"
    summary = {
        "verdict": verdict,
        "live_dose": min(live_doses, default=None),
        "count_steers_at": sorted(steering["count"]),
        "carrier_accuracy": carrier_accuracy,
    }
    return Result({"patching_doses": table}, summary)
