"""Flow models' scores on a list: means over seeds and then over utterances, with bootstrap intervals."""

from itertools import combinations

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.stats.intervals import Estimate, bootstrap_mean

TRUE_FEATURES = "true features"
METRICS = ("wer", "sim", "utmos")
_HIGH_ERROR = 50  # per cent


def _by_utterance(rows: pd.DataFrame, metric: str = "wer") -> pd.Series:
    return rows.groupby("utterance", sort=False)[metric].mean().dropna()


def paired_difference(rows: pd.DataFrame, reference: pd.DataFrame, metric: str = "wer") -> Estimate:
    return _mean(_by_utterance(rows, metric) - _by_utterance(reference, metric))


def _mean(values: pd.Series) -> Estimate:
    return bootstrap_mean(values.dropna()) if values.notna().any() else Estimate()


def _columns(estimates: dict[str, Estimate]) -> dict[str, float]:
    return {
        name + suffix: value
        for name, estimate in estimates.items()
        for suffix, value in {"": estimate.value, "_low": estimate.low, "_high": estimate.high}.items()
    }


def _scores(rows: pd.DataFrame) -> dict[str, float]:
    counts = {
        "utterances": rows.utterance.nunique(),
        "over_50": 100 * (rows.wer.dropna() > _HIGH_ERROR).mean(),
    }
    return counts | _columns({metric: _mean(_by_utterance(rows, metric)) for metric in METRICS})


def flow_scores(clips: pd.DataFrame, missing: dict[str, str]) -> Result:
    """`clips` has a row for each model, step count, seed and utterance. `missing` gives reasons."""
    groups = dict(iter(clips.groupby(["model", "steps"], sort=False, dropna=False)))
    table = pd.DataFrame(
        {"model": model, "steps": steps, **_scores(rows)} for (model, steps), rows in groups.items()
    )
    sampled = [key for key in groups if key[0] != TRUE_FEATURES]
    differences = pd.DataFrame(
        {
            "steps": first[1],
            "model": second[0],
            "minus": first[0],
            **_columns({m: paired_difference(groups[second], groups[first], m) for m in METRICS}),
        }
        for first, second in combinations(sampled, 2)
        if first[1] == second[1]
    )
    verdict = "WER is missing"
    if "wer" not in missing:
        most = table[table.steps == table.steps.max()].sort_values("wer")
        named = [
            f"{row.wer:.1f}% [{row.wer_low:.1f}, {row.wer_high:.1f}] for {row.model}"
            for row in most.itertuples()
        ]
        spread = named[0] if len(named) == 1 else f"from {named[0]} to {named[-1]}"
        verdict = f"WER at {table.steps.max():.0f} steps is {spread}"
        if len(true := table[table.model == TRUE_FEATURES]):
            verdict += f", and {true.wer.iloc[0]:.1f}% for true features through the same decoder"
    names = {"wer": "WER", "sim": "SIM-o", "utmos": "UTMOS"}
    reason = "; ".join(f"{names[metric]} is missing ({why.rstrip('.')})" for metric, why in missing.items())
    tables = {"flow_scores": table, "flow_differences": differences, "flow_clips": clips}
    return Result(tables, {"verdict": verdict, "reason": reason, "missing": list(missing)})


def removal_table(clips: pd.DataFrame) -> Result:
    """`clips` has a `call` column, which is missing for the whole network."""
    rows = []
    for model, part in clips.groupby("model", sort=False):
        whole = part[part.call.isna()]
        for call, without in part.groupby("call"):
            about = {
                "model": model,
                "call": int(call),
                "wer": without.wer.mean(),
                "whole_wer": whole.wer.mean(),
            }
            rows.append(about | paired_difference(without, whole).named("change"))
    table = pd.DataFrame(rows)
    worst = table.loc[table.groupby("model", sort=False).change.idxmax()]
    verdict = "; ".join(
        f"{row.model} misses call {row.call} most, by {row.change:.1f} points of WER"
        for row in worst.itertuples()
    )
    return Result({"flow_removal": table}, {"verdict": f"of single calls, {verdict}"})
