"""The effect of a 0/1 column in a linear probability model, with few clusters in mind."""

import warnings
from typing import Any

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
    # Variances near zero are usual here. They stall gradient methods, and statsmodels warns of
    # them whether or not the fit converged; its flag tells which.
    with warnings.catch_warnings():
        for category in (ConvergenceWarning, RuntimeWarning):
            warnings.simplefilter("ignore", category)
        try:
            fit = model.fit(reml=True, method=["powell", "nm"], maxiter=1000)
            error = _gls_errors(model, fit)[model.exog_names.index("treated")]
        except np.linalg.LinAlgError:
            return Estimate(reason="the mixed model is singular")
    estimate = t_around(fit.params["treated"], error, table[slope].nunique() - 1)
    if not fit.converged or not np.isfinite(estimate.low):
        return estimate._replace(reason="the mixed model did not converge")
    return estimate


def _gls_errors(model: Any, fit: Any) -> np.ndarray:
    """Standard errors at the fitted variances. statsmodels' own invert a Hessian over the variances
    too, which is not positive definite when one is zero."""
    blocks = zip(model.exog_vc.mats, fit.vcomp, strict=True)
    z, x = np.hstack([mats[0] * np.sqrt(variance / fit.scale) for mats, variance in blocks]), model.exog
    information = x.T @ x - x.T @ z @ np.linalg.solve(np.eye(z.shape[1]) + z.T @ z, z.T @ x)
    return np.sqrt(fit.scale * np.diag(np.linalg.inv(information)))
