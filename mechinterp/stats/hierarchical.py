"""A Bayesian model of a gap between two success rates, over members nested in groups."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import numpyro
import pandas as pd
from jaxtyping import Int
from numpyro import distributions
from numpyro.diagnostics import summary
from numpyro.infer import MCMC, NUTS
from scipy.special import expit

from mechinterp.stats.intervals import percentiles

MAX_R_HAT, MIN_EFFECTIVE_DRAWS = 1.01, 400


def _model(group: Any, groups: Any, successes: Any, trials: Any, scale: Any) -> None:
    """Column 0 is the level (the higher arm) and column 1 the gap, both as log-odds."""
    mean = numpyro.sample("mean", distributions.Normal(0, 5).expand([2]))
    sigma = numpyro.sample("sigma", distributions.HalfNormal(scale).expand([2, 2]))
    z_group = numpyro.sample("z_group", distributions.Normal().expand([len(groups), 2]))
    z_member = numpyro.sample("z_member", distributions.Normal().expand([len(group), 2]))
    effects = numpyro.deterministic("effects", mean + sigma[0] * z_group[group] + sigma[1] * z_member)
    logits = jax.numpy.stack([effects[:, 0], effects[:, 0] - effects[:, 1]], axis=1)
    numpyro.sample("successes", distributions.Binomial(trials, logits=logits), obs=successes)


def _gap(effects: np.ndarray) -> np.ndarray:
    return 100 * (expit(effects[..., 0]) - expit(effects[..., 0] - effects[..., 1]))


def hierarchical_gaps(
    groups: Sequence[str],
    successes: Int[np.ndarray, "member 2"],
    trials: Int[np.ndarray, "member 2"],
    scales: Sequence[float] = (1.0, 0.5, 3.0),
) -> pd.DataFrame:
    """Posterior gaps in points for each group and for an unseen one, under each prior scale."""
    group, names = pd.factorize(np.asarray(groups))
    rows = []
    with jax.enable_x64():
        sampler = MCMC(
            NUTS(_model, target_accept_prob=0.95),
            num_warmup=1500,
            num_samples=3000,
            num_chains=4,
            chain_method="vectorized",
            progress_bar=False,
            jit_model_args=True,
        )
        for scale in scales:
            sampler.run(jax.random.key(0), group, np.arange(len(names)), successes, trials, scale)
            checks = summary(sampler.get_samples(group_by_chain=True)).values()
            r_hat = max(float(check["r_hat"].max()) for check in checks)
            effective = min(float(check["n_eff"].min()) for check in checks)
            diagnostics = {
                "r_hat": r_hat,
                "effective_draws": effective,
                "divergences": int(sampler.get_extra_fields()["diverging"].sum()),
                "converged": r_hat < MAX_R_HAT and effective > MIN_EFFECTIVE_DRAWS,
            }
            draws = {name: np.asarray(value) for name, value in sampler.get_samples().items()}
            fresh = np.random.default_rng(0).standard_normal(draws["sigma"].shape)
            gaps = _gap(draws["effects"])
            quantities = {
                "log-odds gap": draws["mean"][:, 1],
                **{f"gap, {name}": gaps[:, group == i].mean(1) for i, name in enumerate(names)},
                "gap, unseen": _gap(draws["mean"] + (draws["sigma"] * fresh).sum(1)),
            }
            for quantity, values in quantities.items():
                mean, low, high, _ = percentiles(values.mean(), values)
                limits = {"mean": mean, "low": low, "high": high}
                rows.append({"prior_scale": scale, "quantity": quantity, **limits, **diagnostics})
    return pd.DataFrame(rows)
