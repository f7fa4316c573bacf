"""How far a model counts: k*, and curves fitted to the count that it renders."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import ARMS, MIN_K, counted, main_set, word_arms
from mechinterp.method import DEFAULT, Method
from mechinterp.stimuli import CONTROL, REPEATED

_MIN_COUNTS = 4
NO_HORIZON = "no horizon found"
Ladder = Float[np.ndarray, " k"]


def k_star(takes: pd.DataFrame, method: Method) -> pd.DataFrame:
    """The largest k that a model gets right more than half of the time, without exclusions.

    The paper reads the `correct` label and may skip over failures. Our default reads `exact` and
    stops at the first k that fails.
    """
    rows = takes[(takes["set"] == main_set(takes)) & takes.family.isin([REPEATED, "sentence_rep"])]
    rows = rows.assign(right=rows.outcome == "correct" if method.labels_read_duration else rows.exact)
    table = []
    for (model, family), group in rows.groupby(["model", "family"]):
        passes = group.groupby("k").right.mean() > 0.5
        if not method.k_star_skips_failures:
            passes = passes.cummin()
        best = max(passes.index[passes], default=0)
        frames = group.frames[group.k == best].astype(float).dropna()
        table.append(
            {
                "model": model,
                "family": family,
                "k_star": best,
                "median_frames": frames.median() if len(frames) else np.nan,
                "verdict": "never fails in this range" if passes.all() else f"counts up to {best}",
            }
        )
    return pd.DataFrame(table)


def soft_horizon(k: Ladder, count: Ladder, grid: np.ndarray) -> tuple[float, float]:
    """The N on `grid` for which N(1 - exp(-k/N)) fits best, and its squared error."""
    errors = ((grid[:, None] * -np.expm1(-k / grid[:, None]) - count) ** 2).sum(1)
    return float(grid[errors.argmin()]), float(errors.min())


def horizon_fit(k: Ladder, count: Ladder, method: Method = DEFAULT) -> dict[str, float | str]:
    """Constant, proportional and soft-horizon fits to the median count at each k."""
    if len(k) < _MIN_COUNTS:
        return {"verdict": f"needs {_MIN_COUNTS} counts from {MIN_K} up, and there are {len(k)}"}
    slope = float(k @ count / (k @ k))
    grid = np.linspace(max(2, 0.3 * k.max()), 20 * k.max(), 400)
    horizon, soft_error = soft_horizon(k, count, grid)
    errors = {
        "constant": float(((count - count.mean()) ** 2).sum()),
        "proportional": float(((count - slope * k) ** 2).sum()),
        "soft horizon": soft_error,
    }
    verdict = min(errors, key=errors.__getitem__)
    if not method.edge_horizon and horizon == grid[-1]:  # the edge of the search is not an estimate
        horizon, verdict = np.nan, verdict.replace("soft horizon", NO_HORIZON)
    named = {f"{name.replace(' ', '_')}_error": error for name, error in errors.items()}
    return {
        "constant": float(count.mean()),
        "slope": slope,
        "horizon": horizon,
        **named,
        "verdict": verdict,
    }


def fitted_counts(fit: pd.Series, k: Ladder) -> Ladder | None:
    """The winning curve of a `horizon_fit`, if it has one."""
    match fit.get("verdict"):
        case "constant":
            return np.full(len(k), fit["constant"])
        case "proportional":
            return fit["slope"] * k
        case "soft horizon":
            return fit["horizon"] * -np.expm1(-k / fit["horizon"])
    return None


def _medians(rows: pd.DataFrame) -> tuple[Ladder, Ladder]:
    medians = rows.groupby("k")["count"].median()
    return medians.index.to_numpy(float), medians.to_numpy(float)


def horizon_fits(takes: pd.DataFrame, method: Method) -> pd.DataFrame:
    groups = word_arms(counted(takes, method)).groupby(["model", "family"])
    return pd.DataFrame(
        {"model": model, "family": family, **horizon_fit(*_medians(rows), method)}
        for (model, family), rows in groups
    )


def extension(takes: pd.DataFrame, method: Method) -> Result:
    """Each arm's soft horizon over both ladders, on the carriers and checkpoints that have both."""
    rows = counted(takes, method)
    long = word_arms(rows, set_name="extension")
    short = word_arms(rows, 4, "core").merge(long[["model", "template"]].drop_duplicates())
    rows, grid = pd.concat([short, long]), np.geomspace(1, 4000, 3000)
    horizons, table = {}, []
    for family in (REPEATED, CONTROL):
        k, count = _medians(rows[rows.family == family])
        if len(k) < _MIN_COUNTS or not (long.family == family).any():
            return Result.missing(f"each arm needs extension takes, and {_MIN_COUNTS} counts in all")
        horizon = soft_horizon(k, count, grid)[0]
        horizons[family] = np.nan if not method.edge_horizon and horizon == grid[-1] else horizon
        table.append(
            pd.DataFrame(
                {
                    "family": family,
                    "k": k.astype(int),
                    "median_count": count,
                    "horizon": horizons[family],
                }
            )
        )
    ratio = horizons[CONTROL] / horizons[REPEATED]
    if unbounded := [arm for arm, family in ARMS.items() if np.isnan(horizons[family])]:
        verdict = f"{NO_HORIZON} for the {' or the '.join(unbounded)} arm"
    else:
        verdict = f"the control horizon is {ratio:.2f} times the repeated one"
    summary = {f"{arm}_horizon": horizons[family] for arm, family in ARMS.items()}
    return Result({"extension": pd.concat(table)}, summary | {"ratio": ratio, "verdict": verdict})
