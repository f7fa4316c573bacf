"""Plain-text summaries for stdout."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import ARMS, baseline, main_set
from mechinterp.report import wording

_PANEL_TABLES = (
    "checkpoints",
    "gaps",
    "intervals",
    "hierarchical",
    "specification_summary",
    "exclusions",
    "inside",
)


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


def run_text(summary: Mapping[str, Any], tables: Mapping[str, pd.DataFrame]) -> str:
    rates = _rates(tables["behavior"]) if "behavior" in tables else ""
    parts = [
        f"Model: {summary['model']}",
        rates,
        "\n".join(wording.findings(summary)),
        " ".join(wording.cautions(summary)),
    ]
    return "\n\n".join(part for part in parts if part)


def _findings_and_tables(result: Result, names: Sequence[str]) -> str:
    tables = [f"{name}\n{table_text(result.tables[name])}" for name in names if name in result.tables]
    return "\n\n".join(
        ["\n".join([*wording.findings(result.summary), *wording.cautions(result.summary)]), *tables]
    )


def panel_text(result: Result) -> str:
    return _findings_and_tables(result, _PANEL_TABLES)


def flow_text(result: Result) -> str:
    tables = dict(result.tables)
    if "flow_differences" in tables:  # the file has every pair
        tables["flow_differences"] = tables["flow_differences"].pipe(
            lambda rows: rows[rows.minus == rows.minus.iloc[0]]
        )
    shown = ("flow_scores", "flow_differences", "flow_resources", "flow_summary")
    return _findings_and_tables(Result(tables, result.summary), shown)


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


def patching_text(result: Result) -> str:
    cells = result.tables["patching"][["kind", "layer", "runs", "changed", "shift", "low", "high"]]
    finding = f"Patching: {wording.finding('patching', result.summary)}"
    return "\n\n".join([table_text(result.tables["patching_doses"]), table_text(cells), finding])
