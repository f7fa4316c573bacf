"""Did counting get worse than in a baseline run, beyond sampling noise?"""

from pathlib import Path

import numpy as np
import pandas as pd

from mechinterp.analysis.selection import MIN_K
from mechinterp.analysis.selection import baseline as without_conditions
from mechinterp.errors import UserError
from mechinterp.method import DEFAULT
from mechinterp.stats.tests import detectable_drop, sign_flip_p_below
from mechinterp.stimuli import CONTROL
from mechinterp.tools.sources import Source, require_alike, tables_of

_GIVE_FAILURES = "Give a failed take an empty transcript or a silent clip, so that it counts."


def _item_rates(takes: pd.DataFrame, role: str) -> pd.DataFrame:
    for column in ("model", "condition"):
        if len(names := sorted(set(takes[column]))) > 1:
            raise UserError(f"The {role} mixes several values of {column} ({names}). Give one.")
    scorable = takes[takes.expected > 0]
    return scorable.groupby("item_id").agg(
        rate=("exact", "mean"), takes=("exact", "size"), k=("k", "first"), family=("family", "first")
    )


def paired_drop(baseline: pd.DataFrame, candidate: pd.DataFrame, alpha: float = 0.05) -> pd.DataFrame:
    """Exact rates paired by item, in points. Counting is worse if any row's `worse` is true.

    Long repeats get a test of their own, since easy items would dilute a fault there. The tests
    share `alpha`.
    """
    before, after = _item_rates(baseline, "baseline"), _item_rates(candidate, "candidate")
    if missing := sorted(before.index.difference(after.index)):
        raise UserError(
            f"The candidate lacks {len(missing)} of the baseline's items ({', '.join(missing[:5])}). "
            f"{_GIVE_FAILURES}"
        )
    if before.empty:
        raise UserError("The baseline has no item that can be counted.")
    # Fewer seeds throughout is a choice. Fewer for some items is what crashes leave behind.
    share = after.takes[before.index] / before.takes
    if len(short := share.index[share < min(1, share.max())]):
        raise UserError(
            f"The candidate lacks takes of {len(short)} items ({', '.join(short[:5])}). {_GIVE_FAILURES}"
        )
    if 0.5 ** len(before) >= alpha / 2:
        raise UserError(f"With {len(before)} items no drop could ever be shown. Add items.")
    pairs = before.assign(after=after.rate)
    scopes = {"all items": pairs}
    hard = pairs[(pairs.k >= MIN_K) & (pairs.family != CONTROL)]
    if 0 < len(hard) < len(pairs):
        scopes[f"repeats, k >= {MIN_K}"] = hard
    table = []
    for scope, rows in scopes.items():
        change = rows.after - rows.rate
        p_value = min(1.0, len(scopes) * sign_flip_p_below(change))
        smallest = detectable_drop(change, alpha / len(scopes))
        table.append(
            {
                "scope": scope,
                "items": len(rows),
                "baseline": 100 * rows.rate.mean(),
                "candidate": 100 * rows.after.mean(),
                "change": 100 * change.mean(),
                "p_value": p_value,
                # Nothing can fall by more than it has.
                "smallest_detectable_drop": 100 * smallest if smallest <= rows.rate.mean() else np.nan,
                "worse": p_value < alpha,
            }
        )
    return pd.DataFrame(table)


def gate(
    baseline: Source,
    candidate: Source,
    alpha: float = 0.05,
    judge: str | None = None,
    stimuli: str | Path | None = None,
) -> pd.DataFrame:
    """Exact rates paired by item. Counting got worse beyond noise if `worse` is true in any row."""
    if not 0 < alpha <= 0.5:
        raise UserError(f"alpha must be above 0 and at most 0.5, not {alpha}.")
    tables = tables_of([baseline, candidate], judge, stimuli, DEFAULT)
    tables = [plain if len(plain := without_conditions(table)) else table for table in tables]
    require_alike(pd.concat(tables), DEFAULT, [])
    return paired_drop(tables[0], tables[1], alpha)
