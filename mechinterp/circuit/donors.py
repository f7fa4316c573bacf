"""What a patch would write: a donor's states, lined up with the columns of a measure's take."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.accel.linear import fast_linear
from mechinterp.accel.packing import shared_with_previous
from mechinterp.circuit.measure import Measure
from mechinterp.engine.hooks import Edit
from mechinterp.engine.points import WEIGHINGS, Point
from mechinterp.engine.sites import WHOLE_TAKE, Sites, Where, where_of
from mechinterp.engine.teacher import checked_take
from mechinterp.errors import UserError
from mechinterp.take import Take

Donor = Take | str | None  # a take, another text for the same frames, or zeros


def _take_of(donor: Take | str, own: Take) -> Take:
    take = replace(own, text=donor) if isinstance(donor, str) else checked_take(donor)
    if len(take.frames) != len(own.frames):
        raise UserError(
            f"The donor has {len(take.frames)} frames and the take {len(own.frames)}. Cut them to one "
            "length, or give the donor's text alone."
        )
    return take


class Patches:
    """`states` start at column `start`, and those of columns that are not `covered` mean nothing.

    Prompts of unequal length are lined up by their common opening, and the rest from the end.
    """

    def __init__(self, measure: Measure, donor: Donor, points: Sequence[Point], where: range | Where) -> None:
        self.points, self.replay, self.states = points, measure.replay(), dict[Point, Tensor]()
        replay, where = self.replay, where_of(where)
        self.asked = self.covered = where.holds(replay.sites, where.text_positions(replay.prompt))[0]
        if not self.asked.any():
            raise UserError("The take has no position where the patches were asked for.")
        self.unmatched = torch.zeros_like(self.asked)  # in a longer prompt than the donor's
        if donor is None:
            self.start = replay.first_column(self.covered)
            return
        other = measure.replay(_take_of(donor, measure.take))
        if len(other) != len(replay) and any(point.place in WEIGHINGS for point in points):
            raise UserError("Scores and patterns can be patched only from a prompt of the same length.")
        columns, alike = torch.arange(len(replay)), shared_with_previous([replay.embeds, other.embeds])[1]
        sources = columns + len(other) - len(replay)
        self.unmatched = (columns >= alike) & (sources < alike)
        self.covered = self.asked & (columns >= alike) & ~self.unmatched
        if self.unmatched[self.asked].all():
            raise UserError(
                "The donor's prompt is shorter, and has no position for those that were asked for."
            )
        self.start = replay.first_column(self.covered)
        rows = sources[self.start :].clamp(min=0).to(measure.model.device)
        with fast_linear(measure.model.stack):
            self.states = {point: x[rows] for point, x in other.read(points).items()}
        replay.share_opening(other, min(alike, self.start))

    def edit(self, point: Point, amounts: Float[Tensor, "row column #head"]) -> Edit:
        """Each row, column and head goes that share of the way to the donor's state."""

        def change(states: Tensor, sites: Sites) -> Tensor:
            own = states.unflatten(0, (len(amounts), -1))
            shares = amounts[:, -own.shape[1] :].to(own)
            shares = shares[..., None] if own.ndim == 4 else shares
            target = self.states[point][-own.shape[1] :] if self.states else own.new_zeros(())
            return own.lerp(target, shares).flatten(0, 1)

        return Edit(str(point), WHOLE_TAKE, change)
