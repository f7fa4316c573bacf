"""Does a repair make the model count? Each repaired take is set beside the plain one of its item and seed."""

import pandas as pd

from mechinterp.analysis.gaps import exact_rates, gap_row
from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import MIN_K, counted, word_arms
from mechinterp.method import Method
from mechinterp.stimuli import REPEATED

PLAIN = "as shipped"


def _example(pairs: pd.DataFrame) -> list[str]:
    """The repeated take that was furthest off before its repair, however the repair came out."""
    wrong = pairs[(pairs.family == REPEATED) & ~pairs.exact_before]
    if wrong.empty:
        return []
    worst = wrong.loc[(wrong.count_before - wrong.expected).abs().idxmax()]
    return [worst.take_id_before, worst.take_id]


def repairs(takes: pd.DataFrame, method: Method) -> Result:
    """`takes` is a table from `selection.flagged`, of one checkpoint, in which some take was repaired."""
    names = takes.condition[takes.repair != ""].unique().tolist()
    rows = counted(word_arms(takes[takes.condition.isin(["", *names])], min_k=1), method)
    before = rows[rows.condition == ""][["item_id", "seed", "take_id", "exact", "count"]]
    pairs = rows.merge(before, on=["item_id", "seed"], suffixes=("", "_before"))
    table = pd.DataFrame(
        {
            "condition": name or PLAIN,
            **gap_row(own[own.k >= MIN_K], method),
            "mended": int((own.exact & ~own.exact_before).sum()),
            "spoilt": int((~own.exact & own.exact_before).sum()),
            "rewritten": int((own.repair != "").sum()),
            "gave_up": int((own.gave_up != "").sum()),
        }
        for name, own in pairs.groupby("condition")
    )
    if len(table) < 2:
        return Result.missing("no repaired take of the main word arms can be counted")
    plain, *others = table.to_dict("records")
    said = "; ".join(f"{x['repeated_exact']} of {x['repeated_n']} with {x['condition']}" for x in others)
    verdict = (
        f"at k ≥ {MIN_K}, {plain['repeated_exact']} of {plain['repeated_n']} repeated takes were exact "
        f"as shipped, and {said}"
    )
    rates = exact_rates(rows[rows.family == REPEATED], ["condition", "k"]).replace({"condition": {"": PLAIN}})
    summary = {
        "verdict": verdict if plain["repeated_n"] else f"not estimated: no repeated take has k ≥ {MIN_K}",
        "gaps": [{key: x[key] for key in ("condition", "gap", "low", "high")} for x in others],
        "gave_up": int(table.gave_up.sum()),
        "examples": [x for name in names for x in _example(pairs[pairs.condition == name])],
    }
    return Result({"repair": table, "repair_by_k": rates}, summary)
