"""What a model computes on a take that it is made to read: logits, activations and embeddings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast, overload

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.accel.linear import fast_linear
from mechinterp.backbones.protocol import Backbone, autoregressive
from mechinterp.engine import stock
from mechinterp.engine.hooks import Detour, Hooks, Intervention, Tap, checked_edits
from mechinterp.engine.points import INPUT, WEIGHINGS, Point, point_of
from mechinterp.engine.teacher import (
    checked_frames,
    checked_lengths,
    checked_take,
    sequence_of,
    teacher_force,
    whole_pass,
)
from mechinterp.errors import UserError
from mechinterp.take import Take

Logits = Float[Tensor, "frame token"]


def with_stop_row(model: Backbone, take: Take) -> Take:
    """One frame longer. The last frame is never read, so its row is the one that predicts the stop."""
    frames = np.pad(checked_frames(model, take).cpu().numpy(), ((0, 1), (0, 0)))
    return replace(take, frames=frames)


def needing_gradient(states: Tensor) -> None:
    """A tap, so that a model whose weights need no gradient still keeps a graph from here on."""
    if not states.requires_grad:
        states.requires_grad_()


def _plain_logits(
    model: Backbone, take: Take, place: int, edits: Sequence[Intervention], gradients: bool
) -> Logits:
    starts_graph = gradients and not any(isinstance(edit, Detour) for edit in checked_edits(edits))
    hooks = Hooks(
        model, {place: take.text}, edits, {Point(0, INPUT): needing_gradient} if starts_graph else {}
    )
    inputs, sites = whole_pass(model, take, place)
    with torch.set_grad_enabled(gradients):
        return cast(Tensor, hooks.run(inputs, sites, stock.logits))[sites.frames >= 0].float()


@overload
def logits(
    model: Backbone, take: Take, edits: Sequence[Intervention] = ..., stop: bool = ..., gradients: bool = ...
) -> Logits: ...
@overload
def logits(
    model: Backbone,
    take: Iterable[Take],
    edits: Sequence[Intervention] = ...,
    stop: bool = ...,
    gradients: bool = ...,
) -> list[Logits]: ...
def logits(
    model: Backbone,
    take: Take | Iterable[Take],
    edits: Sequence[Intervention] = (),
    stop: bool = False,
    gradients: bool = False,
) -> Logits | list[Logits]:
    """The logits for each frame's first codebook: of one take, or a list for several.

    `stop` adds the row after the last frame. `gradients` keeps the graph, back to any tensor of an edit's
    or weight that requires one.
    """
    model, given = autoregressive(model), list(take) if isinstance(take, Iterable) else [take]
    # A copy each, by which a capture is known even if a take is listed twice.
    takes = [with_stop_row(model, x) if stop else replace(checked_take(x)) for x in given]
    if gradients or model.is_hooked:
        found = [_plain_logits(model, x, place, edits, gradients) for place, x in enumerate(takes)]
    else:
        finals = {x.take: cast(Tensor, x.final) for x in teacher_force(model, takes, edits=edits, final=True)}
        with fast_linear(model.head):
            found = [model.logits(finals[x]).float() for x in takes]
    return found if isinstance(take, Iterable) else found[0]


def embeddings(model: Backbone, take: Take) -> Float[Tensor, "1 position width"]:
    """The stack's input for the prompt and every frame, for use with other tools.

    With T frames, the last T + 1 positions predict them, and then the decision to stop.
    """
    checked_lengths(model, [take])
    inputs = sequence_of(model, take, as_stock=True, end=None)[1][None]
    return inputs if inputs.is_floating_point() else model.stack.get_input_embeddings()(inputs)


def activations(
    model: Backbone,
    take: Take,
    names: Sequence[str],
    edits: Sequence[Intervention] = (),
    prompt: bool = False,
) -> dict[str, Tensor]:
    """What passes some TransformerLens hook points, at the positions that predict each frame.

    With `prompt`, at every position: the prompt's, and those of all frames but the last. Each is
    [position, width] or [position, head, width], and scores and patterns are [head, position, key].
    """
    inputs, sites = whole_pass(model, take)
    if isinstance(names, str):
        raise UserError(f"The hook points must be a list, such as [{names!r}].")
    points, found = {name: point_of(model, name) for name in names}, dict[Point, Tensor]()

    def keep(point: Point, states: Float[Tensor, "1 position *width"]) -> None:
        kept = states[(sites.positions if prompt else sites.frames) >= 0]  # a copy: blocks may add in place
        found[point] = kept.transpose(0, 1) if point.place in WEIGHINGS else kept

    taps: dict[Point, Tap] = {point: partial(keep, point) for point in points.values()}
    hooks, last = Hooks(model, {0: take.text}, edits, taps), max((x.layer for x in taps), default=0)
    with fast_linear(model.stack):
        hooks.run(inputs, sites, stock.final_states, None if model.is_hooked else last)
    return {name: found[point] for name, point in points.items()}
