"""Does one repetition contract onto the next? Planning the windows for q, and the verdict on it.

q above 1 refutes one-step contraction. It does not show instability: the map is triangular in
depth, so its powers vanish whatever q is.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import baseline, word_arms
from mechinterp.method import DEFAULT, Method
from mechinterp.stats import intervals
from mechinterp.stats.intervals import Estimate
from mechinterp.stimuli import CONTROL, REPEATED

LAGS = ("half", "one", "two", "heard")  # in repetitions; "heard" divides by the count heard
CUTS = (0.0, 0.25, 0.5, 0.75)
HEADLINE = ("one", 0.0)
MIN_K, _MIN_LAG, _DRAWS = 16, 3, 4000
_MIN_PAIRS = 6  # with fewer, a signed-rank test cannot reach 0.05
PAIR = ["template", "k", "seed"]


def period_of(frames: float, k: int) -> int:
    rounded = round(frames / k)
    return int(frames // k) if (k - 1) * rounded >= frames else rounded


def _lags(frames: float, k: int, heard: float, period: int) -> dict[str, int]:
    if period < _MIN_LAG:
        return {}
    lags = {"half": max(_MIN_LAG, period // 2), "one": period, "two": 2 * period}
    return lags | ({"heard": max(_MIN_LAG, round(frames / heard))} if heard >= 2 else {})


def _anchors(frames: int, lag: int, method: Method, starts: np.ndarray | None) -> list[int]:
    last = frames - 2 * lag
    if last <= 0:
        return []
    if starts is not None:
        starts = starts[starts <= last]
        return np.quantile(starts, [0.25, 0.5, 0.75], method="lower").tolist() if len(starts) else []
    # The paper's outer anchors sit on the carrier's words.
    spaced = np.linspace(0, last, 3) if method.outer_anchors else np.linspace(0, last, 5)[1:-1]
    return spaced.astype(int).tolist()


def _pair_windows(
    pair: pd.DataFrame, starts: dict[str, np.ndarray] | None, method: Method
) -> Iterator[tuple]:
    if starts is not None and any(len(starts.get(t, ())) < 2 for t in pair.take_id):
        return
    for take in pair.itertuples():
        # q grows with the window, so by default both members of a pair share one.
        basis = pair[pair.take_id == take.take_id] if method.own_windows else pair
        frames = float(basis.frames.mean())
        period = period_of(frames, take.k)
        if starts is not None:
            period = round(np.mean([np.median(np.diff(starts[t])) for t in basis.take_id]))
        heard = float(basis["count_a" if method.ordered_scan else "count"].mean())
        for name, lag in _lags(frames, take.k, heard, period).items():
            own_starts = None if starts is None else starts[take.take_id]
            for anchor in dict.fromkeys(_anchors(take.frames, lag, method, own_starts)):
                yield take.take_id, take.family, take.template, take.k, take.seed, name, lag, anchor


def plan_windows(
    takes: pd.DataFrame,
    method: Method,
    copies: pd.DataFrame | None = None,
    headline_only: bool = False,
) -> pd.DataFrame:
    """A row for each take, lag, anchor and cut. Given `copies`, windows follow the words heard."""
    rows = word_arms(baseline(takes), MIN_K)
    rows = rows[~rows.hit_cap & ~(rows.unmeasurable if method.audits_own_takes else rows.degenerate)]
    starts = (
        None if copies is None else {t: part.first_frame.to_numpy() for t, part in copies.groupby("take_id")}
    )
    pairs = (pair for _, pair in rows.groupby(PAIR) if len(pair) == 2)
    windows = [window for pair in pairs for window in _pair_windows(pair, starts, method)]
    plan = pd.DataFrame(windows, columns=["take_id", "family", *PAIR, "lag", "lag_frames", "anchor"])
    plan = plan.merge(pd.DataFrame({"cut": CUTS}), how="cross")
    return plan[(plan.lag == HEADLINE[0]) & (plan.cut == HEADLINE[1])] if headline_only else plan


def _geometric_mean(pairs: pd.DataFrame, column: str) -> tuple[Estimate, float]:
    """With a template-level interval, and the p-value against 1."""
    logs = intervals.jackknife(pairs, "template", lambda rows: float(np.log(rows[column]).mean()))
    return logs.mapped(np.exp), intervals.p_value_of(logs, pairs.template.nunique())


def _cell(pairs: pd.DataFrame, method: Method) -> dict[str, Any]:
    """The paper compares medians by their difference; our default, geometric means by their ratio."""
    if method.medians:
        from scipy.stats import wilcoxon  # half a second to load, and every run imports this file

        differences = pairs.repeated - pairs.control
        repeated, control, paired = (
            intervals.bootstrap_median(x, _DRAWS) for x in (pairs.repeated, pairs.control, differences)
        )
        p_value = float(wilcoxon(differences).pvalue) if differences.any() else 1.0
        lower = paired.high < 0
    else:
        repeated, control = (_geometric_mean(pairs, arm)[0] for arm in ("repeated", "control"))
        paired, p_value = _geometric_mean(pairs.assign(ratio=pairs.repeated / pairs.control), "ratio")
        lower = paired.high < 1
    if method.medians and len(pairs) < _MIN_PAIRS:
        repeated = Estimate(repeated.value, reason=f"needs {_MIN_PAIRS} pairs, and there are {len(pairs)}")
    if repeated.reason:
        verdict = "not estimated"
    elif repeated.low >= 1 or not (lower and p_value < 0.05):
        verdict = "contraction rejected"
        if repeated.high < 1:
            repeated = repeated._replace(reason="q is below 1, but no lower than for the controls")
    else:
        verdict = "contraction supported" if repeated.high < 1 else "inconclusive"
    name = "difference" if method.medians else "ratio"
    return {
        "pairs": len(pairs),
        **repeated.named("repeated"),
        "control": control.value,
        **dict(zip((name, f"{name}_low", f"{name}_high"), paired[:3], strict=True)),
        "p_value": p_value,
        "verdict": verdict,
    }


def jacobian_result(windows: pd.DataFrame, method: Method = DEFAULT) -> Result:
    """`windows` is a plan with `q` and `converged` filled in."""
    per_take = windows[windows.q > 0].groupby(["lag", "cut", *PAIR, "family"]).q.median()
    pairs = per_take.unstack("family").reindex(columns=[REPEATED, CONTROL]).dropna()
    pairs = pairs.set_axis(["repeated", "control"], axis=1).reset_index()
    cells = [
        {"lag": lag, "cut": cut, **_cell(rows, method)}
        for lag in LAGS
        for cut in CUTS
        if len(rows := pairs[(pairs.lag == lag) & (pairs.cut == cut)])
    ]
    headline = next((cell for cell in cells if (cell["lag"], cell["cut"]) == HEADLINE), None)
    if headline is None:
        return Result.missing(
            f"needs a repeated take and its control at k >= {MIN_K}, with {_MIN_LAG} frames a word"
        )
    flags = {"windows": len(windows), "not_converged": int((~windows.converged).sum())}
    return Result({"jacobian": pd.DataFrame(cells), "jacobian_windows": windows}, headline | flags)
