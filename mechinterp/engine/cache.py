"""A key-value cache that writes in place, and lets rows leave without copying the rest."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from mechinterp.switch import fast_paths_are_on

_MIN_SPARE = 64


class _InPlaceLayer(DynamicLayer):
    """transformers' own layer copies the whole cache on every step; this one keeps spare room."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[Tensor] = []
        self._length = 0

    def update(
        self,
        key_states: Float[Tensor, "item head position width"],
        value_states: Float[Tensor, "item head position width"],
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        start, end = self._length, self._length + key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self._buffers = [key_states[:, :, :0], value_states[:, :, :0]]
        if end > self._buffers[0].shape[2]:
            self._reallocate(end + max(_MIN_SPARE, end // 2), slice(None))
        self._buffers[0][:, :, start:end] = key_states
        self._buffers[1][:, :, start:end] = value_states
        self._length = end
        return self._expose()

    def reorder_cache(self, beam_idx: Int[Tensor, " item"]) -> None:
        if not self.is_initialized:
            return
        if len(beam_idx) > len(self._buffers[0]):
            self._reallocate(self._buffers[0].shape[2], beam_idx)
        else:
            (moved,) = torch.where(beam_idx != torch.arange(len(beam_idx), device=beam_idx.device))
            for buffer in self._buffers:
                buffer[moved, :, : self._length] = buffer[beam_idx[moved], :, : self._length]
            self._buffers = [buffer[: len(beam_idx)] for buffer in self._buffers]
        self._expose()

    def _reallocate(self, capacity: int, rows: Tensor | slice) -> None:
        for i, buffer in enumerate(self._buffers):
            filled = buffer[rows, :, : self._length]
            self._buffers[i] = filled.new_empty(*filled.shape[:2], capacity, filled.shape[3])
            self._buffers[i][:, :, : self._length] = filled

    def _expose(self) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (buffer[:, :, : self._length] for buffer in self._buffers)
        return self.keys, self.values


def new_cache(config: PreTrainedConfig) -> DynamicCache:
    """The cache that the model expects. Sliding-window and recurrent layers keep their own kind."""
    cache = DynamicCache(config=config)
    if fast_paths_are_on():
        cache.layers = [_InPlaceLayer() if type(x) is DynamicLayer else x for x in cache.layers]
    return cache


def compacting_order(alive: list[bool]) -> list[int]:
    """The surviving rows, ordered so that as few as possible change place."""
    count = sum(alive)
    from_the_tail = (row for row in range(count, len(alive)) if alive[row])
    return [row if alive[row] else next(from_the_tail) for row in range(count)]
