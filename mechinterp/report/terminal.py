"""Plain-text summaries for stdout."""

from collections.abc import Iterable, Sequence

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import ARMS, baseline, main_set
from mechinterp.report import wording
from mechinterp.report.sections import Section, cautions, present


def table_text(table: pd.DataFrame) -> str:
    return wording.cells(table).to_string(index=False)


def _rates(rates: pd.DataFrame) -> str:
    rows = baseline(rates[rates["set"] == main_set(rates)])
    rows = rows[rows.family.isin(ARMS.values())].replace({"family": {v: k for k, v in ARMS.items()}})
    if rows.empty:
        return ""
    rows = rows.assign(cell=rows.exact.astype(str) + "/" + rows.n.astype(str))
    grid = rows.pivot(index="family", columns="k", values="cell").fillna("").sort_index(ascending=False)
    return grid.rename_axis(index=None, columns="Exact at k").to_string()


def result_text(result: Result, sections: Iterable[Section], tables: Sequence[str] = ()) -> str:
    """Each finding and caution, then some of the tables."""
    shown = present(sections, result)
    findings = "\n".join(f"{x.title}: {x.finding(result.summary[x.name])}" for x in shown)
    texts = [f"{name}\n{table_text(result.tables[name])}" for name in tables if name in result.tables]
    return "\n\n".join(filter(None, [findings, " ".join(cautions(shown, result)), *texts]))


def run_text(result: Result, sections: Iterable[Section]) -> str:
    rates = _rates(result.tables["behavior"]) if "behavior" in result.tables else ""
    return "\n\n".join(
        filter(None, [f"Model: {result.summary['model']}", rates, result_text(result, sections)])
    )


def doctor_text(checks: pd.DataFrame) -> str:
    marks = checks.passed.map({True: "ok", False: "FAILED"}).fillna("skipped")
    return "\n".join(
        f"{mark:8}{row.check}: {row.detail}" for mark, row in zip(marks, checks.itertuples(), strict=True)
    )


def gate_text(table: pd.DataFrame) -> str:
    verdict = "Counting got worse beyond noise." if table.worse.any() else "No drop beyond noise."
    smallest = table.smallest_detectable_drop.iloc[0]
    reach = f"The smallest drop that this comparison could detect is {smallest:.1f} points over all items."
    if pd.isna(smallest):
        reach = "The baseline has too few exact items for any drop to be caught reliably. Add items."
    return f"{table_text(table)}\n\n{verdict} {reach}"


def audit_text(result: Result) -> str:
    words = result.tables["vocabulary"]
    parts = [table_text(result.tables["counting"])]
    if len(doubtful := words[(words.heard < 1) | (words.in_transcript < 0.5)]):
        parts.append(f"Words not always heard, or seldom spelt right\n{table_text(doubtful)}")
    verdicts = (f"{name.capitalize()}: {part['verdict']}." for name, part in result.summary.items())
    return "\n\n".join([*parts, "\n".join(verdicts)])
