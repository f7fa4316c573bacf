"""Reading unpatched states at a site, and writing a donor's there."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
from jaxtyping import Float

from mechinterp.engine.edits import patch
from mechinterp.engine.hooks import Edit
from mechinterp.engine.sites import Where, characters
from mechinterp.experiments.patching.alignment import Edges, donor_tokens, part_edges
from mechinterp.experiments.patching.placing import Placing
from mechinterp.experiments.text_states import side_by_side, text_states
from mechinterp.runs.paired import PairedTakes
from mechinterp.stimuli import Item

Rows = Float[np.ndarray, "row width"]  # frames from 0, or a text's tokens
ByLayer = dict[int, Rows]
Directions = Float[np.ndarray, "rank width"]


class OnFrames:
    def __init__(self, paired: PairedTakes, placing: Placing, window: range) -> None:
        self._paired, self._window = paired, window
        self._hooks = {layer: placing.central.hook(layer) for layer in placing.layers}
        self.where: range | Where = window
        self._opening = cache(partial(self._read, frames=window.stop))

    def _read(self, item: Item, seed: int, frames: int | None) -> Float[np.ndarray, "layer frame width"]:
        (take,) = self._paired.free([(item, seed)])
        opening = replace(take, frames=take.frames[:frames])
        return side_by_side(self._paired.model, opening, list(self._hooks.values()))

    def to_fit(self, items: list[Item], seed: int) -> list[Float[np.ndarray, "layer row width"]]:
        """The states that directions are fitted on: in the window, or late as in the paper."""
        self._paired.free((item, seed) for item in items)
        if self._paired.work.method.late_direction:
            return [x[:, -max(4, x.shape[1] // 3) :] for x in (self._read(i, seed, None) for i in items)]
        return [self._opening(item, seed)[:, self.telling(item)] for item in items]

    def telling(self, item: Item) -> slice:
        """The patched rows that can know k."""
        return slice(self._window.start, None)

    def given(self, item: Item, donor: Item, seed: int) -> ByLayer:
        """The donor's state for each of `item`'s rows, as far as the donor reaches."""
        return dict(zip(self._hooks, self._opening(donor, seed), strict=True))

    def is_short(self, rows: Rows) -> bool:
        return len(rows) < self._window.stop

    def edits(
        self, item: Item, layer: int, rows: Rows, directions: Directions | None, dose: float
    ) -> list[Edit]:
        frames = range(self._window.start, min(self._window.stop, len(rows)))
        return [patch(self._hooks[layer], frames, rows, directions, dose)] if frames else []


class OnText:
    """The same, at every token of the text."""

    def __init__(self, paired: PairedTakes, placing: Placing) -> None:
        self._paired, self._prompt = paired, cache(paired.model.prompt_as_loaded)
        self._hooks = {layer: placing.central.hook(layer) for layer in placing.layers}
        self.where: range | Where = characters()

    def _edges(self, item: Item) -> Edges:
        return part_edges(item, np.array(self._prompt(item.text).text_spans))

    def _read(self, item: Item, seed: int) -> Float[np.ndarray, "layer text width"]:
        paired, hooks = self._paired, list(self._hooks.values())
        return text_states(paired.model, item.text, hooks, lambda: paired.free([(item, seed)])[0])

    def to_fit(self, items: list[Item], seed: int) -> list[Float[np.ndarray, "layer row width"]]:
        return [self._read(item, seed)[:, self.telling(item)] for item in items]

    def telling(self, item: Item) -> slice:
        """From the last copy on, since a token sees only those before it."""
        return slice(self._edges(item)[-2], None)

    def given(self, item: Item, donor: Item, seed: int) -> ByLayer:
        aligned = self._read(donor, seed)[:, donor_tokens(self._edges(item), self._edges(donor))]
        return dict(zip(self._hooks, aligned, strict=True))

    def is_short(self, rows: Rows) -> bool:
        return False

    def edits(
        self, item: Item, layer: int, rows: Rows, directions: Directions | None, dose: float
    ) -> list[Edit]:
        positions = list(self._prompt(item.text).text_positions)
        by_position = np.zeros((max(positions) + 1, rows.shape[1]), rows.dtype)
        by_position[positions] = rows
        return [patch(self._hooks[layer], self.where, by_position, directions, dose)]


def states_at_site(paired: PairedTakes, placing: Placing) -> OnFrames | OnText:
    return OnFrames(paired, placing, placing.window) if placing.window else OnText(paired, placing)
