"""From what was heard in each take to the table that every analysis reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mechinterp.judge import labels
from mechinterp.judge.counts import Counts, count_units
from mechinterp.stimuli import Item

COLUMNS = """
    model architecture condition item_id family template k seed expected text transcript count
    count_a exact hit_cap duration_s take_id set variant period units judge counted_by heard
    in_order count_u exact_a degenerate audio_checked rms spectral_flatness count_b counts_disagree
    duration_ratio outcome frames redraws
""".split()  # noqa: SIM905
_DEFAULTS = ["default_count", "default_exact"]  # in a table that is scored as in the paper
MEASUREMENTS = ("duration_s", "rms", "spectral_flatness", "duration_ratio", "frames", "redraws")


def _row(take: Mapping[str, Any], item: Item) -> dict[str, Any]:
    words = take.get("words")
    heard = None if words is None else [word for word, *_ in words]
    return {
        "condition": "",
        "judge": "",
        "hit_cap": False,
        "min_rms": labels.SILENT_RMS,
        **dict.fromkeys(MEASUREMENTS, np.nan),
        **take,
        **{name: getattr(item, name) for name in ("family", "template", "k", "expected", "text")},
        **{name: getattr(item, name) for name in ("set", "variant", "period")},
        **count_units(item, take["transcript"], heard)._asdict(),
        "units": " ".join(item.counted_words),
        "counted_by": "transcript" if heard is None else "sound",
        "heard": " ".join(heard or ()),
    }


def score_takes(
    takes: Sequence[Mapping[str, Any]], items: Mapping[str, Item], method: str = "default"
) -> pd.DataFrame:
    """Count and label takes.

    Each has `model`, `architecture`, `take_id`, `item_id`, `seed` and `transcript`, and may have
    `condition`, `judge`, `hit_cap`, `min_rms`, `words` (as a hearing has them) and the `MEASUREMENTS`.
    """
    table = pd.DataFrame([_row(take, items[take["item_id"]]) for take in takes])
    table = table.astype(dict.fromkeys(MEASUREMENTS, float))
    table["degenerate"] = labels.is_degenerate(
        table, labels.PAPER_MIN_RMS if method == "paper" else table.min_rms
    )
    table.loc[table.degenerate, list(Counts._fields)] = 0
    table["audio_checked"] = table[["duration_s", "rms", "spectral_flatness"]].notna().all(axis=1)
    table["exact_a"] = table.count_a == table.expected
    strict = (table["count"] == table.expected) & (table.in_order == table.expected)
    # Excluding these takes instead would reward a model for looping or falling silent.
    table["exact"] = strict & ~table.degenerate & ~table.hit_cap
    table = scored_by(table.astype({"frames": "Int64", "redraws": "Int64"}), method)
    return table[COLUMNS + [column for column in _DEFAULTS if column in table]]


def scored_by(table: pd.DataFrame, method: str) -> pd.DataFrame:
    """With `count`, `exact` and all that follows from them by `method`. The other's keep their own names."""
    if "default_exact" in table:
        table = table.assign(count=table.default_count, exact=table.default_exact).drop(columns=_DEFAULTS)
    if method == "paper":
        table = table.assign(
            default_count=table["count"], default_exact=table.exact, count=table.count_a, exact=table.exact_a
        )
    table = labels.with_count_b(table, method)
    return table.assign(outcome=labels.outcomes(table, method))
