"""From what was heard in each take to the table that every analysis reads."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from mechinterp.judge import labels
from mechinterp.judge.counts import Counts, count_units
from mechinterp.judge.records import Hearing
from mechinterp.method import DEFAULT, Method
from mechinterp.stimuli import Item

COLUMNS = """
    model architecture condition item_id family template k seed expected text transcript count
    count_a exact hit_cap duration_s take_id set variant period units judge counted_by heard
    in_order count_u exact_a degenerate audio_checked rms spectral_flatness count_b counts_disagree
    duration_ratio outcome frames redraws unreached maker_digest repair gave_up
""".split()  # noqa: SIM905
_DEFAULTS = ["default_count", "default_exact"]  # in a table that is scored as in the paper
_OF_ITEM = ("family", "template", "k", "expected", "text", "set", "variant", "period")


class HeardTake(NamedTuple):
    """All that is known of a take before it is scored, whoever made it."""

    item: Item
    hearing: Hearing
    take_id: str = ""
    seed: int = 0
    condition: str = ""
    model: str = ""
    architecture: str = ""
    judge: str = ""
    hit_cap: bool = False
    frames: float = np.nan
    redraws: float = np.nan
    unreached: bool = False
    maker_digest: str = ""
    duration_ratio: float = np.nan
    min_rms: float = labels.SILENT_RMS
    repair: str = ""
    gave_up: str = ""


def counted_takes(takes: Iterable[HeardTake], method: Method) -> pd.DataFrame:
    """A row for each take, without the labels that rest on other takes. Every table of takes starts here."""
    table = pd.DataFrame(list(takes))
    items, hearings = table.pop("item").tolist(), table.pop("hearing").tolist()
    heard = [None if x.words is None else [word for word, *_ in x.words] for x in hearings]
    counts = pd.DataFrame(map(count_units, items, (x.transcript for x in hearings), heard))
    table = pd.concat([table, pd.DataFrame(hearings), counts], axis=1).assign(
        **{name: [getattr(item, name) for item in items] for name in _OF_ITEM},
        item_id=[item.id for item in items],
        units=[" ".join(item.counted_words) for item in items],
        counted_by=["transcript" if words is None else "sound" for words in heard],
        heard=[" ".join(words or ()) for words in heard],
    )
    measured = ["duration_s", "rms", "spectral_flatness"]
    table = table.astype(
        dict.fromkeys([*measured, "duration_ratio"], float) | {"frames": "Int64", "redraws": "Int64"}
    )
    table["audio_checked"] = table[measured].notna().all(axis=1)
    table["degenerate"] = labels.is_degenerate(
        table, labels.PAPER_MIN_RMS if method.floor_on_level else table.min_rms
    )
    table.loc[table.degenerate, list(Counts._fields)] = 0
    table["exact_a"] = table.count_a == table.expected
    strict = (table["count"] == table.expected) & (table.in_order == table.expected)
    # Excluding these takes instead would reward a model for looping or falling silent.
    table["exact"] = strict & ~table.degenerate & ~table.hit_cap
    return with_counts_of(table, method)


def score_takes(takes: Iterable[HeardTake], method: Method = DEFAULT) -> pd.DataFrame:
    """A row for each take, counted and labelled."""
    table = scored_by(counted_takes(takes, method), method)
    return table[COLUMNS + [column for column in _DEFAULTS if column in table]]


def with_counts_of(table: pd.DataFrame, method: Method) -> pd.DataFrame:
    """With `count` and `exact` by `method`. The other method's keep their own names."""
    if "default_exact" in table:
        count = table.default_count.fillna(table["count"]).astype(int)  # tables of both may be stacked
        exact = table.default_exact.fillna(table.exact).astype(bool)
        table = table.assign(count=count, exact=exact).drop(columns=_DEFAULTS)
    if method.ordered_scan:
        table = table.assign(
            default_count=table["count"], default_exact=table.exact, count=table.count_a, exact=table.exact_a
        )
    return table


def scored_by(table: pd.DataFrame, method: Method) -> pd.DataFrame:
    """The same, with all that follows from them."""
    table = labels.with_count_b(with_counts_of(table, method), method)
    return table.assign(outcome=labels.outcomes(table, method))
