"""Pooling an experiment's figures across checkpoints."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mechinterp.analysis.result import Result
from mechinterp.method import Method
from mechinterp.stats.intervals import bootstrap_mean, t_interval
from mechinterp.stats.tests import sign_test


def by_checkpoint(runs: Mapping[str, Result], section: str, **columns: str) -> pd.DataFrame:
    """A row for each checkpoint. Each column is a key of the section's summary, with dots between levels."""
    values = pd.json_normalize([run.summary.get(section, {}) for run in runs.values()])
    chosen = {name: values.get(key, np.nan) for name, key in columns.items()}
    return pd.DataFrame({"model": list(runs)} | chosen).astype(dict.fromkeys(columns, float))


def across(values: pd.Series, method: Method, claim: str) -> dict:
    """A section's summary, for values that are positive where `claim` holds."""
    values = values.dropna()
    if len(values) < 2:
        return Result.missing(f"needs 2 checkpoints, and {len(values)} have it").summary
    # A bootstrap over a handful of checkpoints is too narrow, so our default is the t interval.
    estimate = (bootstrap_mean if method.bootstraps else t_interval)(values)
    verdict = f"{claim} in {int((values > 0).sum())} of {len(values)} checkpoints"
    return estimate.named("mean") | {"sign_test_p": sign_test(values), "verdict": verdict}
