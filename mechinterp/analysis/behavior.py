"""Everything that the counts alone can say about one checkpoint."""

import pandas as pd

from mechinterp.analysis import horizon, period
from mechinterp.analysis.decoding import decoding
from mechinterp.analysis.gaps import exact_rates, gap_row
from mechinterp.analysis.result import Result
from mechinterp.analysis.scoring_rules import exclusion_table, rule_gaps
from mechinterp.analysis.selection import (
    MIN_K,
    baseline,
    counted,
    main_sets,
    never_cycled_arms,
    unheard_words,
    unpaired_items,
    word_arms,
)
from mechinterp.method import METHODS, PAPER, Method

_FURTHER_SETS = {
    "extension": horizon.extension,
    "period": period.period_ladder,
    "shuffled": period.shuffled,
    "punctuation": period.punctuation,
}


def gap_verdict(low: float, high: float) -> str:
    if low > 0:
        return "loses count on repeated text"
    if high < 0:
        return "counts repeated text better than its controls"
    return "no gap shown" if low <= high else "not estimated"


def gap_table(takes: pd.DataFrame) -> pd.DataFrame:
    """The gap against each kind of control, by our default and by the paper's method."""
    table = []
    for method in METHODS.values():
        rows = counted(takes, method)
        arms = {"cycled": word_arms(takes).pipe(counted, method)}
        if (takes["set"] == "never-cycled").any():
            arms["never-cycled"] = never_cycled_arms(rows)
        arms |= {name: word_arms(rows, set_name=name) for name in main_sets(takes)[1:]}
        table += [
            {"method": method.name, "control": name, **gap_row(part, method)} for name, part in arms.items()
        ]
    return pd.DataFrame(table)


def further_measures(takes: pd.DataFrame, method: Method) -> Result:
    """What a run and a panel both report: exclusions, horizons, further sets and conditions."""
    rows = baseline(takes)
    tables = {
        "exclusions": exclusion_table(takes, method),
        "rules": rule_gaps(takes, method),
        "outcomes": rows.groupby(["model", "family", "outcome"]).size().reset_index(name="n"),
        "k_star": horizon.k_star(rows, method),
        "horizon": horizon.horizon_fits(rows, method),
    }
    result = Result({name: table for name, table in tables.items() if len(table)})
    for name, analysis in _FURTHER_SETS.items():
        if (rows["set"] == name).any():
            result.add(name, analysis(rows, method))
    if len(rows) < len(takes):
        result.add("decoding", decoding(takes, method))
    return result


def rate_table(takes: pd.DataFrame, method: Method) -> pd.DataFrame:
    by = ["model", "condition", "set", "family", "k"]
    paper = exact_rates(counted(takes, PAPER), by)[[*by, "rate"]].rename(columns={"rate": "paper_rate"})
    return exact_rates(counted(takes, method), by).merge(paper, how="left")


def behavior(takes: pd.DataFrame, method: Method) -> Result:
    """`takes` is a table from `selection.flagged`."""
    rows = baseline(takes)
    gaps = gap_table(rows)
    headline = gaps[gaps.method == method.name].iloc[0].to_dict()
    summary = headline | {
        "min_k": MIN_K,
        "paper_gap": gaps[gaps.method == "paper"].gap.iloc[0],
        "verdict": gap_verdict(headline["low"], headline["high"]),
        "takes": len(rows),
        "unpaired_items": unpaired_items(rows),
        "hit_cap": int(rows.hit_cap.sum()),
        "degenerate": int(rows.degenerate.sum()),
        "audio_unchecked": int((~rows.audio_checked).sum()),
        "unscorable_templates": sorted(set(rows.template[rows.unscorable])),
        "words_missing_from_transcripts": sorted(unheard_words(rows)),
    }
    tables = {"behavior": rate_table(takes, method), "gaps": gaps}
    return Result(tables, {"behavior": summary}) | further_measures(takes, method)
