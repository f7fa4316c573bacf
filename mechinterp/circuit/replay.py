"""One take read many times over, under different edits, without computing again what they cannot change.

A pass has a column for each of the take's positions, and then one for each frame of each branch.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from mechinterp.accel.agreement import TOLERANCE, agrees
from mechinterp.accel.overrides import replacing_forwards
from mechinterp.backbones.protocol import Backbone
from mechinterp.engine import stock
from mechinterp.engine.hooks import Detour, Hooks, Intervention, Tap, checked_edits
from mechinterp.engine.inside_attention import can_tap_attention
from mechinterp.engine.points import OUTPUT, Point
from mechinterp.engine.sites import Sites
from mechinterp.engine.teacher import checked_frames, sequence_of
from mechinterp.errors import UserError
from mechinterp.switch import fast_paths_are_on
from mechinterp.take import Take

KeysAndValues = tuple[Float[Tensor, "1 head column width"], Float[Tensor, "1 head column width"]]


class Branch(NamedTuple):
    """Other frames that might have come in place of the take's, from frame `start` on."""

    start: int
    frames: Int[np.ndarray, "frame *codebook"]


class _Opening(DynamicCache):
    """Puts each block's keys and values for the first `columns` before those of every row of a pass."""

    def __init__(self, known: Mapping[int, KeysAndValues], columns: int) -> None:
        super().__init__()
        self._known, self._columns, self.joined = known, columns, dict[int, Any]()

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        pair = keys, values
        if self._columns:
            earlier = (x[:, :, : self._columns].expand(len(keys), -1, -1, -1) for x in self._known[layer])
            pair = tuple(torch.cat(parts, 2) for parts in zip(earlier, pair, strict=True))  # type: ignore[assignment]
        if len(keys) == 1:
            self.joined[layer] = pair
        return pair


def _keep(found: dict[Point, Tensor], point: Point, states: Float[Tensor, "1 column *width"]) -> None:
    found[point] = states[0].clone()  # some blocks go on to add in place


def _windows(model: Backbone) -> list[int | None]:
    layers = DynamicCache(config=model.stack.config).layers
    if not can_tap_attention(model) or {*map(type, layers)} - {DynamicLayer, DynamicSlidingWindowLayer}:
        raise UserError(
            f"{model.name} joins its positions by more than transformers' shared SDPA attention, so it "
            "cannot be measured in this way. mi.logits with edits still works."
        )
    return [getattr(layer, "sliding_window", None) for layer in layers]


