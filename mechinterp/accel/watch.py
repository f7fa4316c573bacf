"""A few heads' attention in a decode step, worked out beside the fused kernel, which does not give it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn


class Watch:
    def __init__(self, blocks: Sequence[nn.Module], heads: Sequence[tuple[int, int]]) -> None:
        self.heads = list(heads)
        self._watched = defaultdict[nn.Module, list[tuple[int, int]]](list)
        for place, (block, head) in enumerate(heads):
            for part in blocks[block].modules():
                self._watched[part].append((place, head))

    def scores(
        self,
        module: nn.Module,
        query: Float[Tensor, "item head position width"],
        keys: Float[Tensor, "item head key width"],
        scale: float,
    ) -> Iterator[tuple[int, Float[Tensor, "item key"]]]:
        """For each watched head of `module`: its place in `heads`, and the last query's unmasked scores."""
        for place, head in self._watched.get(module, ()):
            shared = head * keys.shape[1] // query.shape[1]
            yield place, torch.bmm(query[:, head, -1:] * scale, keys[:, shared].mT)[:, 0]
