"""Taps and edits. The engine tells them where they are; they never guess."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechinterp.accel.attention import intercepting
from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.inside_attention import Interceptor, is_inside_attention, require_reachable
from mechinterp.engine.points import (
    ATTENTION_OUT,
    KEYS,
    MLP_OUT,
    OUTPUT,
    QUERIES,
    WEIGHINGS,
    Point,
    attach,
    point_of,
    sublayer_at,
)
from mechinterp.engine.sites import NO_END, Sites, Where, checked_window, where_of
from mechinterp.errors import UserError


@dataclass(frozen=True)
class Edit:
    """Replace some states with `change(states, sites)`.

    `layer` is a block number, meaning its output, or a TransformerLens hook name. `frames` is a range of
    frames, `mi.PROMPT`, `mi.WHOLE_TAKE` or `mi.characters(...)`. States are [site, width], or inside
    attention [site, head, width], and scores and patterns are [site, head, key].
    """

    layer: int | str
    frames: range | Where
    change: Callable[[Float[Tensor, "site *width"], Sites], Float[Tensor, "site *width"]]
    take: int | None = None  # edit only the take at this place in the call


@dataclass(frozen=True)
class Deferred:
    """Edits that can be made only once the model is known."""

    frames: range | Where
    edits: Callable[[Backbone], Sequence[Edit]]
    take: int | None = None


@dataclass(frozen=True)
class Detour:
    """Have `forward(inputs, sites)` stand in for the stack in each pass that predicts one of `frames`.

    It returns the normalised states. Its sites are [item, position], with frame -1 in the prompt.
    """

    frames: range
    forward: Callable[[dict[str, Any], Sites], Float[Tensor, "item position width"]]
    take = None  # it acts on all


Intervention = Edit | Deferred | Detour
Tap = Callable[[Float[Tensor, "item position *width"]], None]


class SilentHookError(RuntimeError):
    """A hook did not fire. Left alone, that would look exactly like a null result."""


class StopPassError(Exception):
    """Ends a forward pass after the last block that anything wants."""


def for_take(edit: Intervention, take: int | None) -> Intervention:
    return edit if isinstance(edit, Detour) else replace(edit, take=take)


def first_frame(edits: Sequence[Intervention]) -> int:
    """That any of them can change, or -1 if there are none."""
    return min((where_of(edit.frames).first_frame for edit in edits), default=-1)


def checked_edits(edits: Any) -> Sequence[Intervention]:
    if not isinstance(edits, Sequence):
        raise UserError(f"edits must be a list, such as [edit], not a {type(edits).__name__}.")
    for edit in edits:
        if not isinstance(edit, Intervention):
            raise UserError(f"Each edit must be an mi.Edit or an nnsight edit, not a {type(edit).__name__}.")
        if isinstance(edit, Edit) and not callable(edit.change):
            raise UserError(f"The edit at {edit.layer} needs a function of (states, sites) as its change.")
        if isinstance(edit, Detour):
            checked_window(edit.frames)
    return edits


def _plain_edits(model: Backbone, edits: Sequence[Intervention]) -> Iterator[Edit]:
    for edit in checked_edits(edits):
        if isinstance(edit, Deferred):
            yield from (replace(each, take=edit.take) for each in edit.edits(model))
        elif isinstance(edit, Edit):
            yield edit


class _Placed:
    """An edit, with its hook point and the positions that it covers in each take."""

    def __init__(self, model: Backbone, edit: Edit, texts: Mapping[int, str], prompt_of: Callable) -> None:
        self.edit, self.point, self.where = edit, point_of(model, edit.layer), where_of(edit.frames)
        self.text, last = dict[int, list[int]](), max(self.where.frames.stop - 1, self.where.prompt - 1)
        for take in (x for x in texts if self.where.characters and edit.take in (None, x)):
            self.text[take] = self.where.text_positions(prompt := prompt_of(texts[take]))
            if not self.text[take]:
                raise UserError(
                    f"The edit at {edit.layer} starts at character {self.where.characters.start}, and "
                    f"reaches no token of {texts[take][:40]!r}, which has {len(texts[take])} characters."
                )
            last = max(last, max(self.text[take]) + 1 - len(prompt))  # streamed text lies among the frames
        self.frames = range(-1 if self.where.prompt or self.text else self.where.frames.start, last + 1)

    def chosen(self, sites: Sites) -> Bool[Tensor, "item position"]:
        chosen = self.where.holds(sites)
        for take in self.text.keys() & set(sites.takes.unique().tolist() if self.text else ()):
            chosen |= (sites.takes == take) & self.where.holds(sites, self.text[take])
        return chosen if self.edit.take is None else chosen & (sites.takes == self.edit.take)

    def applied(self, hidden: Float[Tensor, "item position *width"], sites: Sites) -> Tensor:
        if not (chosen := self.chosen(sites)).any():
            return hidden
        index = tuple(x.to(hidden.device) for x in torch.where(chosen))
        states = hidden[index]
        changed = self.edit.change(states, sites.at(chosen).to(hidden.device))
        if getattr(changed, "shape", None) != states.shape:
            raise UserError(
                f"The edit at {self.edit.layer} must return a tensor of the shape that it was given, "
                f"{tuple(states.shape)}."
            )
        return hidden.index_put(index, changed.to(hidden))


def is_passed_by_fusing(points: Iterable[Point]) -> bool:
    """A fused block does not call the projections of its queries and keys."""
    return any(point.place in (QUERIES, KEYS) for point in points)


def _is_due(frames: range, first: int, last: int) -> bool:
    return frames.start <= last and first < frames.stop


class Hooks:
    """The edits and taps of one engine call, with its `texts` by place. A tap comes after any edit."""

    def __init__(
        self,
        model: Backbone,
        texts: Mapping[int, str],
        edits: Sequence[Intervention] = (),
        taps: Mapping[Point, Tap] | None = None,
    ) -> None:
        self._model, self._taps, prompt_of = model, taps or {}, cache(model.prompt_as_loaded)
        self._edits = [_Placed(model, edit, texts, prompt_of) for edit in _plain_edits(model, edits)]
        self._detour = next((edit for edit in edits if isinstance(edit, Detour)), None)
        # It runs on a copy of the stack, which would pass a user's hook by.
        if self._detour and (len(edits) > 1 or taps or model.is_hooked):
            raise UserError(
                "An nnsight intervention runs alone. Do other edits, hooks and captures inside it."
            )
        self.points = {*self._taps, *(edit.point for edit in self._edits)}
        self._inside = {point for point in self.points if is_inside_attention(model, point)}
        for point in self.points:
            if point.place in (ATTENTION_OUT, MLP_OUT):
                sublayer_at(model, point)
            elif point in self._inside:
                require_reachable(model, point)

    @property
    def needs_plain_path(self) -> bool:
        """Only a padded batch has all its keys in view."""
        return (
            bool(self._detour)
            or is_passed_by_fusing(self.points)
            or any(x.place in WEIGHINGS for x in self.points)
        )

    def acts_on(self, first: int, last: int) -> bool:
        """Whether a pass that predicts these frames has anything to tap or edit. The prompt is frame -1."""
        reaches = [self._detour.frames] if self._detour else [edit.frames for edit in self._edits]
        return bool(self._taps) or any(_is_due(frames, first, last) for frames in reaches)

    def first_in_prompt(self, take: int) -> int:
        """Before this position, the take's prompt is as it is in any other take."""
        own = (edit for edit in self._edits if edit.edit.take in (None, take))
        return min((0 if x.where.prompt else min(x.text.get(take, [NO_END])) for x in own), default=NO_END)

    def require_reached(self, sites: Sites) -> None:
        for edit in (x.edit for x in self._edits if not x.chosen(sites).any()):
            raise UserError(
                f"The edit at {edit.layer} reaches no position of the take, so it would do nothing."
            )

    def chosen(self, sites: Sites, point: Point | None = None) -> Bool[Tensor, "item position"]:
        """The sites that are edited, at one point or at any."""
        each = [edit.chosen(sites) for edit in self._edits if point in (None, edit.point)]
        return torch.stack([torch.zeros_like(sites.takes, dtype=torch.bool), *each]).any(0)

    def run(
        self,
        inputs: dict[str, Any],
        sites: Sites,
        call: Callable[[Backbone, dict[str, Any]], Tensor],
        stop_after: int | None = None,
    ) -> Float[Tensor, "item position width"] | None:
        """One pass through `call`, whose output is None if it ends after block `stop_after`.

        `sites` are [item, position], on the CPU.
        """
        first, last = int(sites.frames.min()), int(sites.frames.max())
        if self._detour and _is_due(self._detour.frames, first, last):
            return self._detour.forward(inputs, sites.to(self._model.device))
        edits = [edit for edit in self._edits if _is_due(edit.frames, first, last)]
        end = None if stop_after is None else Point(stop_after, OUTPUT)
        waiting = {*self._taps, *(edit.point for edit in edits), *([end] if end else [])}
        waiting = {point for point in waiting if not end or point.layer <= end.layer}

        def through(point: Point, states: Tensor, own: Sites = sites) -> Tensor:
            if states.ndim == 2:  # a block that flattens its rows
                return through(point, states.unflatten(0, sites.frames.shape)).flatten(0, 1)
            waiting.discard(point)
            for edit in (edit for edit in edits if edit.point == point):
                states = edit.applied(states, own)
            if point in self._taps:
                self._taps[point](states)
            if point == end:
                raise StopPassError
            return states

        def wanted(point: Point) -> Bool[Tensor, "item position"]:
            return sites.positions >= 0 if point in self._taps else self.chosen(sites, point)

        output = None
        with ExitStack() as handles, suppress(StopPassError):
            if inside := waiting & self._inside:
                cached = "past_key_values" in inputs
                interceptor = Interceptor(self._model, inside, sites, through, wanted, cached)
                handles.enter_context(intercepting(self._model.stack, interceptor.function()))
            for point in waiting - inside:
                handles.enter_context(attach(self._model, point, partial(through, point)))
            output = call(self._model, inputs)
        if waiting:
            raise SilentHookError(f"{self._model.name} never ran the hook at {min(waiting)}.")
        return output
