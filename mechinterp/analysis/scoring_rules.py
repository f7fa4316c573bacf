"""How far the gap depends on the scoring rule, the exclusions and the judge."""

from collections.abc import Iterator

import pandas as pd

from mechinterp.analysis.gaps import aggregated_gap, gap_row
from mechinterp.analysis.selection import EXCLUSIONS, baseline, counted, word_arms
from mechinterp.stimuli import CONTROL, REPEATED


def under_each_rule(takes: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, str]]:
    """The paper's five rules: each one's name, its takes, and the column that it averages over."""
    rows = counted(takes, "paper")
    recount = rows.count_u == rows.expected
    yield "1 ordered scan", rows, "model"
    yield "2 unbounded recount", rows.assign(exact=recount), "model"
    yield "3 strict", rows.assign(exact=rows.exact & recount), "model"
    yield "4 cap hits kept", counted(takes, "paper", keep=["hit_cap"]), "model"
    yield "5 by architecture", rows, "architecture"


def rule_gaps(takes: pd.DataFrame) -> pd.DataFrame:
    gaps = {
        rule: aggregated_gap(rows.assign(model=rows[unit]), "exact rate", "checkpoint")
        for rule, rows, unit in under_each_rule(word_arms(baseline(takes)))
    }
    return pd.DataFrame({"rule": list(gaps), "gap": list(gaps.values())})


def exclusion_table(takes: pd.DataFrame) -> pd.DataFrame:
    """The paper's exclusions in order: removals per arm, and its gap with each one lifted."""
    rows = word_arms(takes)
    remaining = rows.assign(ablation=rows.condition != "")

    def lifted(*keep: str) -> float:
        return aggregated_gap(counted(baseline(rows), "paper", keep), "exact rate", "pooled")

    table = []
    for exclusion in ("ablation", *EXCLUSIONS):
        removed, remaining = (
            remaining.family[remaining[exclusion]],
            remaining[~remaining[exclusion]],
        )
        gap = lifted(exclusion) if exclusion in EXCLUSIONS else float("nan")
        table.append((exclusion, (removed == REPEATED).sum(), (removed == CONTROL).sum(), gap))
    flawed = baseline(rows).family[baseline(rows)[list(EXCLUSIONS)].any(axis=1)]
    table.append(
        ("all but ablation", (flawed == REPEATED).sum(), (flawed == CONTROL).sum(), lifted(*EXCLUSIONS))
    )
    return pd.DataFrame(table, columns=["exclusion", "repeated_removed", "control_removed", "gap_if_lifted"])


def judge_gaps(by_judge: dict[str, pd.DataFrame], method: str) -> pd.DataFrame:
    """The same takes' gap under each judge."""
    return pd.DataFrame(
        {"judge": judge, **gap_row(word_arms(counted(baseline(takes), method)), method)}
        for judge, takes in by_judge.items()
    )
