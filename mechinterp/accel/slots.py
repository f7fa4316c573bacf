"""The fast way to hold a batch: each row has a slot of keys and values, and a length of its own.

Rows can then join at any step, grouped heads read their shared keys once, and every tensor stays at
one address, as CUDA graphs need. This plugs into transformers' `AttentionInterface`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from mechinterp.accel import graphs
from mechinterp.accel.attention import attending_with
from mechinterp.accel.cache import with_spare
from mechinterp.accel.packing import Packing
from mechinterp.accel.watch import Watch

# A forward pass, from the stack's arguments.
Pass = Callable[[dict[str, Any]], Float[Tensor, "item position output"]]
_PROMPT_POSITIONS = 8192  # read in one pass


class EditedPrompts(NamedTuple):
    shareable: Sequence[int]  # each prompt's positions before its first edit
    # The pass, from its arguments and each state's prompt and position, which is -1 in padding.
    run: Callable[[dict[str, Any], Int[Tensor, "item position"], Int[Tensor, "item position"]], object]


class SlotContext:
    """With `reserved` positions a row, steps that no edit touches are replayed as graphs."""

    refills = True

    def __init__(
        self, stack: PreTrainedModel, reserved: int | None = None, watch: Watch | None = None
    ) -> None:
        self._watch = watch
        self._stack, self._device, self._reserved = stack, stack.device, reserved
        self._recorder = graphs.recorder_for(self._device) if reserved else None
        self._replays: dict[tuple[int, int], Callable[[], Tensor]] = {}
        self._stores: dict[nn.Module, list[Float[Tensor, "slot head position width"]]] = {}
        self._slots = self._capacity = 0
        self._lengths: list[int] = []  # positions read by each row

    def _padded(self, rows: int, length: int) -> tuple[int, int]:
        return (graphs.row_bucket(rows), graphs.length_bucket(length)) if self._recorder else (rows, length)

    def _make_room(self, rows: int, length: int) -> None:
        rows, length = self._padded(rows, max(length, self._reserved or 0))
        if rows <= self._slots and length <= self._capacity:
            return
        self._slots = rows
        self._capacity = length if self._recorder else with_spare(length)
        live, filled = len(self._lengths), max(self._lengths, default=0)
        for pair in self._stores.values():
            for which, old in enumerate(pair):
                pair[which] = self._new_store(old)
                pair[which][:live, :, :filled] = old[:live, :, :filled]
        width = self._stack.config.get_text_config().hidden_size
        self._inputs = torch.zeros(rows, 1, width, device=self._device, dtype=self._stack.dtype)
        self._positions = torch.zeros(rows, dtype=torch.long, device=self._device)
        self._scores = self._inputs.new_zeros(
            rows, len(self._watch.heads) if self._watch else 0, self._capacity
        )
        if self._replays:
            self._replays, self._recorder = {}, graphs.recorder_for(self._device)

    def _new_store(self, like: Tensor) -> Tensor:
        # Zeros, because a masked NaN would still spread.
        return like.new_zeros(self._slots, like.shape[1], self._capacity, like.shape[3])

    def prefill(
        self,
        prompts: Sequence[Float[Tensor, "position width"]],
        rows: list[int],
        edited: EditedPrompts | None = None,
    ) -> None:
        """An opening that a prompt shares with the one before it is read once."""
        first, longest = len(self._lengths), max(map(len, prompts))
        self._make_room(first + len(rows), max([longest, *self._lengths]))
        at_once = max(1, _PROMPT_POSITIONS // longest)
        for start in range(0, len(prompts), at_once):
            places = [(first + i, p - start) for i, p in enumerate(rows) if start <= p < start + at_once]
            slots, sources = torch.tensor(places, device=self._device).T
            group = prompts[start : start + at_once]
            shareable = edited.shareable[start : start + at_once] if edited else list(map(len, group))
            packing = Packing(group, shareable, range(len(group)))
            with attending_with(self._stack, partial(self._read_prompts, packing, slots, sources)):
                if edited:
                    edited.run(packing.inputs, start + packing.sites[:1], packing.sites[1:])
                else:
                    self._stack(**packing.inputs)
        self._lengths += [len(prompts[row]) - 1 for row in rows]

    def _read_prompts(
        self,
        packing: Packing,
        slots: Tensor,
        sources: Tensor,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
    ) -> Tensor:
        # The padding's keys are masked, and are overwritten as the row grows.
        query, key, value = map(packing.spread, (query, key, value))
        if module not in self._stores:
            self._stores[module] = [self._new_store(key), self._new_store(value)]
        for store, new in zip(self._stores[module], (key, value), strict=True):
            store[slots, :, : new.shape[2]] = new[sources]
            # The store keeps a NaN for its own row. Here it would reach the openings that others share.
            new.nan_to_num_(0, 0, 0)
        mixed = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        return packing.gathered(mixed)

    def _forward(self, rows: int, length: int, run: Pass | None) -> Float[Tensor, "item width"]:
        positions = self._positions[:rows]
        columns = torch.arange(length, device=positions.device)
        newest = positions[:, None, None, None]
        mask = self._inputs.new_zeros(rows, 1, 1, length).masked_fill(columns > newest, -torch.inf)

        def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._stores[module]
            keys.scatter_(2, newest.expand_as(key), key)
            values.scatter_(2, newest.expand_as(value), value)
            keys, values = keys[:rows, :, :length], values[:rows, :, :length]
            for place, scores in self._watch.scores(module, query, keys, scale) if self._watch else ():
                self._scores[:rows, place, :length] = scores + mask[:, 0, 0]
            # The heads that share keys stand in for query positions, so the keys are never repeated.
            grouped = query.reshape(rows, key.shape[1], -1, query.shape[3])
            mixed = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
            return mixed.reshape(rows, query.shape[1], 1, -1)

        inputs = {
            "inputs_embeds": self._inputs[:rows],
            "position_ids": positions[:, None],
            "use_cache": False,
        }
        with attending_with(self._stack, attend):
            return (run(inputs) if run else self._stack(**inputs)[0])[:, 0]

    def step(
        self, inputs: Float[Tensor, "item 1 width"], run: Pass | None = None
    ) -> Float[Tensor, "item width"]:
        live, longest = len(inputs), max(self._lengths) + 1
        self._make_room(live, longest)
        shape = rows, _ = self._padded(live, longest)
        self._inputs[:live] = inputs
        self._positions[:rows] = torch.tensor(self._lengths + [0] * (rows - live))
        self._lengths = [length + 1 for length in self._lengths]
        if run or not self._recorder:
            # The same buffers and shapes as a replay, so that an edit changes nothing but what it edits.
            return self._forward(*shape, run)[:live]
        if shape not in self._replays:
            self._replays[shape] = self._recorder.record(partial(self._forward, *shape, None))
        return self._replays[shape]()[:live]

    def attention(self, length: int) -> Float[Tensor, "item head position"]:
        weights = self._scores[: len(self._lengths), :, : max(self._lengths)].softmax(2, torch.float32)
        return nn.functional.pad(weights, (0, length - weights.shape[2]))

    def crop(self, lengths: dict[int, int]) -> None:
        for row, length in lengths.items():  # what lies past a row's length is masked, and then overwritten
            self._lengths[row] = length

    def keep(self, rows: list[int], not_finite: bool = False) -> None:
        self._lengths = [self._lengths[row] for row in rows]
        moves, filled = [(slot, row) for slot, row in enumerate(rows) if slot != row], max(self._lengths)
        slots, sources = self._positions.new_tensor(moves).view(-1, 2).T
        for store in (store for pair in self._stores.values() for store in pair):
            if not_finite:  # a NaN left in a slot would spread to its next row, even from behind the mask
                store.nan_to_num_(0, 0, 0)
            if moves:
                store[slots, :, :filled] = store[sources, :, :filled]
