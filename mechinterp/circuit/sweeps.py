"""How much a measure moves when each block, head or position in turn is patched."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Literal, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.circuit.donors import Donor, Patches
from mechinterp.circuit.measure import (
    Measure,
    checked_measure,
    differentiable,
    fast_passes,
    gradients_of,
    one_number,
)
from mechinterp.engine.hooks import Edit
from mechinterp.engine.points import BY_HEAD, HEADS, Point, head_count, point_of
from mechinterp.engine.sites import WHOLE_TAKE, Sites, Where
from mechinterp.errors import UserError, unknown

_AXES = ("block", "head", "position")


class _Grid(NamedTuple):
    """The cells of one hook point. An axis that is not swept has the one entry None."""

    positions: Sequence[int | None]
    heads: Sequence[int | None]
    columns: Float[Tensor, "position column"]  # 1 where the column is patched

    def amounts(self, cells: Sequence[tuple[int, int]]) -> Float[Tensor, "row column head"]:
        positions, heads = torch.tensor(cells).T
        return self.columns[positions, :, None] * torch.eye(len(self.heads))[heads, None]


def _exact(measure: Measure, patches: Patches, grids: dict[Point, _Grid]) -> Iterator[Tensor]:
    replay = patches.replay
    with fast_passes(measure.model, grids):
        plain = one_number(measure.scores(replay, replay.unedited()))
        for point, grid in grids.items():
            effects = plain.new_zeros(len(grid.positions), len(grid.heads))
            cells = [*product(grid.columns.any(1).nonzero()[:, 0].tolist(), range(len(grid.heads)))]
            while cells:
                start = replay.first_column(grid.columns[cells[0][0] :].any(0))
                size = measure.rows_at_once(len(replay) - start)
                group, cells = cells[:size], cells[size:]
                hooks = replay.hooks([patches.edit(point, grid.amounts(group))], len(group))
                finals = replay.finals(hooks, len(group), replay.first_block(hooks), start)
                effects[tuple(zip(*group, strict=True))] = one_number(measure.scores(replay, finals)) - plain
            yield effects


def _attributed(measure: Measure, patches: Patches, grids: dict[Point, _Grid]) -> Iterator[Tensor]:
    replay, own = patches.replay, dict[Point, Tensor]()

    def keep(point: Point, states: Tensor, sites: Sites) -> Tensor:
        own[point] = states if states.requires_grad else states.requires_grad_()
        return states

    hooks = replay.hooks([Edit(str(point), WHOLE_TAKE, partial(keep, point)) for point in grids])
    with differentiable(measure.model):
        value = one_number(measure.scores(replay, replay.finals(hooks, start=patches.start)))
        gradients = gradients_of(value, [own[point] for point in grids])
    for (point, grid), gradient in zip(grids.items(), gradients, strict=True):
        change = patches.states.get(point, 0) - own[point].detach().float()
        by_head = (gradient * change).unflatten(1, (len(grid.heads), -1)).flatten(2).sum(2)
        yield grid.columns[:, patches.start :].to(by_head) @ by_head


_METHODS = {"exact": _exact, "attribution": _attributed}


def points_of(
    measure: Measure, places: str | Iterable[str], layers: int | Iterable[int] | None
) -> list[Point]:
    places, model = [places] if isinstance(places, str) else list(places), checked_measure(measure).model
    blocks = list(
        range(len(model.blocks)) if layers is None else layers if isinstance(layers, Iterable) else [layers]
    )
    if not (points := [point_of(model, f"blocks.{x}.{place}") for place in places for x in blocks]):
        raise UserError("A sweep needs at least one place and one block.")
    return list(dict.fromkeys(points))


def patch_sweep(
    measure: Measure,
    donor: Donor,
    places: str | Iterable[str] = HEADS,
    by: str | Iterable[str] | None = None,
    where: range | Where = WHOLE_TAKE,
    layers: int | Iterable[int] | None = None,
    method: Literal["exact", "attribution"] = "exact",
) -> pd.DataFrame:
    """A row for each place and block, and each head or position in `by`, with the measure's change.

    Each takes the state that it has in `donor`: a take, another text for the same frames, or None for zeros.
    `by` is "head" at places that have heads, unless given. Attribution estimates all from one gradient.
    """
    axes = None if by is None else {by} if isinstance(by, str) else set(by)
    for name, known in [(method, _METHODS), *((axis, _AXES) for axis in axes or ())]:
        if name not in known:
            raise unknown("method" if known is _METHODS else "axis", name, known)
    patches, grids = Patches(measure, donor, points_of(measure, places, layers), where), {}
    positions: Sequence[int | None] = [None]
    columns, own = patches.covered[None], patches.replay.sites.positions[0]
    if axes and "position" in axes:
        positions = own[patches.asked].unique().tolist()
        columns = columns & (own == torch.tensor(positions)[:, None])
    for point in patches.points:
        if axes and "head" in axes and point.place not in BY_HEAD:
            raise UserError(f'{point.place} has no heads. Sweep it by="block" or by="position".')
        by_head = point.place in BY_HEAD and (axes is None or "head" in axes)
        heads = range(head_count(measure.model, point.place)) if by_head else [None]
        grids[point] = _Grid(positions, heads, columns.float())
    rows = [
        (point.place, point.layer, head, position, effect)
        for effects, (point, grid) in zip(
            [*_METHODS[method](measure, patches, grids)], grids.items(), strict=True
        )
        for (position, head), effect in zip(
            product(grid.positions, grid.heads), effects.ravel().tolist(), strict=True
        )
    ]
    table = pd.DataFrame(rows, columns=["place", "layer", "head", "position", "effect"])
    table.loc[table.position.isin(own[patches.unmatched].tolist()), "effect"] = float("nan")
    return table.astype({"head": "Int64", "position": "Int64"})
