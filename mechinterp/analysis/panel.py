"""Statistics across checkpoints. An estimate that the panel is too small for gives its reason."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd

from mechinterp.analysis.behavior import further_measures, gap_table, gap_verdict, rate_table
from mechinterp.analysis.gaps import exact_gap, exact_rates, gap_row
from mechinterp.analysis.result import Result
from mechinterp.analysis.selection import baseline, counted, unpaired_items, word_arms
from mechinterp.analysis.specification import curve_summary, specification_curve
from mechinterp.method import DEFAULT, PAPER, Method
from mechinterp.stats import intervals, regression
from mechinterp.stats.intervals import Estimate
from mechinterp.stats.tests import sign_test
from mechinterp.stimuli import CONTROL

_DRAWS = 20_000
_UNIT_NAMES = {"model": "checkpoints", "architecture": "architectures"}


def checkpoint_table(takes: pd.DataFrame, method: Method) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "model": model,
            "architecture": architecture,
            **gap_row(counted(rows, method), method),
            "paper_gap": exact_gap(counted(rows, PAPER)),
        }
        for (architecture, model), rows in word_arms(takes).groupby(["architecture", "model"])
    )


def _resampled_pooled_gap(checkpoints: pd.DataFrame, unit: str) -> Estimate:
    cells = checkpoints.groupby(unit)[["control_exact", "control_n", "repeated_exact", "repeated_n"]].sum()
    weights = np.vstack([np.ones(len(cells)), intervals.resampling_weights(len(cells), _DRAWS)])
    sums = weights @ cells.to_numpy()
    gaps = 100 * (sums[:, 0] / sums[:, 1] - sums[:, 2] / sums[:, 3])
    return intervals.percentiles(gaps[0], gaps[1:])


def six_intervals(rows: pd.DataFrame, checkpoints: pd.DataFrame) -> pd.DataFrame:
    design = rows[["architecture", "model"]].assign(
        outcome=100.0 * rows.exact,
        treated=(rows.family == CONTROL).astype(float),
        covariate=np.log2(rows.k.astype(float)),
        cell=rows.template + "/" + rows.k.astype(str),
    )
    clustered, resampled = (
        partial(regression.clustered_effect, design),
        partial(_resampled_pooled_gap, checkpoints),
    )
    constructions: list[tuple[str, str, Callable[[str], Estimate]]] = [
        ("mixed model", "architecture", lambda x: regression.mixed_effect(design, [x, "model", "cell"], x)),
        ("OLS clustered by architecture", "architecture", clustered),
        ("OLS clustered by checkpoint", "model", clustered),
        (
            "t on architecture means",
            "architecture",
            lambda x: intervals.t_interval(checkpoints.groupby(x).gap.mean()),
        ),
        ("resampling architectures", "architecture", resampled),
        ("resampling checkpoints", "model", resampled),
    ]
    table = []
    for name, unit, construct in constructions:
        count = checkpoints[unit].nunique()
        too_few = Estimate(reason=f"needs 2 {_UNIT_NAMES[unit]}, and the panel has {count}")
        table.append({"construction": name, **(construct(unit) if count > 1 else too_few).named("gap")})
    return pd.DataFrame(table)


def _hierarchical(checkpoints: pd.DataFrame) -> Result:
    if (count := checkpoints.architecture.nunique()) < 2:
        return Result.missing(f"needs 2 architectures, and the panel has {count}")
    if find_spec("numpyro") is None:
        return Result.missing('needs an extra: pip install ".[bayes]"')
    from mechinterp.stats.hierarchical import hierarchical_gaps

    table = hierarchical_gaps(
        checkpoints.architecture.tolist(),
        checkpoints[["control_exact", "repeated_exact"]].to_numpy(),
        checkpoints[["control_n", "repeated_n"]].to_numpy(),
    )
    unseen = table[table.quantity == "gap, unseen"].iloc[0]
    verdict = f"an unseen architecture's gap: {unseen['mean']:.1f} [{unseen.low:.1f}, {unseen.high:.1f}]"
    if failed := sorted(set(table.prior_scale[~table.converged])):
        verdict += f"; the chains did not converge at prior scales {failed}"
    return Result({"hierarchical": table}, {"verdict": verdict})


def _headline(rows: pd.DataFrame, checkpoints: pd.DataFrame, six: pd.DataFrame, method: Method) -> dict:
    mean = intervals.bootstrap_mean(checkpoints.gap)
    # Every interval rests on few clusters, which can agree by chance, so lead with the widest.
    pooled = gap_row(rows, method)
    is_control = rows.family == CONTROL
    independent = intervals.newcombe(rows.exact[is_control], rows.exact[~is_control]).mapped(
        lambda x: 100 * x
    )
    candidates = [*six.to_dict("records"), {"construction": "templates, pooled", **pooled}]
    if usable := [candidate for candidate in candidates if not candidate["reason"]]:
        usable.append({"construction": "independent takes", **independent.named("gap")})
    widest = max(usable or candidates[-1:], key=lambda c: c["high"] - c["low"])
    return {
        "checkpoints": len(checkpoints),
        "architectures": checkpoints.architecture.nunique(),
        "pooled_gap": pooled["gap"],
        "checkpoint_mean": mean.named("gap"),
        "sign_test_p": sign_test(checkpoints.gap),
        "widest_interval": {key: widest[key] for key in ("construction", "gap", "low", "high", "reason")},
        "verdict": gap_verdict(widest["low"], widest["high"]),
    }


def panel(takes: pd.DataFrame, method: Method = DEFAULT, bayes: bool = True) -> Result:
    """`takes` is a table from `selection.flagged`. Conditions are shown apart and never pooled."""
    plain = baseline(takes)
    checkpoints = checkpoint_table(plain, method)
    result = Result({"gaps": gap_table(plain)})
    if len(checkpoints) and checkpoints.gap.notna().any():
        usable = checkpoints[checkpoints.gap.notna()]
        rows = word_arms(plain).pipe(counted, method)
        rows = rows[rows.model.isin(usable.model)]
        six, curve = six_intervals(rows, usable), specification_curve(plain, method)
        tables = {
            "checkpoints": checkpoints,
            "behavior": rate_table(plain.assign(model="all checkpoints"), method),
            "arms": exact_rates(rows, ["family"]),
            "intervals": six,
            "specification_summary": curve_summary(curve),
            "specifications": curve,
        }
        result.add(
            "panel",
            Result(tables, _headline(rows, usable, six, method) | {"unpaired_items": unpaired_items(plain)}),
        )
        result.add("hierarchical", _hierarchical(usable) if bayes else Result.missing("not asked for"))
    elif plain.empty:
        result.add(
            "panel",
            Result.missing("every take has a condition; leave it empty for the plain takes"),
        )
    else:
        result.add(
            "panel", Result.missing("no checkpoint has usable repeated takes and cycled controls at k >= 6")
        )
    return result | further_measures(takes, method)
