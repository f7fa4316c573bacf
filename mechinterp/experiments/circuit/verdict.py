"""From the copies that were asked for and got, to which mechanism carries the count."""

from collections.abc import Sequence

import pandas as pd

from mechinterp.stats.intervals import Estimate, t_interval

CLOCK, COUNTER = "clock", "counter"
KEYS, POSITIONS = "the text's keys", "the frames' positions"
ASKED, SAID = "the copies asked for", "the copies said"
NOT_FOUND = "not found"
MIN_SHARE = 0.3  # copies got for each one asked
_VERDICTS = {(CLOCK,): "keeps time", (COUNTER,): "keeps a counter", (CLOCK, COUNTER): "mixed", (): NOT_FOUND}


def copies_got(takes: pd.DataFrame) -> pd.Series:
    """A broken take has followed nothing, and one that runs away counts as twice the most that is asked."""
    most = 2 * takes.asked.abs().max()
    return (takes["count"] - takes.baseline_count).clip(-most, most).where(~takes.broken, 0)


def share_of(takes: pd.DataFrame) -> Estimate:
    """Copies got for each one asked: the mean of each baseline's own slope."""
    sums = (
        pd.DataFrame({"moved": takes.asked * takes.got, "asked": takes.asked**2}).groupby(takes.batch).sum()
    )
    return t_interval(sums.moved / sums.asked)


def is_shown(takes: pd.DataFrame) -> bool:
    """Damage moves a count one way, whatever is asked, so both ways must be followed."""
    sides = [share_of(side).value for _, side in takes.groupby(takes.asked > 0)]
    share = share_of(takes)
    return share.low > 0 and share.value >= MIN_SHARE and min(sides) >= MIN_SHARE / 2


def verdict_of(takes: pd.DataFrame) -> str:
    return _VERDICTS[tuple(name for name, rows in takes.groupby("mechanism") if is_shown(rows))]


def asked_and_got(takes: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {"mechanism": mechanism, "asked": asked, "takes": len(rows), "broken": rows.broken.sum()}
        | t_interval(rows.got).named("got")
        for (mechanism, asked), rows in takes.groupby(["mechanism", "asked"])
    )


def blocks_named(layers: Sequence[int]) -> str:
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"blocks {layers[0]} to {layers[-1]}"
    return f"block{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"
