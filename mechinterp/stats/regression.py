"""The effect of a 0/1 column in a linear probability model, with few clusters in mind."""

import warnings

import numpy as np
import pandas as pd

from mechinterp.stats.intervals import Estimate, t_around


def _formula(table: pd.DataFrame) -> str:
    return "outcome ~ treated" + (" + covariate" if table.covariate.nunique() > 1 else "")


def clustered_effect(table: pd.DataFrame, by: str) -> Estimate:
    """OLS of `outcome` on `treated` and `covariate`, with cluster-robust errors and t(G - 1)."""
    from statsmodels.formula.api import ols

    groups = pd.factorize(table[by])[0]
    fit = ols(_formula(table), table).fit(cov_type="cluster", cov_kwds={"groups": groups})
    return t_around(fit.params["treated"], fit.bse["treated"], groups.max())


def mixed_effect(table: pd.DataFrame, intercepts: list[str], slope: str) -> Estimate:
    """REML with crossed random intercepts, and a random `treated` slope for each level of `slope`."""
    from statsmodels.formula.api import mixedlm
    from statsmodels.tools.sm_exceptions import ConvergenceWarning

    components = {name: f"0 + C({name})" for name in intercepts}
    components["slope"] = f"0 + C({slope}):treated"
    model = mixedlm(_formula(table), table, groups=np.ones(len(table)), re_formula="0", vc_formula=components)
    # statsmodels warns whenever a variance is near zero, converged or not; the flag tells which.
    with warnings.catch_warnings():
        for category in (ConvergenceWarning, RuntimeWarning):
            warnings.simplefilter("ignore", category)
        try:
            fit = model.fit(reml=True, method=["lbfgs", "powell"])
        except np.linalg.LinAlgError:
            return Estimate(reason="the mixed model is singular")
        estimate = t_around(fit.params["treated"], fit.bse["treated"], table[slope].nunique() - 1)
    if not fit.converged or not np.isfinite(estimate.low):
        return estimate._replace(reason="the mixed model did not converge")
    return estimate
