"""The papers' figures, set beside ours."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import ARMS

_FOLDER = Path(__file__).parent / "published"
_COUNTING_CREDIT = (
    "From “Repetition, Not Length: Isolating the Counting Failure in Neural Text-to-Speech”. Our gap and "
    "exact takes follow the paper's scoring here. The rest follow the run's method, and compare directly "
    "only if that is paper."
)


def published(paper: str) -> pd.DataFrame:
    return pd.read_csv(_FOLDER / f"{paper}.csv", dtype=str).rename(columns={"value": "published"})


def _ours(result: Result) -> dict[str, Any]:
    summary, values = result.summary, {}
    if "gaps" in result.tables:
        gap = result.tables["gaps"].query("method == 'paper'").iloc[0]
        values["gap"] = gap.gap
        values["exact repeated takes"] = f"{gap.repeated_exact}/{gap.repeated_n}"
        values["exact controls"] = f"{gap.control_exact}/{gap.control_n}"
    for arm in ARMS:
        values[f"rank gain, {arm}"] = summary.get("rank", {}).get(f"{arm}_gain")
        values[f"q, {arm}"] = summary.get("jacobian", {}).get(arm)
        values[f"retention, {arm}"] = summary.get("probe", {}).get(arm, {}).get("retention")
    return values | {"patching": summary.get("patching", {}).get("verdict")}


def beside_counting(results: Mapping[str, Result]) -> tuple[pd.DataFrame, str]:
    """`results` is by preset. Those that the paper does not cover give no rows."""
    table, ours = published("counting"), {preset: _ours(result) for preset, result in results.items()}
    table = table[table.model.isin(results)]
    return table.assign(ours=[ours[x.model].get(x.quantity) for x in table.itertuples()]), _COUNTING_CREDIT
