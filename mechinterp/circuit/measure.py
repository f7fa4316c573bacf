"""A number that is read from the logits of one take, under any edits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.accel.fused_blocks import FastSteps
from mechinterp.accel.linear import fast_linear
from mechinterp.backbones.protocol import Backbone, autoregressive
from mechinterp.circuit.replay import Branch, Replay
from mechinterp.device import steady_attention
from mechinterp.engine import batching
from mechinterp.engine.hooks import Hooks, Intervention, checked_edits, for_take, is_passed_by_fusing
from mechinterp.engine.points import Point
from mechinterp.engine.reading import with_stop_row
from mechinterp.engine.teacher import MAX_POSITIONS, checked_lengths, checked_take
from mechinterp.errors import UserError
from mechinterp.take import Take

Score = Callable[[Float[Tensor, "row token"]], Tensor]


@contextmanager
def fast_passes(model: Backbone, points: Iterable[Point] = ()) -> Iterator[None]:
    """Without gradients, for hooks at `points`. A model that the user has hooked keeps its own modules."""
    steps: AbstractContextManager = torch.no_grad()
    if not model.is_hooked:
        steps = FastSteps((model.stack, model.head), False, not is_passed_by_fusing(points)).active()
    with steady_attention(), steps:
        yield


def differentiable(model: Backbone) -> AbstractContextManager:
    """Gradients for states and edits, not for weights."""
    return fast_linear(model.stack, model.head, grad=True)


class Measure:
    """`score(logits)` on a take that the model is made to read. Call it with edits for its value under them.

    The logits are [row, token], of the first codebook: a row for each of `frames` (by default all; one past
    the last is the stop), and then one after each frame of each branch.
    """

    def __init__(
        self,
        model: Backbone,
        take: Take,
        score: Score,
        frames: Sequence[int] | None = None,
        branches: Sequence[Branch] = (),
    ) -> None:
        self.model, self.take = autoregressive(model), checked_take(take)
        self.score, self.branches = score, branches
        count = len(take.frames)
        self.frames = list(
            range(count) if frames is None else frames if isinstance(frames, Iterable) else [frames]
        )
        if not self.frames or not all(isinstance(x, Integral) and 0 <= x <= count for x in self.frames):
            raise UserError(f"A measure reads frames from 0 to {count}, which is the stop, not {frames}.")
        if not callable(score):
            raise UserError("A measure's score must be a function of the logits.")

    def replay(self, take: Take | None = None) -> Replay:
        """Of its own take, or of another in its place."""
        take = take or self.take
        if max([*self.frames, *(branch.start for branch in self.branches)]) == len(take.frames):
            take = with_stop_row(self.model, take)
        checked_lengths(self.model, [take])
        with torch.no_grad():
            return Replay(self.model, take, self.branches)

    def columns(self, replay: Replay) -> list[int]:
        """Those that it reads."""
        first = len(replay.prompt) - 1
        return [*(first + frame for frame in self.frames), *range(replay.trunk, len(replay))]

    def scores(
        self, replay: Replay, finals: Float[Tensor, "row column width"]
    ) -> Float[Tensor, "row *score"]:
        scores = [self.score(x.float()) for x in self.model.logits(finals[:, self.columns(replay)])]
        if not isinstance(scores[0], Tensor):
            raise UserError(f"A measure's score must return a tensor, not a {type(scores[0]).__name__}.")
        return torch.stack(scores)

    def rows_at_once(self, columns: int) -> int:
        logits = (
            4 * (len(self.frames) + sum(len(x.frames) for x in self.branches)) * self.model.codebook_sizes[0]
        )
        fit = batching.rows_that_fit(self.model, columns * batching.activation_bytes(self.model) + 2 * logits)
        return max(1, min(fit, MAX_POSITIONS[self.model.device.type] // columns))

    def __call__(self, edits: Sequence[Intervention] = (), gradients: bool = False) -> Tensor:
        """With `gradients`, it keeps its graph back to an edit's tensors. For weights, use `mi.logits`."""
        replay = self.replay()
        (hooks := replay.hooks(edits)).require_reached(replay.sites)
        with differentiable(self.model) if gradients else fast_linear(self.model.stack, self.model.head):
            return self.scores(replay, replay.finals(hooks))[0]

    def under_each(
        self, conditions: Iterable[Sequence[Intervention]], replay: Replay | None = None
    ) -> Float[Tensor, "condition *score"]:
        """Its value under each list of edits. What lies before their first block and position runs once."""
        if not (conditions := list(map(checked_edits, conditions))):
            raise UserError("Give at least one list of edits.")
        replay, passes = replay or self.replay(), list[tuple[Hooks, int]]()
        size = self.rows_at_once(len(replay))
        for group in (conditions[at : at + size] for at in range(0, len(conditions), size)):
            edits = [for_take(edit, row) for row, each in enumerate(group) for edit in each]
            (hooks := replay.hooks(edits, len(group))).require_reached(replay.sites_of(len(group)))
            passes.append((hooks, len(group)))
        scores = []
        with fast_passes(self.model, (x for hooks, _ in passes for x in hooks.points)):
            for hooks, rows in passes:
                start = replay.first_column(hooks.chosen(replay.sites_of(rows)).any(0))
                scores.append(
                    self.scores(replay, replay.finals(hooks, rows, replay.first_block(hooks), start))
                )
        return torch.cat(scores)


def checked_measure(measure: Any) -> Measure:
    if not isinstance(measure, Measure):
        raise UserError(f"Expected an mi.Measure or an exit decision, not a {type(measure).__name__}.")
    return measure


def gradients_of(value: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not value.requires_grad:
        raise UserError("This needs a score that has a gradient, and so no argmax or comparison.")
    return torch.autograd.grad(value, inputs)


def one_number(scores: Float[Tensor, "row *score"]) -> Float[Tensor, " row"]:
    if scores[0].numel() != 1:
        raise UserError(f"This needs a score that is one number, not of shape {tuple(scores.shape[1:])}.")
    return scores.ravel()
