"""What the analyses of states need from a store. Arrays arrive one layer of one take at a time."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mechinterp.analysis.selection import baseline
from mechinterp.method import Method


class Stored(Protocol):
    layers: list[int]
    attention_layers: list[int]

    @property
    def frames(self) -> Int[np.ndarray, "frame *codebook"]: ...
    @property
    def text_spans(self) -> Int[np.ndarray, "text 2"]: ...
    @property
    def final(self) -> Float[np.ndarray, "frame width"] | None: ...
    def hidden_at(self, layer: int) -> Float[np.ndarray, "frame width"]: ...
    def attention_at(self, layer: int) -> Float[np.ndarray, "head frame text"]: ...


Store = Mapping[str, Stored]


def states_at(stored: Stored, layer: int, method: Method) -> Float[np.ndarray, "frame width"]:
    """A block's output. The paper takes the last block after the final norm."""
    if method.final_norm and layer == max(stored.layers) and (final := stored.final) is not None:
        return final
    return stored.hidden_at(layer)


def captured(takes: pd.DataFrame, store: Store, method: Method) -> pd.DataFrame:
    """The takes whose states an analysis may use. The paper captures only its first seed."""
    rows = baseline(takes)
    rows = rows[rows.take_id.map(store.__contains__).astype(bool)]
    if method.first_seed_states:
        return rows[rows.seed == rows.seed.min()]
    return rows[~rows.hit_cap & ~rows.degenerate]