class Replay:
    """It remembers unedited states, so it must not outlive a change to the model."""

    def __init__(self, model: Backbone, take: Take, branches: Sequence[Branch] = ()) -> None:
        self.model, self.take, self._windows = model, take, _windows(model)
        self.prompt, sequence = sequence_of(model, take)
        self.trunk, parts, positions = len(sequence), [sequence], [torch.arange(len(sequence))]
        forks, owners = [torch.zeros(self.trunk, dtype=torch.long)], [torch.full((self.trunk,), -1)]
        for number, (start, frames) in enumerate(branches):
            codes = checked_frames(model, Take("branch", take.text, frames))
            parts.append(model.embed(codes[None], start, [self.prompt])[0])
            positions.append(len(self.prompt) + start + torch.arange(len(codes)))
            forks.append(torch.full((len(codes),), len(self.prompt) + start))
            owners.append(torch.full((len(codes),), number))
        self.embeds, self._forks, self._owners = torch.cat(parts), torch.cat(forks), torch.cat(owners)
        self.sites = Sites.of_rows([0], torch.cat(positions)[None], [len(self.prompt)])
        self._known, self._pairs = 0, dict[int, KeysAndValues]()
        self._outputs = [self.embeds[:0] for _ in range(len(model.blocks) + 1)]  # and the final norm's
        self._whole_masks: dict[int | None, Tensor] = {}
        self._may_skip = fast_paths_are_on() and not model.is_hooked

    def __len__(self) -> int:
        return len(self.embeds)

    def sites_of(self, rows: int) -> Sites:
        return Sites(*torch.broadcast_tensors(torch.arange(rows)[:, None], *self.sites[1:]))

    def _mask(self, window: int | None) -> Bool[Tensor, "column column"]:
        if window not in self._whole_masks:
            columns, positions = torch.arange(len(self)), self.sites.positions[0]
            seen = (self._owners[:, None] == self._owners) & (columns <= columns[:, None])
            seen |= columns < self._forks[:, None]
            if window:
                seen &= positions > positions[:, None] - window
            self._whole_masks[window] = seen.to(self.model.device)
        return self._whole_masks[window]

    def _masks(self, start: int, stop: int) -> Any:
        if not (start or stop > self.trunk or any(self._windows)):
            return None  # plain causal attention has a faster kernel
        masks = [self._mask(window)[None, None, start:stop, :stop] for window in self._windows]
        if len(set(self._windows)) == 1:
            return masks[0]
        return dict(zip(self.model.stack_config.layer_types, masks, strict=False))

    def _pass(self, hooks: Hooks, rows: int, layer: int, start: int, stop: int) -> Any:
        sites = self.sites_of(rows).at((slice(None), slice(start, stop)))
        inputs = {
            "inputs_embeds": self.embeds[start:stop].expand(rows, -1, -1).clone(),
            "position_ids": sites.positions[:1].to(self.model.device),
            "attention_mask": self._masks(start, stop),
            "past_key_values": (opening := _Opening(self._pairs, start)),
            "use_cache": True,
        }
        given = self._outputs[layer - 1][start:stop].expand(rows, -1, -1).clone() if layer else None
        with replacing_forwards(dict.fromkeys(self.model.blocks[:layer], lambda *_, **__: given)):
            return hooks.run(inputs, sites, stock.final_states), opening.joined

    def _know(self, columns: int, points: Sequence[Point] = ()) -> dict[Point, Tensor]:
        found = dict[Point, Tensor]()
        if columns > self._known:
            outputs = [Point(x, OUTPUT) for x in range(len(self.model.blocks))]
            hooks = self.hooks(taps={x: partial(_keep, found, x) for x in (*outputs, *points)})
            with torch.no_grad():
                final, self._pairs = self._pass(hooks, 1, 0, self._known, columns)
            new = [*(found[x] for x in outputs), final[0]]
            self._known, self._outputs = columns, list(map(torch.cat, zip(self._outputs, new, strict=True)))
        return {point: found[point] for point in points}

    def read(self, points: Sequence[Point]) -> dict[Point, Float[Tensor, "column *width"]]:
        """The unedited states. It must be the first thing asked."""
        return self._know(len(self), points)

    def share_opening(self, other: Self, columns: int) -> None:
        """Take over what `other` has read of its first columns, which are the same as this one's."""
        self._known, self._pairs, self._outputs = columns, other._pairs, [x[:columns] for x in other._outputs]

    def can_skip(self) -> bool:
        def trial(layer: int, start: int) -> Tensor:
            brief = Replay(self.model, Take("trial", self.take.text, self.take.frames[:2]))
            brief._know(stop := min(4, len(brief)))
            return brief._pass(self.hooks(), 2, layer, start and stop - 1, stop)[0][:, -1]

        fast, plain = partial(trial, len(self.model.blocks) // 2, 1), partial(trial, 0, 0)
        tolerance = TOLERANCE[self.model.dtype]
        return self._may_skip and agrees(self.model.stack, "passes that start midway", fast, plain, tolerance)

    def finals(
        self, hooks: Hooks, rows: int = 1, layer: int = 0, start: int = 0
    ) -> Float[Tensor, "row column width"]:
        """The normalised states of `rows` copies of the take.

        The hooks see nothing before block `layer` or column `start`, which must be 0 unless `can_skip`.
        """
        self._know(len(self) if layer else start)
        final = self._pass(hooks, rows, layer, start, len(self))[0]
        if not start:
            return final
        return torch.cat([self._outputs[-1][:start].expand(rows, -1, -1), final], 1)

    def unedited(self) -> Float[Tensor, "1 column width"]:
        self._know(len(self))
        return self._outputs[-1][None]

    def hooks(
        self, edits: Sequence[Intervention] = (), rows: int = 1, taps: Mapping[Point, Tap] | None = None
    ) -> Hooks:
        if any(isinstance(edit, Detour) for edit in checked_edits(edits)):
            raise UserError("A measure cannot take an nnsight edit. Use mi.Edit, or mi.logits.")
        return Hooks(self.model, dict.fromkeys(range(rows), self.take.text), edits, taps)

    def first_block(self, hooks: Hooks) -> int:
        """That need be run. A block that is passed by still gives its output to an edit."""
        return min((x.layer + (x.place == OUTPUT) for x in hooks.points), default=0) if self.can_skip() else 0

    def first_column(self, changed: Bool[Tensor, " column"]) -> int:
        """That need be run, if these change."""
        return min(int(changed.int().argmax()), self.trunk - 1) if self.can_skip() else 0
