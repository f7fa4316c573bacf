"""What each block call does to the hidden state. Calls are numbered from 1, as in the paper."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from jaxtyping import Float

from mechinterp.analysis.result import Result

_TINY = 1e-30


def call_measures(
    states: Float[np.ndarray, "boundary frame width"], layout: Sequence[int]
) -> tuple[Float[np.ndarray, " call"], dict[tuple[int, int], float]]:
    """Each call's ‖update‖ ÷ ‖input‖, and the cosine between the updates of each two visits to a block.

    `states` holds the first call's input, then every call's output, over valid frames alone.
    """
    flat = states.reshape(len(states), -1)
    updates = np.diff(flat, axis=0)
    products = (updates @ updates.T).astype(float)
    sizes = np.sqrt(products.diagonal())
    revisits = (pair for pair in combinations(range(len(layout)), 2) if layout[pair[0]] == layout[pair[1]])
    cosines = {(a, b): products[a, b] / max(sizes[a] * sizes[b], _TINY) for a, b in revisits}
    return sizes / np.linalg.norm(flat[:-1], axis=1), cosines


def block_calls(updates: pd.DataFrame, cosines: pd.DataFrame) -> Result:
    """Both have a row for each utterance and setting. The tables keep the settings and average the rest."""
    setting = ["model", "time", "branch", "block"]
    updates = updates.groupby([*setting, "call"], sort=False, as_index=False).relative_update.mean()
    cosines = cosines.groupby(
        [*setting, "first_call", "second_call"], sort=False, as_index=False
    ).cosine.mean()
    summary = updates.groupby("model", sort=False).relative_update.mean().to_frame("mean_relative_update")
    summary = summary.join(cosines.groupby("model").cosine.mean().rename("mean_visit_cosine")).reset_index()
    looped = summary.dropna()
    found = ", ".join(f"{row.mean_visit_cosine:.2f} in {row.model}" for row in looped.itertuples())
    verdict = f"the mean cosine between a block's visits is {found}" if found else "no block is visited twice"
    return Result(
        {"flow_summary": summary, "flow_updates": updates, "flow_cosines": cosines}, {"verdict": verdict}
    )
