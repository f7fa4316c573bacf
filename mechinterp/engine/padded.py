"""The plain way to hold a batch: transformers' own cache and masks. It suits every stack."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.cache import new_cache
from mechinterp.engine.hooks import Hooks
from mechinterp.switch import fast_paths_are_on


class PaddedContext:
    """What a batch has read so far. Prompts are padded on the left, so frames line up."""

    def __init__(self, model: Backbone) -> None:
        self._model, self._cache = model, new_cache(model.stack.config)

    def add(self, prompts: Sequence[Float[Tensor, "position width"]], rows: list[int]) -> None:
        """Read each prompt but for its last position, then give row i prompt rows[i]. Once only."""
        device = self._model.device
        if not fast_paths_are_on():  # no prompt is shared
            prompts, rows = [prompts[row] for row in rows], list(range(len(rows)))
        embeds = pad_sequence(list(prompts), batch_first=True, padding_side="left")
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        positions = torch.arange(-embeds.shape[1], 0, device=device) + lengths[:, None]
        self._mask = positions[:, :-1] >= 0
        self._positions = positions[:, -1:]
        if embeds.shape[1] > 1:
            self._model.stack(**self._arguments(embeds[:, :-1], positions[:, :-1].clamp(min=0)))
        self.keep(torch.tensor(rows, device=device))

    def _arguments(self, embeds: Tensor, positions: Tensor) -> dict[str, Any]:
        return {
            "inputs_embeds": embeds,
            "attention_mask": self._mask,
            "position_ids": positions,
            "past_key_values": self._cache,
            "use_cache": True,
        }

    def step(
        self, inputs: Float[Tensor, "item 1 width"], hooks: Hooks, takes: list[int], frames: list[int]
    ) -> Float[Tensor, "item width"]:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=True)
        arguments = self._arguments(inputs, self._positions)
        self._positions = self._positions + 1
        return cast(Tensor, hooks.run(arguments, takes, torch.tensor(frames)[:, None]))[:, 0]

    def forget_not_finite(self) -> None:
        """Nothing to do: no row ever reads another's cache."""

    def keep(self, rows: Int[Tensor, " item"]) -> None:
        if self._mask.shape[1]:
            self._cache.reorder_cache(rows)
        self._mask, self._positions = self._mask[rows], self._positions[rows]
