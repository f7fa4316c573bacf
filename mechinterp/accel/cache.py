"""transformers' key-value cache, written in place. Its own layers copy themselves whole at every step."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from mechinterp.accel.agreement import agrees, noise
from mechinterp.switch import fast_paths_are_on

Heads = Float[Tensor, "item head position width"]
_MIN_SPARE = 64


def with_spare(length: int) -> int:
    return length + max(_MIN_SPARE, length // 2)


class _InPlaceLayer(DynamicLayer):
    """`keys` and `values` are the filled parts of buffers with room to spare."""

    _written: Tensor | None = None  # `keys`, until another method replaces it, as when rows leave

    def update(self, key_states: Heads, value_states: Heads, *_: Any, **__: Any) -> tuple[Heads, Heads]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self.keys, self.values = key_states[:, :, :0], value_states[:, :, :0]
        held: Any = self.keys, self.values
        start, end = held[0].shape[2], held[0].shape[2] + key_states.shape[2]
        if self.keys is not self._written or end > self._capacity:
            self._capacity: int = with_spare(end)
            self._buffers = [torch.nn.functional.pad(x, (0, 0, 0, self._capacity - start)) for x in held]
        for buffer, new in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:, :, start:end] = new
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        self._written = self.keys
        return self.keys, self.values


def _trial(layer: DynamicLayer) -> Tensor:
    """Rows change places between steps."""
    for keys, values in noise(3, 2, 2, 1, 1, 4):
        layer.update(keys, values)
        held = torch.stack(layer.update(values, keys))
        layer.reorder_cache(torch.tensor([1, 0]))
    return held


def new_cache(config: PreTrainedConfig) -> DynamicCache:
    """The cache that the model expects. Sliding-window and recurrent layers keep their own kind."""
    cache = DynamicCache(config=config)
    if fast_paths_are_on() and agrees(
        new_cache, "the in-place cache", lambda: _trial(_InPlaceLayer()), lambda: _trial(DynamicLayer()), 0
    ):
        cache.layers = [_InPlaceLayer() if type(x) is DynamicLayer else x for x in cache.layers]
    return cache
