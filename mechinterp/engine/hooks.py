"""Taps and edits. The engine tells them where they are; they never guess."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechinterp.backbones.protocol import Backbone
from mechinterp.engine.points import ATTENTION_OUT, MLP_OUT, OUTPUT, Point, attach, point_of, sublayer_at
from mechinterp.errors import UserError


class Sites(NamedTuple):
    """For each state handed to an edit: its take's place in the call, and the frame it predicts."""

    takes: Int[Tensor, "*site"]
    frames: Int[Tensor, "*site"]


@dataclass(frozen=True)
class Edit:
    """Replace the states that predict `frames` with `change(states, sites)`.

    `layer` is a block number, meaning its output, or a TransformerLens hook name. States are
    [site, width], or [site, head, width] at attn.hook_z.
    """

    layer: int | str
    frames: range
    change: Callable[[Float[Tensor, "site *width"], Sites], Float[Tensor, "site *width"]]
    take: int | None = None  # edit only the take at this place in the call


@dataclass(frozen=True)
class Detour:
    """Have `forward(inputs, sites)` stand in for the stack in each pass that predicts one of `frames`.

    It returns the normalised states. Its sites are [item, position], with frame -1 in the prompt.
    """

    frames: range
    forward: Callable[[dict[str, Any], Sites], Float[Tensor, "item position width"]]


Intervention = Edit | Detour
Tap = Callable[[Float[Tensor, "item position *width"]], None]


class SilentHookError(RuntimeError):
    """A hook did not fire. Left alone, that would look exactly like a null result."""


class StopPassError(Exception):
    """Ends a forward pass after the last block that anything wants."""


def checked_window(frames: Any) -> range:
    if not isinstance(frames, range) or not frames or frames.start < 0 or frames.step != 1:
        raise UserError(f"An edit needs a run of frames from 0 up, like range(32), not {frames}.")
    return frames


def _checked_edits(edits: Any) -> None:
    if not isinstance(edits, Sequence):
        raise UserError(f"edits must be a list, such as [edit], not a {type(edits).__name__}.")
    for edit in edits:
        if not isinstance(edit, Edit | Detour):
            raise UserError(f"Each edit must be an mi.Edit or an nnsight edit, not a {type(edit).__name__}.")
        if isinstance(edit, Edit) and not callable(edit.change):
            raise UserError(f"The edit at {edit.layer} needs a function of (states, sites) as its change.")
        checked_window(edit.frames)


def _is_due(edit: Intervention, first: int, last: int) -> bool:
    return edit.frames.start <= last and first < edit.frames.stop


class Hooks:
    """The edits and taps of one engine call. A tap sees its point after any edit."""

    def __init__(
        self, model: Backbone, edits: Sequence[Intervention] = (), taps: Mapping[Point, Tap] | None = None
    ) -> None:
        self._model, self._interventions, self._taps = model, edits, taps or {}
        _checked_edits(edits)
        self._edits = [(point_of(model, e.layer), e) for e in edits if isinstance(e, Edit)]
        self._detour = next((edit for edit in edits if isinstance(edit, Detour)), None)
        # It runs on a copy of the stack, which would pass a user's hook by.
        if self._detour and (len(edits) > 1 or taps or model.is_hooked):
            raise UserError(
                "An nnsight intervention runs alone. Do other edits, hooks and captures inside it."
            )
        for point in (*self._taps, *(point for point, _ in self._edits)):
            if point.place in (ATTENTION_OUT, MLP_OUT):
                sublayer_at(model, point)

    @property
    def detours(self) -> bool:
        return self._detour is not None

    def acts_on(self, first: int, last: int) -> bool:
        """Whether a pass that predicts these frames has anything to tap or edit."""
        return bool(self._taps) or any(_is_due(edit, first, last) for edit in self._interventions)

    def run(
        self,
        inputs: dict[str, Any],
        takes: Sequence[int] | Int[Tensor, "item position"],
        frames: Int[Tensor, "item position"],
        call: Callable[[Backbone, dict[str, Any]], Tensor],
        stop_after: int | None = None,
    ) -> Float[Tensor, "item position width"] | None:
        """One pass through `call`, whose output is None if it ends after block `stop_after`.

        `frames` is on the CPU, and is -1 at positions that predict no frame.
        """
        sites = Sites(torch.as_tensor(takes).view(len(frames), -1).expand_as(frames), frames)
        first, last = int(frames.min()), int(frames.max())
        if self._detour and _is_due(self._detour, first, last):
            return self._detour.forward(inputs, Sites(*(x.to(self._model.device) for x in sites)))
        edits = [(point, edit) for point, edit in self._edits if _is_due(edit, first, last)]
        end = None if stop_after is None else Point(stop_after, OUTPUT)
        waiting = {*self._taps, *(point for point, _ in edits), *([end] if end else [])}
        waiting = {point for point in waiting if not end or point.layer <= end.layer}

        def through(point: Point, states: Tensor) -> Tensor:
            if states.ndim == 2:  # a block that flattens its rows
                return through(point, states.unflatten(0, frames.shape)).flatten(0, 1)
            waiting.discard(point)
            for edit in (edit for at, edit in edits if at == point):
                states = _apply(edit, states, sites)
            if point in self._taps:
                self._taps[point](states)
            if point == end:
                raise StopPassError
            return states

        output = None
        with ExitStack() as handles, suppress(StopPassError):
            for point in list(waiting):
                handles.enter_context(attach(self._model, point, partial(through, point)))
            output = call(self._model, inputs)
        if waiting:
            raise SilentHookError(f"{self._model.name} never ran the hook at {min(waiting)}.")
        return output


def _apply(edit: Edit, hidden: Float[Tensor, "item position *width"], sites: Sites) -> Tensor:
    chosen = (sites.frames >= edit.frames.start) & (sites.frames < edit.frames.stop)
    if edit.take is not None:
        chosen &= sites.takes == edit.take
    if not chosen.any():
        return hidden
    where = tuple(index.to(hidden.device) for index in torch.where(chosen))
    states = hidden[where]
    changed = edit.change(states, Sites(*(x[chosen].to(hidden.device) for x in sites)))
    if getattr(changed, "shape", None) != states.shape:
        raise UserError(
            f"The edit at {edit.layer} must return a tensor of the shape that it was given, "
            f"{tuple(states.shape)}."
        )
    return hidden.index_put(where, changed.to(hidden))
