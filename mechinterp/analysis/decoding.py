"""Does a condition close the gap? Each stands alone."""

import numpy as np
import pandas as pd

from mechinterp.analysis.gaps import gap_row
from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import counted, word_arms
from mechinterp.method import Method
from mechinterp.stimuli import CONTROL, REPEATED

_MIN_CONTROL_RATE = 0.5
_MIN_FIRING_RATE = 0.01
_MAX_UNREACHED = 0.5


def _firing_rate(rows: pd.DataFrame) -> float:
    # A take that stops also draws its end token.
    steps = (rows.frames + ~rows.hit_cap).sum()
    return float(rows.redraws.sum() / steps) if steps else np.nan


def _verdict(row: dict, condition: str) -> str:
    if not row["control_n"] or not row["repeated_n"]:
        return "not estimated"
    if row["repeated_unreached"] > _MAX_UNREACHED:
        return "uninformative: most repeated takes ended before the edit"
    # A gap also closes when a setting ruins both arms.
    if row["control_exact"] / row["control_n"] < _MIN_CONTROL_RATE:
        return "uninformative: the controls collapsed"
    if condition.startswith("repetition-aware"):
        if not row["repeated_firing"] >= _MIN_FIRING_RATE:
            return "uninformative: the rule hardly fired"
        if not row["repeated_firing"] > row["control_firing"]:
            return "uninformative: the rule fired as often on controls"
    if row["reason"]:
        return f"not estimated ({row['reason']})"
    return "the gap remains" if row["low"] > 0 else "the gap reverses" if row["high"] < 0 else "no gap shown"


def decoding(takes: pd.DataFrame, method: Method) -> Result:
    table = []
    for (model, condition), rows in word_arms(takes).groupby(["model", "condition"]):
        row = {
            "model": model,
            "condition": condition or "as shipped",
            **gap_row(counted(rows, method), method),
        }
        row["repeated_firing"] = _firing_rate(rows[rows.family == REPEATED])
        row["control_firing"] = _firing_rate(rows[rows.family == CONTROL])
        row["repeated_unreached"] = rows.unreached[rows.family == REPEATED].mean()
        table.append(row | {"verdict": _verdict(row, condition)})
    label = "{model}, {condition}: {verdict}" if takes.model.nunique() > 1 else "{condition}: {verdict}"
    verdict = "; ".join(label.format(**row) for row in table)
    return Result({"decoding": pd.DataFrame(table)}, {"verdict": verdict or "not estimated"})
