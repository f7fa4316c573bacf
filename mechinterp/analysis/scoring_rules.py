"""How far the gap depends on the scoring rule, the exclusions and the judge."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mechinterp.analysis.gaps import aggregated_gap, exact_gap, gap_row
from mechinterp.analysis.selection import EXCLUSIONS, baseline, counted, exclusions_of, word_arms
from mechinterp.method import PAPER, Method
from mechinterp.stimuli import CONTROL, REPEATED


def under_each_rule(
    takes: pd.DataFrame, method: Method
) -> Iterator[tuple[dict[str, str], pd.DataFrame, str]]:
    """Our default's rule if that is the method, then the paper's five: each with its takes and its unit."""
    if not method.ordered_scan:
        yield {"method": method.name, "rule": "headline"}, counted(takes, method), "model"
    rows = counted(takes, PAPER)
    recount = rows.count_u == rows.expected
    for rule, scored, unit in (
        ("1 ordered scan", rows, "model"),
        ("2 unbounded recount", rows.assign(exact=recount), "model"),
        ("3 strict", rows.assign(exact=rows.exact & recount), "model"),
        ("4 cap hits kept", counted(takes, PAPER, keep=["hit_cap"]), "model"),
        ("5 by architecture", rows, "architecture"),
    ):
        yield {"method": "paper", "rule": rule}, scored, unit


def rule_gaps(takes: pd.DataFrame, method: Method) -> pd.DataFrame:
    return pd.DataFrame(
        rule | {"gap": aggregated_gap(rows.assign(model=rows[unit]), "exact rate", "checkpoint")}
        for rule, rows, unit in under_each_rule(word_arms(baseline(takes)), method)
    )


def exclusion_table(takes: pd.DataFrame, method: Method) -> pd.DataFrame:
    """The paper's exclusions in order: what each removes if it is applied, and the gap either way."""
    rows = word_arms(takes)
    rows = rows if method.audits_own_takes else rows[~rows.unscorable]
    plain, applied = baseline(rows), exclusions_of(method)

    def gap(excluded: set[str]) -> float:
        return exact_gap(counted(plain, method, set(EXCLUSIONS) - excluded))

    def row(name: str, removed: pd.DataFrame, these: set[str]) -> dict[str, Any]:
        return {
            "exclusion": name,
            "repeated_removed": (removed.family == REPEATED).sum(),
            "control_removed": (removed.family == CONTROL).sum(),
            "gap_if_lifted": gap(applied - these) if these else np.nan,
            "gap_if_applied": gap(applied | these),
            "applied": these <= applied,
        }

    table, remaining = [row("ablation", rows[rows.condition != ""], set())], plain
    for exclusion in EXCLUSIONS:
        table.append(row(exclusion, remaining[remaining[exclusion]], {exclusion}))
        remaining = remaining[~remaining[exclusion]]
    flawed = plain[plain[list(EXCLUSIONS)].any(axis=1)]
    return pd.DataFrame([*table, row("all but ablation", flawed, set(EXCLUSIONS))])


def judge_gaps(by_judge: dict[str, pd.DataFrame], method: Method) -> pd.DataFrame:
    """The same takes' gap under each judge."""
    return pd.DataFrame(
        {"judge": judge, **gap_row(word_arms(counted(baseline(takes), method)), method)}
        for judge, takes in by_judge.items()
    )
