"""Is the repeated text just less likely than its control? Likely is not the same as natural:
language models copy repeats cheaply."""

import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.stats.intervals import clustered
from mechinterp.stimuli import CONTROL, REPEATED

_DRAWS = 5000


def likelihood(texts: pd.DataFrame, method: str = "default") -> Result:
    """`texts` has `template`, `k`, `family` and `cross_entropy` in nats a token."""
    pairs = texts.pivot_table("cross_entropy", ["template", "k"], "family")
    pairs = pairs.reindex(columns=[REPEATED, CONTROL]).dropna().set_axis(["repeated", "control"], axis=1)
    if pairs.empty:
        return Result.missing("no repeated item has its control")
    pairs = pairs.reset_index().assign(difference=(pairs.control - pairs.repeated).to_numpy())
    difference = clustered(pairs, "template", lambda rows: rows.difference.mean(), method, _DRAWS)
    verdict = "no difference shown"
    if difference.excludes_zero:
        verdict = (
            f"the repeated texts are {'more' if difference.value > 0 else 'less'} likely than their controls"
        )
    summary = {
        "repeated": pairs.repeated.mean(),
        "control": pairs.control.mean(),
        **difference.named("difference"),
        "share_positive": (pairs.difference > 0).mean(),
        "verdict": verdict,
    }
    return Result({"likelihood": pairs}, summary)
