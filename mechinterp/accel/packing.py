"""A batch of sequences as one row, without padding, and with each opening that they share held once.

Everything but attention works on each position alone, so it needs no more than this row.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def shared_with_previous(openings: Sequence[Float[Tensor, "position width"]]) -> list[int]:
    """How many of its first positions each has in common with the one before it."""
    padded = pad_sequence(list(openings), batch_first=True, padding_value=torch.nan)  # which equals nothing
    return [0, *(padded[1:] == padded[:-1]).all(2).cumprod(1).sum(1).tolist()]


class Packing:
    """Sequence i may share its first `shareable[i]` positions, with the one before it in `order`."""

    def __init__(
        self,
        sequences: Sequence[Float[Tensor, "position width"]],
        shareable: Sequence[int],
        order: Sequence[int],
    ) -> None:
        shared = shared_with_previous([sequences[i][: shareable[i]] for i in order])
        places = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
        own, size, previous = [], 0, order[0]
        for i, count in zip(order, shared, strict=True):
            length = len(sequences[i])
            places[i, :count] = places[previous, :count]
            places[i, count:length] = np.arange(size, size := size + length - count)
            # Padding repeats the row's own last place: another row's NaN would spread, even if masked.
            places[i, length:] = places[i, length - 1]
            own.append(np.stack([np.full(length - count, i), np.arange(count, length)]))
            previous = i
        self._sequences, self._order, self._shared, self._host_places = sequences, order, shared, places
        self.sites = torch.from_numpy(np.concatenate(own, 1))  # each place's item and position
        self._places = torch.from_numpy(places).to(sequences[0].device)
        self._items, self._positions = self.sites.to(self._places.device)
        self.saving = 1 - size / places.size  # the share of a padded batch's positions that is left out

    @property
    def inputs(self) -> dict[str, Any]:
        """The stack's arguments."""
        parts = [self._sequences[i][count:] for i, count in zip(self._order, self._shared, strict=True)]
        return {
            "inputs_embeds": torch.cat(parts)[None],
            "position_ids": self._positions[None],
            "use_cache": False,
        }

    def span(self, item: int, positions: slice) -> slice:
        """The places of some positions that the item does not share."""
        start = int(self._host_places[item, positions.start])
        return slice(start, start + positions.stop - positions.start)

    def packed(self, labels: Int[Tensor, "item position"]) -> Int[Tensor, "1 place"]:
        return labels[self.sites[0], self.sites[1]][None]

    def spread(
        self, packed: Float[Tensor, "1 head place width"]
    ) -> Float[Tensor, "item head position width"]:
        rows = packed[0].transpose(0, 1).index_select(0, self._places.ravel())
        return rows.unflatten(0, self._places.shape).transpose(1, 2)

    def gathered(
        self, padded: Float[Tensor, "item head position width"]
    ) -> Float[Tensor, "1 head place width"]:
        return padded[self._items, :, self._positions].transpose(0, 1)[None]
