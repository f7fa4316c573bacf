"""The smallest set of heads that matters. Heads cover for each other, so one at a time can show nothing."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.circuit.donors import Donor, Patches
from mechinterp.circuit.measure import Measure, differentiable, fast_passes, gradients_of, one_number
from mechinterp.circuit.sweeps import points_of
from mechinterp.engine.points import BY_HEAD, HEADS, head_count
from mechinterp.engine.sites import WHOLE_TAKE, Where
from mechinterp.errors import UserError

Head = tuple[int, int]  # a block, and one of its heads
_GRADIENT_STEPS = 4


class HeadSet(NamedTuple):
    heads: list[Head]
    effect: float  # of these together
    effect_of_all: float


def smallest_set(
    ranked: Sequence[Head], effect_of: Callable[[Sequence[Head]], float], share: float
) -> HeadSet:
    """Heads that together have `share` of the effect of all, and of which none can be spared.

    It drops the least promising first, in ever smaller groups: about k log n trials to find k of n.
    """
    kept, size = list(ranked), len(ranked)
    whole = effect = effect_of(kept)
    if not abs(whole) > 0:
        return HeadSet([], 0.0, whole)
    while True:
        size, before = max(1, min(size, len(kept)) // 2), len(kept)
        for stop in range(len(kept), 0, -size):
            rest = kept[: max(stop - size, 0)] + kept[stop:]
            if rest and (without := effect_of(rest)) / whole >= share:
                kept, effect = rest, without
        if size == 1 and len(kept) == before:
            return HeadSet(sorted(kept), effect, whole)


def smallest_head_set(
    measure: Measure,
    donor: Donor,
    place: str = HEADS,
    where: range | Where = WHOLE_TAKE,
    layers: int | Iterable[int] | None = None,
    share: float = 0.9,
) -> HeadSet:
    """Heads that, patched together from `donor`, move the measure by `share` of what patching all does."""
    points = points_of(measure, [place], layers)
    if points[0].place not in BY_HEAD or not 0 < share <= 1:
        raise UserError(
            f"The place must have heads, and share be above 0 and at most 1, not {place} and {share}."
        )
    model, patches = measure.model, Patches(measure, donor, points, where)
    replay, count = patches.replay, head_count(model, points[0].place)
    heads = list(product((point.layer for point in points), range(count)))

    def value(amounts: Float[Tensor, " head"]) -> Float[Tensor, ""]:
        by_block = zip(points, amounts.view(len(points), count), strict=True)
        hooks = replay.hooks(
            [patches.edit(x, (patches.covered[:, None] * own)[None]) for x, own in by_block if own.any()]
        )
        return one_number(
            measure.scores(replay, replay.finals(hooks, 1, replay.first_block(hooks), patches.start))
        )[0]

    # Gradients along the way from no patch to all, which see a head even while others cover for it.
    promise = torch.zeros(len(heads))
    with differentiable(model):
        for step in range(_GRADIENT_STEPS):
            amounts = torch.full_like(promise, (step + 0.5) / _GRADIENT_STEPS, requires_grad=True)
            promise += gradients_of(value(amounts), [amounts])[0]
    ranked = [heads[i] for i in (promise * promise.sum()).argsort(descending=True, stable=True)]
    with fast_passes(model, points):
        plain = one_number(measure.scores(replay, replay.unedited()))[0]
        return smallest_set(
            ranked, lambda own: float(value(torch.tensor([x in own for x in heads]).float()) - plain), share
        )
