"""The hook places inside attention. They lie between a block and whichever attention function it calls."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import repeat_kv

from mechinterp.accel.attention import scale_of
from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.points import (
    KEYS,
    PATTERN,
    QUERIES,
    ROTATED_KEYS,
    ROTATED_QUERIES,
    SCORES,
    VALUES,
    WEIGHINGS,
    Point,
    projection_at,
)
from mechinterp.engine.rotary import layer_of_parts, rotations_of
from mechinterp.engine.sites import Sites
from mechinterp.errors import UserError

Heads = Float[Tensor, "item head position width"]
_PLACES = QUERIES, KEYS, VALUES, ROTATED_QUERIES, ROTATED_KEYS, *WEIGHINGS


def can_tap_attention(model: Backbone) -> bool:
    """False for models with attention code of their own: ALiBi, logit caps, sinks."""
    stack = model.stack
    return stack.config._attn_implementation == "sdpa" and stack._can_set_attn_implementation()


def is_inside_attention(model: Backbone, point: Point) -> bool:
    """Queries and keys with a projection of their own are taken from it, before any norm."""
    return point.place in _PLACES and projection_at(model, point) is None


def require_reachable(model: Backbone, point: Point) -> None:
    if not can_tap_attention(model):
        raise UserError(
            f"{model.name} does not use transformers' shared SDPA attention, so it has no {point}."
        )
    if point.place in (QUERIES, KEYS) and rotations_of(model)[point.layer] is None:
        raise UserError(
            f"{model.name} has no {point}: its rotation could not be undone. Use {ROTATED_QUERIES} or "
            f"{ROTATED_KEYS}."
        )


def _moved(
    x: Shaped[Tensor, "*rows column"], places: Int[Tensor, "*rows column"], count: int
) -> Shaped[Tensor, "*rows key"]:
    return x.new_zeros(*x.shape[:-1], count + 1).scatter(-1, places, x)[..., :count]


class Interceptor(NamedTuple):
    """For one pass. `through(point, states, sites)` gives the states to go on with."""

    model: Backbone
    points: Collection[Point]
    sites: Sites
    through: Callable[[Point, Tensor, Sites], Tensor]
    wanted: Callable[[Point], Bool[Tensor, "item position"]]
    cached: bool  # keys and values are then the cache's own, with the new positions last

    def function(self) -> Callable:
        layer_of = layer_of_parts(self.model)

        def intercept(
            attend: Callable,
            module: nn.Module,
            query: Heads,
            key: Heads,
            value: Heads,
            mask: Any,
            **named: Any,
        ) -> Any:
            layer = layer_of[module]
            query = self._changed(layer, query, QUERIES, ROTATED_QUERIES)
            key, value = self._changed(layer, key, KEYS, ROTATED_KEYS), self._changed(layer, value, VALUES)
            output = attend(module, query, key, value, mask, **named)[0]
            if points := [x for place in WEIGHINGS if (x := Point(layer, place)) in self.points]:
                query = query * scale_of(query, named)
                output = self._reweighted(points, query, key, value, mask, output)
            return output, None

        return intercept

    def _changed(self, layer: int, whole: Heads, *places: str) -> Heads:
        if not (points := [x for place in places if (x := Point(layer, place)) in self.points]):
            return whole
        count = self.sites.frames.shape[1]
        states = whole[:, :, -count:].transpose(1, 2)
        for point in points:
            if point.place in (QUERIES, KEYS):
                states = self._unrotated(point, states)
            else:
                states = self.through(point, states, self.sites)
        if not self.cached or QUERIES in places:
            return states.transpose(1, 2)
        if torch.is_grad_enabled():
            return torch.cat([whole[:, :, :-count], states.transpose(1, 2)], 2)
        whole[:, :, -count:] = states.transpose(1, 2).clone()
        return whole

    def _unrotated(self, point: Point, states: Float[Tensor, "item position head width"]) -> Tensor:
        """Only the change is turned forward again, so that what is not edited is not rounded."""
        rotation, positions = rotations_of(self.model)[point.layer], self.sites.positions
        assert rotation is not None
        before = rotation.turned(states, -positions, 1 / rotation.gain).to(states.dtype)
        change = self.through(point, before.clone(), self.sites) - before
        return states + rotation.turned(change, positions, rotation.gain).to(states.dtype)

    def _reweighted(
        self,
        points: list[Point],
        query: Heads,
        key: Heads,
        value: Heads,
        mask: Bool[Tensor, "#item 1 position key"] | None,
        output: Float[Tensor, "item position head width"],
    ) -> Tensor:
        """Attention again, in the open, for the wanted positions alone."""
        wanted = torch.stack([self.wanted(point) for point in points]).any(0)
        (columns,), device = wanted.any(0).nonzero(as_tuple=True), query.device
        own, earlier = columns.to(device), key.shape[2] - query.shape[2]
        keys = torch.arange(key.shape[2], device=device)
        seen = keys <= earlier + own[:, None] if mask is None else mask[:, :, own]
        key, value = (repeat_kv(x, query.shape[1] // key.shape[1]) for x in (key, value))
        scores, sites = query[:, :, own].float() @ key.float().mT, self.sites.at((slice(None), columns))
        count, places = int(self.sites.positions.max()) + 1, None
        if mask is not None or count != len(keys):
            # Key n must be position n, whatever padding, a window or a branch has done to the columns. A
            # query's last visible key is its own position, and the rest count down. Others go to a spare.
            places = (
                sites.positions.to(device)[:, None, :, None] + seen.cumsum(-1) - seen.sum(-1, keepdim=True)
            )
            places = places.where(seen & (places >= 0), count)
            seen = _moved(seen.expand_as(places), places, count)
            scores = _moved(scores, places := places.expand_as(scores), count)

        def passed(place: str, states: Tensor, hidden: float) -> Float[Tensor, "item head position key"]:
            states = states.where(seen, hidden)
            if (point := Point(points[0].layer, place)) not in points:
                return states
            edited = self.through(point, states.transpose(1, 2), sites)
            return edited.transpose(1, 2).where(seen, hidden)  # no edit may see the future

        pattern = passed(PATTERN, passed(SCORES, scores, torch.finfo(torch.float32).min).softmax(-1), 0)
        if places is not None:
            pattern = nn.functional.pad(pattern, (0, 1)).gather(-1, places)
        mixed = (pattern.to(value.dtype) @ value).transpose(1, 2)
        return output.index_copy(
            1, own, mixed.where(wanted[:, columns, None, None].to(device), output[:, own])
        )
