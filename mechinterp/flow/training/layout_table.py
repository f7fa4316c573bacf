"""`flow layouts`: the size of each published layout."""

from pathlib import Path

import pandas as pd

from mechinterp.flow.dit import parameter_count
from mechinterp.flow.features import FEATURES
from mechinterp.flow.layouts import PRESETS
from mechinterp.flow.training.recipe import Recipe

_SYMBOLS = 100  # the paper gives no vocabulary; its figures follow for any of 68 to 242 characters


def flow_layouts(recipe: str | Path = "paper") -> pd.DataFrame:
    """Parameters in millions, and block calls in one pass and in one guided step, at the recipe's size."""
    rows = []
    for name, layout in PRESETS.items():
        architecture = Recipe.read(recipe, layout=name).model
        millions = parameter_count(architecture, _SYMBOLS, FEATURES[architecture.features].size) / 1e6
        rows.append(
            (name, millions, len(set(layout)), len(layout), 2 * len(layout), " ".join(map(str, layout)))
        )
    return pd.DataFrame(rows, columns=["layout", "parameters_m", "blocks", "calls", "calls_a_step", "order"])
