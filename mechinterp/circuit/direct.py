"""What each block gives to a measure directly, with no later block in between."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechinterp.circuit.measure import (
    Measure,
    checked_measure,
    differentiable,
    fast_passes,
    gradients_of,
    one_number,
)
from mechinterp.circuit.replay import Replay
from mechinterp.engine.hooks import Edit, Tap
from mechinterp.engine.points import ATTENTION_OUT, HEADS, INPUT, MLP_OUT, OUTPUT, Point, sublayer_at
from mechinterp.engine.reading import needing_gradient
from mechinterp.engine.sites import WHOLE_TAKE
from mechinterp.engine.sublayers import ATTENTION_NAMES

_LARGE = 1024  # so that the norm's epsilon does not count


def _normalised(replay: Replay, stream: Float[Tensor, "column width"]) -> Float[Tensor, "column width"]:
    """As the stack would finish it, had the last block given it."""
    hooks = replay.hooks([Edit(-1, WHOLE_TAKE, lambda states, sites: stream)])
    return replay.finals(hooks, layer=replay.first_block(hooks))[0]


def logit_lens(measure: Measure) -> Float[Tensor, "layer *score"]:
    """The measure as it would be if each block were the last. With `lambda x: x` as its score, the logits."""
    replay, points = (
        checked_measure(measure).replay(),
        [Point(x, OUTPUT) for x in range(len(measure.model.blocks))],
    )
    with fast_passes(measure.model):
        streams = replay.read(points).values()
        return torch.cat([measure.scores(replay, _normalised(replay, x)[None]) for x in streams])


def _through_frozen_norm(
    replay: Replay, stream: Tensor, final: Tensor, gradient: Tensor
) -> Float[Tensor, "column width"]:
    """The gradient for the last block's output, with the final norm's scale held as it is.

    Left free, the scale would cancel whatever lies along the stream, and the parts would sum to nothing.
    """
    signs = 1 - 2 * (torch.arange(stream.shape[1], device=stream.device) % 2)
    bias, swung, level = (
        _normalised(replay, (_LARGE * x).expand_as(stream))[0].float() for x in (0 * signs, signs, signs**2)
    )
    gain, centres = (swung - bias) / signs, (level - bias).norm() < (swung - bias).norm() / 2

    def centred(x: Tensor) -> Tensor:
        return x - x.mean(1, keepdim=True) if centres else x

    unscaled = gain * centred(stream.float())
    scale = ((final.float() - bias) * unscaled).sum(1, keepdim=True) / unscaled.square().sum(1, keepdim=True)
    return centred(gradient * gain * scale)


def direct_attribution(measure: Measure) -> pd.DataFrame:
    """What the embeddings, each head and each MLP add to the measure by writing to the last block's output.

    For a difference of logits the effects sum to it, biases apart; for other scores they are its slope.
    A block that normalises its attention's output has one row for all its heads.
    """
    model, replay, seen = checked_measure(measure).model, measure.replay(), dict[Point, Tensor]()
    first, last = Point(0, INPUT), Point(len(model.blocks) - 1, OUTPUT)
    parts = [Point(x, place) for x in range(len(model.blocks)) for place in (ATTENTION_OUT, MLP_OUT)]

    def keeping(point: Point) -> Tap:
        def keep(states: Tensor) -> None:
            needing_gradient(states)
            seen[point] = states

        return keep

    points = first, *parts, *(Point(x, HEADS) for x in range(len(model.blocks))), last
    hooks = replay.hooks(taps={point: keeping(point) for point in points})
    rows: list[tuple[str, int, int | None, float]] = []
    with differentiable(model):
        final = replay.finals(hooks)
        (gradient,) = gradients_of(one_number(measure.scores(replay, final)), [final])
        with torch.no_grad():
            slope = _through_frozen_norm(replay, seen[last][0], final[0], gradient[0])
        for point in (first, *parts):
            effect = (slope * seen[point]).sum()
            if point.place == ATTENTION_OUT and sublayer_at(model, point).parts[0].startswith(
                ATTENTION_NAMES
            ):
                heads = seen[Point(point.layer, HEADS)]
                by_head = (torch.autograd.grad(effect, heads)[0] * heads).sum((0, 1, 3)).tolist()
                rows += [(HEADS, point.layer, *cell) for cell in enumerate(by_head)]
            else:
                rows.append((point.place, point.layer, None, effect.item()))
    return pd.DataFrame(rows, columns=["place", "layer", "head", "effect"]).astype({"head": "Int64"})
