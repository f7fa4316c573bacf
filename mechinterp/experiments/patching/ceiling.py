"""The ceiling: what the donor's whole state does at a site. It is the measure for any part of that state."""

from typing import NamedTuple

import pandas as pd

from mechinterp.experiments.patching.settings import Thresholds
from mechinterp.experiments.patching.shifts import WHOLE_STATE, centre, follows_donors, p_of_shift
from mechinterp.method import Method
from mechinterp.stats.equivalence import clustered_mean


class Ceiling(NamedTuple):
    rows: pd.DataFrame  # none, if it was not measured at this site
    moves: bool = False  # the count, reliably, toward the donor's
    steers: bool = False  # and on both sides, without wrecking takes

    def least_shift(self, like: pd.DataFrame) -> float:
        """The low end of its 90% interval, for donors on the sides that `like` has."""
        rows = self.rows[(self.rows.donor_k > self.rows.k).isin(set(like.donor_k > like.k))]
        return clustered_mean(rows.signed, rows.item_id, 0.90).low


def ceiling_of(rows: pd.DataFrame, layer: int | str, limits: Thresholds, method: Method) -> Ceiling:
    """`rows` come from `shifts.against_baseline`. Only those at `layer` count."""
    own = rows[(rows.kind == WHOLE_STATE) & (rows.layer == layer) & ~rows.unpatched]
    if own.empty:
        return Ceiling(own)
    moves = bool(
        centre(own.signed, method) > 0 and p_of_shift(own.signed, own.item_id, method) < limits.alpha
    )
    return Ceiling(
        own, moves, bool(moves and follows_donors(own, method) and own.destroyed.mean() <= limits.destroyed)
    )
