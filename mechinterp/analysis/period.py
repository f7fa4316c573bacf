"""Is it the repeated word, or the period? The period ladder, shuffled order and punctuation."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from mechinterp.analysis.gaps import exact_rates
from mechinterp.analysis.result import Result
from mechinterp.analysis.scoring_rules import under_each_rule
from mechinterp.analysis.selection import counted
from mechinterp.method import Method
from mechinterp.stats.intervals import Estimate, clustered
from mechinterp.stimuli.further import SHUFFLED_K

_CEILING = 8  # the period at which models count as well as they ever do
_DRAWS = 4000


def mean_rate(rows: pd.DataFrame, chosen: Any, unit: str = "model") -> float:
    """E: the unweighted mean over checkpoints of the exact rate of the `chosen` rows, in points."""
    chosen = np.asarray(chosen)
    if not chosen.any():
        return np.nan
    units = pd.factorize(rows[unit].to_numpy()[chosen])[0]
    return 100 * float((np.bincount(units, rows.exact.to_numpy()[chosen]) / np.bincount(units)).mean())


def _difference(rows: pd.DataFrame, column: str, upper: Any, lower: Any, method: Method) -> Estimate:
    def statistic(sample: pd.DataFrame) -> float:
        return mean_rate(sample, sample[column] == upper) - mean_rate(sample, sample[column] == lower)

    rows = rows[rows[column].isin([upper, lower])][["template", "model", "exact", column]]
    return clustered(rows, "template", statistic, method, _DRAWS)


def _why_no_ratio(deficit: Estimate, method: Method) -> str:
    """A ratio over a deficit that may be zero is noise, so our default wants its interval clear."""
    least = deficit.value if method.bare_ratios else deficit.low
    if np.isnan(least):
        return f"not estimated ({deficit.reason})"
    return "" if least > 0 else "no deficit to explain"


def _deficit_ratio(rows: pd.DataFrame, unit: str = "model") -> float:
    rate = {p: mean_rate(rows, rows.period == p, unit) for p in (1, 2, _CEILING)}
    first = rate[_CEILING] - rate[1]
    return (rate[_CEILING] - rate[2]) / first if first > 0 else np.nan


def _graded(value: float, low: float, high: float, names: tuple[str, str, str]) -> str:
    if np.isnan(value):
        return "not estimated"
    return names[0] if value <= low else names[2] if value >= high else names[1]


def odd_period_verdict(rate: dict[int, float]) -> str:
    ladder = [rate.get(p, np.nan) for p in (2, 3, 4, 6, _CEILING)]
    if np.isnan(ladder).any():
        return "not estimated"
    if all(a < b for a, b in pairwise(ladder)):
        return "confirmed"
    if any(rate[p] >= rate[_CEILING] or rate[p] < rate[2] for p in (3, 6)):
        return "refuted"
    return "inconclusive"


def period_ladder(takes: pd.DataFrame, method: Method) -> Result:
    takes = takes[takes["set"] == "period"]
    rows = counted(takes, method)
    rows = rows.assign(rung=np.where(rows.period == rows.k, "k", rows.period.astype(str)))
    at_24 = rows[rows.k == SHUFFLED_K]
    table = []
    for counts, part, rungs in ("all", rows, "1248k"), (f"k = {SHUFFLED_K}", at_24, "123468k"):
        for below, rung in zip([None, *rungs], rungs, strict=False):
            if not (chosen := part.rung == rung).any():
                continue
            pooled = exact_rates(part[chosen], ["rung"]).iloc[0]
            step = _difference(part, "rung", rung, below, method) if below else Estimate()
            table.append(
                {
                    "counts": counts,
                    "period": rung,
                    "n": pooled.n,
                    "rate": mean_rate(part, chosen),
                    "pooled_low": 100 * pooled.low,
                    "pooled_high": 100 * pooled.high,
                    "deficit": mean_rate(part, part.period == _CEILING) - mean_rate(part, chosen),
                    **step.named("step"),
                }
            )
    deficit, ratio = _difference(rows, "period", _CEILING, 1, method), _deficit_ratio(rows)
    verdict = _graded(ratio, 0.25, 0.50, ("token identity", "graded", "periodicity"))
    odd = odd_period_verdict({p: mean_rate(at_24, at_24.period == p) for p in range(2, 9)})
    if why := _why_no_ratio(deficit, method):
        ratio, verdict, odd = np.nan, why, why
    rules = [
        rule | {"deficit_ratio": _deficit_ratio(part, unit)}
        for rule, part, unit in under_each_rule(takes, method)
    ]
    summary = {"deficit_ratio": ratio, "verdict": verdict, "odd_periods": odd}
    return Result({"period": pd.DataFrame(table), "period_rules": pd.DataFrame(rules)}, summary)


def _recovery(
    base: pd.DataFrame, variant: pd.DataFrame, ceiling: pd.DataFrame, method: Method
) -> dict[str, Any]:
    """R = (E(variant) - E(base)) / (E(ceiling) - E(base))."""
    parts = {"base": base, "variant": variant, "ceiling": ceiling}
    rows = pd.concat([part.assign(role=role) for role, part in parts.items()])
    gain, deficit = (_difference(rows, "role", role, "base", method) for role in ("variant", "ceiling"))
    why = "needs the period set" if ceiling.empty else _why_no_ratio(deficit, method)
    recovered = np.nan if why else gain.value / deficit.value
    verdict = why or _graded(recovered, 0.15, 0.50, ("falsified", "partial", "supported"))
    rates = {f"{role}_rate": mean_rate(rows, rows.role == role) for role in parts}
    return rates | gain.named("gain") | {"recovered": recovered, "verdict": verdict}


def _with_verdicts(name: str, table: list[dict[str, Any]], label: Callable[[dict], str]) -> Result:
    verdict = "; ".join(f"{label(row)}: {row['verdict']}" for row in table)
    return Result({name: pd.DataFrame(table)}, {"verdict": verdict})


def punctuation(takes: pd.DataFrame, method: Method) -> Result:
    rows = counted(takes, method)
    marked = rows[rows["set"] == "punctuation"]
    ceiling = rows[(rows["set"] == "period") & (rows.period == _CEILING)]
    bare = marked[marked.variant == "bare"]
    table = [
        {"variant": variant, **_recovery(bare, marked[marked.variant == variant], ceiling, method)}
        for variant in ("comma", "stop", "and")
    ]
    return _with_verdicts("punctuation", table, lambda row: row["variant"])


def shuffled(takes: pd.DataFrame, method: Method) -> Result:
    rows = counted(takes[takes["set"] == "shuffled"], method)
    ordered, mixed = rows[rows.variant == "z"], rows[rows.variant != "z"]
    ceiling = ordered[ordered.period == _CEILING]
    table = [
        {
            "period": p,
            **_recovery(ordered[ordered.period == p], mixed[mixed.period == p], ceiling, method),
        }
        for p in (2, 4, _CEILING)
    ]
    table[0]["verdict"] = "not interpretable, since shuffling two words makes runs"
    table[2]["verdict"] = "placebo"
    return _with_verdicts("shuffled", table, lambda row: f"period {row['period']}")
